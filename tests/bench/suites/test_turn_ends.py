import json
from dataclasses import replace

import numpy as np
import pytest
import soundfile

from duplex_bench.errors import BenchError
from duplex_bench.results import cut_offs
from duplex_bench.results.cut_offs import Point, Silence
from duplex_bench.suites.turns import ends
from duplex_bench.suites.turns.pauses import Turn, gaps_after_leading_words
from duplex_bench.suites.turns.recordings import Content, Part, find
from duplex_model.engine import Recognised

TONE = np.random.default_rng(0).normal(0, 1e-3, 8000).astype(np.float32)
SOUND = np.concatenate([TONE, 0.3 * np.sin(np.arange(32_000, dtype=np.float32) / 5), TONE])
SILENCES = [Silence(500, 0.2), Silence(900, 0.8, "With a."), Silence(None, 0.8, "Yes.", 50), Silence(None, 0.9, "", 70)]


def write(path, samples=SOUND):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, 16_000)


def test_recordings_are_sorted_by_their_folders_and_no_source_is_in_both_parts(tmp_path):
    index = [{"file": f"{number}.wav", "speaker": number % 7, "label": "no"} for number in range(28)]
    for name in [*(f"Words/{entry['file']}" for entry in index), "noises/dogs/a.FLAC", "é.wav", "meetings/b.wav"]:
        write(tmp_path / name, TONE)
    (tmp_path / "._é.wav").write_text("left by a Mac")
    (tmp_path / "Words/index.jsonl").write_text("\r\n\r\n".join(map(json.dumps, index)), "utf-8-sig")
    (tmp_path / "meetings/index.jsonl").write_text('{"file": "b.wav", "speakers": ["A", "B"]}')
    every, tune, report = (find(tmp_path, part) for part in (Part.ALL, Part.TUNE, Part.REPORT))
    assert [sum(each.content == content for each in every) for content in Content] == [1, 28, 1]
    assert len(tune) + len(report) == 30
    assert not {each.source for each in tune} & {each.source for each in report}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{", "line 2: Invalid JSON"),
        ('{"name": "a.wav"}', "line 2: file: Field required"),
        ('{"file": "b.wav"}', "b.wav"),
    ],
)
def test_a_mistake_in_an_index_is_named(tmp_path, line, cause):
    write(tmp_path / "a.wav")
    (tmp_path / "index.jsonl").write_text(f'{{"file": "a.wav"}}\n{line}')
    with pytest.raises(BenchError, match=cause):
        find(tmp_path, Part.ALL)


def test_a_pause_goes_after_an_inner_leading_word():
    assert gaps_after_leading_words("_A|TTEA||WI_TH__|_AA|S_OO_OME|M_ILK|A_") == [("WITH", 14, 18), ("A", 20, 21)]


def test_an_inserted_pause_is_found_with_its_length_and_the_true_end_with_its_lag(tmp_path):
    write(tmp_path / "a.wav")
    turn = Turn.of(find(tmp_path, Part.ALL)[0]).with_pause(24_000, "with", 0.9)
    assert turn.end == 40_000 + 14_400
    assert turn.samples[24_000:38_400].std() == pytest.approx(TONE.std(), rel=0.1)
    pause, end = ends.silences_of(
        turn, lambda frame: float(frame.std() > 0.01), len, lambda sound: Recognised(str(len(sound)), True)
    )
    assert (pause.ms, end.ms) == (pytest.approx(900, abs=64), None)
    assert 0 <= end.lag_ms < 32
    assert (int(pause.words) < int(end.words), pause.doubtful_end, end.doubtful_end) == (True, True, True)


def test_cut_offs_are_counted_against_the_wait_after_true_ends():
    result = ends.summarise("any", [], 0, SILENCES)
    assert list(result.settings.values()) == [Point(0.5, 660, 660), Point(0.5, 410, 410), Point(0, 410, 410)]
    assert result.auc == 0.875
    timer, model, with_words = result.curves.values()
    assert (timer[0], next(each for each in timer if not each.cut_off_share)) == (
        Point(1, 260, 260),
        Point(0, 1010, 1010),
    )
    assert (model[0], model[-1], with_words) == (Point(0.5, 310, 310), Point(0, 685, 685), [Point(0, 310, 310)])
    assert cut_offs.auc(SILENCES[2:]) is None
    doubted = ends.summarise("any", [], 0, [replace(each, words="Get it?", doubtful_end=True) for each in SILENCES])
    assert list(doubted.settings.values())[1:] == [Point(0.5, 410, 410), Point(0, 1260, 1260)]


@pytest.mark.parametrize(
    ("cuts", "times", "met"),
    [([1, 0, 0], [400, 500, None], [True, True]), ([1, 1, 0], [400, 501, None], [False, False])],
)
def test_the_live_turns_are_held_to_their_targets(cuts, times, met):
    result = ends.summarise("any", [], 900, SILENCES)
    result.live = [ends.LiveEnd("", "a", bool(cut), time) for cut, time in zip(cuts, times, strict=True)]
    assert [check.met for check in ends.checks(result)] == met
