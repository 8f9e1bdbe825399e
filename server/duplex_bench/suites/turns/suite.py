"""Holds the suite's calls, one after another."""

import random
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field

import numpy as np

from duplex_bench.client import Call, CallFailedError
from duplex_bench.errors import BenchError
from duplex_bench.simulation.caller import Clock
from duplex_bench.simulation.player import Player
from duplex_bench.simulation.room import Room
from duplex_bench.suites.turns.caller import Listener
from duplex_bench.suites.turns.schedule import Sitting
from duplex_bench.suites.turns.trial import PROMPT, Trial, hold_trial

_EXTENSIONS = {"audio": {"input": "pcm16", "output": "pcm16"}, "playback": True, "transcripts": True}


@dataclass
class Suite:
    dial: Callable[..., AbstractAsyncContextManager[Call]]  # `connect`, with the server's address given
    config: Mapping[str, object]
    buffer_ms: int
    seed: int
    progress: Callable[[str], None]
    clock: Clock = time.perf_counter
    trials: list[Trial] = field(default_factory=list)
    warnings: Counter[str] = field(default_factory=Counter)
    longest_send_delay_ms: float = 0.0

    async def run(self, sittings: Sequence[Sitting]) -> None:
        due = sum(len(sitting.trials) for sitting in sittings)
        for number, sitting in enumerate(sittings):
            waiting = [
                Trial(
                    kind,
                    *((clip.words, clip.voice, round(1000 * clip.seconds)) if clip else ("", "", 0)),
                    sitting.echo_delay_ms,
                    sitting.acks,
                )
                for kind, clip in sitting.trials
            ]
            self.trials += waiting
            try:
                await self._sit(sitting, waiting, number)
            except CallFailedError as error:
                if error.code in ("invalid_request", "unauthorized"):  # every other call would meet the same
                    raise BenchError(f"The server refused the call: {error}") from error
                for trial in waiting:
                    trial.fault = f"the call failed: {error}"
            self.progress(
                f"{len(self.trials)} of {due} trials; {sum(bool(trial.fault) for trial in self.trials)} failed."
            )

    async def _sit(self, sitting: Sitting, waiting: list[Trial], number: int) -> None:
        """Takes each trial off `waiting` as it ends."""
        settings = {"seed": number, "max_turn_tokens": sitting.reply_tokens, **self.config}
        async with self.dial(prompt=PROMPT, settings=settings, extensions=_EXTENSIONS) as call:
            if not call.extensions.get("playback"):
                raise BenchError("The server does not grant the `playback` extension, which the suite judges it by.")
            room = None if sitting.echo_delay_ms is None else Room(sitting.echo_delay_ms)
            rng, noise = random.Random(f"{self.seed}/{number}"), np.random.default_rng([self.seed, number])
            listener = Listener(call, Player(self.buffer_ms, room=room), self.clock, sitting.acks, noise)
            try:
                for _, clip in sitting.trials:
                    await hold_trial(listener, waiting[0], clip, len(waiting) == 1, rng)
                    del waiting[0]
            finally:
                await listener.leave()
                self.warnings += listener.warnings
                self.longest_send_delay_ms = max(self.longest_send_delay_ms, round(1000 * listener.longest_delay_s, 1))
