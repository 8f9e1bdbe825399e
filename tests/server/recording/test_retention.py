"""Retention on a real folder, at times that the test chooses."""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from hypothesis import given, settings
from hypothesis import strategies as st

from duplex_server.recording import layout
from duplex_server.recording.retention import Retention
from duplex_server.recording.writer import Writer
from tests.server.recording.sample import FIXTURE, HEADER, ITEMS, write

with TemporaryDirectory() as _root:
    SIZE = sum(path.stat().st_size for path in write(Path(_root) / "sample").iterdir())


def named(number):
    return f"20260102T030405Z-{number:016x}"


def finished(root, number, written_at):
    os.utime(write(root / named(number)) / layout.EVENTS, (written_at, written_at))
    return root / named(number)


@settings(max_examples=20)
@given(st.lists(st.integers(0, 99), unique=True, max_size=6), st.integers(0, 100), st.integers(0, 7 * SIZE))
def test_the_newest_that_fit_both_limits_stay(tmp_path_factory, times, max_age_s, max_bytes):
    root = tmp_path_factory.mktemp("root")
    for number, written_at in enumerate(times):
        finished(root, number, written_at)
    servers = [Retention(root, max_age_s, max_bytes), Retention(root, 1000, 100 * SIZE)]
    for server in (servers[1], *servers):  # the lenient one has measured what the other deletes
        assert server.sweep(100) == []
    young = sorted((at for at in times if 100 - at <= max_age_s), reverse=True)
    assert {path.name for path in root.iterdir()} == {named(times.index(at)) for at in young[: max_bytes // SIZE]}


def test_a_recording_in_progress_counts_and_is_stopped_but_never_deleted(tmp_path):
    old, writer = finished(tmp_path, 1, 0), Writer(tmp_path / named(2), HEADER)
    writer.write(ITEMS)
    assert Retention(tmp_path, 1e12, 2 * SIZE).sweep(0) == []
    assert old.exists()
    assert Retention(tmp_path, 1e12, 2 * SIZE - 1).sweep(0) == []
    assert not old.exists()
    strict = Retention(tmp_path, 1, SIZE - 1)
    assert strict.sweep(1e11) == [named(2)]
    assert len(list((tmp_path / named(2)).iterdir())) == 4
    writer.close()
    assert (strict.sweep(1e11), list(tmp_path.iterdir())) == ([], [])


@settings(max_examples=20)
@given(st.integers(0, 5), st.integers(0, 3), st.integers(1, 2))
def test_a_key_that_records_much_pushes_out_only_its_own(tmp_path_factory, done, running, modest):
    root, writers = tmp_path_factory.mktemp("root"), []
    kept = [finished(root, number, 0) for number in range(modest)]
    for number in range(10, 10 + done + running):
        writers.append(Writer(root / named(number), HEADER | {"key_name": "eager"}))  # as long as the other's name
        writers[-1].write(ITEMS)
    for writer in writers[:done]:
        writer.close()
    stopping = Retention(root, 1e12, 2 * modest * SIZE).sweep(1)
    for writer in writers:
        writer.close()
    assert all(folder.exists() for folder in kept)
    assert len(list(root.iterdir())) - len(stopping) == modest + min(modest, done + running)
    assert len(stopping) == max(0, running - modest)


def test_nothing_else_is_deleted(tmp_path):
    root = tmp_path / "recordings"
    shutil.copytree(FIXTURE, root / "kept-by-name")
    (root / named(1)).symlink_to(shutil.copytree(FIXTURE, tmp_path / "elsewhere"))
    (root / named(2)).write_text("a file")
    for number, first_line in (
        (3, b"a log\n"),
        (4, layout.encode_line({"type": layout.KIND, "format": layout.FORMAT + 1})),
    ):
        (finished(root, number, 0) / layout.EVENTS).write_bytes(first_line)
    (root / named(5)).mkdir()
    (root / named(5) / "notes.txt").write_text("mine")
    before = set(tmp_path.rglob("*"))
    shutil.copytree(FIXTURE, root / named(5), dirs_exist_ok=True)
    Retention(root, 1, 1).sweep(1e11)
    assert set(tmp_path.rglob("*")) == before
