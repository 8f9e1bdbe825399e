"""Encodes audio into embeddings, from a live stream or a whole clip (SPEC 3)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from duplex_model.engine import INPUT_RATE, Samples
from duplex_model.minicpmo.cache.pages import Pages
from duplex_model.minicpmo.config import POSITIONS_PER_UNIT, AudioConfig
from duplex_model.minicpmo.processing.mel import BLOCK_FRAMES, OVERLAP_FRAMES, UNIT_FRAMES, MelStream, clip_mel
from duplex_model.minicpmo.runtime.audio import AudioRequest, Block, EncodedAudio
from duplex_model.minicpmo.runtime.stages import Job, take_rows
from duplex_model.speech.mel import HOP_SAMPLES, Spectrogram

_CLIP_SAMPLES = 30 * INPUT_RATE


@dataclass
class AudioStream:
    """A call's mel stream and encoder cache."""

    config: AudioConfig
    stream: MelStream
    pages: Pages

    async def encode(self, job: Job, second: Samples, *, trim: bool = True) -> Tensor:
        """Without `trim`, the overlaps with the seconds around it are attended to and cached as well."""
        overlaps = self.stream.units > 0
        mel = self.stream.take(second)
        block = Block(mel, overlaps) if trim else Block(mel, False, len(mel) // 2)
        (encoded,) = await job.run(job.runtime.audio, AudioRequest(self.pages, [block]))
        self.stream = mel.stream_after(encoded.peak)
        # The reference clears the cache before a block that would overflow it. Clearing now is equivalent.
        if len(self.pages) + BLOCK_FRAMES // 2 >= self.config.positions:
            self.pages.clear()
            job.runtime.trims["audio_encoder"] += 1
        job.record(mel=encoded.mel, encoder_out=encoded.states, audio_embeds=encoded.embeddings)
        return encoded.embeddings

    def fork(self) -> "AudioStream":
        return AudioStream(self.config, self.stream, self.pages.fork())


def clip_embeddings(samples: int, config: AudioConfig) -> int:
    """The number of embeddings for a clip of this length."""
    lengths = [_CLIP_SAMPLES] * (samples // _CLIP_SAMPLES) + [samples % _CLIP_SAMPLES]
    return sum((-(-length // HOP_SAMPLES) + 1) // 2 // config.pool_step for length in lengths)


async def encode_clips(job: Job, clips: Sequence[Samples], config: AudioConfig) -> list[list[Tensor]]:
    """Each second attends to itself and those before it, as in streaming.

    The clips of one request are padded to the longest, and a shorter one's last second attends to that padding.
    """
    mels = [[clip_mel(piece, config.mel_bins) for piece in _pieces(clip)] for clip in clips]
    longest = max((len(mel) for pieces in mels for mel in pieces), default=0)
    joined = []
    for pieces in mels:
        embeddings = []
        for mel in pieces:
            padded, positions = np.pad(mel, ((0, longest - len(mel)), (0, 0))), (len(mel) + 1) // 2
            attended = min(-(-positions // POSITIONS_PER_UNIT) * POSITIONS_PER_UNIT, (longest + 1) // 2, len(mel))
            encoded = await _encode_blocks(job, [[block] for block in _blocks(padded, attended)])
            embeddings += _kept(job, mel, encoded, config)
        joined.append(embeddings)
    return joined


async def encode_whole(job: Job, clip: Samples, config: AudioConfig) -> list[Tensor]:
    """Encodes each 30 s of `clip` with full attention."""
    embeddings = []
    for piece in _pieces(clip):
        mel = clip_mel(piece, config.mel_bins)
        embeddings += _kept(job, mel, await _encode_blocks(job, [_blocks(mel, (len(mel) + 1) // 2)]), config)
    return embeddings


def _pieces(clip: Samples) -> list[Samples]:
    return [clip[start : start + _CLIP_SAMPLES] for start in range(0, len(clip), _CLIP_SAMPLES)]


def _blocks(mel: Spectrogram, positions: int) -> list[Block]:
    return [
        Block(
            mel[max(0, 2 * first - OVERLAP_FRAMES) : 2 * first + UNIT_FRAMES + OVERLAP_FRAMES],
            first > 0,
            min(POSITIONS_PER_UNIT, positions - first),
        )
        for first in range(0, positions, POSITIONS_PER_UNIT)
    ]


async def _encode_blocks(job: Job, groups: Sequence[Sequence[Block]]) -> list[EncodedAudio]:
    pages = job.runtime.audio.pool.new()
    try:
        return [
            encoded for blocks in groups for encoded in await job.run(job.runtime.audio, AudioRequest(pages, blocks))
        ]
    finally:
        pages.clear()


def _kept(job: Job, mel: Spectrogram, encoded: Sequence[EncodedAudio], config: AudioConfig) -> list[Tensor]:
    """The embeddings of `mel` itself, without those of any padding."""
    positions = (len(mel) + 1) // 2
    embeddings = take_rows([each.embeddings for each in encoded], positions // config.pool_step)
    if job.runtime.trace:
        states = torch.cat([each.states for each in encoded if each.states is not None])[:positions]
        job.record(
            mel=torch.from_numpy(mel), encoder_out=states, audio_embeds=torch.cat(embeddings) if embeddings else None
        )
    return embeddings
