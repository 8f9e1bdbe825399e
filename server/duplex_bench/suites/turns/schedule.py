"""Which trials are held, and in which calls."""

import random
from collections.abc import Callable, Collection
from dataclasses import dataclass

from duplex_bench.suites.turns.clips import Clip
from duplex_bench.suites.turns.kinds import MOST_CLIPS, Kind

_TRIALS_A_CALL = 5
_ECHO_REPLIES = 3
# Each call's delay in milliseconds, and whether it acknowledges its playback.
_ECHO_CALLS = (50, True), (400, False), (290, True), (160, False)
_OVER_ECHO_CALLS = (110, True), (340, False)


@dataclass(frozen=True)
class Sitting:
    """One call."""

    trials: list[tuple[Kind, Clip | None]]
    echo_delay_ms: int | None = None
    acks: bool = True
    reply_tokens: int = 24  # about 6 s of speech


def schedule(kinds: Collection[Kind], clips: int, seed: int, clip: Callable[[Kind, int], Clip]) -> list[Sitting]:
    """`clips` of each kind are shuffled, and the echo's trials shrink with that number."""
    plain = [kind for kind in Kind if kind in kinds and kind not in (Kind.ECHO, Kind.OVER_ECHO)]
    trials: list[tuple[Kind, Clip | None]] = [(kind, clip(kind, number)) for kind in plain for number in range(clips)]
    random.Random(seed).shuffle(trials)
    sittings = [Sitting(trials[first : first + _TRIALS_A_CALL]) for first in range(0, len(trials), _TRIALS_A_CALL)]
    if Kind.ECHO in kinds:
        calls = _ECHO_CALLS if 2 * clips > MOST_CLIPS else _ECHO_CALLS[:2]
        replies: list[tuple[Kind, Clip | None]] = [(Kind.ECHO, None)] * min(clips, _ECHO_REPLIES)
        sittings += [Sitting(replies, delay_ms, acks, reply_tokens=12) for delay_ms, acks in calls]
    if Kind.OVER_ECHO in kinds:
        for side, (delay_ms, acks) in enumerate(_OVER_ECHO_CALLS):
            numbers = range(side, max(2, clips // 2), 2)
            sittings.append(Sitting([(Kind.OVER_ECHO, clip(Kind.INTERRUPTION, n)) for n in numbers], delay_ms, acks))
    return sittings
