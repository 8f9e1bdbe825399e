import numpy as np
import pytest

from duplex_bench.suites.agent.live import LiveTrial, Player
from duplex_bench.suites.agent.suite import Result, checks
from duplex_bench.suites.agent.tool_calls import is_right


@pytest.mark.parametrize(
    ("calls", "wanted", "right"),
    [
        ([("timer", '{"minutes": 3}')], "timer", True),
        ([("timer", '{"minutes": 30}')], "timer", False),
        ([("timer", '{"minutes": 3')], "timer", False),
        ([("timer", '{"minutes": 3}')] * 2, "timer", False),
        ([("other", '{"minutes": 3}')], "timer", False),
        ([], "timer", False),
        ([("timer", "{}")], None, False),
        ([], None, True),
    ],
)
def test_a_call_is_right_only_with_its_name_and_its_values(calls, wanted, right):
    assert is_right(calls, wanted, {"minutes": "3"} if wanted else {}) == right


def test_silence_begins_when_the_queued_sound_has_played_and_a_short_pause_is_none():
    player = Player()
    for level, seconds in ((0.5, 1), (0, 0.3), (0.01, 0.5), (0, 1), (0.5, 1)):
        player.add(np.full(round(24_000 * seconds), level, np.float32), 10)
    assert player.silent_from(10.5) == pytest.approx(11.8)
    assert player.silent_from(12) is None


def test_a_reply_that_went_on_counts_against_the_median():
    def met(*times):
        return next(checks(Result(1, None, None, live=[LiveTrial("", each) for each in times]))).met

    assert (met(600, 700, None), met(600, None, None), met(701)) == (True, False, False)
