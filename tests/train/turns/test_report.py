import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_bench.results import cut_offs
from duplex_bench.results.cut_offs import Silence
from duplex_train.turns import report


def scored(count, separation, seed):
    rng = np.random.default_rng(seed)
    return [
        Silence(None if i % 2 else 700, 1 / (1 + np.exp(rng.normal() - separation * (i % 2)))) for i in range(count)
    ]


@pytest.mark.parametrize(
    ("count", "ours", "theirs", "verdict", "words"),
    [
        (58, 5, 0, "too_little_data", "too little data"),
        (200, 1, 2, "no_better", "no better than Smart Turn"),
        (200, 1.1, 1, "no_better", "no better than Smart Turn"),
        (200, 3, 1, "better", "is better than Smart Turn"),
        (200, 3, None, "not_compared", "was not measured"),
        (200, -0.1, None, "no_better_than_chance", "no better than chance"),
    ],
)
def test_the_verdict_claims_only_what_the_data_shows(count, ours, theirs, verdict, words):
    comparison = report.compare(scored(count, ours, 0), None if theirs is None else scored(count, theirs, 1))
    assert comparison.verdict == verdict
    assert words in comparison.summary


@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from([0, 1, np.nan])), min_size=1, max_size=20))
def test_the_auc_of_steps_is_the_benchs(pairs):
    logits, targets = (np.tile(np.float32(each)[:, None, None], (1, 3, 10)) for each in zip(*pairs, strict=True))
    expected = cut_offs.auc([Silence(None if kind else 1, score) for score, kind in pairs if kind in (0, 1)])
    assert report.step_auc(logits, targets)["turn_over"][3] == pytest.approx(expected)
