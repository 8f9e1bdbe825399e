"""A call's speech output: text to speech codes (SPEC 7.2), codes to audio (SPEC 8.1), and the cache of voices."""

import asyncio
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from duplex_model.engine import OUTPUT_RATE, Samples
from duplex_model.fairness import FairExecutor
from duplex_model.minicpmo.cache.pages import Pages
from duplex_model.minicpmo.cache.voice import VoiceState
from duplex_model.minicpmo.nn.sampling import CodeParams
from duplex_model.minicpmo.nn.token2wav.config import LOOKAHEAD_CODES, SILENCE_CODE
from duplex_model.minicpmo.processing.voice_prompt import Frontend
from duplex_model.minicpmo.runtime.stages import Job, SpeechStages
from duplex_model.minicpmo.runtime.token2wav import Prime, Token2WavStage, Vocode
from duplex_model.minicpmo.runtime.tts import UNIT_CODES, TtsRequest

_OPENING_SILENCE = (SILENCE_CODE,) * LOOKAHEAD_CODES
_FEWEST_CODES = 8


@dataclass
class SpeechStream:
    stages: SpeechStages
    params: CodeParams
    voice: VoiceState  # just after the voice prompt
    pages: Pages
    turn: VoiceState | None = None
    buffered: tuple[int, ...] = _OPENING_SILENCE

    async def generate_codes(
        self,
        job: Job,
        tokens: Sequence[int],
        hidden: Sequence[Tensor],
        rng: np.random.Generator,
        *,
        end_of_turn: bool,
    ) -> list[int]:
        rows, least = [*tokens, self.stages.tts.config.audio_bos], 0 if end_of_turn or not self.pages else UNIT_CODES
        request = TtsRequest(self.pages, rows, hidden, self.params, 1 - rng.random(UNIT_CODES), least)
        if len(self.pages) + request.new_pages > self.stages.tts.config.positions:
            self.pages.clear()  # the turn is longer than the decoder's positions
            job.runtime.trims["speech_decoder"] += 1
        spoken = await job.run(self.stages.tts, request)
        self.pages.truncate(len(self.pages) - UNIT_CODES + len(spoken.codes))
        job.record(**spoken.trace)
        return spoken.codes

    async def vocode(self, job: Job, codes: Sequence[int], rng: np.random.Generator, *, end_of_turn: bool) -> Samples:
        """A unit's audio. Except at the turn's end it lasts a second: a shorter first piece is padded in front."""
        self.buffered += tuple(codes)
        pieces = [np.zeros(0, np.float32)]
        while len(self.buffered) >= _FEWEST_CODES:
            chunk = self.buffered[: UNIT_CODES + LOOKAHEAD_CODES]
            pieces.append(await self.vocode_chunk(job, chunk, rng, final=False))
            self.buffered = self.buffered[len(chunk) - LOOKAHEAD_CODES :]
        if end_of_turn:
            pieces.append(await self.vocode_chunk(job, self.buffered, rng, final=True))
            self.end_turn()
        samples = np.concatenate(pieces).clip(-1, 1)
        return samples if end_of_turn else np.pad(samples, (max(0, OUTPUT_RATE - len(samples)), 0))

    def end_turn(self) -> None:
        """Also called on an interruption, which discards the buffered codes and the audio held back."""
        self.pages.clear()
        if self.turn is not None:
            self.turn.clear()
        self.turn, self.buffered = None, _OPENING_SILENCE

    def fork(self) -> "SpeechStream":
        turn = None if self.turn is None else self.turn.fork()
        return replace(self, voice=self.voice.fork(), pages=self.pages.fork(), turn=turn)

    def clear(self) -> None:
        self.end_turn()
        self.voice.clear()

    async def vocode_chunk(self, job: Job, codes: Sequence[int], rng: np.random.Generator, *, final: bool) -> Samples:
        if self.turn is None:
            self.turn = self.voice.fork()
        request = Vocode(self.turn, codes, final, seed=int(rng.integers(2**31)))
        speech = await job.run(self.stages.token2wav, request)
        job.speech_failed |= not speech.finite
        return speech.samples


class VoiceCache:
    """An LRU cache of Token2Wav's state after each voice prompt. Calls hold forks, so eviction is harmless."""

    def __init__(self, frontend: Frontend, stage: Token2WavStage, capacity: int) -> None:
        self._frontend, self._stage, self._capacity = frontend, stage, capacity
        self._thread = FairExecutor("voice-frontend")  # new calls' voices must not take every core
        self._states: dict[bytes, VoiceState] = {}  # least recently used first

    async def open(self, job: Job, clip: Samples) -> VoiceState:
        """The caller owns the result and must clear it."""
        key = hashlib.sha256(clip.tobytes()).digest()
        if key not in self._states:
            state = await self._prime(job, clip)
            if self._states.setdefault(key, state) is not state:
                state.clear()  # another call brought the same voice meanwhile
        self._states[key] = self._states.pop(key)
        if len(self._states) > self._capacity:
            self._states.pop(next(iter(self._states))).clear()
            job.runtime.trims["voices"] += 1
        return self._states[key].fork()

    async def _prime(self, job: Job, clip: Samples) -> VoiceState:
        prompt = await asyncio.get_running_loop().run_in_executor(self._thread, self._frontend, clip)
        state = self._stage.new_state()
        try:
            await job.run(self._stage, Prime(prompt, state))
        except BaseException:
            state.clear()
            raise
        return state
