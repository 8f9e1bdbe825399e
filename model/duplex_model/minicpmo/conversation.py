"""A duplex call behind the `Conversation` contract: cuts the input into units and answers each in turn."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from duplex_model.channel import Channel
from duplex_model.engine import (
    Audio,
    EndOfInput,
    Frames,
    Heard,
    Input,
    Interrupt,
    Notice,
    Output,
    Samples,
    Step,
    Text,
    Usage,
)
from duplex_model.errors import BadInputError, EngineFaultError
from duplex_model.minicpmo.duplex import DuplexCapability
from duplex_model.minicpmo.images import Frame
from duplex_model.minicpmo.mel_stream import UNIT_SAMPLES
from duplex_model.minicpmo.model import MiniCPMO
from duplex_model.speech.spoken_text import SpokenText

_WAITING_UNITS = 2
_WAITING_OUTPUTS = 8


@dataclass
class _UnitInput:
    samples: Samples = field(default_factory=lambda: np.zeros(UNIT_SAMPLES, np.float32))
    filled: int = 0
    frames: list[Frame] = field(default_factory=list)
    text: Text | None = None
    force_listen: bool = False
    input_id: str | None = None
    completed_at: float = 0


class DuplexConversation:
    def __init__(
        self,
        model: MiniCPMO,
        call: DuplexCapability,
        max_slices: int,
        notices: Iterable[Notice],
        on_close: Callable[["DuplexConversation"], None],
    ) -> None:
        self._model, self._call, self._max_slices, self._on_close = model, call, max_slices, on_close
        self._prompt_usage = call.usage
        self._filling = _UnitInput()
        self._units = Channel[_UnitInput](_WAITING_UNITS)
        self._outputs = Channel[Output](_WAITING_OUTPUTS, notices)
        self._in_reply = self._cut = False
        self._replies, self._spoken = 0, SpokenText()  # of the latest
        self._heard_s = 0
        self._worker = asyncio.create_task(self._answer_units())

    @property
    def prompt_usage(self) -> Usage:
        return self._prompt_usage

    async def send(self, item: Input) -> None:
        match item:
            case Audio():
                await self._take_audio(item)
            case Frames():
                await self._take_frames(item)
            case Text():
                # After a cut this unit ends the old turn, so that the answer to the text is a new one.
                closes, self._cut = self._cut and self._filling.force_listen, False
                self._filling.force_listen &= not closes
                await self._queue(_UnitInput(text=item, force_listen=closes))
            case Interrupt(reply, played_s):
                self._filling.force_listen, self._cut = True, reply is not None
                if reply == self._replies and played_s is not None:
                    await self._outputs.put(Heard(reply, self._spoken.heard(played_s), played_s))
            case EndOfInput():
                if self._filling.filled:
                    await self._complete_unit()
                self._units.end()

    def outputs(self) -> AsyncIterator[Output]:
        return aiter(self._outputs)

    async def close(self) -> None:
        self._worker.cancel()
        self._units.end()
        self._outputs.end()
        self._call.close()
        self._on_close(self)
        await asyncio.wait([self._worker])

    async def _take_audio(self, audio: Audio) -> None:
        samples = audio.samples
        while len(samples):
            unit = self._filling
            taken, samples = samples[: UNIT_SAMPLES - unit.filled], samples[UNIT_SAMPLES - unit.filled :]
            unit.samples[unit.filled : unit.filled + len(taken)] = taken
            unit.filled += len(taken)
            unit.input_id = audio.input_id or unit.input_id
            if unit.filled == UNIT_SAMPLES:
                await self._complete_unit()

    async def _take_frames(self, item: Frames) -> None:
        try:
            frames = await self._model.frames(item, self._max_slices)
        except BadInputError as error:
            await self._outputs.put(Notice("bad_frame", str(error)))
        else:
            self._filling.frames = frames or self._filling.frames

    async def _complete_unit(self) -> None:
        unit, self._filling = self._filling, _UnitInput()
        await self._queue(unit)

    async def _queue(self, unit: _UnitInput) -> None:
        unit.completed_at = time.perf_counter()
        await self._units.put(unit)

    async def _answer_units(self) -> None:
        try:
            async for unit in self._units:
                await self._outputs.put(await self._answer(unit))
                await self._call.finalize()
        except Exception as error:  # the call's boundary: any failure ends this call alone, with one typed error
            self._outputs.end(EngineFaultError.caused_by(error))
        self._units.end()
        self._outputs.end()

    async def _answer(self, unit: _UnitInput) -> Output:
        started_at = time.perf_counter()
        try:
            if unit.text:
                await self._call.prefill_text(unit.text.text, unit.text.label)
            else:
                await self._call.prefill(unit.samples, unit.frames)
        except BadInputError as error:
            return Notice("bad_text" if unit.text else "bad_audio", str(error))
        result = await self._call.generate(force_listen=unit.force_listen)
        self._heard_s += unit.text is None
        cut_off = result.listening and self._in_reply
        if not result.listening:
            if not self._in_reply:
                self._replies, self._spoken = self._replies + 1, SpokenText()
            self._spoken.add(result.text, 0 if result.audio is None else len(result.audio))
        self._in_reply = not (result.listening or result.end_of_turn)
        return Step(
            index=result.index,
            listening=result.listening,
            text=result.text,
            audio=result.audio,
            end_of_turn=result.end_of_turn or cut_off,
            usage=result.usage,
            timings_ms={
                "queue": 1000 * (started_at - unit.completed_at),
                **result.timings_ms,
                "total": 1000 * (time.perf_counter() - unit.completed_at),
            },
            context_tokens=self._call.context_tokens,
            input_id=unit.input_id,
            heard_s=self._heard_s,
        )
