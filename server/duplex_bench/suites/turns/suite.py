"""Schedules the suite's trials in calls, and runs those one after another."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from duplex_bench.client import Call, CallFailedError, connect
from duplex_bench.client.address import Address, ask_status
from duplex_bench.client.connection import leave_queue
from duplex_bench.errors import BenchError
from duplex_bench.results.report import Launch
from duplex_bench.simulation.caller import Clock
from duplex_bench.simulation.player import Player, Room
from duplex_bench.suites.turns.clips import Clip
from duplex_bench.suites.turns.phrases import ANSWERS, MOST_CLIPS, Kind
from duplex_bench.suites.turns.result import FORMAT_VERSION, Result, summaries, targets
from duplex_bench.suites.turns.trial import PROMPT, REPEAT_PROMPT, Trial, TrialCaller, run_trial

_TRIALS_A_CALL = 5
_ECHO_REPLIES = 3
# Each call's delay in milliseconds, and whether it acknowledges its playback.
_ECHO_CALLS = (50, True), (400, False), (290, True), (160, False)
_OVER_ECHO_CALLS = (110, True), (340, False)
_EXTENSIONS = {"audio": {"input": "pcm16", "output": "pcm16"}, "playback": True, "transcripts": True}


@dataclass(frozen=True)
class TrialCall:
    """The trials that share one call."""

    trials: list[tuple[Kind, Clip | None]]
    echo_delay_ms: int | None = None
    acks: bool = True
    reply_tokens: int = 24  # about 6 s of speech
    prompt: str = PROMPT

    def new_trial(self, kind: Kind, clip: Clip | None) -> Trial:
        words, voice, clip_ms = (clip.words, clip.voice, round(1000 * clip.seconds)) if clip else ("", "", 0)
        return Trial(kind, words, voice, clip_ms, self.echo_delay_ms, self.acks)


def schedule(kinds: Collection[Kind], clips: int, seed: int, clip: Callable[[Kind, int], Clip]) -> list[TrialCall]:
    """`clips` of each kind are shuffled, and the echo's trials shrink with that number."""
    plain = [kind for kind in Kind if kind in kinds and kind not in (Kind.ANSWER, Kind.ECHO, Kind.OVER_ECHO)]
    trials: list[tuple[Kind, Clip | None]] = [(kind, clip(kind, number)) for kind in plain for number in range(clips)]
    random.Random(seed).shuffle(trials)
    calls = [TrialCall(trials[first : first + _TRIALS_A_CALL]) for first in range(0, len(trials), _TRIALS_A_CALL)]
    if Kind.ECHO in kinds:
        echoes = _ECHO_CALLS if 2 * clips > MOST_CLIPS else _ECHO_CALLS[:2]
        replies: list[tuple[Kind, Clip | None]] = [(Kind.ECHO, None)] * min(clips, _ECHO_REPLIES)
        calls += [TrialCall(replies, delay_ms, acks, reply_tokens=12) for delay_ms, acks in echoes]
    if Kind.OVER_ECHO in kinds:
        for side, (delay_ms, acks) in enumerate(_OVER_ECHO_CALLS):
            numbers = range(side, max(2, clips // 2), 2)
            calls.append(TrialCall([(Kind.OVER_ECHO, clip(Kind.INTERRUPTION, n)) for n in numbers], delay_ms, acks))
    if Kind.ANSWER in kinds:  # a call each, since a small model stops repeating once it has been answered
        numbers = range(min(clips, len(ANSWERS)))
        calls += [TrialCall([(Kind.ANSWER, clip(Kind.ANSWER, n))], prompt=REPEAT_PROMPT) for n in numbers]
    return calls


@dataclass
class Suite:
    connect: Callable[..., AbstractAsyncContextManager[Call]]  # `connect`, with the server's address given
    config: Mapping[str, object]
    buffer_ms: int
    seed: int
    progress: Callable[[str], None]
    clock: Clock = time.perf_counter
    trials: list[Trial] = field(default_factory=list)
    warnings: Counter[str] = field(default_factory=Counter)
    longest_send_delay_ms: float = 0.0

    async def run(self, calls: Sequence[TrialCall]) -> None:
        due = sum(len(planned.trials) for planned in calls)
        for number, planned in enumerate(calls):
            waiting = [planned.new_trial(kind, clip) for kind, clip in planned.trials]
            self.trials += waiting
            try:
                await self._run_call(planned, waiting, number)
            except CallFailedError as error:
                if error.code in ("invalid_request", "unauthorized"):  # every other call would meet the same
                    raise BenchError(f"The server refused the call: {error}") from error
                for trial in waiting:
                    trial.fault = f"the call failed: {error}"
            failed = sum(bool(trial.fault) for trial in self.trials)
            self.progress(f"{len(self.trials)} of {due} trials; {failed} failed.")

    async def _run_call(self, planned: TrialCall, waiting: list[Trial], number: int) -> None:
        """Takes each trial off `waiting` as it ends."""
        settings = {"seed": number, "max_turn_tokens": planned.reply_tokens, **self.config}
        async with self.connect(prompt=planned.prompt, settings=settings, extensions=_EXTENSIONS) as call:
            if not call.extensions.get("playback"):
                raise BenchError("The server does not grant the `playback` extension, which the suite judges it by.")
            room = None if planned.echo_delay_ms is None else Room(planned.echo_delay_ms)
            rng, noise = random.Random(f"{self.seed}/{number}"), np.random.default_rng([self.seed, number])
            caller = TrialCaller(call, Player(self.buffer_ms, room=room), self.clock, planned.acks, noise)
            try:
                for _, clip in planned.trials:
                    await run_trial(caller, waiting[0], clip, len(waiting) == 1, rng)
                    del waiting[0]
            finally:
                await caller.leave()
                self.warnings += caller.warnings
                self.longest_send_delay_ms = max(self.longest_send_delay_ms, round(1000 * caller.longest_delay_s, 1))


def measure(
    address: Address,
    launch: Launch | None,
    calls: Sequence[TrialCall],
    config: dict[str, object],
    seed: int,
    progress: Callable[[str], None],
) -> Result:
    server, started_s = ask_status(address), time.perf_counter()
    if not server.answers_aloud:
        raise BenchError("The suite needs a server that answers aloud, and this one has random weights or no speech.")
    open_call = partial(connect, address.realtime_url(video=False), key=address.key, on_queued=leave_queue)
    suite = Suite(open_call, config, server.playback_buffer_ms, seed, progress)
    asyncio.run(suite.run(calls))
    return Result(
        turns_format_version=FORMAT_VERSION,
        server=server,
        launch=launch,
        config=config,
        seed=seed,
        seconds=round(time.perf_counter() - started_s, 1),
        longest_send_delay_ms=suite.longest_send_delay_ms,
        warnings=dict(suite.warnings),
        targets=list(targets(suite.trials)),
        kinds=summaries(suite.trials),
        trials=suite.trials,
    )
