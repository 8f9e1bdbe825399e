"""Measures a method's mel error on held-out turns, and its speed, through the server's own stage."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from duplex_model.engine import Samples
from duplex_model.minicpmo.nn.token2wav.config import CODE_FRAMES, MAX_CALL_CODES
from duplex_model.minicpmo.runtime.token2wav import Prime, Vocode
from duplex_train.flow.synthesis import Synthesiser, Turn

# Rounds to discard and to time. The caches reach their length in two, and share the least with each other after six.
_ROUNDS = {"cuda": (6, 21), "cpu": (2, 3)}
_VOICE_CODES = 150  # the six seconds that the pools are sized for. A longer voice would time their offloading


@dataclass(frozen=True)
class Spoken:
    mel: NDArray[np.float32]
    samples: Samples
    finite: bool


@dataclass(frozen=True)
class MelError:
    """The mean absolute difference from the full solver's log-mel."""

    mean: float
    worst_turn: float


@dataclass(frozen=True)
class Timing:
    """Medians over the rounds."""

    ms: float
    share: float  # of the full solver's time


def speak(synthesiser: Synthesiser, turn: Turn) -> Spoken:
    _, *chunks = synthesiser.speak(turn)
    return Spoken(
        np.concatenate([chunk.trace.mel for chunk in chunks if chunk.trace]),
        np.concatenate([chunk.samples for chunk in chunks]),
        all(chunk.finite for chunk in chunks),
    )


def mel_error(spoken: Sequence[Spoken], full: Sequence[Spoken]) -> MelError | None:
    """None without turns, or if one of them is not finite."""
    if not spoken or not all(turn.finite for turn in (*spoken, *full)):
        return None
    turns = [np.abs(ours.mel - theirs.mel).mean(dtype=np.float64) for ours, theirs in zip(spoken, full, strict=True)]
    return MelError(float(np.average(turns, weights=[len(turn.mel) for turn in full])), float(max(turns)))


def time_stage(synthesiser: Synthesiser, turn: Turn, speakers: int, full: Synthesiser) -> Timing:
    """One second of speech from each of `speakers` calls in mid-turn, host work included.

    The host's and the device's speed drift, so each round is compared with one that the `full` solver runs next to it.
    """
    ours = _rounds_ms(synthesiser, turn, speakers)
    if synthesiser is full:
        return Timing(statistics.median(ours), 1)
    pairs = list(zip(ours, _rounds_ms(full, turn, speakers), strict=True))
    return Timing(statistics.median(ms for ms, _ in pairs), statistics.median(ms / full_ms for ms, full_ms in pairs))


def _rounds_ms(synthesiser: Synthesiser, turn: Turn, speakers: int) -> Iterator[float]:
    stage = synthesiser.stage
    discarded, timed = _ROUNDS[stage.thread.device.type]
    voice, codes = stage.new_state(), np.resize(turn.codes, MAX_CALL_CODES).tolist()
    frames = np.arange(CODE_FRAMES * _VOICE_CODES) % len(turn.voice.mel)
    prompt = replace(turn.voice, codes=np.resize(turn.voice.codes, _VOICE_CODES), mel=turn.voice.mel[frames])
    synthesiser.run([Prime(prompt, voice)])
    states = [voice.fork() for _ in range(speakers)]
    for seed in range(discarded + timed):
        requests = [Vocode(state, codes, False, seed) for state in states]
        began = perf_counter()
        synthesiser.run(requests)
        if seed >= discarded:
            yield 1000 * (perf_counter() - began)
    for state in (voice, *states):
        state.clear()
