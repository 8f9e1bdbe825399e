"""In half-duplex, the time from the end of each turn to its answer's first audio.

The server does not say when a turn ended. So its own detector is run here on the same samples, which gives the message
that completes the turn's silence.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from duplex_bench.errors import BenchError
from duplex_bench.results.spread import Spread
from duplex_bench.simulation.call_log import CallLog, ReplyStart
from duplex_bench.simulation.clips import EncodedClip
from duplex_bench.simulation.plan import Plan
from duplex_model.engine import INPUT_RATE
from duplex_model.errors import StartupError
from duplex_model.speech.activity import FRAME_SAMPLES, VoiceActivity
from duplex_model.speech.turns import Cue, SilenceTimeout, TurnDetector

# An echo canceller would change the samples, and barge-in would take some turns for asides.
SETTINGS: dict[str, object] = {"end_of_turn_ms": 600, "barge_in": False, "echo_cancellation": False}
_LAST_S = 2  # a turn that ends this near the call's end is not measured


@dataclass(frozen=True)
class Turn:
    call: int
    committed_s: float | None  # when its last message was sent, after the run's start; None if it never was
    client_ms: float | None  # None: not answered
    engine_ms: float | None


@dataclass(frozen=True)
class FirstAudio:
    answered: int
    unanswered: int
    mistimed: int  # answered sooner than the engine says, so the two detectors did not agree
    client_ms: Spread | None
    engine_ms: Spread | None
    turns: list[Turn]


def turn_ends(source: EncodedClip, plan: Plan) -> list[int]:
    """The chunks of a call that end a turn."""
    end_ms = plan.config["end_of_turn_ms"]
    if not isinstance(end_ms, int):
        raise BenchError(f"end_of_turn_ms must be a whole number, not {end_ms!r}.")
    try:
        activity, detector = VoiceActivity.load().stream(), TurnDetector(SilenceTimeout(end_ms))
    except StartupError as error:
        raise BenchError(f"{error.cause} {error.fix}") from error
    frames = np.resize(source.one_pass, (plan.units * INPUT_RATE // FRAME_SAMPLES, FRAME_SAMPLES))
    ends = [count for count, frame in enumerate(frames, 1) if detector.step(activity(frame)) is Cue.END]
    chunks = [(count * FRAME_SAMPLES - 1) // source.chunk_samples for count in ends]
    if not any(_is_measured(chunk, plan) for chunk in chunks):
        raise BenchError(
            f"No turn ends between the warm-up and the run's last {_LAST_S} s. "
            f"Give speech with pauses of over {end_ms} ms, or more --seconds."
        )
    return chunks


def first_audio(plan: Plan, logs: Sequence[CallLog], ends: Sequence[Sequence[int]]) -> FirstAudio:
    """`ends` has the `turn_ends` of each of the plan's files."""
    turns = [turn for log in logs for turn in _turns(plan, log, ends[log.call % len(ends)])]
    times = [(turn.client_ms, turn.engine_ms) for turn in turns if turn.client_ms is not None]
    return FirstAudio(
        answered=len(times),
        unanswered=len(turns) - len(times),
        mistimed=sum(client_ms < (engine_ms or 0) for client_ms, engine_ms in times),
        client_ms=Spread.of(client_ms for client_ms, _ in times),
        engine_ms=Spread.of(engine_ms for _, engine_ms in times),
        turns=turns,
    )


def _turns(plan: Plan, log: CallLog, ends: Sequence[int]) -> Iterator[Turn]:
    """A turn's answer is the first reply whose sound comes after its end, and before the next one's."""
    sent = log.chunks_sent_s
    moments = [sent[chunk] if chunk < len(sent) else math.inf for chunk in ends]
    for chunk, (from_s, until_s) in zip(ends, pairwise([*moments, math.inf]), strict=True):
        if _is_measured(chunk, plan):
            within = (
                each for each in log.reply_starts if each.audio_s is not None and from_s <= each.audio_s < until_s
            )
            answer = next(within, ReplyStart())
            client_ms = None if answer.audio_s is None else round(1000 * (answer.audio_s - from_s), 2)
            yield Turn(log.call, round(from_s, 6) if from_s < math.inf else None, client_ms, answer.after_turn_ms)


def _is_measured(chunk: int, plan: Plan) -> bool:
    return plan.warmup_s < (chunk + 1) * plan.chunk_ms / 1000 <= plan.units - _LAST_S
