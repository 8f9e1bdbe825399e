"""Recordings can be read and exported, also when they are truncated or damaged."""

import shutil
import wave
from dataclasses import replace

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from duplex_model.engine import Audio, Interrupt
from duplex_model.errors import BadInputError
from duplex_server.events import Answer, Lead
from duplex_server.recording import layout
from duplex_server.recording.export import Timeline, export
from duplex_server.recording.reader import Recording
from duplex_server.recording.writer import RECORDED_TYPES, Stopped, Writer
from tests.server.recording.sample import EDITED_ITEMS, FIXTURE, FORMAT_2, HEADER, IMAGE, ITEMS, answer, level, write

FILES = {path.name: path.read_bytes() for path in sorted(FIXTURE.iterdir())}
places = st.sampled_from([*FILES, *[layout.EVENTS] * 3]).flatmap(
    lambda name: st.tuples(st.just(name), st.integers(0, len(FILES[name]) - 1))
)


@pytest.fixture(scope="module")
def altered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("altered")

    def alter(changes):
        for name, data in (FILES | changes).items():
            (folder / name).write_bytes(data)
        recording = Recording(folder)
        timeline = Timeline(recording)
        assert timeline.stereo().shape[1] == 2
        assert all(problem in timeline.transcript() for problem in recording.problems)
        return recording

    return alter


def test_format_1_opens_whole_and_exports(tmp_path):
    recording = Recording(FIXTURE)
    assert (recording.problems, len(recording.entries)) == ([], len(ITEMS) - 1)  # two audio packets share a line
    wav, text, frames = export(recording, tmp_path / "out")
    assert text.read_text().splitlines() == [
        "Call 0123456789abcdef, 2026-01-02T03:04:05.000+00:00, engine fake",
        "[00:00.1] Caller: Hello there",
        '[00:00.4] Assistant: Good day [cut off after "Good"]',
        "[00:01.1] Caller, typed: Weather? [00:00.0]  [2J好",
        '[00:01.2] Tool call: weather {"city": "Rome"}',
        "[00:01.3] Application, as tool: Sunny",
        "[00:01.5] Assistant: Sunny.",
        "[00:01.6] Warning: Something was ignored.",
        "[00:01.8] End: hung_up",
    ]
    audio, rate = soundfile.read(wav)
    assert audio[[int(rate * at_s) for at_s in (0.05, 0.5, 1.025)], 0] == pytest.approx([0.25, 0, -0.25], abs=1e-3)
    assert np.flatnonzero(audio[:, 1]).tolist() == list(range(9600, 10_800))  # from 0.4 s, for the 0.05 s heard
    assert [path.read_bytes() for path in frames.iterdir()] == [IMAGE]
    assert {path.stat().st_mode & 0o777 for path in (wav, text, *frames.iterdir())} == {0o600}


def test_format_2_exports_in_the_historys_order_and_without_deleted_items():
    recording = Recording(FORMAT_2)
    assert (recording.problems, Timeline(recording).transcript().splitlines()[1:]) == (
        [],
        [
            "[00:01.6] Warning: Something was ignored.",
            "[00:01.7] Application, as system: First",
            "[00:00.1] Caller: Hello there",
            '[00:00.4] Assistant: Good day [cut off after "Good"]',
            '[00:01.2] Tool call: weather {"city": "Rome"}',
            "[00:01.5] Assistant: Sunny.",
            "[00:01.8] End: hung_up",
        ],
    )


def test_the_writer_still_writes_format_2(tmp_path):
    assert {type(item) for _, item in EDITED_ITEMS} == RECORDED_TYPES - {Stopped}
    folder = write(tmp_path / "new", EDITED_ITEMS)
    assert [(path.name, path.read_bytes()) for path in sorted(folder.iterdir())] == [
        (path.name, path.read_bytes()) for path in sorted(FORMAT_2.iterdir())
    ]
    with wave.open(str(folder / layout.CALLER)) as wav:
        assert (wav.getframerate(), wav.getnframes()) == (16_000, 2400)


def test_speech_is_placed_after_the_lead_that_its_player_was_given(tmp_path):
    at = next(at for at, (_, item) in enumerate(ITEMS) if isinstance(item, Answer) and item.chunk)
    items = [*ITEMS[:at], (ITEMS[at][0], Lead(1, 300)), *ITEMS[at:]]
    speech = Timeline(Recording(write(tmp_path / "led", items))).stereo()[:, 1]
    assert np.flatnonzero(speech)[0] == 14_400  # 0.2 s later than with the engine's buffer of 100 ms


def test_a_wav_that_was_never_closed_plays(tmp_path):
    writer = Writer(tmp_path / "open", HEADER)
    writer.write(ITEMS[:4])
    assert soundfile.read(tmp_path / "open" / layout.CALLER)[0].tolist() == [0.25] * 1600
    writer.close()


@settings(max_examples=40)
@given(places)
def test_all_before_a_cut_opens(altered, place):
    name, at = place
    recording, whole = altered({name: FILES[name][:at]}), Recording(FIXTURE)
    lines = FILES[name][: at + 1].count(b"\n") if name == layout.EVENTS else len(ITEMS)
    assert recording.entries == whole.entries[: max(0, lines - 1)]
    assert recording.problems or (name, at) == (layout.EVENTS, len(FILES[name]) - 1)
    if name == layout.CALLER:
        found, sent = (np.concatenate([*map(each.samples, each.of("audio"))]) for each in (recording, whole))
        sent[max(0, at - 44) // 2 :] = 0
        assert np.array_equal(found, sent)


@settings(max_examples=40)
@given(places, st.integers(1, 255))
def test_a_changed_byte_is_reported_and_costs_two_lines_at_most(altered, place, bits):
    name, at = place
    data = bytearray(FILES[name])
    data[at] ^= bits
    recording, whole = altered({name: data}), Recording(FIXTURE)
    assert all(entry in whole.entries for entry in recording.entries)
    assert len(recording.entries) >= len(whole.entries) - 2  # two if it was the end of a line
    assert bool(recording.problems) != (name in layout.RATES and at < 44)  # the reader has no use for a wav's header


def test_other_things_get_a_clear_message(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "copy")
    (folder / layout.EVENTS).write_bytes(layout.encode_line({"type": layout.KIND, "format": 3}))
    with pytest.raises(BadInputError, match=r"format 3, and this version reads up to 2\. Upgrade"):
        Recording(folder)
    (folder / layout.EVENTS).write_text('{"some": "log"}\n')
    for path in (folder, tmp_path, tmp_path / "missing", FIXTURE.parent.parent / "tiny" / "config.json"):
        with pytest.raises(BadInputError, match="is not a recording"):
            Recording(path)


def test_audio_that_was_held_up_or_sent_ahead_has_no_gaps_and_its_answer_follows_it(tmp_path):
    reply = answer(1, "Yes", level(0.5, 2400), heard_s=3)
    for name, times in {"held_up": (1, 3, 3), "ahead": (0, 0, 0)}.items():
        items = [*((at_s, Audio(level(0.25, 16_000))) for at_s in times), (times[-1], reply)]
        stereo = Timeline(Recording(write(tmp_path / name, items))).stereo()
        assert stereo[:71_900, 0].all()
        assert np.flatnonzero(stereo[:, 1])[0] == 74_400


def test_forced_listening_drops_what_the_player_held(tmp_path):
    first = answer(1, "Long", level(0.5, 24_000))
    items = [(0, first), (0, first), (0.5, Interrupt()), (0.9, replace(first, output=replace(first.output, reply=2)))]
    speech = Timeline(Recording(write(tmp_path / "call", items))).stereo()[:, 1]
    assert np.flatnonzero(speech).tolist() == [*range(2400, 12_000), *range(24_000, 48_000)]
