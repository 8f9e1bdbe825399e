"""Whose turn it is: when a reply is started, thrown away, spoken and cut off."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from duplex_model.cascade.chat import Message
from duplex_model.cascade.clock import CallClock
from duplex_model.cascade.memory import Memory
from duplex_model.cascade.parts import Parts
from duplex_model.cascade.reply import Reply
from duplex_model.cascade.settings import CascadeSettings
from duplex_model.cascade.utterance import Utterance
from duplex_model.channel import Channel
from duplex_model.engine import Heard, Notice, Output, Samples, Step, Transcript, Usage
from duplex_model.errors import EngineFaultError
from duplex_model.speech.turns import Cue, TurnDetector


class Dialogue:
    """A reply starts at a pause and is held until the turn is over. Until it is audible, more speech undoes it.

    Speech over a reply is the next turn, and waits. Whether it interrupts or is an aside, the conversation is told.
    """

    def __init__(
        self, parts: Parts, memory: Memory, settings: CascadeSettings, clock: CallClock, outputs: Channel[Output]
    ) -> None:
        self._parts, self._memory, self._settings, self._clock, self._outputs = parts, memory, settings, clock, outputs
        self._chat = parts.chat.open()
        self._activity = parts.activity()
        self._detector = TurnDetector(settings.end_of_turn_ms)
        self._utterance = Utterance(parts)
        self._turn_over = asyncio.Event()
        self._turns = 0
        self._turn_spoken = self._turn_typed = False
        self._reply: Reply | None = None
        self._replies = 0
        self._latest: Reply | None = None  # of which anything was sent
        self._tasks: list[asyncio.Task[None]] = []
        self.composing: asyncio.Task[None] | None = None
        self.speaking = False
        self.heard_s = 0.0
        self._rest()

    @property
    def in_turn(self) -> bool:
        return self._detector.in_turn

    @property
    def active(self) -> bool:
        return self._detector.in_turn or self._reply is not None

    def hear(self, frame: Samples) -> None:
        self._utterance.add(frame)
        cue = self._detector.step(self._activity(frame))
        if cue is Cue.SPEECH:
            self._turn_spoken = True
            self._utterance.resume()
            self._go_on()
        elif cue is Cue.PAUSE:
            self._utterance.pause()
            if self._settings.speculate:
                self._start()
        elif cue is Cue.END:
            self._turn_over.set()
            self._start()

    def read(self, text: str) -> None:
        self._turn_typed = True
        self._utterance.add_text(text)
        self._go_on()
        if not self._detector.in_turn:
            self._turn_over.set()
            self._start()

    def interrupt(self, number: int | None, played_s: float | None) -> None:
        """The latest reply may have been sent whole and still be playing, so its memory is mended in either case."""
        latest = self._latest if number in (None, self._replies) else None
        if self._reply and (self._reply is latest or (number is None and (self.speaking or self._turn_over.is_set()))):
            if not self.speaking:
                self._close_turn()
            self._finish(cut_off=True, played_s=played_s)
        elif latest and played_s is not None:
            self._memory.amend(latest.said, latest.heard(played_s))
        if latest and number and played_s is not None:
            self._outputs.put_now(Heard(number, latest.heard(played_s), played_s))

    def pass_over(self) -> None:
        """Forgets the caller's turn, and any reply to it that is not yet audible. Typed text is never an aside."""
        if not self._turn_typed:
            self._close_turn()
            self._go_on()

    async def close(self) -> None:
        tasks = self._cancel()
        self._utterance.clear()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._chat.close()

    def _go_on(self) -> None:
        """The caller's turn is not over after all."""
        self._turn_over.clear()
        if self._reply and not self.speaking:
            self._rest()

    def _start(self) -> None:
        if self._reply is None:
            self._cancel()
            reply = self._reply = Reply(self._parts, self._chat, self._memory, self._settings, self._utterance.words())
            self.composing = self._spawn(reply.compose())
            self._spawn(self._deliver(reply))

    async def _deliver(self, reply: Reply) -> None:
        await self._turn_over.wait()
        await reply.recognised.wait()
        if reply.said and self._turn_spoken:
            await self._outputs.put(Transcript(reply.said, self._turns + 1))
        await reply.begun.wait()
        await self._clock.sleep_until(0)  # while the call is held, the caller may still add to their turn
        self._close_turn()
        self._turns += bool(reply.said)
        self.speaking = reply.clauses > 0
        await reply.play(self._clock, self._send)
        if reply.failure:
            await self._outputs.put(Notice("chat_failed", str(reply.failure)))
        self._finish(cut_off=False)

    async def _send(self, text: str, audio: Samples | None) -> None:
        assert self._reply
        step = Step(None, False, text, audio, timings_ms=self._reply.timings_ms, heard_s=self.heard_s)
        await self._outputs.put(step)
        if self._latest is not self._reply:
            self._replies, self._latest = self._replies + 1, self._reply

    def _finish(self, *, cut_off: bool, played_s: float | None = None) -> None:
        assert self._reply
        said, heard, count = self._reply.said, self._reply.heard(played_s), self._parts.chat.count_tokens
        if self.speaking:
            self._memory.remember(said, heard, cut_off=cut_off)
            usage = Usage(count(Message("user", said)), output_text_tokens=count(Message("assistant", heard)))
            tokens = self._memory.tokens
            self._outputs.put_now(
                Step(None, cut_off, end_of_turn=True, usage=usage, context_tokens=tokens, heard_s=self.heard_s)
            )
        self.speaking = False
        self._rest()
        if self._turn_over.is_set():  # the caller's next turn has been waiting
            self._start()

    def _close_turn(self) -> None:
        self._utterance.clear()
        self._turn_over.clear()
        self._turn_spoken = self._turn_typed = False

    def _rest(self) -> None:
        """Drops the reply, and lets the chat model catch up with the memory."""
        self._cancel()
        self._spawn(self._chat.prepare(self._memory.messages))

    def _cancel(self) -> list[asyncio.Task[None]]:
        tasks, self._tasks, self._reply, self.composing = self._tasks, [], None, None
        for task in tasks:
            task.cancel()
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
