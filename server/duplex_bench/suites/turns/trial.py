"""One trial: gets a reply going, makes a sound over it, and notes what the player then did."""

import random
from dataclasses import dataclass

from duplex_bench.client import Duck, Flush, Transcript
from duplex_bench.simulation.player import Reply
from duplex_bench.simulation.room import FADE_S
from duplex_bench.suites.turns.caller import Listener
from duplex_bench.suites.turns.clips import Clip
from duplex_bench.suites.turns.kinds import Kind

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
_ATTEMPTS = 3
_FIRST_SOUND_S = 15.0
_LONGEST_REPLY_S = 60.0
_MOMENT_S = 0.3, 0.9  # into the reply
_FAIR_S = 1.5  # a reply that ends by itself sooner after an interruption's onset was no test
_QUIET_S = 0.8  # after a reply, in which no other may begin
_ECHO_QUIET_S = 1.6  # longer, since the echo outlasts the reply
# From the clip's last audible sample:
_STOP_S = 1.5
_WATCH_S = 1.0
_UNDUCK_S = 2.0
_ANSWER_S = 4.0
_COMMAND_ANSWER_S = 1.6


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


async def hold_trial(listener: Listener, trial: Trial, clip: Clip | None, hear_out: bool, rng: random.Random) -> None:
    """Fills in `trial`. Unless told to `hear_out`, it cancels a reply that has survived its clip, to save time."""
    while trial.attempts < _ATTEMPTS:
        trial.attempts += 1
        reply = await _ask(listener, rng)
        fair = reply is not None and await _Attempt(listener, trial, reply).run(clip, hear_out, rng.uniform(*_MOMENT_S))
        await listener.hush()
        if fair:
            return
    trial.fault = "no reply lasted long enough to try it"


async def _ask(listener: Listener, rng: random.Random) -> Reply | None:
    replies, known = listener.player.replies, len(listener.player.replies)
    listener.log.clear()
    await listener.call.send_text(f"Tell me a long story about {rng.choice(_TOPICS)}.")

    def heard() -> Reply | None:
        return next((reply for reply in replies[known:] if reply.audible_s is not None), None)

    await listener.until(listener.now_s + _FIRST_SOUND_S, heard)
    return heard()


@dataclass(frozen=True)
class _Attempt:
    listener: Listener
    trial: Trial
    reply: Reply

    async def run(self, clip: Clip | None, hear_out: bool, moment_s: float) -> bool:
        """Returns whether it was a fair test."""
        listener, trial, reply = self.listener, self.trial, self.reply
        if clip is None:
            await self._expect_no_stop(listener.now_s, hear_out=True)
            return True
        onset_s = listener.say(clip, (reply.audible_s or 0) + moment_s)
        end_s = onset_s + clip.seconds
        await listener.until(end_s + (_STOP_S if trial.kind.should_stop else _WATCH_S), self._is_over)
        needed_s = onset_s + _FAIR_S if trial.kind.should_stop else end_s
        early = reply.flushed and self._moments(Flush)[0] < onset_s
        if (early and trial.echo_delay_ms is None) or (
            not reply.flushed and self._is_over() and reply.ends_s < needed_s
        ):
            await listener.until(end_s + _ANSWER_S, self._is_answered)  # or the answer would meet the next attempt
            return False
        self._time(onset_s)
        if trial.kind.should_stop:
            await self._expect_stop(end_s)
        else:
            await self._expect_no_stop(end_s, hear_out)
        if early:
            trial.fault = "the reply was cut before the clip"
        return True

    def _time(self, onset_s: float) -> None:
        silent_s = [at_s for at_s in self._moments(Flush) if at_s >= onset_s and self.reply.flushed]
        ducked_s = [at_s + FADE_S for at_s in self._moments(Duck) if at_s >= onset_s] + silent_s
        self.trial.silent_ms, self.trial.ducked_ms = (
            round(1000 * (min(moments_s) - onset_s), 1) if moments_s else None for moments_s in (silent_s, ducked_s)
        )

    async def _expect_stop(self, end_s: float) -> None:
        trial = self.trial
        trial.stopped = self.reply.flushed
        patience_s = _COMMAND_ANSWER_S if trial.kind == Kind.COMMAND else _ANSWER_S
        await self.listener.until(end_s)
        trial.replied = trial.stopped and await self.listener.until(end_s + patience_s, self._is_answered)
        self._note()
        if not trial.stopped:
            trial.fault = "the reply went on"
        elif not trial.replied and trial.kind != Kind.COMMAND:
            trial.fault = "it stopped, but gave no answer"

    async def _expect_no_stop(self, end_s: float, hear_out: bool) -> None:
        listener, trial = self.listener, self.trial
        await listener.until(end_s)
        if hear_out:
            await listener.until(end_s + _LONGEST_REPLY_S, self._is_over)
        volume_is_back = await listener.until(
            max(end_s, listener.now_s - _WATCH_S) + _UNDUCK_S, lambda: not listener.ducked
        )
        trial.stopped = self.reply.flushed
        if not self._is_followed():
            await listener.hush()
        quiet_s = _ECHO_QUIET_S if trial.kind == Kind.ECHO or trial.stopped else _QUIET_S
        trial.replied = await listener.until(listener.now_s + quiet_s, self._is_followed)
        self._note()
        if trial.stopped:
            trial.fault = "the reply was cut"
        elif trial.replied:
            trial.fault = "it prompted a reply"
        elif not volume_is_back:
            trial.fault = "the volume stayed down"

    def _note(self) -> None:
        items = {event.item_id: event.text for _, event in self.listener.log if isinstance(event, Transcript)}
        self.trial.transcript, self.trial.ducks = " ".join(items.values()), len(self._moments(Duck))

    def _moments(self, kind: type[Duck | Flush]) -> list[float]:
        return [at_s for at_s, event in self.listener.log if isinstance(event, kind) and at_s >= self.reply.arrived_s]

    def _is_over(self) -> bool:
        return self.listener.player.is_over(self.reply, self.listener.now_s)

    def _is_followed(self) -> bool:
        return self.listener.newest != self.reply.number

    def _is_answered(self) -> bool:
        last = self.listener.player.replies[-1]
        return last is not self.reply and last.audible_s is not None and not last.flushed
