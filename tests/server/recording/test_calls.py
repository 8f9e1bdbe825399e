"""Calls that are recorded, and replayed, in this process."""

import asyncio
import json
import logging
import threading
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
from rich.console import Console

from duplex_bench.client.address import Address
from duplex_bench.errors import BenchError
from duplex_bench.replay import call as replaying
from duplex_bench.replay.call import show, unit_lags_ms
from duplex_model.engine import Note, Respond, Transcript
from duplex_model.errors import StartupError
from duplex_model.minicpmo import MiniCPMO, ModelOptions
from duplex_model.minicpmo.engine import MiniCPMOEngine
from duplex_server.auth.keys import ANYONE
from duplex_server.errors import Cause
from duplex_server.media.audio_codecs import encode_pcm16
from duplex_server.options import ServerOptions
from duplex_server.protocols.openbmb.protocol import OpenBMBProtocol
from duplex_server.recording import layout, recorder
from duplex_server.recording.export import replies_of
from duplex_server.recording.reader import Recording
from duplex_server.recording.writer import Writer
from duplex_server.telemetry import logs
from tests.model.cascade.stand_ins import StandInParts, stand_in_engine
from tests.paths import TINY, VECTORS
from tests.server.client import append, b64, dial, second
from tests.server.fakes import FakeEngine
from tests.server.in_process import ScriptedRecogniser, SpeechModels
from tests.server.phone import QUESTION
from tests.server.protocols.openai.record import message
from tests.server.recording.sample import CALL, ITEMS, write
from tests.server.recording.test_retention import finished
from tests.serving import until

TOOLS = [{"name": "count"}]


async def send(client, kind, **fields):
    await client.send(json.dumps({"type": kind, **fields}))


async def events_until(client, kind, /, **fields):
    events = [await client.event()]
    while not events[-1].items() >= {"type": kind, **fields}.items():
        events.append(await client.event())
    return events


async def replay(server, recording):
    again, console = replaying.Replay(recording), Console(record=True, width=200, markup=False)
    await again.run(Address.parse(server.url))
    show(again, {"name": "any"}, console)
    return console.export_text()


def callers_side(recording):
    """Without times."""
    kinds = ("start", "frames", "text", "note", "respond", "cancel", "played", "interrupt", "pause", "instruct")
    kept = [entry for entry in recording.entries if entry["type"] in (*kinds, "turn_rules", "end_of_turn", "aside")]
    return [{name: entry[name] for name in entry.keys() - {"t", "crc", "transcripts", "call"}} for entry in kept]


async def test_nothing_is_kept_or_claimed_unless_asked_for(server, tmp_path):
    async with dial(await server.open(record=False)) as client:
        assert "recording" not in (await client.start()).created
    async with dial(server, "model=any") as client:
        assert "recording" not in await client.event()
    assert (list(tmp_path.iterdir()), server.engine.conversations[0].options.settings) == ([], {})


async def test_a_chat_is_not_recorded(server):
    async with dial(await server.open(), "mode=chat") as client:
        assert "recording" not in (await client.start()).created
    assert await server.recordings() == []


@pytest.mark.parametrize("mode", ["video", "half_duplex"])
async def test_a_call_is_kept_privately_without_secrets_and_a_replay_sends_the_same(server, mode):
    audio = np.arange(-8000, 8000, dtype=np.float32) / 2**15
    server.owner = replace(ANYONE, name="kiosk")
    async with dial(await server.open(), f"mode={mode}&api_key=hush&access_token=hush&max_tokens=9") as client:
        await client.start(system_prompt="Hum.", ref_audio_base64=b64(audio / 3), extensions={"resume": True})
        await client.send(append(audio, video_frames=[b64(b"picture")], max_slice_nums=2))
        await client.unit()
        await send(client, "playback.ack", reply=1, played_ms=10)
        await send(client, "response.cancel", reply=1, played_ms=20)
        await client.send(append(second(0), force_listen=True))
        await client.unit()
        await send(client, "session.pause")
        await client.send(append(second(0.5)))  # which is dropped, and so not recorded
        await send(client, "session.close")
        await client.goodbye()
    (first,) = await server.recordings()
    assert client.created["recording"] is True
    assert (first.problems, first.header["key_name"], first.of("start")[0]["mode"]) == ([], "kiosk", mode)
    assert first.of("start")[0]["settings"].keys() == {"seed", "max_turn_tokens"}
    assert np.array_equal(np.concatenate([*map(first.samples, first.of("audio"))]), np.append(audio, second(0)))
    said = first.of("answer")[0]
    assert (said["text"], said["timings_ms"]) == (" unit 0 seen", {"prefill": 1, "total": 3})
    assert first.samples(said).tolist() == [8000 / 2**15] * 24_000
    lines = (first.folder / layout.EVENTS).read_text()
    assert "hush" not in lines
    assert client.created["resume_token"] not in lines
    modes = [path.stat().st_mode & 0o777 for path in (server.store.root, first.folder, *first.folder.iterdir())]
    assert modes == [0o700] * 2 + [0o600] * 4

    assert "The replies have the same words." in await replay(server, first)
    _, again = await server.recordings()
    assert callers_side(again) == callers_side(first)
    assert (again.folder / layout.CALLER).read_bytes() == (first.folder / layout.CALLER).read_bytes()
    server.engine.word = "other"
    assert "The words differ in 1 of 1 replies" in await replay(server, first)


@pytest.fixture
def one_thread():
    """On busy cores, threads wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


async def test_minicpmo_says_the_same_in_a_replay_though_the_caller_gave_no_seed(server, one_thread):
    engine = MiniCPMOEngine(MiniCPMO.load(ModelOptions(str(TINY), "cpu", speech=False, max_calls=2)))
    await server.open(engine)
    speech = soundfile.read(VECTORS / "inputs" / "speech.wav", dtype="float32")[0][: 3 * 16_000]
    for _ in range(2):
        async with dial(server, "mode=video") as client:  # so hot that the seed decides the words
            await client.start(
                config={
                    "temperature": 2,
                    "listen_prob_scale": 0.01,
                    "force_listen_count": 0,
                    "max_new_speak_tokens_per_chunk": 8,
                }
            )
            await client.send(append(speech, video_frames=[b64((VECTORS / "inputs" / "small.png").read_bytes())]))
            for _ in range(3):
                await client.unit()
    report = await replay(server, (await server.recordings())[0])
    first, other, again = ([entry["text"] for entry in each.of("answer")] for each in await server.recordings())
    await engine.close()
    assert other != first == again
    assert "The replies have the same words." in report
    assert report.count("median") == 2


async def test_each_second_of_a_long_message_has_a_lag(server):
    async with dial(await server.open()) as client:
        await (await client.start()).send(append(np.zeros(56_000)))
        for _ in range(3):
            await client.unit()
    again = replaying.Replay((await server.recordings())[0])
    await again.run(Address.parse(server.url))
    assert [len(list(unit_lags_ms(side))) for side in (again.recorded, again.replayed)] == [3, 3]


@pytest.fixture
def quick_engine(monkeypatch):
    async def run(self, model, given):
        return model(given)

    monkeypatch.setattr(StandInParts, "run", run)
    return stand_in_engine(word_s=0)[0]


async def test_an_openai_clients_session_id_is_that_of_the_log_and_the_recording(
    server, quick_engine, monkeypatch, caplog
):
    caplog.set_level(logging.INFO)
    logged = set()
    monkeypatch.setattr(caplog.handler, "filters", [])  # all tests share the handler
    caplog.handler.addFilter(lambda record: record.msg == "Call started" and logged.add(logs.CALL_ID.get()))
    async with dial(await server.open(quick_engine), "model=any") as client:
        session_id = (await client.event())["session"]["id"]
        await send(client, "response.create")
        await events_until(client, "response.done")
    (recording,) = await server.recordings()
    assert {recording.header["call"], recording.folder.name.partition("-")[2]} == logged == {session_id}


async def test_an_openai_call_with_a_tool_is_replayed_in_its_own_protocol(server, quick_engine):
    async with dial(await server.open(quick_engine), "model=any") as client:
        assert (await client.event())["recording"] is True
        session = {"tools": TOOLS, "output_modalities": ["text"], "audio": {"input": {"turn_detection": None}}}
        await send(client, "session.update", session=session)
        await send(client, "input_audio_buffer.append", audio=b64(encode_pcm16(0.04 * np.sin(np.arange(2400) / 10))))
        await send(client, "input_audio_buffer.commit")
        typed = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "two"}]}
        await send(client, "conversation.item.create", item=typed)
        await send(client, "response.create")
        call = (await events_until(client, "response.done"))[-1]["response"]["output"][-1]
        result = {"type": "function_call_output", "call_id": call["call_id"], "output": "three"}
        await send(client, "conversation.item.create", item=result)
        await send(client, "response.create")
        await events_until(client, "response.done")
        await send(client, "session.update", session={"instructions": "Be kind."})
        await events_until(client, "session.updated")
    (first,) = await server.recordings()
    assert [reply.text for reply in replies_of(first.entries).values()] == ["You said three."]
    assert "The replies have the same words." in await replay(server, first)
    _, again = await server.recordings()
    assert again.header["protocol"] == "openai"
    heard, heard_again = (np.concatenate([*map(each.samples, each.of("audio"))]) for each in (first, again))
    assert heard_again[:-50] == pytest.approx(heard[:-50], abs=0.002)  # a shift of one sample would make it 0.006
    sent, sent_again = callers_side(first), callers_side(again)
    sent[0]["settings"]["seed"] = str(sent[0]["settings"]["seed"])  # it travels in the URL
    assert len(sent_again) == len(sent) == 8
    assert all(entry in sent_again for entry in sent)  # a tool's result follows its call, and not the clock


async def test_a_replay_repeats_the_clients_edits_of_the_history(server, quick_engine):
    async with dial(await server.open(quick_engine), "model=any") as client:
        await send(client, "session.update", session={"output_modalities": ["text"]})
        await send(client, "conversation.item.create", item=message("deleted", id="a"))
        await send(client, "conversation.item.create", item=message("last"))
        await send(client, "conversation.item.create", item=message("first"), previous_item_id="root")
        await send(client, "conversation.item.delete", item_id="a")
        await send(client, "response.create")
        await events_until(client, "response.done")
    assert (await replay(server, (await server.recordings())[0])).count("You said first last.") == 2


async def test_a_replay_starts_from_the_same_history_and_speaks_first(server, quick_engine):
    async with dial(await server.open(quick_engine)) as client:
        await client.start(history=[{"role": "user", "content": "earlier"}], config={"generate_audio": False})
        await send(client, "response.create")
        await events_until(client, "response.output.delta", kind="listen")
    assert (await replay(server, (await server.recordings())[0])).count("You said earlier.") == 2


async def test_a_replay_answers_a_tool_call_with_the_recorded_result(server, quick_engine):
    async with dial(await server.open(quick_engine)) as client:
        await client.start(tools=TOOLS, config={"generate_audio": False})
        await send(client, "input.standalone", contents=[{"kind": "text", "text": "two"}])
        call_id = (await events_until(client, "response.tool_call"))[-1]["tool_call_id"]
        await send(client, "input.tool_result", tool_call_id=call_id, contents=[{"kind": "text", "text": "three"}])
        await events_until(client, "response.output.delta", kind="listen")
    report = await replay(server, (await server.recordings())[0])
    assert report.count("You said three.") == report.count('count {"n": 2}') == 2


def test_a_replay_asks_for_a_reply_after_a_result_only_where_the_caller_did(tmp_path):
    first, second, third = (Note("tool", text, CALL) for text in "abc")
    items = [first, second, Respond("Be brief."), third, Note("user", "And now?"), Respond()]
    entries = Recording(write(tmp_path / "call", [ITEMS[0], *((1, item) for item in items)])).entries
    sent = [[entry.get("text") or entry["instructions"] for entry in each] for each in replaying._tool_results(entries)]
    assert sent == [["a"], ["b", "Be brief."], ["c"]]


async def test_a_replay_that_is_refused_or_broken_off_says_why(server, tmp_path):
    await server.open()
    with pytest.raises(BenchError, match="lost its beginning"):
        await replay(server, Recording(write(tmp_path / "headless", ITEMS[1:])))
    start = ITEMS[0][1]
    refused = replace(start, options=replace(start.options, settings={"refuse": True}))
    with pytest.raises(BenchError, match="refused the call: refuse must be off"):
        await replay(server, Recording(write(tmp_path / "refused", [(0, refused)])))
    running = asyncio.create_task(replay(server, Recording(write(tmp_path / "long", [ITEMS[0], (600, ITEMS[-1][1])]))))
    await until(lambda: server.store._recorders)
    server.in_process.end_calls(Cause.ENGINE_LOST, "The engine died.")
    assert "The replay broke off. The engine died." in await running


@pytest.mark.parametrize("asks", [False, True])
async def test_the_caller_is_transcribed_but_sent_the_text_only_if_they_asked(server, asks, monkeypatch):
    engine, told, seen = FakeEngine(), [], []
    engine.info = replace(engine.info, transcripts=False)
    (await server.open(engine)).in_process.use_models(SpeechModels(ScriptedRecogniser("Hello"), delay_s=0))
    for owner, name, into in ((recorder.Recorder, "on_event", seen), (OpenBMBProtocol, "encode", told)):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda self, event, r=real, i=into: i.append(type(event)) or r(self, event))
    async with dial(server) as client:
        await client.start(extensions={"transcripts": asks})
        await client.send(append(np.append(QUESTION, second(0))))
        await until(lambda: Transcript in seen)
    assert [entry["text"] for entry in (await server.recordings())[0].of("transcript")] == ["Hello"]
    assert (Transcript in told) == asks  # no adapter sees it, so neither protocol can pass it on


async def test_a_stuck_disk_stops_the_recording_and_not_the_call(server, monkeypatch):
    disk_answers, real_write = threading.Event(), Writer.write
    monkeypatch.setattr(Writer, "write", lambda self, items: disk_answers.wait() and real_write(self, items))
    monkeypatch.setattr(recorder, "ALL_BACKLOG_BYTES", 500_000)
    async with dial(await server.open()) as client:
        await client.start()
        for index in range(8):
            await client.send(append(second(0.5)))
            assert (await client.unit())[0]["text"] == f" unit {index}"
        assert (server.failures, server.store._backlog.size <= 500_000) == (1, True)
        disk_answers.set()
    (stopped,) = await server.recordings()
    assert stopped.problems == ["The recording stopped before the call did. The disk is not keeping up."]
    assert (len(stopped.of("answer")), server.store._backlog.size) == (3, 0)


async def test_retention_runs_at_the_start_and_as_recordings_grow(server, tmp_path):
    old = finished(tmp_path / "recordings", 1, written_at=0)
    async with dial(await server.open(record_gib=100_000 / 2**30)) as client:
        assert not old.exists()
        await client.start()
        while not server.failures:
            await client.send(append(second(0.5)))
            await client.unit()
        await client.send(append(second(0.5)))
        assert (await client.unit())[0]["kind"] == "text"


async def test_retention_runs_by_the_clock(server, tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "SWEEP_EVERY_S", 0.01)
    await server.open()
    old = finished(tmp_path / "recordings", 1, written_at=0)
    await until(lambda: not old.exists())


async def test_a_folder_that_cannot_be_written_stops_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match=r"cannot be written in .*file/recordings") as error:
        await recorder.Recordings(ServerOptions(record=True, data_dir=tmp_path / "file"), print).start()
    assert "--data-dir" in error.value.fix
