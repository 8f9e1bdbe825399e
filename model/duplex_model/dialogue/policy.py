"""The turn-taking policy: when a reply is drafted, discarded, spoken and interrupted."""

import asyncio
import time
from collections import deque
from collections.abc import Coroutine
from typing import Any

from duplex_model import engine
from duplex_model.channel import Channel
from duplex_model.dialogue.reply import CallClock, Reply
from duplex_model.dialogue.responder import DialogueSettings, Responder
from duplex_model.engine import Calls, Heard, NoReply, Notice, Output, ReplyChunk, Samples, Transcript, Usage
from duplex_model.errors import BadInputError, EngineFaultError
from duplex_model.speech.turns import MARGIN_FRAMES, Cue, SilenceTimeout, TurnDetector

_WAITING_NOTES = 64


class Dialogue:
    """Drafts a reply at each pause, and sends it once the turn is over. Until then, more speech discards it.

    Speech during a reply is queued as the next turn. The server decides if it is an interruption or a backchannel.
    """

    def __init__(
        self, responder: Responder, settings: DialogueSettings, clock: CallClock, outputs: Channel[Output]
    ) -> None:
        self._responder, self._settings, self._clock = responder, settings, clock
        self._outputs = outputs
        self._detector = TurnDetector(SilenceTimeout(settings.end_of_turn_ms))
        self._margin: deque[Samples] = deque(maxlen=MARGIN_FRAMES)
        self._talking = False
        self._turn_over = asyncio.Event()
        self._rules = engine.TurnRules()
        self._request: engine.Respond | None = None  # for the next reply
        self._may_speak = asyncio.Event()  # the rules or a request allow that reply to be spoken
        self._may_speak.set()
        self._drafted_with = ""  # the instructions
        self._notes: list[engine.Note] = []  # queued until the reply ends
        self._turns = 0
        self._transcript: Transcript | None = None
        self._spoken_until_s = 0.0
        self._turn_spoken = self._turn_typed = False
        self._reply: Reply | None = None
        self._replies = 0
        self._unreported = Usage()  # of replies that were interrupted before their first chunk
        self._latest: Reply | None = None  # the latest reply of which a chunk was sent
        self._tasks: list[asyncio.Task[None]] = []
        self._unfinished: set[asyncio.Task[None]] = set()  # also those that were cancelled and have yet to stop
        self.generating: asyncio.Task[None] | None = None
        self.speaking = False
        self.heard_s = 0.0
        self._drop_reply()

    @property
    def in_turn(self) -> bool:
        return self._detector.in_turn

    @property
    def active(self) -> bool:
        return self._detector.in_turn or self.speaking or (self._reply is not None and self._may_speak.is_set())

    @property
    def reply_id(self) -> int | None:
        """The reply under way, once any of it has been sent."""
        return self._replies if self.speaking and self._reply is self._latest else None

    def add_frame(self, frame: Samples, probability: float) -> None:
        (self._responder.add_audio if self._talking else self._margin.append)(frame)
        cue = self._detector.step(probability)
        if cue is Cue.SPEECH:
            self._talking = self._turn_spoken = True
            self._responder.speech_started()
            while self._margin:
                self._responder.add_audio(self._margin.popleft())
            self._reopen_turn()
        elif cue is Cue.PAUSE:
            self._talking, self._spoken_until_s = False, self.heard_s
            if self._settings.speculate and self._rules.detects:
                self._start()
        elif cue is Cue.END and (self._rules.detects or self._request):
            self._end_turn()

    def commit(self) -> None:
        """Ends the turn at the caller's request. The detector must already have seen its end."""
        if self._turn_spoken:
            self._end_turn()

    def add_text(self, text: str) -> None:
        """Raises `BadInputError`."""
        self._responder.add_text(text)
        self._turn_typed = True
        self._reopen_turn()
        self._end_turn()

    def add_note(self, note: engine.Note) -> None:
        if self.speaking and len(self._notes) < _WAITING_NOTES:
            self._notes.append(note)
            return
        try:
            if self.speaking:
                raise BadInputError(f"More texts than the limit of {_WAITING_NOTES} came during one reply.")
            notice = self._responder.add_note(note)
            self._redraft()
        except BadInputError as error:
            notice = Notice("bad_text", str(error))
        if notice:
            self._outputs.put_now(notice)

    def instruct(self, instruct: engine.Instruct) -> None:
        """Raises `BadInputError`."""
        self._responder.instruct(instruct)
        self._redraft()

    def respond(self, request: engine.Respond) -> None:
        """If the caller is speaking, the reply waits for the end of their turn."""
        if self._request or (self.speaking and not self._notes):
            self._outputs.put_now(NoReply(request.number))
            return
        self._set_request(request)
        if not (self._reply and self._reply.transcript) or request.instructions != self._drafted_with:
            self._redraft()
        self._end_turn()

    def set_rules(self, rules: engine.TurnRules) -> None:
        self._rules = rules
        if rules.end_ms:
            self._detector.end_of_turn = SilenceTimeout(rules.end_ms)
        self._set_request(self._request)

    def interrupt(self, number: int | None, played_s: float | None) -> None:
        """A reply that was sent in full may still be playing, so it is truncated in the context too."""
        latest = self._latest if number in (None, self._replies) else None
        if number is None and (self._request or not self._rules.answers):  # cancels the request, and keeps the turn
            self._set_request(None)
            if self._rules.answers or not self._turn_spoken:
                self._reopen_turn()
            if not self.speaking:
                return
        if self._reply and (self._reply is latest or (number is None and (self.speaking or self._turn_over.is_set()))):
            if not self.speaking:
                self._close_turn()
            self._finish(cut_off=True, played_s=played_s)
        elif latest and played_s is not None:
            self._responder.truncate_reply(latest, latest.heard(played_s))
        if latest and number and played_s is not None:
            self._outputs.put_now(Heard(number, latest.heard(played_s), played_s))

    def discard_turn(self) -> None:
        """Discards the caller's turn and any draft reply to it. Typed text is never a backchannel."""
        if not self._turn_typed and (self._turn_spoken or not self._request):
            self._close_turn()
            self._reopen_turn()
            if self._request:
                self._end_turn()

    async def close(self) -> None:
        self._cancel()
        await asyncio.gather(*self._unfinished, return_exceptions=True)
        await self._responder.close()

    def _reopen_turn(self) -> None:
        """The caller's turn continues, so the draft is discarded."""
        self._turn_over.clear()
        if self._reply and not self.speaking:
            self._drop_reply()

    def _end_turn(self) -> None:
        if not self._detector.in_turn:
            self._turn_over.set()
            self._start()

    def _set_request(self, request: engine.Respond | None) -> None:
        self._request = request
        (self._may_speak.set if request or self._rules.answers else self._may_speak.clear)()

    def _redraft(self) -> None:
        """Starts over, because the draft's input has changed."""
        if not self.speaking:
            self._drop_reply()
            if self._turn_over.is_set():
                self._start()

    def _start(self) -> None:
        if self._reply is None:
            self._cancel()
            self._drafted_with = self._request.instructions if self._request else ""
            reply = self._reply = self._responder.draft(self._request)
            self.generating = self._spawn(reply.generate())
            self._spawn(self._deliver(reply))

    async def _deliver(self, reply: Reply) -> None:
        await self._turn_over.wait()
        turn_over_at = time.perf_counter()
        await reply.recognised.wait()
        transcript = Transcript(reply.transcript, self._turns + 1, self._spoken_until_s)
        if reply.transcript and self._turn_spoken and transcript != self._transcript:
            await self._outputs.put(transcript)
            self._transcript = transcript
        await reply.begun.wait()
        await self._clock.sleep_until(0)  # while the call is held, the caller may still add to their turn
        await self._may_speak.wait()
        reply.timings_ms["after_turn"] = 1000 * (time.perf_counter() - turn_over_at)
        asked = self._request
        reply.answers = asked.number if asked else 0
        self._set_request(None)
        self._close_turn(reply)
        self._turns += bool(reply.transcript)
        self.speaking = reply.clauses > 0
        await reply.play(self._clock, self._send)
        self._send_calls(reply)
        if reply.notice:
            self._outputs.put_now(reply.notice)
        if asked and not self.speaking:
            self._outputs.put_now(NoReply(asked.number))
        self._finish(cut_off=False)

    def _send_calls(self, reply: Reply) -> None:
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
        self._send_calls(reply)  # the application can work while "let me look" is spoken

    def _finish(self, *, cut_off: bool, played_s: float | None = None) -> None:
        assert self._reply
        if self.speaking:
            self._unreported += self._responder.commit_reply(self._reply, self._reply.heard(played_s), cut_off=cut_off)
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
            self._responder.commit_reply(self._reply, "", cut_off=False)
        self.speaking = False
        notes, self._notes = self._notes, []
        for note in notes:
            self.add_note(note)
        self._redraft()  # the caller's next turn may have been waiting

    def _close_turn(self, answered_by: Reply | None = None) -> None:
        self._responder.end_turn(answered_by)
        self._turn_over.clear()
        self._turn_spoken = self._turn_typed = False

    def _drop_reply(self) -> None:
        """Cancels the reply, and lets the model use the idle time."""
        self._cancel()
        self._spawn(self._responder.run_idle())

    def _cancel(self) -> None:
        tasks, self._tasks, self._reply, self.generating = self._tasks, [], None, None
        for task in tasks:
            task.cancel()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.append(task := asyncio.create_task(work))
        self._unfinished.add(task)
        task.add_done_callback(self._on_done)
        return task

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._unfinished.remove(task)  # a cancelled task keeps a traceback, which refers back to self
        if not task.cancelled() and (error := task.exception()):
            self._cancel()
            self.speaking = False
            self._outputs.end(EngineFaultError.caused_by(error))
