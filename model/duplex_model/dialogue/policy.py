"""The turn-taking policy: when a reply is drafted, discarded, spoken and interrupted."""

import asyncio
import time
from collections import deque
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

from duplex_model import engine
from duplex_model.channel import Channel
from duplex_model.dialogue.reply import CallClock, Reply, SentText
from duplex_model.dialogue.responder import DialogueSettings, Responder
from duplex_model.engine import Calls, Heard, NoReply, Output, Recognised, ReplyChunk, Samples, Transcript, Usage, Words
from duplex_model.errors import EngineFaultError
from duplex_model.history import MOST_ITEMS, Item
from duplex_model.speech.turns import MARGIN_FRAMES, Cue, SilenceTimeout, TurnDetector

_REPEATED_REQUEST_S = 2.0  # after a reply, in which a client sends a request that it had held back
_KEPT_REPLIES = MOST_ITEMS // 2  # that can still be truncated


class Dialogue:
    """Drafts a reply at each pause, and sends it once the turn is over. Until then, more speech discards it.

    Speech during a reply is queued as the next turn. The server decides if it is an interruption or a backchannel.
    A turn is closed once the caller commits it or its transcript is due. Its words then stay, in their own item.
    """

    def __init__(
        self, responder: Responder, settings: DialogueSettings, clock: CallClock, outputs: Channel[Output]
    ) -> None:
        self._responder, self._settings, self._clock = responder, settings, clock
        self._outputs = outputs
        self._detector = TurnDetector(SilenceTimeout())
        self._margin: deque[Samples] = deque(maxlen=MARGIN_FRAMES)
        self._talking = False
        self._turn_over = asyncio.Event()
        self._rules = engine.TurnRules()
        self._request: engine.Respond | None = None  # for the next reply
        self._may_speak = asyncio.Event()  # the rules or a request allow that reply to be spoken
        self._may_speak.set()
        self._drafted_for = engine.Respond()  # without its number
        self._turn_spoken = False  # there is speech that no closed turn has
        self._turn_item = ""
        self._turn_began_s = self._spoken_until_s = 0.0
        self._closed_turns = self._transcripts = 0
        self._announcing: asyncio.Task[None] | None = None  # the latest closed turn's transcript, while it is due
        self._telling: asyncio.Task[None] | None = None  # the open turn's words
        self._unanswered = False  # a closed turn or a text is waiting for a reply
        self._has_news = False  # something has been added since the latest reply began
        self._unasked_results = 0  # the latest tool results, less the requests for a reply since
        self._reply: Reply | None = None
        self._replies, self._finished_at_s = 0, 0.0
        self._sent: dict[int, SentText] = {}
        self._unreported = Usage()  # of replies that were interrupted before their first chunk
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
        due = self._reply is not None and self._may_speak.is_set()
        return self._detector.in_turn or self.speaking or due or self._announcing is not None

    @property
    def reply_id(self) -> int | None:
        """The reply under way, once any of it has been sent."""
        return self._replies if self._reply and self._reply.sent is self._sent.get(self._replies) else None

    @property
    def _open_item(self) -> str:
        return self._turn_item or f"speech-{self._closed_turns + 1}"

    def add_frame(self, frame: Samples, probability: float) -> None:
        (self._responder.add_audio if self._talking else self._margin.append)(frame)
        was_fading, cue = self._detector.silence_ms > 0, self._detector.step(probability)
        if self._talking and cue is None and (fades := self._detector.silence_ms > 0) != was_fading:
            drafts = self._settings.speculate and self._rules.detects and not self.speaking
            self._responder.speech_fades(fades and drafts)
        if cue is Cue.SPEECH:
            self._turn_began_s = self._turn_began_s if self._turn_spoken else self.heard_s
            self._talking = self._turn_spoken = True
            self._stop_telling()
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
            self._close_turn()
            self._redraft_if_stale()
            self._end_turn()
        self._turn_item = ""

    def tell_words(self, number: int) -> None:
        async def tell() -> None:
            self._outputs.put_now(Words(number, await self._responder.open_words()))

        self._stop_telling()
        if self._talking:
            self._outputs.put_now(Words(number, Recognised()))
        else:
            self._telling = self._watch(tell())

    def add_text(self, text: engine.Text) -> None:
        """Raises `BadInputError`."""
        if not self._talking:  # what the caller says next comes after the text
            self._close_turn()
        self._responder.add_text(text, self.heard_s)
        self._unanswered, self._has_news, self._unasked_results = True, True, 0
        self._reopen_turn()
        self._end_turn()

    def add_note(self, note: engine.Note) -> None:
        """Raises `BadInputError`."""
        self._responder.add_note(note, self.heard_s)
        self._unasked_results = self._unasked_results + 1 if note.role == "tool" else 0
        self._has_news = True
        self._redraft()

    def edit(self, edit: engine.Edit) -> None:
        if isinstance(edit, engine.StartOfTurn):
            self._turn_item = edit.item
            return
        if isinstance(edit, engine.Remove) and not edit.forgotten:
            self._unasked_results = 0
            self._turn_item = "" if edit.item == self._turn_item else self._turn_item
        self._responder.edit(edit, self.heard_s)
        self._redraft_if_stale()

    def on_new_prompt(self) -> None:
        self._redraft()

    def respond(self, request: engine.Respond) -> None:
        """If the caller is speaking, the reply waits for the end of their turn."""
        wishes = replace(request, number=0)
        # Some clients ask for a reply for each of several results, which one reply has answered together.
        is_recent = self.speaking or self._clock.now() < self._finished_at_s + _REPEATED_REQUEST_S
        answered = self._unasked_results > 0 and is_recent and not (self._has_news or request.instructions)
        self._unasked_results = max(0, self._unasked_results - 1)
        if self._request or answered or (self.speaking and not self._has_news):
            self._outputs.put_now(NoReply(request.number))
            return
        self._set_request(request)
        if not (self._reply and self._reply.question) or self._reply.failure or wishes != self._drafted_for:
            self._redraft()
        self._end_turn()

    def set_rules(self, rules: engine.TurnRules) -> None:
        resumes, self._rules = rules.detects and not self._rules.detects, rules
        if rules.end_ms:
            self._detector.end_of_turn = SilenceTimeout(rules.end_ms)
        self._set_request(self._request)
        if resumes and self._turn_spoken:  # the silence that ends it may have passed
            self._end_turn()

    def interrupt(self, number: int | None, played_s: float | None) -> None:
        """A reply that was sent in full may still be playing, so it is truncated in the context too."""
        if number is None and (self._request or not self._rules.answers):  # cancels the request, and keeps the turn
            self._set_request(None)
            self._unasked_results = 0
            if self._rules.answers or not self._turn_spoken:
                if self._turn_over.is_set() and not self.speaking:
                    self._close_turn()
                self._reopen_turn()
            if not self.speaking:
                return
        if self.speaking and number in (None, self.reply_id):
            self._finish(cut_off=True, played_s=played_s)
        elif number is None and self._reply and self._turn_over.is_set():
            self._close_turn()
            self._settle(None)
            self._drop_reply()
        elif played_s is not None:
            self.truncate(number or self._replies, played_s)

    def truncate(self, number: int, played_s: float) -> None:
        if sent := self._sent.get(number):
            self._responder.truncate_reply(number, heard := sent.heard(played_s))
            self._outputs.put_now(Heard(number, heard, played_s))
            self._redraft_if_stale()

    def discard_turn(self) -> None:
        """Discards the speech that no closed turn has, and any draft reply to it."""
        self._turn_item = ""
        if self._turn_spoken:
            self._responder.discard_audio()
            if self._talking:  # what follows is a new turn, if it is speech at all
                self._detector.end_turn()
            self._talking = self._turn_spoken = False
            self._reopen_turn()
            if self._request or self._unanswered:
                self._end_turn()

    async def close(self) -> None:
        self._cancel()
        for task in self._unfinished:
            task.cancel()
        self._announcing = self._telling = None
        await asyncio.gather(*self._unfinished, return_exceptions=True)
        await self._responder.close()

    def _stop_telling(self) -> None:
        telling, self._telling = self._telling, None
        if telling:
            telling.cancel()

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

    def _redraft_if_stale(self) -> None:
        if self._reply and self._responder.draft_is_stale:
            self._redraft()

    def _start(self) -> None:
        if self._reply is None:
            self._cancel()
            self._drafted_for = replace(self._request or engine.Respond(), number=0)
            reply = self._reply = self._responder.draft(self._request, Item(self._open_item, at_s=self._turn_began_s))
            self.generating = self._spawn(reply.generate())
            self._spawn(self._deliver(reply))

    def _close_turn(self) -> None:
        if not self._turn_spoken:
            return
        item, self._turn_item, self._closed_turns = self._open_item, "", self._closed_turns + 1
        self._turn_spoken, self._unanswered, self._has_news, self._unasked_results = False, True, True, 0
        if words := self._responder.close_turn(item, self._turn_began_s):
            turn = Transcript("", 0, self._spoken_until_s, item=item, began_s=self._turn_began_s)
            self._announcing = self._watch(self._announce(words, turn, self._announcing))

    async def _announce(
        self, words: "asyncio.Future[str]", turn: Transcript, earlier: "asyncio.Task[None] | None"
    ) -> None:
        if earlier:
            await asyncio.wait([earlier])
        await asyncio.wait([words])
        if not words.cancelled() and words.result():
            self._transcripts += 1
            await self._outputs.put(replace(turn, text=words.result(), turn=self._transcripts))
        if self._announcing is asyncio.current_task():
            self._announcing = None

    async def _deliver(self, reply: Reply) -> None:
        await self._turn_over.wait()
        turn_over_at = time.perf_counter()
        await reply.recognised.wait()
        self._close_turn()
        if self._announcing:
            await asyncio.wait([self._announcing])
        await reply.begun.wait()
        await self._clock.sleep_until(0)  # while the call is held, the caller may still add to their turn
        await self._may_speak.wait()
        reply.timings_ms["after_turn"] = 1000 * (time.perf_counter() - turn_over_at)
        asked = self._request
        reply.answers = asked.number if asked else 0
        self._set_request(None)
        self._settle(reply)
        self.speaking = reply.clauses > 0
        self._send_notices(reply)
        await reply.play(self._clock, self._send)
        self._send_calls(reply)
        if reply.failure:
            self._outputs.put_now(reply.failure)
            self._unasked_results = 0
        if asked and not self.speaking:
            self._outputs.put_now(NoReply(asked.number))
        self._finish(cut_off=False)

    def _settle(self, answered_by: Reply | None) -> None:
        """The turns so far get this reply, or none."""
        self._responder.end_turn(answered_by)
        self._turn_over.clear()
        self._unanswered = self._has_news = False
        if not (answered_by and (answered_by.clauses or answered_by.calls)):
            self._unasked_results = 0

    def _send_notices(self, reply: Reply) -> None:
        while reply.notices:
            self._outputs.put_now(reply.notices.pop(0))

    def _send_calls(self, reply: Reply) -> None:
        if reply.calls and not reply.called:
            reply.called = reply.calls
            self._responder.add_calls(reply.calls, self.heard_s)
            self._outputs.put_now(Calls(reply.calls, self.heard_s))

    async def _send(self, text: str, audio: Samples | None) -> None:
        await self._outputs.wait_for_room()
        reply = self._reply
        assert reply
        if not self.reply_id:
            self._replies += 1
            self._sent[self._replies] = reply.sent
            self._sent.pop(self._replies - _KEPT_REPLIES, None)
            self._responder.start_reply(self._replies, self.heard_s)
        self._outputs.put_now(
            ReplyChunk(
                self._replies, text, audio, answers=reply.answers, timings_ms=reply.timings_ms, heard_s=self.heard_s
            )
        )
        self._send_calls(reply)  # the application can work while "let me look" is spoken

    def _finish(self, *, cut_off: bool, played_s: float | None = None) -> None:
        reply, number = self._reply, self.reply_id
        assert reply
        if self.speaking:
            heard = reply.sent.heard(played_s)
            self._unreported += self._responder.commit_reply(reply, heard, cut_off=cut_off)
            if number:
                usage, self._unreported = self._unreported, Usage()
                self._outputs.put_now(
                    ReplyChunk(
                        number,
                        last=True,
                        interrupted=cut_off,
                        at_limit=reply.at_limit and not cut_off,
                        usage=usage,
                        context_tokens=self._responder.context_tokens,
                        heard_s=self.heard_s,
                    )
                )
            if number and cut_off:
                self._outputs.put_now(Heard(number, heard, reply.sent.seconds if played_s is None else played_s))
            self._send_notices(reply)
        self.speaking, self._finished_at_s = False, self._clock.now()
        self._redraft()  # the caller's next turn may have been waiting

    def _drop_reply(self) -> None:
        """Cancels the reply, and lets the model use the idle time."""
        self._cancel()
        self._spawn(self._responder.run_idle())

    def _cancel(self) -> None:
        tasks, self._tasks, self._reply, self.generating = self._tasks, [], None, None
        for task in tasks:
            task.cancel()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs `work` until the reply is dropped."""
        self._tasks.append(task := self._watch(work))
        return task

    def _watch(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs `work`, whose failure ends the call."""
        self._unfinished.add(task := asyncio.create_task(work))
        task.add_done_callback(self._on_done)
        return task

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._unfinished.remove(task)  # a cancelled task keeps a traceback, which refers back to self
        if not task.cancelled() and (error := task.exception()):
            self._cancel()
            self.speaking, self._announcing = False, None
            self._outputs.end(EngineFaultError.caused_by(error))
