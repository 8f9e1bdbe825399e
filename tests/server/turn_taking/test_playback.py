import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_server.turn_taking.playback import DUCKED_GAIN, Playback

SECOND = np.full(24_000, 0.5, np.float32)


class Rig:
    def __init__(self):
        self.now = 100.0
        self.playback = Playback(250, lambda: self.now, keep_audio=True)

    def after(self, seconds):
        self.now += seconds
        return self.playback


def test_a_reply_plays_after_the_buffer_and_stands_still_while_nothing_has_come():
    rig = Rig()
    rig.playback.add(1, SECOND, last=False)
    assert (rig.after(0.2).under_way, rig.playback.playing) == (True, False)
    assert rig.after(0.55).played_s == pytest.approx(0.5, abs=1e-3)
    assert (rig.after(2).played_s, rig.playback.playing) == (1, True)
    rig.playback.add(1, SECOND, last=True)
    assert rig.after(0.5).played_s == pytest.approx(1.5, abs=1e-3)
    assert not rig.after(0.6).under_way


def test_a_reply_waits_for_the_one_before_unless_that_was_flushed():
    for flushed, played_s in [(False, 0), (True, 0.5)]:
        rig = Rig()
        rig.playback.add(1, np.tile(SECOND, 2), last=True)
        if flushed:
            rig.playback.flush()
        rig.playback.add(2, SECOND, last=True)
        assert rig.after(0.75).played_s == pytest.approx(played_s, abs=1e-3)


@pytest.mark.parametrize("reported_s", [0.1, 0.6, 0.9, 1.7])
def test_a_report_moves_the_estimate(reported_s):
    rig = Rig()
    rig.playback.add(1, np.tile(SECOND, 3), last=True)
    rig.after(1).report(1, reported_s)
    assert rig.after(0.5).played_s == pytest.approx(reported_s + 0.5, abs=1e-3)


def test_the_loudspeaker_has_the_speech_where_it_played_and_as_loud():
    rig = Rig()
    rig.playback.add(1, SECOND, last=True)
    rig.after(0.5).duck(True)
    rig.after(0.25).flush()
    sound = rig.playback.loudspeaker(100 * 16_000, 101 * 16_000)
    assert sound[[2000, 6000, 10_000, 14_000]] == pytest.approx([0, 0.5, 0.5 * DUCKED_GAIN, 0], abs=0.01)


STEPS = st.one_of(
    st.tuples(st.just("add"), st.sampled_from([0, 1, 4801, 24_000, 400_000]), st.booleans()),
    st.tuples(st.sampled_from(["wait", "report", "repeat", "hear"]), st.floats(0, 3), st.booleans()),
    st.tuples(st.sampled_from(["flush", "duck", "hold"]), st.none(), st.booleans()),
)


@given(st.lists(STEPS, max_size=30))
def test_whatever_happens_the_position_is_within_the_reply_and_it_ends(steps):
    rig, reply = Rig(), 1
    playback = rig.playback
    for name, amount, switch in [("add", 10, False), *steps]:
        match name:
            case "add":
                playback.add(reply, SECOND.take(range(amount), mode="wrap") if amount else None, last=switch)
                reply += switch
            case "wait":
                rig.after(amount)
            case "report":
                playback.report(reply - switch, amount)
            case "repeat":
                playback.repeat(amount)
            case "hear":
                if (start := playback.place_input(int(amount * 1600), 300)) is not None:
                    assert np.abs(playback.loudspeaker(start - 300, start + 5000)).max() < 0.7
            case "flush":
                playback.flush()
                assert not playback.under_way
            case _:
                getattr(playback, name)(switch)
        assert 0 <= playback.played_s <= playback.sent_s
        assert playback.under_way or not playback.playing
        assert len(playback._audio) <= 31 * 16_000 + 400_000
    playback.add(reply, None, last=True)
    playback.hold(False)
    assert not rig.after(600).under_way


def test_a_later_reply_plays_only_from_its_own_first_sound():
    rig = Rig()
    rig.playback.add(1, SECOND, last=True)
    rig.after(50).add(2, SECOND, last=False)
    assert [rig.after(0.2).playing, rig.after(0.2).playing] == [False, True]


def test_a_reply_that_was_reported_whole_is_over():
    rig = Rig()
    rig.playback.add(1, SECOND, last=True)
    rig.after(1.05).report(1, 1.0)
    assert not rig.playback.under_way
