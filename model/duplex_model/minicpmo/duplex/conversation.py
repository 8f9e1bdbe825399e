"""A full-duplex call as a `Conversation`: splits the input into units and answers them in order."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from duplex_model.channel import Channel
from duplex_model.context_window import CONTEXT_TRIMMED
from duplex_model.engine import (
    INPUT_RATE,
    OUTPUT_RATE,
    SPEECH_FAILED,
    Audio,
    AudioStalled,
    CallOptions,
    EndOfInput,
    EndOfTurn,
    Frames,
    Heard,
    Hold,
    Input,
    Instruct,
    Interrupt,
    NoReply,
    Note,
    Notice,
    Output,
    ReplyChunk,
    Respond,
    Samples,
    Text,
    Truncate,
    TurnRules,
    UnitResult,
)
from duplex_model.errors import BadInputError, EngineFaultError
from duplex_model.history import HISTORY_FIXED
from duplex_model.minicpmo.duplex.call import DEFAULT_PROMPT, DuplexCapability
from duplex_model.minicpmo.duplex.state import Unit
from duplex_model.minicpmo.model import MiniCPMO
from duplex_model.minicpmo.processing.images import Frame
from duplex_model.minicpmo.processing.mel import UNIT_SAMPLES
from duplex_model.minicpmo.processing.prompt import as_instructions, as_text
from duplex_model.speech.spoken_text import SpokenText

_WAITING_UNITS = 2
_WAITING_OUTPUTS = 8
_STOPPED_S = 1.3  # without audio for this long, a caller has stopped sending; some send a second at a time
_LEAD_S = 0.5  # of speech left in the player when the next silent unit is inserted
_AUDIBLE_LEVEL = 0.01  # -40 dB, over a whole unit
_THINKING_UNITS = 3  # after a caller's turn, in which the model may still decide to answer


@dataclass(eq=False)
class UnitInput:
    samples: Samples = field(default_factory=lambda: np.zeros(UNIT_SAMPLES, np.float32))
    frames: list[Frame] = field(default_factory=list)
    text: Text | None = None  # in place of audio
    has_audio: bool = False
    force_listen: bool = False
    is_note: bool = False  # it starts no reply
    request: Respond | None = None  # cleared if the request is cancelled
    input_id: str | None = None
    heard_s: float = 0
    completed_at: float = 0


class UnitSplitter:
    """Splits audio into units at whole seconds of the call, even after a `flush`. The server relies on that."""

    def __init__(self) -> None:
        self.open = UnitInput()
        self._samples = 0

    @property
    def heard_s(self) -> float:
        return self._samples / INPUT_RATE

    def add(self, audio: Audio) -> Iterator[UnitInput]:
        samples = audio.samples
        while len(samples):
            unit, filled = self.open, self._samples % UNIT_SAMPLES
            taken, samples = samples[: UNIT_SAMPLES - filled], samples[UNIT_SAMPLES - filled :]
            unit.samples[filled : filled + len(taken)] = taken
            unit.has_audio, unit.input_id = True, audio.input_id or unit.input_id
            self._samples += len(taken)
            if self._samples % UNIT_SAMPLES == 0:
                yield self.flush()

    def flush(self) -> UnitInput:
        """Returns the open unit, padded with silence."""
        unit, self.open = self.open, UnitInput()
        return unit


def prompt_of(instruct: Instruct) -> str:
    """Full duplex cannot call tools, so the prompt only says that results may arrive."""
    prompt = DEFAULT_PROMPT if instruct.system_prompt is None else instruct.system_prompt
    if not instruct.tools:
        return prompt
    names = ", ".join(tool.name for tool in instruct.tools)
    return f"{prompt}\nThese functions are run for you when needed: {names}. Do not guess their results; wait for them."


class DuplexConversation:
    def __init__(
        self,
        model: MiniCPMO,
        call: DuplexCapability,
        options: CallOptions,
        max_slices: int,
        notices: Iterable[Notice],
        on_close: Callable[["DuplexConversation"], None],
    ) -> None:
        self._model, self._call, self._max_slices, self._on_close = model, call, max_slices, on_close
        self.prompt_usage = call.usage
        self._splitter = UnitSplitter()
        self._units = Channel[UnitInput | Instruct | TurnRules | EndOfTurn](_WAITING_UNITS)
        self._outputs = Channel[Output](_WAITING_OUTPUTS, notices)
        self._rules = TurnRules()
        self._in_reply = self._interrupted = self._held = False
        self._pending: Respond | None = None  # a reply has been asked for, and has not begun
        self._has_new_note = False  # since the reply began
        self._replies, self._spoken = 0, SpokenText()  # of the latest reply
        self._failed_reply = 0  # the latest whose speech failed

        self._loop = asyncio.get_running_loop()
        self._runs_on, self._reply_runs_on = options.runs_on, False
        self._unanswered: list[UnitInput] = []
        self._thinking_units = 0
        self._audio_at = self._played_out_at = -_STOPPED_S
        self._silence: asyncio.TimerHandle | None = None
        self._worker: asyncio.Task[None] | None = asyncio.create_task(self._answer_units())

    async def send(self, item: Input) -> None:
        splitter = self._splitter
        match item:
            case Audio():
                self._audio_at = self._loop.time()
                for unit in splitter.add(item):
                    await self._queue(unit)
            case AudioStalled():
                self._audio_at = self._loop.time()
            case Frames():
                await self._add_frames(item)
            case Text():
                await self._flush_speech()
                await self._queue(UnitInput(text=item, force_listen=self._consume_interrupt()))
            case Note(role, call=call) if role == "tool" or not call:  # a call is read with its result
                if role == "user":
                    await self._flush_speech()
                text, notice = await as_text(item, self._model.vocabulary)
                if notice:
                    await self._outputs.put(notice)
                await self._queue(UnitInput(text=text, force_listen=self._consume_interrupt(), is_note=True))
            case Respond():
                await self._request_reply(item)
            case EndOfTurn() if not self._in_reply:
                if splitter.open.has_audio:
                    await self._queue(splitter.flush())
                await self._units.put(item)
            case Interrupt(reply, played_s):
                splitter.open.force_listen, self._interrupted = True, reply is not None
                if reply is None:
                    self._cancel_request()
                if reply == self._replies and played_s is not None:
                    await self._outputs.put(Heard(reply, self._spoken.heard(played_s), played_s))
            case Truncate():
                await self._outputs.put(HISTORY_FIXED)
            case Hold(held):
                self._held = held
            case Instruct() | TurnRules():
                await self._units.put(item)
            case EndOfInput():
                if splitter.open.has_audio:
                    await self._queue(splitter.flush())
                self._units.end()
        self._schedule_silence()

    def outputs(self) -> AsyncIterator[Output]:
        return aiter(self._outputs)

    async def close(self) -> None:
        self._held = True
        self._schedule_silence()
        worker, self._worker = self._worker, None  # a cancelled task keeps a traceback, which refers back to self
        if worker:
            worker.cancel()
            self._units.end()
            self._outputs.close()
            self._call.close()
            self._on_close(self)
            await asyncio.wait([worker])

    async def _add_frames(self, item: Frames) -> None:
        try:
            frames = await self._model.frames(item, self._max_slices)
        except (BadInputError, EngineFaultError) as error:  # the second is the death of its worker
            await self._outputs.put(Notice("bad_frame", str(error)))
        else:
            self._splitter.open.frames = frames or self._splitter.open.frames

    async def _flush_speech(self) -> None:
        """What the caller said before they typed is read first, and starts no reply by itself."""
        if self._splitter.open.samples.std() > _AUDIBLE_LEVEL:
            unit = self._splitter.flush()
            unit.is_note = True
            await self._queue(unit)

    def _consume_interrupt(self) -> bool:
        """After an interruption, a text's unit ends the old turn, so that the answer to the text is a new reply."""
        closes, self._interrupted = self._interrupted and self._splitter.open.force_listen, False
        self._splitter.open.force_listen &= not closes
        return closes

    async def _request_reply(self, request: Respond) -> None:
        if self._splitter.open.force_listen:
            await self._queue(self._splitter.flush())
        if request.instructions.strip():
            text, notice = await as_instructions(request.instructions, self._model.vocabulary)
            if notice:
                await self._outputs.put(notice)
            await self._queue(UnitInput(text=text, is_note=True))
        unit = self._splitter.flush()
        unit.request = request
        await self._queue(unit)

    def _cancel_request(self) -> None:
        self._pending = None
        for unit in self._unanswered:
            unit.request = None

    async def _queue(self, unit: UnitInput) -> None:
        await self._units.put(self._stamped(unit))

    def _stamped(self, unit: UnitInput) -> UnitInput:
        unit.completed_at, unit.heard_s = time.perf_counter(), self._splitter.heard_s
        self._unanswered.append(unit)
        return unit

    def _schedule_silence(self) -> None:
        """The model runs only on input, so silence is inserted when a reply is due and the caller sends no audio."""
        if self._silence:
            self._silence.cancel()
        may_answer = self._runs_on and self._rules.answers and self._thinking_units > 0
        due = self._pending or (self._reply_runs_on if self._in_reply else may_answer)
        if due and not (self._held or self._unanswered):
            at = max(self._played_out_at - _LEAD_S, self._audio_at + _STOPPED_S if self._rules.detects else 0)
            self._silence = self._loop.call_at(at, self._feed_silence)

    def _feed_silence(self) -> None:
        self._units.put_now(self._stamped(self._splitter.flush()))

    async def _answer_units(self) -> None:
        warned = False
        try:
            async for item in self._units:
                if isinstance(item, TurnRules):
                    self._rules = item
                elif isinstance(item, EndOfTurn):
                    self._thinking_units = 0 if self._in_reply else _THINKING_UNITS
                elif isinstance(item, Instruct):
                    await self._instruct(item)
                else:
                    await self._outputs.put(await self._answer(item))
                    await self._call.finalize()
                    if self._call.has_evicted and not warned:
                        warned = True
                        await self._outputs.put(CONTEXT_TRIMMED)
                    self._unanswered.remove(item)
                self._schedule_silence()
        except Exception as error:  # the call's boundary: any failure ends this call alone, with one typed error
            self._outputs.end(EngineFaultError.caused_by(error))
        self._units.end()
        self._outputs.end()

    async def _instruct(self, instruct: Instruct) -> None:
        try:
            await self._call.instruct(prompt_of(instruct))
        except BadInputError as error:
            await self._outputs.put(Notice("bad_prompt", f"{error} The call keeps the one that it had."))

    async def _answer(self, unit: UnitInput) -> Output:
        started_at = time.perf_counter()
        try:
            if unit.text:
                await self._call.prefill_text(unit.text.text, unit.text.label)
            else:
                await self._call.prefill(unit.samples, unit.frames)
        except BadInputError as error:
            return Notice("bad_text", str(error), unit.text.item) if unit.text else Notice("bad_audio", str(error))
        self._has_new_note |= unit.is_note
        if unit.request and (self._pending or (self._in_reply and not self._has_new_note)):
            self._outputs.put_now(NoReply(unit.request.number))
        else:
            self._pending = self._pending or unit.request
        asked = None if self._in_reply else self._pending
        is_backlog = self._held and not unit.text  # the caller may have said more since
        may_speak = self._in_reply or asked or (self._rules.answers and not (unit.is_note or is_backlog))
        result = await self._call.generate(force_listen=unit.force_listen or not may_speak, force_speak=bool(asked))
        interrupted = result.listening and self._in_reply
        self._track_reply(result, bool(asked))
        if result.speech_failed and self._failed_reply != self._replies:
            self._failed_reply = self._replies
            self._outputs.put_now(SPEECH_FAILED)
        chunk = None
        if interrupted or not result.listening:
            chunk = ReplyChunk(
                self._replies,
                result.text,
                result.audio,
                last=result.end_of_turn or interrupted,
                interrupted=interrupted,
                at_limit=result.at_limit,
                answers=asked.number if asked else 0,
                context_tokens=self._call.context_tokens,
                heard_s=unit.heard_s,
            )
        return UnitResult(
            index=result.index,
            listening=result.listening,
            reply=chunk.reply if chunk else None,
            chunk=chunk,
            usage=result.usage,
            timings_ms={
                "queue": 1000 * (started_at - unit.completed_at),
                **result.timings_ms,
                "total": 1000 * (time.perf_counter() - unit.completed_at),
            },
            context_tokens=self._call.context_tokens,
            input_id=unit.input_id,
            heard_s=unit.heard_s,
        )

    def _track_reply(self, result: Unit, asked: bool) -> None:
        self._thinking_units = max(0, self._thinking_units - 1) if result.listening else 0
        if not result.listening:
            if not self._in_reply:
                self._replies, self._spoken = self._replies + 1, SpokenText()
                self._reply_runs_on = self._runs_on or asked
                self._pending, self._has_new_note = None, False
            samples = 0 if result.audio is None else len(result.audio)
            self._spoken.add(result.text, samples)
            self._played_out_at = max(self._played_out_at, self._loop.time()) + samples / OUTPUT_RATE
        elif self._in_reply:
            self._played_out_at = 0
        self._in_reply = not (result.listening or result.end_of_turn)
