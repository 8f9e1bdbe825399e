"""What the predictor does on the held-out calls, as `report.json` and `report.html`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from duplex_bench.render import charts
from duplex_bench.results import cut_offs
from duplex_bench.results.cut_offs import Point, Silence
from duplex_model.speech.end_of_turn import WAITS
from duplex_train.turns.calls import STEP_S
from duplex_train.turns.labels import HORIZONS, TARGETS

TIMER, SMART_TURN, TRAINED = "Timer", "Smart Turn", "Trained"
_ENOUGH = 30  # true ends, and pauses
_STANDARD_ERRORS = 1.96

Verdict = Literal["too_little_data", "no_better_than_chance", "not_compared", "no_better", "better"]


class Comparison(BaseModel):
    verdict: Verdict
    summary: str
    auc: float | None
    smart_turn_auc: float | None
    ends: int
    pauses: int
    at_defaults: dict[str, Point]
    curves: dict[str, list[Point]]


class Split(BaseModel):
    calls: list[str]
    minutes: float
    decisions: int


class Report(Comparison):
    format: Literal[1] = 1
    backbone: str
    model: str
    splits: dict[str, Split]
    unused: list[str]
    notes: list[str]
    layer_weights: dict[int, float]
    step_auc: dict[str, list[float | None]]  # by target and horizon
    validation_losses: list[float]
    cache_cosine: float
    served_difference: float | None


def compare(trained: Sequence[Silence], smart_turn: Sequence[Silence] | None) -> Comparison:
    """Takes the same silences with each model's probabilities."""
    ends, waits = sum(each.ms is None for each in trained), WAITS["medium"]
    at_defaults, curves = {}, {}
    if ends:
        at_defaults[TIMER] = cut_offs.point(trained, lambda _: waits.timer_ms)
        curves[TIMER] = cut_offs.timer_curve(trained)
        for name, silences in ((SMART_TURN, smart_turn), (TRAINED, trained)):
            if silences:
                at_defaults[name] = cut_offs.point(silences, lambda each: waits.choose(each.probability, False))
                curves[name] = cut_offs.model_curve(silences)
    auc, baseline, pauses = cut_offs.auc(trained), cut_offs.auc(smart_turn or ()), len(trained) - ends
    verdict: Verdict
    if min(ends, pauses) < _ENOUGH:
        verdict = "too_little_data"
        summary = (
            f"There is too little data to judge the predictor. The held-out calls have {ends} true ends and "
            f"{pauses} pauses, and it takes {_ENOUGH} of each. Train on more calls."
        )
    elif smart_turn and not _beats(trained, smart_turn):
        verdict = "no_better"
        summary = (
            f"The predictor is no better than Smart Turn, as far as these calls can show: its AUC is {auc:.2f} "
            f"against {baseline:.2f}. Keep Smart Turn."
        )
    elif not _beats(trained, [Silence(each.ms, 0.5) for each in trained]):
        verdict, summary = "no_better_than_chance", f"The predictor is no better than chance: its AUC is {auc:.2f}."
    elif smart_turn:
        verdict = "better"
        summary = (
            f"The predictor is better than Smart Turn on these calls: its AUC is {auc:.2f} against {baseline:.2f}."
        )
    else:
        verdict = "not_compared"
        summary = f"The predictor's AUC is {auc:.2f}. Whether it is better than Smart Turn was not measured."
    return Comparison(
        verdict=verdict,
        summary=summary,
        auc=auc,
        smart_turn_auc=baseline,
        ends=ends,
        pauses=pauses,
        at_defaults=at_defaults,
        curves=curves,
    )


def step_auc(logits: NDArray[np.float32], targets: NDArray[np.float32]) -> dict[str, list[float | None]]:
    """Both are [steps, targets, horizons]. `cut_offs.auc` would take too long on this many."""

    def auc(target: int, horizon: int) -> float | None:
        yes, no = (logits[targets[:, target, horizon] == kind, target, horizon] for kind in (1, 0))
        return float(_share_below(yes, no).mean()) if len(yes) and len(no) else None

    return {name: [auc(target, horizon) for horizon in range(HORIZONS)] for target, name in enumerate(TARGETS)}


def _share_below(scores: NDArray[np.floating], others: NDArray[np.floating]) -> NDArray[np.float64]:
    others = np.sort(others)
    return (np.searchsorted(others, scores, "left") + np.searchsorted(others, scores, "right")) / (2 * len(others))


def _beats(first: Sequence[Silence], second: Sequence[Silence]) -> bool:
    """DeLong's test of two AUCs on the same silences."""
    is_end = np.array([each.ms is None for each in first])
    a, b = (np.array([each.probability for each in silences]) for silences in (first, second))
    by_end, by_pause = (_share_below(a[at], a[~at]) - _share_below(b[at], b[~at]) for at in (is_end, ~is_end))
    error = np.sqrt(by_end.var(ddof=1) / len(by_end) + by_pause.var(ddof=1) / len(by_pause))
    return bool(by_end.mean() > _STANDARD_ERRORS * error)


def html(report: Report) -> str:
    return charts.document("Turn predictor", _sections(report))


def _sections(report: Report) -> Iterator[str]:
    yield from map(charts.note, (report.summary, *report.notes))
    if report.curves:
        aucs: Mapping[str, float | None] = {SMART_TURN: report.smart_turn_auc, TRAINED: report.auc}
        rows = [
            (name, _number(aucs.get(name)), f"{each.cut_off_share:.0%}", f"{each.mean_wait_ms:.0f} ms")
            for name, each in report.at_defaults.items()
        ]
        yield charts.section(
            "With the server's default waits",
            f"The held-out calls have {report.ends} true ends and {report.pauses} pauses within turns. The AUC is the "
            "chance that an end scores higher than a pause, 200 ms into the silence. The caller's words are not used.",
            charts.table(("", "AUC", "Pauses cut off", "Mean wait after an end"), rows),
        )
        yield charts.section(
            "Cut-offs against wait",
            "Lower is better. A model's curve has the best thresholds and waits for these calls, which flatters it.",
            charts.cut_off_curves(report.curves),
        )
        yield charts.section(
            "Every step",
            "The AUC of each target, by seconds ahead.",
            charts.table(
                ("", *(f"{STEP_S * horizon:.1f}" for horizon in range(1, HORIZONS + 1))),
                [(name.replace("_", " "), *map(_number, row)) for name, row in report.step_auc.items()],
            ),
        )
    bars = {f"Layer {layer}": {"weight": 100 * weight} for layer, weight in report.layer_weights.items()}
    yield charts.section(
        "The layers' weights",
        "The head reads this mix of the backbone's layers. The first is the frozen towers' output.",
        charts.stacked_bars("The layers' weights", bars, "%"),
    )
    splits = [
        (name.replace("_", " "), str(len(each.calls)), f"{each.minutes:.1f}", str(each.decisions))
        for name, each in report.splits.items()
    ]
    facts = [
        ("Backbone", f"{report.backbone}: {report.model}"),
        ("Cache", f"Agrees with streaming at a lowest cosine of {report.cache_cosine:.6f}"),
    ]
    if report.served_difference is not None:
        facts.append(("Served model", f"Within {report.served_difference:.1e} of the scores in this report"))
    yield charts.section(
        "The calls",
        "Each call is in one split. Validation picks the epoch and calibrates the score.",
        charts.table(("", "Calls", "Minutes", "Ends and pauses"), splits),
    )
    yield charts.facts([*facts, *(("Not used", reason) for reason in report.unused)])


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"
