"""The targets, and the silences that a server would judge. All come from the two sides' voice activity."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from duplex_model.engine import INPUT_RATE, Samples
from duplex_model.speech.activity import FRAME_SAMPLES, VoiceActivity
from duplex_model.speech.end_of_turn import ASK_MS, WAITS, ModelledEnd
from duplex_model.speech.turns import Cue, SilenceTimeout, TurnDetector
from duplex_train.turns.calls import STEP_S, Call

TARGETS = ("caller_speaks", "other_speaks", "turn_over")
HORIZONS = 10

_GOES_ON_S = 1.0  # a side that speaks again this soon had not finished. For a caller, it counts from the reply
_ABANDONED_S = 3.0  # a silence of both sides that ends a turn

Span = tuple[float, float]


class Decision(NamedTuple):
    """A silence. The policy hands samples [start, end) to its turn model."""

    start: int
    end: int
    pause_ms: float | None  # None: it is a true end


class Labels(BaseModel):
    seconds: float
    caller: list[Span]
    other: list[Span]
    over: list[Span]
    unknown: list[Span]  # the call ends too soon to tell whether the turn is over
    decisions: list[Decision]

    def targets(self, times_s: NDArray[np.floating]) -> NDArray[np.float32]:
        """[times, targets, horizons], with NaN for what the call does not show."""
        ahead_s = times_s[:, None] + STEP_S * np.arange(1, HORIZONS + 1)
        values = np.stack([_within(spans, ahead_s) for spans in (self.caller, self.other, self.over)], axis=1)
        hidden = np.repeat((ahead_s >= self.seconds)[:, None], len(TARGETS), axis=1)
        hidden[:, -1] |= _within(self.unknown, ahead_s)
        return np.where(hidden, np.nan, values).astype(np.float32)


def label(call: Call, activity: VoiceActivity) -> Labels:
    caller, asks = _listen(call.caller.samples, activity)
    return from_activity(len(call.other) / INPUT_RATE, caller, _listen(call.other, activity)[0], asks)


def from_activity(seconds: float, caller: list[Span], other: list[Span], asks: dict[int, tuple[int, int]]) -> Labels:
    """`asks` has the samples for the turn model after a span of the caller's, by its index."""
    over, unknown, decisions = [(0.0, caller[0][0] if caller else seconds)], [], []
    replies = _joined(other)
    for index, (began_s, silent_s) in enumerate(caller):
        is_last, asked_s = index + 1 == len(caller), silent_s + ASK_MS / 1000
        resumed_s = seconds if is_last else caller[index + 1][0]
        reply_s = next((start for start, end in other if end > asked_s), np.inf)
        is_end = resumed_s >= min(max(reply_s, silent_s) + _GOES_ON_S, silent_s + _ABANDONED_S)
        if is_end:
            over.append((silent_s, resumed_s))
        elif is_last:
            unknown.append((silent_s, seconds))
        # A server does not ask its turn model about speech over a reply.
        is_over_reply = any(start <= began_s and asked_s < end for start, end in replies)
        if index in asks and not is_over_reply and (is_end or not is_last):
            decisions.append(Decision(*asks[index], None if is_end else round(1000 * (resumed_s - silent_s))))
    return Labels(seconds=seconds, caller=caller, other=other, over=over, unknown=unknown, decisions=decisions)


def _joined(spans: list[Span]) -> list[Span]:
    """Whole replies. The detector ends a span at every breath."""
    joined: list[Span] = []
    for start, end in spans:
        goes_on = joined and start - joined[-1][1] < _GOES_ON_S
        joined.append((joined.pop()[0] if goes_on else start, end))
    return joined


def _listen(samples: Samples, activity: VoiceActivity) -> tuple[list[Span], dict[int, tuple[int, int]]]:
    """Runs the server's own detector and policy, as for a caller who never sounds finished."""
    waits, probability = WAITS["medium"], activity.stream()
    detector, policy = TurnDetector(SilenceTimeout(waits.unsure_ms)), ModelledEnd(waits)
    spans: list[Span] = []
    asks, speech_ms = {}, 0
    for now, frame in _frames(samples):
        cue, now_s = detector.step(probability(frame)), now / INPUT_RATE
        policy.add(frame, detector)
        if cue is Cue.SPEECH:
            spans.append((now_s - (detector.speech_ms - speech_ms) / 1000, now_s))
        elif detector.speech_ms > speech_ms:
            spans[-1] = spans[-1][0], now_s
        speech_ms = detector.speech_ms
        if candidate := policy.new_candidate(detector):
            end = now - (detector.silence_ms - ASK_MS) * INPUT_RATE // 1000
            asks[len(spans) - 1] = end - len(candidate.samples), end
    return spans, asks


def _frames(samples: Samples) -> Iterator[tuple[int, Samples]]:
    return ((end, samples[end - FRAME_SAMPLES : end]) for end in range(FRAME_SAMPLES, len(samples) + 1, FRAME_SAMPLES))


def _within(spans: list[Span], times_s: NDArray[np.floating]) -> NDArray[np.bool_]:
    inside: NDArray[np.bool_] = np.searchsorted(np.ravel(spans), times_s, side="right") % 2 == 1
    return inside
