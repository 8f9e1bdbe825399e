"""The recognition stage. A batch encodes its new requests, and then gives every request a few more tokens.

A step costs about the same for one request as for many, so batches keep a fixed distance. That bounds the stage's share
of the GPU and of the interpreter. A long transcript takes many batches, and a new request joins the next one.
"""

import asyncio
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from duplex_model.engine import INPUT_RATE
from duplex_model.minicpmo.cache.pages import PagePool
from duplex_model.minicpmo.kernels.layout import TILE_ROWS, Layout
from duplex_model.minicpmo.nn.whisper import POSITION_SAMPLES, WhisperNetwork, page_shape
from duplex_model.minicpmo.runtime.graphs import Graphs, HostBuffer, Padding, StageThread
from duplex_model.minicpmo.runtime.scheduler import Scheduler
from duplex_model.speech.mel import WINDOW_SAMPLES
from duplex_model.speech.whisper import OPENINGS, Decoded, Token, WhisperRequest
from duplex_model.speech.whisper_files import Array, WhisperVocabulary

_BATCH_GAP_S = 0.04
_STEPS = 6  # for each batch. With the prompt's token, that is all of a partial transcript of up to 1.6 s
_PROMPT_ROWS = 24  # with the hint
_REQUESTS = 1, 4, 8, 16
_AUDIO_ROWS = 256, 512, 1024, 1536, 2048, 3072
_WORKING_BYTES = 200 << 20  # graphs and activations
_PARTIAL_S, _TRANSCRIPT_S = 0.0, 0.5  # deadlines

# A request holds one region of the cache, for its audio and then its text. These are their sizes and numbers:
# for partial transcripts, for up to 8 s of speech, and for up to 30 s. So a partial one never waits for a full one.
_REGIONS = {384: 16, 768: 16, 1792: 4}
_SLOTS = 1 + sum(size * count for size, count in _REGIONS.items())  # padding writes to slot 0


def whisper_bytes(variables: Mapping[str, Array], dtype: torch.dtype) -> int:
    values = sum(value.size for value in variables.values()) + _SLOTS * math.prod(page_shape(variables))
    return values * dtype.itemsize + _WORKING_BYTES


@dataclass
class _Run:
    request: WhisperRequest
    prompt: list[int]
    positions: int  # of audio
    first_slot: int = 0
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    no_speech_prob: float = 0
    openings: list[Token] = field(default_factory=list)


class WhisperStage:
    def __init__(
        self, variables: Mapping[str, Array], vocabulary: WhisperVocabulary, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.thread = StageThread("whisper", device)
        self.pools: dict[str, PagePool] = {}
        self.limits = _REQUESTS[-1], _AUDIO_ROWS[-1]
        self._vocabulary, self._network = vocabulary, WhisperNetwork(variables, device, dtype)
        layers, *page = page_shape(variables)
        self._caches = torch.zeros(layers, _SLOTS, *page, dtype=dtype, device=device)
        self._slots = torch.arange(_SLOTS, dtype=torch.int32, device=device)
        self._free, first_slot = {size: asyncio.Queue[int]() for size in _REGIONS}, 1
        for size, count in _REGIONS.items():
            for _ in range(count):
                self._free[size].put_nowait(first_slot)
                first_slot += size
        self._gap: asyncio.Task[None] | None = None
        self._began_at = -math.inf

        masks = np.zeros((3, self._network.logits), np.float32)
        masks[:, len(vocabulary.tokens) :] = masks[1:, vocabulary.suppressed] = -np.inf
        masks[2, vocabulary.suppressed_first] = -np.inf
        self._any_token, self._next_token, self._first_token = torch.tensor(masks, device=device)
        self._languages = torch.tensor(vocabulary.language_ids, device=device)
        self._openings = HostBuffer(self.thread, torch.float32, _REQUESTS[-1], 1 + 2 * OPENINGS)
        self._tokens = HostBuffer(self.thread, torch.float32, _REQUESTS[-1], _STEPS, 2)
        self._encoder = Graphs(self.thread, self._encode, _audio_padding, _AUDIO_ROWS)
        self._prompts = Graphs(self.thread, self._read_prompts, lambda n: _text_padding(n, _PROMPT_ROWS), _REQUESTS)
        self._steps = Graphs(self.thread, self._take_steps, lambda n: _text_padding(n, 1), _REQUESTS)

    async def run(self, scheduler: Scheduler, request: WhisperRequest) -> Decoded:
        """The server's recogniser pool bounds how many wait here."""
        vocabulary = self._vocabulary
        names = [*request.hint, *vocabulary.prompt("en" if request.language == "auto" else request.language)]
        prompt = [vocabulary.ids.get(name, vocabulary.end) for name in names]
        run = _Run(request, prompt, request.window_s * INPUT_RATE // POSITION_SAMPLES)
        needed = run.positions + _PROMPT_ROWS + request.max_tokens + _STEPS
        free = self._free[min(size for size in _REGIONS if size >= needed)]
        deadline = time.monotonic() + (_PARTIAL_S if request.openings else _TRANSCRIPT_S)
        run.first_slot = await free.get()
        try:
            while not self._is_done(run):
                await self._next_batch()
                await scheduler.submit(self, run, deadline)
        finally:
            free.put_nowait(run.first_slot)  # a batch in flight may still write there, but before the next one does
        tokens = [vocabulary.tokens[token] for token in run.tokens if token != vocabulary.end]
        score = sum(run.log_probs) / max(1, len(tokens))
        return Decoded(tokens, score, run.no_speech_prob, run.log_probs[: len(tokens)], run.openings)

    def cost(self, request: _Run) -> tuple[int, int]:
        return 1, 0 if request.tokens else request.positions + 1

    def plan(self, batch: Sequence[_Run]) -> Callable[[], list[None]]:
        self._began_at = time.monotonic()

        def work() -> list[None]:
            if new := [run for run in batch if not run.tokens]:
                self._start(new)
            if going := [run for run in batch if not self._is_done(run)]:
                self._continue(going)
            return [None] * len(batch)

        return work

    async def _next_batch(self) -> None:
        """One timer wakes all the requests, so that they reach the scheduler together."""
        if not self._gap and (wait_s := self._began_at + _BATCH_GAP_S - time.monotonic()) > 0:
            self._gap = asyncio.create_task(self._wait(wait_s))
        if self._gap:
            await asyncio.shield(self._gap)

    async def _wait(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        self._gap = None

    def _is_done(self, run: _Run) -> bool:
        return len(run.tokens) >= run.request.max_tokens or run.tokens[-1:] == [self._vocabulary.end]

    def _start(self, runs: Sequence[_Run]) -> None:
        inputs = _pack_audio(runs)
        self._encoder.run(len(inputs["samples"]), **inputs)
        tokens, table = np.zeros((len(runs), _PROMPT_ROWS), np.int64), []
        for row, run in zip(tokens, runs, strict=True):
            row[: len(run.prompt)] = run.prompt
            detects = self._vocabulary.multilingual and run.request.language == "auto"
            table.append((run.first_slot, run.positions, len(run.prompt), len(run.request.hint), detects))
        self._prompts.run(len(runs), tokens=tokens, table=table)
        for run, (no_speech, *likeliest) in zip(runs, self._openings.read(len(runs)).tolist(), strict=True):
            ids, log_probs = [int(token) for token in likeliest[:OPENINGS]], likeliest[OPENINGS:]
            run.no_speech_prob, run.tokens, run.log_probs = math.exp(no_speech), ids[:1], log_probs[:1]
            if run.request.openings:
                run.openings = [(self._vocabulary.tokens[i], p) for i, p in zip(ids, log_probs, strict=True)]

    def _continue(self, runs: Sequence[_Run]) -> None:
        table = [(run.first_slot, run.positions, len(run.prompt) + len(run.tokens), 0, 0) for run in runs]
        self._steps.run(len(runs), tokens=[run.tokens[-1:] for run in runs], table=table)
        for run, steps in zip(runs, self._tokens.read(len(runs)).tolist(), strict=True):
            for token, log_prob in steps:
                if not self._is_done(run):
                    run.tokens.append(int(token))
                    run.log_probs.append(log_prob)

    # What follows is captured. A row of `table` is a request's first slot, its audio positions, the length of its text
    # with the tokens being fed, the length of its hint, and whether to detect its language. Padding is all 0.

    def _encode(self, samples: Tensor, places: Tensor, tiles: Tensor) -> None:
        clips, positions, writes = places.T.contiguous()
        self._network.encode(samples, clips, positions, self._caches, Layout(self._slots, tiles, writes))

    def _read_prompts(self, tokens: Tensor, table: Tensor) -> None:
        """Writes for each request the log probability of no speech, the likeliest first tokens, and theirs."""
        _, _, lengths, hints, detects = table.T
        requests, rows = (torch.arange(size, device=tokens.device) for size in tokens.shape)
        layouts = self._layouts(table, rows.expand_as(tokens), lengths)

        def log_probs(tokens: Tensor, row: Tensor, mask: Tensor) -> Tensor:
            states = self._network.decode(tokens.flatten(), rows.repeat(len(tokens)), self._caches, *layouts)
            return self._network.log_probs(states[requests * _PROMPT_ROWS + row], mask)

        at_start = log_probs(tokens, hints, self._any_token)  # the language is the token after that one
        languages = self._languages[at_start[:, self._languages].argmax(1)]
        tokens = torch.where((rows == hints[:, None] + 1) & (detects[:, None] > 0), languages[:, None], tokens)
        likeliest, ids = log_probs(tokens, (lengths - 1).clamp(min=0), self._first_token).topk(OPENINGS)
        self._openings.write(torch.cat([at_start[:, self._vocabulary.no_speech, None], ids.float(), likeliest], 1))

    def _take_steps(self, tokens: Tensor, table: Tensor) -> None:
        """Writes each greedy token and its log probability."""
        tokens, positions, steps = tokens[:, 0], (table[:, 2] - 1).clamp(min=0), []
        text, audio = self._layouts(table, positions[:, None], table[:, 2].clamp(max=1))
        for _ in range(_STEPS):
            states = self._network.decode(tokens, positions, self._caches, text, audio)
            log_probs, tokens = self._network.log_probs(states, self._next_token).max(1)
            steps.append(torch.stack([tokens.float(), log_probs], 1))
            positions = positions + 1
            text.writes.add_(text.tiles[:, 1])
            text.tiles[:, 3].add_(1)
        self._tokens.write(torch.stack(steps, 1))

    def _layouts(self, table: Tensor, positions: Tensor, fed: Tensor) -> tuple[Layout, Layout]:
        """Over the text and over the audio. `positions` is [requests, rows], and the first `fed` rows are real."""
        first_slot, audio_slots, lengths, _, _ = table.T
        requests, rows = (torch.arange(size, device=table.device) for size in positions.shape)
        first_row, first_text = requests * len(rows), first_slot + audio_slots
        writes = ((first_text[:, None] + positions) * (rows < fed[:, None])).flatten()
        return (
            Layout(self._slots, torch.stack([first_row, fed, first_text, lengths], 1).int(), writes, causal=True),
            Layout(self._slots, torch.stack([first_row, fed, first_slot, audio_slots], 1).int(), writes),
        )


def _pack_audio(runs: Sequence[_Run]) -> dict[str, Array]:
    """A spare row follows each clip. It holds the end of its last frames, and keeps the convolutions apart."""
    total, half = sum(run.positions + 1 for run in runs), WINDOW_SAMPLES // 2
    samples, places = np.zeros((total, POSITION_SAMPLES), np.float32), np.zeros((total, 3), np.int64)
    tiles, first = list[tuple[int, int, int, int]](), 0
    for clip, run in enumerate(runs, 1):
        signal, count = samples[first : first + run.positions + 1].reshape(-1), run.positions
        signal[half : half + len(run.request.samples)] = run.request.samples
        signal[:half] = signal[2 * half : half : -1]
        places[first : first + count] = (clip, 0, run.first_slot) + np.arange(count)[:, None] * (0, 1, 1)
        tiles += [(first + at, min(TILE_ROWS, count - at), run.first_slot, count) for at in range(0, count, TILE_ROWS)]
        first += count + 1
    return {"samples": samples, "places": places, "tiles": np.array(tiles, np.int32)}


def _audio_padding(rows: int) -> Padding:
    return {
        "samples": np.zeros((rows, POSITION_SAMPLES), np.float32),
        "places": np.zeros((rows, 3), np.int64),  # each row's clip, position and slot
        "tiles": np.zeros((rows // TILE_ROWS + _REQUESTS[-1], 4), np.int32),
    }


def _text_padding(requests: int, rows: int) -> Padding:
    return {"tokens": np.zeros((requests, rows), np.int64), "table": np.zeros((requests, 5), np.int64)}
