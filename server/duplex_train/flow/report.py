"""The result of a run, as `report.json`, `report.html` and a few lines for the terminal."""

import json
from dataclasses import asdict, dataclass
from html import escape
from pathlib import Path

import numpy as np

from duplex_bench.render import charts
from duplex_train.flow.evaluation import MelError

FORMAT = 1
FULL = "full"
_TITLES = {FULL: "Every step", "fewer_steps": "Fewer steps", "jump": "Jump", "predictor": "Predictor"}
_LITTLE_SECONDS = 600
_CURVE_POINTS = 100


@dataclass(frozen=True)
class MethodResult:
    evaluations: int
    held_out: MelError | None
    other_voice: MelError | None
    one_call_ms: float
    all_calls_ms: float
    time_share: float  # of every step's time for all calls, in alternating rounds
    cache_bytes: int  # the stage's pools for those calls
    fp32_reruns: int  # held-out chunks that overflowed fp16


@dataclass(frozen=True)
class Report:
    model: str
    weights: str
    random_weights: bool
    device: str
    precision: str
    calls: int
    speakers: int
    voices: int
    training_turns: int
    training_seconds: float
    held_out_turns: int
    predictor_parameters: int
    replay_error: float
    other_noise: MelError | None  # of every step, from other noise
    methods: dict[str, MethodResult]
    training_errors: list[float]

    @property
    def winner(self) -> str:
        return self._best("held_out") or "jump"

    def _best(self, turns: str) -> str | None:
        """The methods run as many steps, so the error decides. The free ones come first, and win a tie."""
        errors = {name: getattr(result, turns) for name, result in self.methods.items() if name != FULL}
        return min((name for name in errors if errors[name]), key=lambda name: errors[name].mean, default=None)

    @property
    def notes(self) -> list[str]:
        other, winner = self._best("other_voice"), _TITLES[self.winner]
        notes = {
            "The weights are random. This run shows speed and memory, and nothing about quality.": self.random_weights,
            f"The predictor is no better than a free method, so the winner is: {winner}.": self.winner != "predictor",
            f"It trained on {self.training_seconds:.0f} s of speech. That is little: give it ten minutes or more.": (
                self.training_seconds < _LITTLE_SECONDS
            ),
            "In a voice that it was not trained on, a free method beats the predictor. Add voices with --voice.": (
                self.winner == "predictor" and other not in (None, "predictor")
            ),
            "A low mel error does not prove that speech sounds right. Listen before you serve it.": True,
        }
        return [note for note, applies in notes.items() if applies]

    def summary(self) -> str:
        lines = [f"{'':<12}{'steps':>6}{'mel error':>11}{'other voice':>13}{'ms':>9}{'time':>7}{'cache MiB':>11}"]
        for name, result in self.methods.items():
            errors = f"{_mean(result.held_out):>11}{_mean(result.other_voice):>13}"
            cost = f"{result.all_calls_ms:>9.1f}{result.time_share:>7.0%}{result.cache_bytes / 2**20:>11,.0f}"
            lines.append(f"{_TITLES[name]:<12}{result.evaluations:>6}{errors}{cost}")
        return "\n".join([*lines, "", self._load(), f"Winner: {_TITLES[self.winner]}.", *self.notes])

    def write(self, folder: Path) -> None:
        content = {"format": FORMAT, "winner": self.winner, "notes": self.notes, **asdict(self)}
        (folder / "report.json").write_text(json.dumps(content, indent=1), "utf-8")
        (folder / "report.html").write_text(self._html(), "utf-8")

    def _load(self) -> str:
        return (
            f"Time and cache are for {self.speakers} of {self.calls} calls speaking for a second, on {self.device}. "
            "Each method's share comes from rounds that alternate with those of every step."
        )

    def _html(self) -> str:
        results = [(name, _TITLES[name], result) for name, result in self.methods.items()]
        errors = [
            (title, str(each.evaluations), _mean(each.held_out), _worst(each.held_out), _mean(each.other_voice))
            for name, title, each in results
            if name != FULL
        ]
        costs = [
            (
                title,
                f"{each.one_call_ms:.1f}",
                f"{each.all_calls_ms:.1f}",
                f"{each.time_share:.0%}",
                f"{each.cache_bytes / 2**20:,.0f}",
                str(each.fp32_reruns),
            )
            for _, title, each in results
        ]
        players = "".join(
            f'<dt>{title}</dt><dd><audio controls src="samples/{escape(name)}.wav"></audio></dd>'
            for name, title, _ in results
        )
        updates = np.array_split(np.arange(len(self.training_errors)), min(_CURVE_POINTS, len(self.training_errors)))
        curves = {"training": [(part[-1] + 1, np.take(self.training_errors, part).mean()) for part in updates]}
        if held_out := self.methods["predictor"].held_out:
            curves["held out, at the end"] = [(len(self.training_errors), held_out.mean)]
        body = [
            *map(charts.note, self.notes),
            charts.section(
                "Mel error on held-out turns",
                "The mean absolute difference from the log-mel that every step gives. For scale, running every step "
                f"from other noise changes it by {_mean(self.other_noise)}.",
                charts.table(["", "Steps run", "Mean", "Worst turn", "In another voice"], errors),
            ),
            charts.section(
                "Speed and memory",
                self._load(),
                charts.table(["", "One call, ms", "All calls, ms", "Time", "Cache, MiB", "Reruns in fp32"], costs),
            ),
            charts.section("Listen", "The first held-out turn.", f"<dl>{players}</dl>"),
            charts.section(
                "Training",
                "A held-out error far above the curve's end means that it needs more speech.",
                charts.curves("Mel error in training", curves, "update", "error"),
            ),
            charts.section("The run", "", charts.facts(self._facts())),
        ]
        return charts.document(f"A cheaper Token2Wav. Winner: {_TITLES[self.winner]}", body)

    def _facts(self) -> list[tuple[str, str]]:
        return [
            ("Model", f"{self.model}, in {self.precision}"),
            ("Flow weights", self.weights),
            ("Training turns", f"{self.training_turns}, {self.training_seconds / 60:.1f} minutes in all"),
            ("Voices", str(self.voices)),
            ("Held-out turns", str(self.held_out_turns)),
            ("Predictor", f"{self.predictor_parameters:,} parameters"),
            ("Replay of a capture", f"velocities differ by {self.replay_error:.2g}"),
        ]


def _mean(error: MelError | None) -> str:
    return f"{error.mean:.4f}" if error else "-"


def _worst(error: MelError | None) -> str:
    return f"{error.worst_turn:.4f}" if error else "-"
