"""What a caller says to a server that follows the script of random weights, and when.

The caller asks a question in each pause, says a backchannel over every second reply, and interrupts one reply in ten.
"""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np

from duplex_bench.errors import BenchError
from duplex_bench.simulation.clips import loud_spans
from duplex_bench.simulation.plan import Plan
from duplex_bench.simulation.player import mix_into
from duplex_model.engine import INPUT_RATE, Samples
from duplex_model.errors import BadInputError
from duplex_model.resources import ASSETS
from duplex_model.speech.media import read_audio
from duplex_model.synthetic.script import CYCLE_UNITS, TURN_UNITS

NOISE_DBFS = -45  # the server's voice detector rests only below -55
SPEECH_DBFS = -18  # RMS, as after a browser's gain control; a much softer voice is muted together with its echo
CUT_SHARE = 0.1
VERDICT_S = 2  # an utterance is measured only if the call lasts this much longer

# From the first sample of a turn's first unit. Its reply is heard from about 1.3 s to 7 s, and the next from 11.3 s.
# An interruption lasts into the turn's last unit, so the script does not speak again before its next turn.
_OVER_REPLY_S, _QUESTION_S = 3.3, 7.6
_SHORTEST_S, _LONGEST_S = 1.0, 3.0
# A recogniser with random weights finds no words, so speech cuts a reply only if it lasts 1.1 s without a pause.
_UNBROKEN_S, _BREAK_S = 1.5, 0.15
_FORCED_UNITS = 3  # in which a new call listens
_MOST_FILES, _MOST_QUESTIONS, _MOST_FILE_S = 256, 64, 60
_SUFFIXES = (".wav", ".opus", ".ogg", ".flac", ".mp3", ".m4a")

Kind = Literal["question", "backchannel", "interruption"]


@dataclass(frozen=True)
class Speech:
    """The recordings that callers choose from."""

    questions: list[Samples]
    interruptions: list[Samples]
    backchannel: Samples


@dataclass(frozen=True)
class Utterance:
    """Positions count samples from the start of the call."""

    kind: Kind
    start: int
    end: int


@cache
def read_speech(folder: str | None) -> Speech:
    """Takes the utterances that fit the script's pause, from the folder or else from the shipped clips."""
    files = [ASSETS / "check_question.wav", ASSETS / "sample_call.wav"] if folder is None else _audio_files(folder)
    questions = list(islice((question for file in files for question in _questions_in(file)), _MOST_QUESTIONS))
    pause = round(_BREAK_S * INPUT_RATE)
    interruptions = [each for each in questions if loud_spans(each, pause)[0].end >= _UNBROKEN_S * INPUT_RATE]
    if not interruptions:
        raise BenchError(
            f"'{folder}' has no audio file ({', '.join(_SUFFIXES)}) with an utterance of "
            f"{_UNBROKEN_S:g} to {_LONGEST_S:g} s without a pause."
        )
    return Speech(questions, interruptions, _levelled(read_audio(ASSETS / "backchannel.wav")))


def _audio_files(folder: str) -> list[Path]:
    try:
        return sorted(path for path in Path(folder).iterdir() if path.suffix.lower() in _SUFFIXES)[:_MOST_FILES]
    except OSError as error:
        raise BenchError(f"Cannot read the folder '{folder}': {error.strerror}.") from error


def _questions_in(file: Path) -> list[Samples]:
    try:
        samples = read_audio(file, max_seconds=_MOST_FILE_S, cut=True)
    except (BadInputError, ImportError) as error:
        raise BenchError(f"Cannot take speech from '{file}': {error}") from error
    found = (_levelled(samples[start:end]) for start, end in loud_spans(samples))
    return [each for each in found if _SHORTEST_S <= len(each) / INPUT_RATE <= _LONGEST_S]


def _levelled(samples: Samples) -> Samples:
    gain = 10 ** (SPEECH_DBFS / 20) / np.sqrt(np.square(samples).mean())
    levelled: Samples = np.clip(samples * gain, -0.95, 0.95).astype(np.float32)
    return levelled


@cache
def _room_noise() -> Samples:
    return np.random.default_rng(0).normal(0, 10 ** (NOISE_DBFS / 20), 30 * INPUT_RATE).astype(np.float32)


class Conversation:
    """One caller's microphone signal for `units` seconds, without echo."""

    def __init__(self, speech: Speech, plan: Plan, call: int, units: int) -> None:
        rng = random.Random(f"{plan.seed}/{call}/conversation")
        self._noise_offset = rng.randrange(len(_room_noise()))
        self._speech: list[tuple[Utterance, Samples]] = []
        for kind, start_s in _schedule(plan, call, units, rng):
            choices = {"question": speech.questions, "interruption": speech.interruptions}
            samples, start = rng.choice(choices.get(kind, [speech.backchannel])), round(start_s * INPUT_RATE)
            self._speech.append((Utterance(kind, start, start + len(samples)), samples))
        self.utterances = [utterance for utterance, _ in self._speech]

    def read(self, first: int, count: int) -> Samples:
        """Call this in order, for at most a second at a time."""
        chunk = _room_noise()[(self._noise_offset + first) % (len(_room_noise()) - INPUT_RATE) :][:count].copy()
        while self._speech and self._speech[0][0].end <= first:
            del self._speech[0]
        for utterance, samples in self._speech[:2]:
            mix_into(chunk, samples, utterance.start - first)
        return chunk


def _schedule(plan: Plan, call: int, units: int, rng: random.Random) -> Iterator[tuple[Kind, float]]:
    turns = range(-plan.script_phase(call), units, CYCLE_UNITS)  # the first unit of each
    whole = [turn for turn in turns if turn >= (_FORCED_UNITS if plan.start == "fresh" else 0)]
    measured = [turn for turn in whole if plan.warmup_s <= turn + _OVER_REPLY_S <= units - _LONGEST_S - VERDICT_S]
    # A call hears too few replies for a tenth of them, so the fractions are carried from one call to the next.
    cuts_per_call = CUT_SHARE * (units - plan.warmup_s + TURN_UNITS) / CYCLE_UNITS
    cuts = math.ceil((call + 1) * cuts_per_call) - math.ceil(call * cuts_per_call)
    interrupted = rng.sample(measured, min(cuts, len(measured)))
    for number, turn in enumerate(turns, call):
        if turn in interrupted:
            yield "interruption", turn + _OVER_REPLY_S
        elif turn in whole and number % 2:
            yield "backchannel", turn + _OVER_REPLY_S
        if 0 <= turn + _QUESTION_S < units:
            yield "question", turn + _QUESTION_S
