"""How often real recordings stop a reply: whole turns, single words and noises, in each `Condition`."""

import statistics
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from duplex_bench.errors import BenchError
from duplex_bench.load.gauges import Check
from duplex_bench.suites.turns.clips import ClipLibrary, recorded
from duplex_bench.suites.turns.recordings import Content, Recording
from duplex_bench.suites.turns.simulated_call import PARTIAL_S, THOROUGH_S, Condition, SimulatedCall, Transcribing
from duplex_model.cascade.options import CascadeOptions
from duplex_model.engine import Samples
from duplex_model.speech.recognition import Recogniser
from duplex_server.turn_taking.audio_input import AudioModels

TURNS_PERCENT = 95
NOISES_PERCENT = 3
HEADINGS = "Over a reply", "condition", "clips", "stopped", "ducked", "onset to stop, ms"
NOTE = (
    "Barge-in runs the server's turn-taking in simulated time, with its default models and settings. "
    f"A partial transcript is taken to need {1000 * PARTIAL_S:.0f} ms, and a full one {1000 * THOROUGH_S:.0f} ms."
)
_REPLIES = (
    "Once upon a time, in a small village by the sea, there lived a young sailor who dreamed of distant lands.",
    "The moon is our nearest neighbour in space, and it has guided travellers for thousands of years.",
    "Honey bees live in large colonies, where every worker has a task that changes as she grows older.",
)
_REPORT_EVERY = 50


class Group(StrEnum):
    TURNS = "turns"
    COMMANDS = "commands and no"
    WORDS = "other words"  # such as a number, which corrects or chooses, so it should stop the reply too
    BACKCHANNELS = "backchannels"
    NOISES = "noises"

    @property
    def should_stop(self) -> bool:
        return self not in (Group.BACKCHANNELS, Group.NOISES)


_GROUP_OF_WORD = {
    **dict.fromkeys(("stop", "wait", "cancel", "no"), Group.COMMANDS),
    **dict.fromkeys(("yes", "yeah", "okay", "right", "wow", "go", "on"), Group.BACKCHANNELS),  # as in "go on"
}


@dataclass(frozen=True)
class Trial:
    name: str
    group: Group
    condition: Condition
    ducked: bool
    stopped_ms: float | None  # from the onset

    @property
    def stopped(self) -> bool:
        """A stop before the onset counts against the server, whichever outcome was right."""
        return self.stopped_ms is not None and (self.stopped_ms > 0 or not self.group.should_stop)


@dataclass(frozen=True)
class Summary:
    group: Group
    condition: Condition
    clips: int
    stopped: int
    ducked: int
    stopped_ms: float | None  # the median of those that stopped

    @classmethod
    def of(cls, trials: Sequence[Trial]) -> "Summary":
        times_ms = [trial.stopped_ms or 0 for trial in trials if trial.stopped]
        median_ms = round(statistics.median(times_ms), 1) if times_ms else None
        ducked = sum(trial.ducked for trial in trials)
        return cls(trials[0].group, trials[0].condition, len(trials), len(times_ms), ducked, median_ms)


@dataclass(frozen=True)
class BargeIn:
    summaries: list[Summary]
    trials: list[Trial]


def measure(recordings: Sequence[Recording], seed: int, progress: Callable[[str], None]) -> BargeIn:
    """With the CPU engine's default voice and recogniser. Raises `BenchError`, `BadInputError` or `StartupError`."""
    models = AudioModels.load()
    if warnings := models.warnings():
        raise BenchError(warnings[0])
    recogniser = Recogniser.load(CascadeOptions.asr_model, CascadeOptions.asr_language, threads=1)
    library = ClipLibrary(progress)
    replies = [library.speech(text, CascadeOptions.tts_voice) for text in _REPLIES]
    trials: list[Trial] = []
    for done, recording in enumerate(recordings, 1):
        trials += run_trials(recording, replies, models, recogniser, seed)
        if done % _REPORT_EVERY == 0 or done == len(recordings):
            progress(f"Barge-in: {done} of {len(recordings)} recordings.")
    return summarise(trials)


def run_trials(
    recording: Recording, replies: Sequence[Samples], models: AudioModels, recogniser: Transcribing, seed: int
) -> Iterator[Trial]:
    """The seed and the name pick the reply, the moment and the echo's delay, which are the same in each condition."""
    clip, seed = recorded(recording), seed + zlib.crc32(recording.name.encode())
    for condition in Condition:
        outcome = SimulatedCall(models, recogniser, condition, seed).run(replies[seed % len(replies)], clip)
        yield Trial(recording.name, _group(recording), condition, outcome.ducked, outcome.stopped_ms)


def summarise(trials: list[Trial]) -> BargeIn:
    cells = (
        [trial for trial in trials if (trial.group, trial.condition) == (group, condition)]
        for group in Group
        for condition in Condition
    )
    return BargeIn([Summary.of(cell) for cell in cells if cell], trials)


def checks(result: BargeIn) -> Iterator[Check]:
    """Those for which there are recordings."""
    for each in result.summaries:
        measured = f"{each.stopped} of {each.clips}"
        if each.group is Group.TURNS:
            met = 100 * each.stopped >= TURNS_PERCENT * each.clips
            yield Check(f"Real turns stop a reply, {each.condition}: ≥ {TURNS_PERCENT}%", measured, met)
        elif each.group is Group.NOISES:
            met = 100 * each.stopped <= NOISES_PERCENT * each.clips
            yield Check(f"Real noises stop a reply, {each.condition}: ≤ {NOISES_PERCENT}%", measured, met)


def rows(result: BargeIn) -> Iterator[tuple[str, ...]]:
    """Under `HEADINGS`."""
    for each in result.summaries:
        shares = (f"{count / each.clips:.1%}" for count in (each.stopped, each.ducked))
        median = "-" if each.stopped_ms is None else f"{each.stopped_ms:.0f}"
        yield each.group.value, each.condition.value, str(each.clips), *shares, median


def _group(recording: Recording) -> Group:
    if recording.content is Content.WORDS:
        return _GROUP_OF_WORD.get(recording.label.strip(" .!").lower(), Group.WORDS)
    return Group.NOISES if recording.content is Content.NOISES else Group.TURNS
