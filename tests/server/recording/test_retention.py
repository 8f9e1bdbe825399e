"""Retention on a real folder, at times that the test chooses."""

import os
import shutil
import time
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duplex_model.engine import CallOptions
from duplex_server.events import Start
from duplex_server.options import ServerOptions
from duplex_server.recording import layout, recorder
from duplex_server.recording.retention import DAY_S, Retention
from duplex_server.recording.writer import Writer
from tests.server.fakes import FakeEngine
from tests.server.recording.sample import FIXTURE, HEADER, ITEMS, write
from tests.serving import until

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


def made(root, number, began_at, items=ITEMS, **header):
    """Its files have the present time, as those of a restored backup do."""
    writer = Writer(root / named(number), HEADER | header | {"began": datetime.fromtimestamp(began_at, UTC)})
    writer.write(items)
    writer.close()
    return root / named(number)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, {"1 of 3", "10 of 30", "1 of none", "10 of none"}),
        ({"record_days": 0.5, "record_gib": 1e-9}, {"1 of 3", "10 of 30", "1 of none", "10 of none"}),
        ({"record": True}, {"1 of 3", "10 of 30", "1 of none"}),
        ({"record": True, "record_days": 90}, {"1 of 3", "10 of 30", "1 of none", "10 of none"}),
        ({"record": True, "record_days": 2}, {"1 of 3", "1 of none"}),
    ],
)
async def test_a_recordings_own_expiry_holds_whatever_a_later_servers_flags(tmp_path, options, kept):
    root, folders = tmp_path / "recordings", {}
    for number, (age, days) in enumerate([(1, 3), (4, 3), (10, 30), (1, None), (10, None)]):
        at = time.time() - age * DAY_S
        folder = made(root, number, at, keep_days=days) if days else shutil.copytree(FIXTURE, root / named(number))
        os.utime(folder / layout.EVENTS, (at, at))
        folders[f"{age} of {days or 'none'}"] = folder
    store, sweeps = recorder.Recordings(ServerOptions(data_dir=tmp_path, **options), print), []
    store._retention.sweep = lambda now, sweep=store._retention.sweep: sweeps.append(sweep(now)) or []
    await store.start()
    await until(lambda: sweeps)
    await store.close()
    assert {name for name, folder in folders.items() if folder.exists()} == kept


@pytest.mark.parametrize(("record_days", "days"), [(None, 7), (0.5, 0.5)])
async def test_a_new_recording_carries_the_servers_period(tmp_path, record_days, days):
    store = recorder.Recordings(ServerOptions(data_dir=tmp_path, record=True, record_days=record_days), print)
    await store.start()
    store.begin("0" * 16, "", "openbmb", FakeEngine().info, Start(CallOptions()))
    await store.close()
    for later_days, left in ((days - 0.1, 1), (days + 0.1, 0)):
        Retention(store.root).sweep(time.time() + later_days * DAY_S)
        assert len(list(store.root.iterdir())) == left


def test_an_expiry_counts_from_the_end_of_the_call_and_a_copy_does_not_renew_it(tmp_path):
    folder = made(tmp_path, 1, 1000, [*ITEMS[:-1], (5000, ITEMS[-1][1])], keep_days=1)
    Retention(tmp_path).sweep(5999 + DAY_S)
    assert folder.exists()
    Retention(tmp_path).sweep(6001 + DAY_S)
    assert not folder.exists()


async def test_a_server_that_does_not_record_makes_no_folder(tmp_path):
    store = recorder.Recordings(ServerOptions(data_dir=tmp_path), print)
    await store.start()
    await store.close()
    assert not list(tmp_path.iterdir())
