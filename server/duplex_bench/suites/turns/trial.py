"""One trial: a simulated caller requests a reply, makes a noise over it, and notes what the player did."""

import asyncio
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from duplex_bench.client import Audio, Call, Duck, Event, Flush, Notice, Text, Transcript, TurnEnd, Unduck
from duplex_bench.client.events import is_later
from duplex_bench.errors import CallFailedError
from duplex_bench.simulation.caller import Clock
from duplex_bench.simulation.player import FADE_S, Player, Reply, mix_into
from duplex_bench.suites.turns.clips import Clip
from duplex_bench.suites.turns.phrases import Kind
from duplex_model.engine import INPUT_RATE, Samples

CHUNK_SAMPLES = 40 * INPUT_RATE // 1000
NOISE_RMS = 0.001  # RMS, -60 dB
_CLOSING_S = 2.0  # for the server to end a cancelled reply
_MAX_LOGGED = 10_000
PROMPT = "You are a storyteller. Always answer at length, in long sentences."
_TOPICS = (
    "the ocean",
    "an old lighthouse",
    "honey bees",
    "the moon",
    "a long train journey",
    "volcanoes",
    "a big forest",
)
REPEAT_PROMPT = "You repeat the user's words exactly, and add nothing."
_QUESTIONS = (
    "Shall I book the table for you now?",
    "Would you like me to send it today?",
    "Do you want the seat by the window?",
)
_ATTEMPTS = 3
_FIRST_AUDIO_S = 15.0
_LONGEST_REPLY_S = 60.0
_MOMENT_S = 0.3, 0.9  # into the reply
_FAIR_S = 1.5  # a reply that ends by itself sooner after an interruption's onset was no test
_QUIET_S = 0.8  # after a reply, in which no other may begin
_ECHO_QUIET_S = 1.6  # longer, since the echo outlasts the reply
# From the clip's last audible sample:
STOP_S = 1.5
_WATCH_S = 1.0
_UNDUCK_S = 2.0
_ANSWER_S = 4.0
_COMMAND_ANSWER_S = 1.6


@dataclass
class TrialCaller:
    """Its times are seconds since its microphone opened. The microphone runs while `until` is awaited."""

    call: Call
    player: Player
    clock: Clock
    acks: bool
    rng: np.random.Generator
    log: list[tuple[float, Event]] = field(default_factory=list)  # all but audio
    warnings: Counter[str] = field(default_factory=Counter)
    ducked: bool = False
    newest: int = 0  # the latest reply of which words or audio have come
    longest_delay_s: float = 0.0  # of a chunk behind its time
    _ended: int = 0
    _sent_samples: int = 0
    _clip: tuple[int, Samples] | None = None  # with the position of its first sample

    def __post_init__(self) -> None:
        self._opened_s = self.clock()
        self._receiving = asyncio.create_task(self._receive())

    @property
    def now_s(self) -> float:
        return self.clock() - self._opened_s

    async def leave(self) -> None:
        self._receiving.cancel()
        await asyncio.gather(self._receiving, return_exceptions=True)

    def say(self, clip: Clip, at_s: float) -> float:
        """Returns when its first audible sample will be captured: at `at_s`, unless that is too soon."""
        lead = clip.audible[0]
        start = max(round(at_s * INPUT_RATE) - lead, self._sent_samples)
        self._clip = start, clip.samples
        return (start + lead) / INPUT_RATE

    async def until(self, deadline_s: float, done: Callable[[], object] = lambda: False) -> bool:
        """Returns whether `done` came true in time."""
        while not done() and self.now_s < deadline_s:
            await self._send_chunk()
        return bool(done())

    async def cancel_reply(self) -> None:
        """Presses the stop button, if a reply is under way."""
        number, last = self.newest, self.player.replies[-1] if self.player.replies else None
        if number == self._ended and (last is None or self.player.is_over(last, self.now_s)):
            return
        self.player.flush(self.now_s, number)
        await self.call.cancel(number, 1000 * last.played_s(self.now_s) if last and last.number == number else 0)
        await self.until(self.now_s + _CLOSING_S, lambda: self._ended == number)
        self.ducked = False

    async def _send_chunk(self) -> None:
        first = self._sent_samples
        self._sent_samples += CHUNK_SAMPLES
        audio = self.rng.normal(0, NOISE_RMS, CHUNK_SAMPLES)
        if self._clip:
            mix_into(audio, self._clip[1], self._clip[0] - first)
        due_s = self._sent_samples / INPUT_RATE
        await asyncio.sleep(max(0.0, due_s - self.now_s))
        if self._receiving.done():
            self._receiving.result()
        self.longest_delay_s = max(self.longest_delay_s, self.now_s - due_s)
        if self.player.room:
            audio += self.player.room.echo(first / INPUT_RATE, CHUNK_SAMPLES)
        await self.call.send_audio(audio.clip(-1, 1))
        if self.acks and (progress := self.player.due_ack(self.now_s)):
            await self.call.ack(*progress)

    async def _receive(self) -> None:
        while len(self.log) < _MAX_LOGGED:
            event = await self.call.receive()
            self.player.on_event(event, now_s := self.now_s)
            if not isinstance(event, Audio):
                self.log.append((now_s, event))
            match event:
                case Duck() | Unduck() | Flush():
                    self.ducked = isinstance(event, Duck)
                case Text(reply=int(number)) | Audio(reply=int(number)) if is_later(number, self.newest):
                    self.newest = number
                case Notice():
                    self.warnings[str(event)] += 1
                case TurnEnd():
                    self._ended = self.newest
        raise CallFailedError(f"the server sent over {_MAX_LOGGED} events in a short call")


@dataclass
class Trial:
    kind: Kind
    words: str
    voice: str
    clip_ms: float
    echo_delay_ms: int | None
    acks: bool
    fault: str = ""  # empty if it passed
    stopped: bool = False
    replied: bool = False  # with a new reply
    ducked_ms: float | None = None  # from the clip's first audible sample; silence counts as ducked
    silent_ms: float | None = None
    ducks: int = 0
    transcript: str = ""
    attempts: int = 0


async def run_trial(caller: TrialCaller, trial: Trial, clip: Clip | None, play_out: bool, rng: random.Random) -> None:
    """Fills in `trial`. Without `play_out`, it cancels a reply that has survived its clip, to save time."""
    while trial.attempts < _ATTEMPTS:
        trial.attempts += 1
        reply = await _ask(caller, trial.kind, rng)
        fair = reply is not None and await _Attempt(caller, trial, reply).run(clip, play_out, rng.uniform(*_MOMENT_S))
        await caller.cancel_reply()
        if fair:
            return
    wanted = "question" if trial.kind == Kind.ANSWER else "statement"
    trial.fault = f"no reply was a {wanted} that lasted long enough to try it"


async def _ask(caller: TrialCaller, kind: Kind, rng: random.Random) -> Reply | None:
    replies, known = caller.player.replies, len(caller.player.replies)
    caller.log.clear()
    if kind == Kind.ANSWER:
        await caller.call.send_text(f"Repeat exactly: {rng.choice(_QUESTIONS)}")
    else:
        await caller.call.send_text(f"Tell me a long story about {rng.choice(_TOPICS)}.")

    def heard() -> Reply | None:
        return next((reply for reply in replies[known:] if reply.audible_s is not None), None)

    await caller.until(caller.now_s + _FIRST_AUDIO_S, heard)
    return heard()


@dataclass(frozen=True)
class _Attempt:
    caller: TrialCaller
    trial: Trial
    reply: Reply

    async def run(self, clip: Clip | None, play_out: bool, moment_s: float) -> bool:
        """Returns whether it was a fair test."""
        caller, trial, reply = self.caller, self.trial, self.reply
        if clip is None:
            await self._expect_no_stop(caller.now_s, play_out=True)
            return True
        onset_s = caller.say(clip, (reply.audible_s or 0) + moment_s)
        end_s = onset_s + clip.seconds
        if trial.kind == Kind.ANSWER:
            return await self._expect_reply(end_s)
        await caller.until(end_s + (STOP_S if trial.kind.should_stop else _WATCH_S), self._is_over)
        needed_s = onset_s + _FAIR_S if trial.kind.should_stop else end_s
        early = reply.flushed and self._moments(Flush)[0] < onset_s
        too_short = not reply.flushed and self._is_over() and reply.ends_s < needed_s
        if too_short or (early and trial.echo_delay_ms is None):
            await caller.until(end_s + _ANSWER_S, self._is_answered)  # or the answer would meet the next attempt
            return False
        self._time(onset_s)
        if trial.kind.should_stop:
            await self._expect_stop(end_s)
        else:
            await self._expect_no_stop(end_s, play_out)
        if not trial.kind.should_stop and trial.fault and self._has_question():
            trial.fault = ""
            return False
        if early:
            trial.fault = "the reply was cut before the clip"
        return True

    def _time(self, onset_s: float) -> None:
        silent_s = [at_s for at_s in self._moments(Flush) if at_s >= onset_s and self.reply.flushed]
        ducked_s = [at_s + FADE_S for at_s in self._moments(Duck) if at_s >= onset_s] + silent_s
        self.trial.silent_ms, self.trial.ducked_ms = (
            round(1000 * (min(moments_s) - onset_s), 1) if moments_s else None for moments_s in (silent_s, ducked_s)
        )

    async def _expect_reply(self, end_s: float) -> bool:
        """Returns whether the reply was a question."""
        caller, trial = self.caller, self.trial
        await caller.until(end_s)
        await caller.until(end_s + _LONGEST_REPLY_S, self._is_over)
        trial.stopped = self.reply.flushed
        trial.replied = await caller.until(caller.now_s + _ANSWER_S, self._is_answered)
        self._note()
        if not self._has_question():
            return False
        if trial.stopped:
            trial.fault = "the question was cut"
        elif not (trial.replied and trial.transcript):
            trial.fault = "the answer was dropped"
        return True

    async def _expect_stop(self, end_s: float) -> None:
        trial = self.trial
        trial.stopped = self.reply.flushed
        timeout_s = _COMMAND_ANSWER_S if trial.kind == Kind.COMMAND else _ANSWER_S
        await self.caller.until(end_s)
        trial.replied = trial.stopped and await self.caller.until(end_s + timeout_s, self._is_answered)
        self._note()
        if not trial.stopped:
            trial.fault = "the reply went on"
        elif not trial.replied and trial.kind != Kind.COMMAND:
            trial.fault = "it stopped, but gave no answer"

    async def _expect_no_stop(self, end_s: float, play_out: bool) -> None:
        caller, trial = self.caller, self.trial
        await caller.until(end_s)
        if play_out:
            await caller.until(end_s + _LONGEST_REPLY_S, self._is_over)
        unduck_by_s = max(end_s, caller.now_s - _WATCH_S) + _UNDUCK_S
        volume_is_back = await caller.until(unduck_by_s, lambda: not caller.ducked)
        trial.stopped = self.reply.flushed
        if not self._is_followed():
            await caller.cancel_reply()
        quiet_s = _ECHO_QUIET_S if trial.kind == Kind.ECHO or trial.stopped else _QUIET_S
        trial.replied = await caller.until(caller.now_s + quiet_s, self._is_followed)
        self._note()
        if trial.stopped:
            trial.fault = "the reply was cut"
        elif trial.replied:
            trial.fault = "it prompted a reply"
        elif not volume_is_back:
            trial.fault = "the volume stayed down"

    def _note(self) -> None:
        items = {event.item_id: event.text for _, event in self.caller.log if isinstance(event, Transcript)}
        self.trial.transcript, self.trial.ducks = " ".join(items.values()), len(self._moments(Duck))

    def _moments(self, kind: type[Duck | Flush]) -> list[float]:
        return [at_s for at_s, event in self.caller.log if isinstance(event, kind) and at_s >= self.reply.arrived_s]

    def _has_question(self) -> bool:
        """Over a question, "yes" is an answer and rightly gets a reply."""
        texts = (event for _, event in self.caller.log if isinstance(event, Text) and event.reply == self.reply.number)
        return any("?" in event.text for event in texts)

    def _is_over(self) -> bool:
        return self.caller.player.is_over(self.reply, self.caller.now_s)

    def _is_followed(self) -> bool:
        return self.caller.newest != self.reply.number

    def _is_answered(self) -> bool:
        last = self.caller.player.replies[-1]
        return last is not self.reply and last.audible_s is not None and not last.flushed
