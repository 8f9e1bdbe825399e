"""Measures a method's mel error on held-out turns, and its speed, through the server's own stage."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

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


def round_ms(synthesiser: Synthesiser, turn: Turn, speakers: int) -> float:
    """The median time for one second of speech from each of `speakers` calls in mid-turn, host work included."""
    stage, times = synthesiser.stage, []
    discarded, timed = _ROUNDS[stage.thread.device.type]
    voice, codes = stage.new_state(), np.resize(turn.codes, MAX_CALL_CODES).tolist()
    frames = np.arange(CODE_FRAMES * _VOICE_CODES) % len(turn.voice.mel)
    prompt = replace(turn.voice, codes=np.resize(turn.voice.codes, _VOICE_CODES), mel=turn.voice.mel[frames])
    synthesiser.run([Prime(prompt, voice)])
    states = [voice.fork() for _ in range(speakers)]
    for seed in range(discarded + timed):
        requests = [Vocode(state, codes, False, seed) for state in states]
        began = time.perf_counter()
        synthesiser.run(requests)
        times.append(1000 * (time.perf_counter() - began))
    for state in (voice, *states):
        state.clear()
    return statistics.median(times[discarded:])
