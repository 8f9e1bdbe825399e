"""An answer's speech in the turn-based modes: text to codes without a fixed pace, and codes to sound (SPEC 9.3)."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from duplex_model.engine import Samples
from duplex_model.minicpmo.nn.sampling import CODE_PENALTY_WINDOW
from duplex_model.minicpmo.nn.token2wav.config import LOOKAHEAD_CODES
from duplex_model.minicpmo.runtime.stages import Job
from duplex_model.minicpmo.runtime.tts import CONDITION_ROWS, UNIT_CODES, Speak
from duplex_model.minicpmo.speaking import Speaking

_CALL_CODES = UNIT_CODES + LOOKAHEAD_CODES


@dataclass
class Reading:
    """Lasts one answer. Its owner ends the turn of `speaking` afterwards, however the answer ended."""

    speaking: Speaking
    rng: np.random.Generator
    codes: list[int] = field(default_factory=list)

    async def read(
        self, job: Job, tokens: Sequence[int], hidden: Sequence[Tensor], *, last: bool, least: int = 0, most: int = 500
    ) -> AsyncIterator[Samples]:
        """Yields each second of sound as soon as it is whole. The text takes from `least` to `most` codes."""
        speaking, config = self.speaking, self.speaking.stages.tts.config
        if len(speaking.pages) + len(tokens) + 2 + most + UNIT_CODES > config.positions:
            speaking.pages.clear()  # the answer has outlasted the decoder's positions (B7)
        rows = [*tokens, *[config.text_eos] * last, config.audio_bos]
        slices = range(0, len(rows), CONDITION_ROWS)
        for start in slices[:-1]:
            await self._speak(job, rows[start:][:CONDITION_ROWS], hidden[start:][:CONDITION_ROWS], None, 0, 0)
        rows, hidden, lead, drawn = rows[slices[-1] :], hidden[slices[-1] :], None, 0
        while drawn < most:
            wanted = min(UNIT_CODES, most - drawn)
            codes = await self._speak(job, rows, hidden, lead, least - drawn, wanted)
            self.codes += codes
            speaking.buffered += tuple(codes)
            while len(speaking.buffered) >= _CALL_CODES:
                yield await self._vocode(job, final=False)
            if len(codes) < wanted:
                break
            rows, hidden, lead, drawn = [], [], codes[-1], drawn + wanted

    async def finish(self, job: Job) -> Samples:
        return await self._vocode(job, final=True) if self.codes else np.zeros(0, np.float32)

    async def _speak(
        self, job: Job, rows: Sequence[int], hidden: Sequence[Tensor], lead: int | None, least: int, wanted: int
    ) -> list[int]:
        pages = self.speaking.pages
        if lead is not None:  # feeding it again gives the state that the next draw needs
            pages.truncate(len(pages) - 1)
        history = self.codes[-CODE_PENALTY_WINDOW:]
        luck = 1 - self.rng.random(UNIT_CODES)
        request = Speak(pages, rows, hidden, self.speaking.controls, luck, least, history, lead)
        with job.timed("tts"):
            spoken = await job.run(self.speaking.stages.tts, request)
        codes = spoken.codes[:wanted]
        pages.truncate(len(pages) - UNIT_CODES + len(codes))
        if spoken.trace:
            drawn = min(wanted, len(codes) + 1)
            condition = spoken.trace["tts_condition"] if lead is None else None
            job.keep(tts_condition=condition, tts_hidden=spoken.trace["tts_hidden"][:drawn])
        return codes

    async def _vocode(self, job: Job, *, final: bool) -> Samples:
        speaking = self.speaking
        codes, speaking.buffered = speaking.buffered[:_CALL_CODES], speaking.buffered[UNIT_CODES:]
        with job.timed("token2wav"):
            return (await speaking.call(job, codes, self.rng, final=final)).clip(-1, 1)
