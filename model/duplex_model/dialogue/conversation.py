"""A turn-based call as a `Conversation`: splits the audio into frames and keeps the call's clock."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import replace

import numpy as np

from duplex_model import engine
from duplex_model.channel import Channel
from duplex_model.dialogue.policy import Dialogue
from duplex_model.dialogue.reply import CallClock
from duplex_model.dialogue.responder import DialogueSettings, Responder
from duplex_model.engine import INPUT_RATE, Input, Notice, Output, Samples, UnitResult
from duplex_model.errors import BadInputError
from duplex_model.speech.activity import FRAME_SAMPLES, whole_frames

_FRAME_S = FRAME_SAMPLES / INPUT_RATE
_LATE_S = 1.25  # how far live audio may lag behind the clock: some clients send a second at a time
_STOPPED_S = 2.0  # without audio for this long, a client has stopped sending, as with push-to-talk
_LATE_FRAMES = round(2.5 / _FRAME_S)  # after a hold, this much audio may arrive at once without being early
_WAITING_OUTPUTS = 32


class DialogueConversation:
    def __init__(
        self,
        responder: Responder,
        activity: Callable[[Samples], float],
        settings: DialogueSettings,
        notices: Iterable[Notice],
        on_close: Callable[["DialogueConversation"], None],
    ) -> None:
        self._responder, self._activity, self._on_close = responder, activity, on_close
        self.prompt_usage = responder.prompt_usage
        self._outputs = Channel[Output](_WAITING_OUTPUTS, notices)
        self._clock = CallClock()
        self._dialogue = Dialogue(responder, settings, self._clock, self._outputs)
        self._unframed: Samples = np.zeros(0, np.float32)
        self._samples = 0
        self._speech: float | None = None  # the latest probability that came with the audio; None: detect it here
        self._frame_time_s, self._late_frames = 0.0, 0
        self._input_id: str | None = None
        self._open = True
        self._stop_timer: asyncio.TimerHandle | None = None

    async def send(self, item: Input) -> None:
        match item if self._open else None:
            case engine.Audio() as audio:
                self._watch_for_stop(False)
                await self._add_audio(audio)
                self._watch_for_stop(self._open and self._dialogue.in_turn)
            case engine.Text() | engine.Note() as written:
                await self._add_written(written)
            case engine.Place() | engine.Remove() | engine.StartOfTurn() as edit:
                self._dialogue.edit(edit)
            case engine.Instruct() as instruct:
                try:
                    await self._responder.instruct(instruct)
                    if self._open:
                        self._dialogue.on_new_prompt()
                except BadInputError as error:
                    await self._outputs.put(Notice("bad_prompt", f"{error} The call keeps the one that it had."))
            case engine.Respond() as request:
                await self._outputs.wait_for_room()
                if self._open:
                    self._dialogue.respond(request)
            case engine.TurnRules() as rules:
                self._dialogue.set_rules(rules)
            case engine.EndOfTurn():
                if rest := len(self._unframed):
                    self._dialogue.heard_s += rest / INPUT_RATE
                    self._add_frame(np.pad(self._unframed, (0, FRAME_SAMPLES - rest)), self._speech)
                    self._unframed = self._unframed[:0]
                self._end_turn()
                self._dialogue.commit()
                await self._responder.wait_for_backlog()
            case engine.EndOfSpeech():
                self._end_turn()
            case engine.AskWords(number):
                self._dialogue.tell_words(number)
            case engine.Interrupt(reply, played_s):
                self._dialogue.interrupt(reply, played_s)
            case engine.Truncate(reply, played_s):
                await self._outputs.wait_for_room()
                self._dialogue.truncate(reply, played_s)
            case engine.Backchannel():
                self._dialogue.discard_turn()
            case engine.AudioStalled():
                self._watch_for_stop(self._stop_timer is not None)
                self._late_frames = _LATE_FRAMES
            case engine.Hold(held):
                self._clock.hold(held)
                self._watch_for_stop(not held and self._dialogue.in_turn)
                self._late_frames = _LATE_FRAMES
            case engine.Frames() as frames:
                if notice := await self._responder.add_images(frames):
                    await self._outputs.put(notice)
            case engine.EndOfInput():
                self._watch_for_stop(False)
                self._clock.hold(False)
                self._speech = self._silence
                padding = np.zeros(-self._samples % INPUT_RATE, np.float32)
                await self._add_audio(engine.Audio(padding, speech=None if self._speech is None else ()))
                while self._open and self._dialogue.active:
                    await self._pace_frame(np.zeros(FRAME_SAMPLES, np.float32), self._silence)
                self._outputs.end()

    def outputs(self) -> AsyncIterator[Output]:
        return aiter(self._outputs)

    async def close(self) -> None:
        if self._open:
            self._open = False
            self._watch_for_stop(False)
            self._outputs.close()
            self._on_close(self)
            await self._dialogue.close()

    @property
    def _silence(self) -> float | None:
        """The speech probability of silence that is inserted here."""
        return None if self._speech is None else 0.0

    def _watch_for_stop(self, waiting: bool) -> None:
        if self._stop_timer:
            self._stop_timer.cancel()
        self._stop_timer = asyncio.get_running_loop().call_later(_STOPPED_S, self._end_turn) if waiting else None

    def _end_turn(self) -> None:
        while self._dialogue.in_turn:
            self._add_frame(np.zeros(FRAME_SAMPLES, np.float32), self._silence)

    def _add_frame(self, frame: Samples, probability: float | None) -> None:
        self._dialogue.add_frame(frame, self._activity(frame) if probability is None else probability)

    async def _add_audio(self, audio: engine.Audio) -> None:
        """After `EndOfTurn` has padded a frame, our frames no longer line up with those of `audio.speech`.

        So each frame takes the probability of the latest such frame that ends no later than it does.
        """
        samples, first_frame = audio.samples, self._samples // FRAME_SAMPLES
        speech = (None,) if audio.speech is None else (self._speech or 0.0, *audio.speech)
        self._speech = speech[-1]
        while len(samples) and self._open:
            started_at = time.perf_counter()
            taken, samples = np.split(samples, [INPUT_RATE - self._samples % INPUT_RATE])
            start_frame = (self._samples - len(self._unframed)) // FRAME_SAMPLES
            self._samples += len(taken)
            self._input_id = audio.input_id or self._input_id
            frames, self._unframed = whole_frames(self._unframed, taken)
            for index, frame in enumerate(frames, start_frame - first_frame + 1):
                await self._pace_frame(frame, speech[min(index, len(speech) - 1)])
            if self._samples % INPUT_RATE == 0:
                await self._responder.wait_for_backlog()
                await self._send_unit(1000 * (time.perf_counter() - started_at))

    async def _pace_frame(self, frame: Samples, probability: float | None) -> None:
        """Audio that is ahead of the clock waits while a reply is generated, and otherwise advances the clock."""
        clock, dialogue = self._clock, self._dialogue
        self._frame_time_s = max(self._frame_time_s + _FRAME_S, clock.now() - _LATE_S)
        if self._late_frames:
            self._late_frames -= not clock.held  # what a client kept during a hold is late, however much it is
            self._frame_time_s = min(self._frame_time_s, clock.now())
        if (early_s := self._frame_time_s - clock.now()) > 0:
            if dialogue.generating and not dialogue.generating.done():
                await asyncio.wait([dialogue.generating], timeout=early_s)
            clock.skip_to(self._frame_time_s)
        await asyncio.sleep(0)  # lets the reply's tasks and other calls run
        if self._open:
            dialogue.heard_s += _FRAME_S
            self._add_frame(frame, probability)

    async def _send_unit(self, total_ms: float) -> None:
        await self._outputs.wait_for_room()  # first, so that the result is current when it is queued
        self._outputs.put_now(
            UnitResult(
                index=self._samples // INPUT_RATE - 1,
                listening=not self._dialogue.speaking,
                reply=self._dialogue.reply_id,
                timings_ms={"total": total_ms},
                context_tokens=self._responder.context_tokens,
                input_id=self._input_id,
                heard_s=self._samples / INPUT_RATE,
            )
        )
        self._input_id = None

    async def _add_written(self, written: engine.Text | engine.Note) -> None:
        await self._outputs.wait_for_room()
        await self._responder.wait_for_backlog()
        try:
            if isinstance(written, engine.Note):
                note, notice = await self._responder.checked(written)
                if notice:
                    self._outputs.put_now(notice)
                if self._open:
                    self._dialogue.add_note(note)
            elif written.text.strip():
                text, _ = await self._responder.checked(replace(written, text=written.text.strip()))
                if self._open:
                    self._dialogue.add_text(text)
            else:
                raise BadInputError("The text is empty.")
        except BadInputError as error:
            self._outputs.put_now(Notice("bad_text", str(error), written.item))
