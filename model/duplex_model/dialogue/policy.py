"""Whose turn it is: when a reply is started, thrown away, spoken and cut off."""

import asyncio
import time
from collections import deque
from collections.abc import Coroutine
from typing import Any

from duplex_model.channel import Channel
from duplex_model.dialogue.reply import CallClock, Reply
from duplex_model.dialogue.responder import DialogueSettings, Responder
from duplex_model.engine import (
    Calls,
    Heard,
    Instruct,
    NoReply,
    Note,
    Notice,
    Output,
    ReplyChunk,
    Respond,
    Samples,
    Transcript,
    TurnRules,
    Usage,
)
from duplex_model.errors import BadInputError, EngineFaultError
from duplex_model.speech.turns import MARGIN_FRAMES, Cue, TurnDetector

_WAITING_NOTES = 64


class Dialogue:
    """A reply starts at a pause and is held until the turn is over. Until it is audible, more speech undoes it.

    Speech over a reply is the next turn, and waits. Whether it interrupts or is an aside, the conversation is told.
    """

    def __init__(
        self,
        responder: Responder,
        settings: DialogueSettings,
        clock: CallClock,
        outputs: Channel[Output],
    ) -> None:
        self._responder, self._settings, self._clock = responder, settings, clock
        self._outputs = outputs
        self._detector = TurnDetector(settings.end_of_turn_ms)
        self._margin: deque[Samples] = deque(maxlen=MARGIN_FRAMES)
        self._talking = False
        self._turn_over = asyncio.Event()
        self._rules = TurnRules()
        self._asked: Respond | None = None  # for the next reply
        self._wanted = asyncio.Event()  # the rules or a request let that reply be spoken
        self._wanted.set()
        self._drafted_with = ""  # the instructions
        self._notes: list[Note] = []  # that wait for the end of the reply
        self._turns = 0
        self._transcript: Transcript | None = None
        self._spoken_until_s = 0.0
        self._turn_spoken = self._turn_typed = False
        self._reply: Reply | None = None
        self._replies = 0
        self._unreported = Usage()  # of replies that were interrupted before their first chunk
        self._latest: Reply | None = None  # of which anything was sent
        self._tasks: list[asyncio.Task[None]] = []
        self._ending: list[asyncio.Task[None]] = []  # cancelled, but perhaps still at the model
        self.composing: asyncio.Task[None] | None = None
        self.speaking = False
        self.heard_s = 0.0
        self._rest()

    @property
    def in_turn(self) -> bool:
        return self._detector.in_turn

    @property
    def active(self) -> bool:
        return self._detector.in_turn or self.speaking or (self._reply is not None and self._wanted.is_set())

    @property
    def reply_id(self) -> int | None:
        """The reply under way, once any of it has been sent."""
        return self._replies if self.speaking and self._reply is self._latest else None

    def hear(self, frame: Samples, probability: float) -> None:
        (self._responder.add_sound if self._talking else self._margin.append)(frame)
        cue = self._detector.step(probability)
        if cue is Cue.SPEECH:
            self._talking = self._turn_spoken = True
            self._responder.resume()
            while self._margin:
                self._responder.add_sound(self._margin.popleft())
            self._go_on()
        elif cue is Cue.PAUSE:
            self._talking, self._spoken_until_s = False, self.heard_s
            if self._settings.speculate and self._rules.detects:
                self._start()
        elif cue is Cue.END and (self._rules.detects or self._asked):
            self._end_turn()

    def commit(self) -> None:
        """The caller says that their turn is over, and the detector has heard its end."""
        if self._turn_spoken:
            self._end_turn()

    def read(self, text: str) -> None:
        """Raises `BadInputError`."""
        self._responder.add_text(text)
        self._turn_typed = True
        self._go_on()
        self._end_turn()

    def note(self, note: Note) -> None:
        if self.speaking and len(self._notes) < _WAITING_NOTES:
            self._notes.append(note)
            return
        try:
            if self.speaking:
                raise BadInputError(f"More texts than the limit of {_WAITING_NOTES} came during one reply.")
            notice = self._responder.note(note)
            self._draft_again()
        except BadInputError as error:
            notice = Notice("bad_text", str(error))
        if notice:
            self._outputs.put_now(notice)

    def instruct(self, instruct: Instruct) -> None:
        """Raises `BadInputError`."""
        self._responder.instruct(instruct)
        self._draft_again()

    def respond(self, request: Respond) -> None:
        """A caller who is speaking is heard out first."""
        if self._asked or (self.speaking and not self._notes):
            self._outputs.put_now(NoReply(request.number))
            return
        self._ask(request)
        if not (self._reply and self._reply.said) or request.instructions != self._drafted_with:
            self._draft_again()
        self._end_turn()

    def follow(self, rules: TurnRules) -> None:
        self._rules = rules
        self._detector.end_ms = rules.end_ms or self._detector.end_ms
        self._ask(self._asked)

    def interrupt(self, number: int | None, played_s: float | None) -> None:
        """The latest reply may have been sent whole and still be playing, so its memory is mended in either case."""
        latest = self._latest if number in (None, self._replies) else None
        if number is None and (self._asked or not self._rules.answers):  # the request is withdrawn; the words stay
            self._ask(None)
            if self._rules.answers or not self._turn_spoken:
                self._go_on()
            if not self.speaking:
                return
        if self._reply and (self._reply is latest or (number is None and (self.speaking or self._turn_over.is_set()))):
            if not self.speaking:
                self._close_turn()
            self._finish(cut_off=True, played_s=played_s)
        elif latest and played_s is not None:
            self._responder.amend(latest, latest.heard(played_s))
        if latest and number and played_s is not None:
            self._outputs.put_now(Heard(number, latest.heard(played_s), played_s))

    def pass_over(self) -> None:
        """Forgets the caller's turn, and any reply to it that is not yet audible. Typed text is never an aside."""
        if not self._turn_typed and (self._turn_spoken or not self._asked):
            self._close_turn()
            self._go_on()
            if self._asked:
                self._end_turn()

    async def close(self) -> None:
        await asyncio.gather(*self._cancel(), *self._ending, return_exceptions=True)
        await self._responder.close()

    def _go_on(self) -> None:
        """The caller's turn is not over after all."""
        self._turn_over.clear()
        if self._reply and not self.speaking:
            self._rest()

    def _end_turn(self) -> None:
        if not self._detector.in_turn:
            self._turn_over.set()
            self._start()

    def _ask(self, request: Respond | None) -> None:
        self._asked = request
        (self._wanted.set if request or self._rules.answers else self._wanted.clear)()

    def _draft_again(self) -> None:
        """What a draft was made from has changed."""
        if not self.speaking:
            self._rest()
            if self._turn_over.is_set():
                self._start()

    def _start(self) -> None:
        if self._reply is None:
            self._cancel()
            self._drafted_with = self._asked.instructions if self._asked else ""
            reply = self._reply = self._responder.draft(self._asked)
            self.composing = self._spawn(reply.compose())
            self._spawn(self._deliver(reply))

    async def _deliver(self, reply: Reply) -> None:
        await self._turn_over.wait()
        turn_over_at = time.perf_counter()
        await reply.recognised.wait()
        transcript = Transcript(reply.said, self._turns + 1, self._spoken_until_s)
        if reply.said and self._turn_spoken and transcript != self._transcript:
            await self._outputs.put(transcript)
            self._transcript = transcript
        await reply.begun.wait()
        await self._clock.sleep_until(0)  # while the call is held, the caller may still add to their turn
        await self._wanted.wait()
        reply.timings_ms["after_turn"] = 1000 * (time.perf_counter() - turn_over_at)
        asked = self._asked
        reply.answers = asked.number if asked else 0
        self._ask(None)
        self._close_turn(reply)
        self._turns += bool(reply.said)
        self.speaking = reply.clauses > 0
        await reply.play(self._clock, self._send)
        self._tell_calls(reply)
        if reply.notice:
            self._outputs.put_now(reply.notice)
        if asked and not self.speaking:
            self._outputs.put_now(NoReply(asked.number))
        self._finish(cut_off=False)

    def _tell_calls(self, reply: Reply) -> None:
        if reply.calls and not reply.called:
            reply.called = reply.calls
            self._outputs.put_now(Calls(reply.calls))

    async def _send(self, text: str, audio: Samples | None) -> None:
        await self._outputs.wait_for_room()
        reply = self._reply
        assert reply
        if self._latest is not reply:
            self._replies, self._latest = self._replies + 1, reply
        self._outputs.put_now(
            ReplyChunk(
                self._replies, text, audio, answers=reply.answers, timings_ms=reply.timings_ms, heard_s=self.heard_s
            )
        )
        self._tell_calls(reply)  # the application can work while "let me look" is spoken

    def _finish(self, *, cut_off: bool, played_s: float | None = None) -> None:
        assert self._reply
        if self.speaking:
            self._unreported += self._responder.remember(self._reply, self._reply.heard(played_s), cut_off=cut_off)
            if self.reply_id:
                usage, self._unreported = self._unreported, Usage()
                self._outputs.put_now(
                    ReplyChunk(
                        self.reply_id,
                        last=True,
                        interrupted=cut_off,
                        usage=usage,
                        context_tokens=self._responder.context_tokens,
                        heard_s=self.heard_s,
                    )
                )
        elif self._reply.called:
            self._responder.remember(self._reply, "", cut_off=False)
        self.speaking = False
        notes, self._notes = self._notes, []
        for note in notes:
            self.note(note)
        self._draft_again()  # the caller's next turn may have been waiting

    def _close_turn(self, answered_by: Reply | None = None) -> None:
        self._responder.end_turn(answered_by)
        self._turn_over.clear()
        self._turn_spoken = self._turn_typed = False

    def _rest(self) -> None:
        """Drops the reply, and lets the model catch up."""
        self._cancel()
        self._spawn(self._responder.rest())

    def _cancel(self) -> list[asyncio.Task[None]]:
        tasks, self._tasks, self._reply, self.composing = self._tasks, [], None, None
        for task in tasks:
            task.cancel()
        self._ending = [task for task in (*self._ending, *tasks) if not task.done()]
        return tasks

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.append(task := asyncio.create_task(work))
        task.add_done_callback(self._report_failure)
        return task

    def _report_failure(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self._cancel()
            self.speaking = False
            self._outputs.end(EngineFaultError.caused_by(error))
