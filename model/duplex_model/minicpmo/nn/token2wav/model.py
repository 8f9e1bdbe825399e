"""Token2Wav: speech codes to a 24 kHz waveform, a chunk at a time, for a batch of unrelated turns (SPEC 8).

Rows differ in voice, in the lengths of their caches and chunks, and in whether they begin or end a turn. All
of that is data, so one sequence of kernels serves any batch of a given size.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from duplex_model.minicpmo.kernels.layout import Layout
from duplex_model.minicpmo.nn.token2wav.config import (
    CODE_FRAMES,
    FRAME_SAMPLES,
    MAX_CACHED_FRAMES,
    MAX_CALL_CODES,
    OVERLAP_FRAMES,
    OVERLAP_SAMPLES,
    Token2WavConfig,
)
from duplex_model.minicpmo.nn.token2wav.encoder import Context, Encoder
from duplex_model.minicpmo.nn.token2wav.estimator import Estimator, Step
from duplex_model.minicpmo.nn.token2wav.layers import Carry, carry_size, finite_rows, spans
from duplex_model.minicpmo.nn.token2wav.predictor import Predictor
from duplex_model.minicpmo.nn.token2wav.vocoder import Vocoder
from duplex_model.minicpmo.nn.weights import Linear, Weights

NOISE_STARTS = 2**20
"""A call may start reading the vocoder's noise at any place below this."""

_MAX_CALL_FRAMES = MAX_CALL_CODES * CODE_FRAMES


@dataclass(frozen=True)
class Chunk:
    """One call for each row of a batch, and where its attention caches are."""

    codes: Tensor  # [batch, time + 3]
    given: Tensor  # [batch]: how many codes, look-ahead included
    frames: Tensor  # [batch]: how many mel frames they yield
    cached_frames: Tensor  # [batch]: the length of the estimator's cache before this call
    contexts: tuple[Context, Context]  # of the encoder's two stacks
    cache: Tensor  # the estimator's
    layout: Layout
    trace: bool  # whether to keep the solver's steps


@dataclass(frozen=True)
class Output:
    """Past a row's length, every tensor holds arbitrary values."""

    carry: Tensor  # [batch, carry size]
    finite: Tensor  # [batch]: false if the row's result, or anything that it stored, overflowed
    mu: Tensor  # [batch, frames, mel bins]
    mel: Tensor  # [batch, frames, mel bins]
    f0: Tensor  # [batch, overlap + frames]
    samples: Tensor  # [batch, samples]: the overlap, then the new frames, with none withheld
    steps: list[Step]  # empty unless the chunk is traced


class Token2Wav:
    """Computes in `flow.dtype`, but for the residual streams, the solver's state, the pitch and the STFTs.

    `noise` [mel bins, frames] is the table that the solver starts from. With `evaluations`, the solver runs only
    that many of its `steps` and jumps to the end. `self.steps` counts those that run, since only they have caches.
    """

    def __init__(
        self,
        flow: Weights,
        hift: Weights,
        config: Token2WavConfig,
        steps: int,
        noise: Tensor | None = None,
        vocoder_noise: bool = True,
        *,
        evaluations: int | None = None,
        predictor: Predictor | None = None,
    ) -> None:
        self.config, self.steps = config, evaluations or steps
        self.device, self.dtype = flow.device, flow.dtype
        self.encoder = Encoder(flow, config)
        self.estimator = Estimator(flow["decoder.estimator"], config, steps, self.steps, predictor)
        self.vocoder = Vocoder(hift.to(flow.dtype), config)
        exact = flow.to(torch.float32)
        self._speaker = Linear.load(exact["spk_embed_affine_layer"], config.speaker_size, config.mel_bins)

        random = torch.Generator().manual_seed(0)
        gaussian = torch.randn(NOISE_STARTS + (OVERLAP_FRAMES + _MAX_CALL_FRAMES) * FRAME_SAMPLES, generator=random)
        self._vocoder_noise = (gaussian if vocoder_noise else gaussian.zero_()).to(self.device)
        if noise is None:
            noise = torch.randn(config.mel_bins, MAX_CACHED_FRAMES + _MAX_CALL_FRAMES, generator=random)
        self.noise = noise.T.contiguous().to(self.device, torch.float32)
        self._fades = torch.hamming_window(2 * OVERLAP_SAMPLES, periodic=False).view(2, -1).to(self.device)

    def prime(self, chunk: Chunk, mel: Tensor, speaker: Tensor) -> Output:
        """Runs a voice prompt, with its `mel` [batch, frames, mel bins] as the condition. Makes no audio."""
        before = mel.new_zeros(len(mel), carry_size(self.config, self.steps))
        self._view(before).speaker.copy_(self._speaker(functional.normalize(speaker)))
        after = before.clone()
        mu, mel, finite, steps = self._flow(chunk, mel, self._view(before), self._view(after))
        nothing = mel.new_empty(len(mel), 0)
        return Output(after, finite, mu, mel, nothing, nothing, steps)

    def speak(self, chunk: Chunk, carry: Tensor, continues: Tensor, noise_starts: Tensor) -> Output:
        """`continues` [batch] is false for the first call of a turn, which has no overlap to render."""
        after = carry.clone()
        old, new = self._view(carry), self._view(after)
        mu, mel, flow_finite, steps = self._flow(chunk, None, old, new)

        overlap = continues * OVERLAP_FRAMES
        frames = chunk.frames + overlap
        joined = spans(torch.cat([old.mel, mel], dim=1), OVERLAP_FRAMES - overlap, OVERLAP_FRAMES + mel.shape[1])
        f0 = self.vocoder.pitch(joined, frames)
        noise = _read_table(self._vocoder_noise, noise_starts, f0.shape[1] * FRAME_SAMPLES)
        source = self.vocoder.excite(f0, noise)
        source[:, :OVERLAP_SAMPLES] = torch.where(continues[:, None], old.source, source[:, :OVERLAP_SAMPLES])
        samples, finite = self.vocoder.render(joined, source, frames)
        head = samples[:, :OVERLAP_SAMPLES]
        head.copy_(torch.where(continues[:, None], head * self._fades[0] + old.samples * self._fades[1], head))

        kept = frames - OVERLAP_FRAMES
        new.mel.copy_(spans(joined, kept, OVERLAP_FRAMES))
        new.source.copy_(spans(source, kept * FRAME_SAMPLES, OVERLAP_SAMPLES))
        new.samples.copy_(spans(samples, kept * FRAME_SAMPLES, OVERLAP_SAMPLES))
        return Output(after, flow_finite & finite, mu, mel, f0, samples, steps)

    def _flow(
        self, chunk: Chunk, known: Tensor | None, old: Carry, new: Carry
    ) -> tuple[Tensor, Tensor, Tensor, list[Step]]:
        mu, keys_finite = self.encoder(chunk.codes, chunk.given, chunk.frames, chunk.contexts, old, new)
        known = torch.zeros_like(mu) if known is None else known.to(mu.dtype)
        conditions = torch.cat([mu, old.speaker.to(mu.dtype)[:, None].expand_as(mu), known], dim=2)
        noise = _read_table(self.noise, chunk.cached_frames, mu.shape[1])
        mel, steps = self.estimator.solve(
            noise, conditions, chunk.frames, chunk.cache, chunk.layout, old, new, chunk.trace
        )
        # Everything else that the flow model stores also feeds this call's mel, so checking the mel covers it.
        return mu, mel, keys_finite & finite_rows(mel, chunk.frames), steps

    def _view(self, carry: Tensor) -> Carry:
        return Carry.view(carry, self.config, self.steps)


def _read_table(table: Tensor, starts: Tensor, count: int) -> Tensor:
    return table[starts[:, None] + torch.arange(count, device=table.device)]
