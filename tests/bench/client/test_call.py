import asyncio
import json
import socket
import struct
import subprocess
import sys
from base64 import b64encode

import numpy as np
import pytest

from duplex_bench.client import (
    Audio,
    CallFailedError,
    CallRefusedError,
    Duck,
    Flush,
    Notice,
    Paused,
    Queued,
    Text,
    Transcript,
    Truncated,
    TurnEnd,
    Unduck,
    UnitDone,
    Unpaused,
    connect,
    connection,
)
from duplex_bench.client.address import Address, ask_status
from duplex_bench.errors import BenchError
from duplex_server.media.opus import OpusDecoder, OpusEncoder
from tests.bench.peer import ENGINE, accept, frame, peer, samples_of, send

DELTA = "response.output.delta"
PCM16 = {"audio": {"input": "pcm16", "output": "pcm16", "frame_ms": 40}}
OPUS = {"audio": {"input": "opus", "output": "opus", "frame_ms": 40}}


async def open_call(url):
    async with connect(url):
        pass


async def events_to_the_end(call):
    """The peer's script ends the call by returning."""
    events = []
    try:
        async for event in call:
            events.append(event)
    except CallFailedError:
        return events


def tone(rate, seconds):
    return (0.3 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)).astype(np.float32)


def pitch_and_level(samples, rate):
    return round(np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)), round(float(samples.std()), 2)


@pytest.fixture
def dead_url():
    """A port of our own on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


async def test_a_call_in_json_from_handshake_to_close():
    seen = {}

    def script(socket):
        send(socket, "session.queue_done")
        seen["init"] = json.loads(socket.recv())["payload"]
        seen["request"] = (
            socket.request.path,
            *map(socket.request.headers.get, ("Authorization", "Sec-WebSocket-Extensions")),
        )
        send(socket, "session.warning", code="unknown_setting", message="top_q")
        send(socket, "session.created", session_id="s", engine={"name": "peer"})
        seen["audio"] = samples_of(socket.recv()).tolist()
        seen["image"] = json.loads(socket.recv())["input"]
        send(socket, DELTA, kind="text", text="Hi", chunk_index=0, metrics={"kv_cache_length": 90, "novel": "x"})
        send(socket, "some.future.event")
        send(socket, DELTA, kind="audio", audio=b64encode(np.float32([0.5] * 1000)).decode(), metrics={"total_ms": 5})
        send(socket, DELTA, kind="listen", text="", unit_done=True)
        send(socket, DELTA, kind="speak", chunk_index=1, unit_done=True)
        send(socket, DELTA, kind="listen", chunk_index=2, unit_done=True)
        seen["last"] = json.loads(socket.recv())["type"]
        send(socket, "session.closed", reason="user_stop")

    with peer(script) as url:
        async with connect(url, key="k", prompt="Be brief.", settings={"seed": 3}, video=True) as call:
            await call.send_audio([0.25, -1.0])
            await call.send_image(b"jpg")
            events = [await call.receive() for _ in range(7)]
            waiting = [asyncio.ensure_future(anext(aiter(call), "over")) for _ in range(2)]
        assert await asyncio.gather(*waiting) == ["over"] * 2
    assert (call.session_id, call.engine, call.extensions) == ("s", {"name": "peer"}, {})
    assert events == [
        Notice("unknown_setting", "top_q"),
        Text("Hi"),
        Audio(1000, None),
        UnitDone(0, True, 1000, {"kv_cache_length": 90, "total_ms": 5}),
        TurnEnd(),
        UnitDone(1, spoke=True),
        UnitDone(2),
    ]
    assert events[2].samples.tolist() == [0.5] * 1000
    assert seen == {
        "init": {"system_prompt": "Be brief.", "config": {"seed": 3}},
        "request": ("/v1/realtime?mode=video", "Bearer k", None),
        "audio": [0.25, -1.0],
        "image": {"video_frames": ["anBn"]},
        "last": "session.close",
    }
    with pytest.raises(CallFailedError, match="was closed"):
        await call.send_text("late")


async def test_every_control_message_and_event_of_the_extensions():
    seen = []

    def script(socket):
        accept(socket)
        seen.extend(socket.recv() for _ in range(8))
        socket.send(frame(1, 4, np.int16([16384, -8192]).tobytes()))
        send(socket, DELTA, kind="text", text="", chunk_index=0, unit_done=True, reply=4)
        socket.send(frame(1, 4, bytes(2)))
        send(socket, DELTA, kind="speak", chunk_index=1, unit_done=True, reply=4)
        for name in ("playback.duck", "playback.unduck", "playback.flush"):
            send(socket, name, reply=4)
        send(socket, "response.truncated", reply=4, text="Hel", played_ms=120)
        send(socket, "input.transcript", item_id="i", text="Stop.", final=True)
        send(socket, "session.paused", timeout_s=300)
        send(socket, "session.unpaused")

    with peer(script) as url:
        async with connect(url, extensions=PCM16) as call:
            await call.send_audio(np.float32([0.5, 2]))
            await call.send_image(b"png")
            for sending in (call.send_text("Hi"), call.ack(1, 250.4), call.cancel(), call.cancel(2, 30)):
                await sending
            await call.pause()
            await call.unpause()
            events = await events_to_the_end(call)
    assert seen[:2] == [struct.pack("<BBHIhh", 1, 0, 0, 2, 16384, 32767), struct.pack("<BBHI", 3, 0, 0, 3) + b"png"]
    assert list(map(json.loads, seen[2:])) == [
        {"type": "input.standalone", "contents": [{"kind": "text", "text": "Hi"}]},
        {"type": "playback.ack", "reply": 1, "played_ms": 250},
        {"type": "response.cancel"},
        {"type": "response.cancel", "reply": 2, "played_ms": 30},
        {"type": "session.pause"},
        {"type": "session.unpause"},
    ]
    assert events[0].samples.tolist() == [0.5, -0.25]
    assert events[1:] == [
        *(UnitDone(0, True, 2), Audio(1, None, 4), UnitDone(1, True, 0), Duck(4), Unduck(4), Flush(4)),
        *(Truncated(4, "Hel", 120), Transcript("i", "Stop.", True), Paused(300), Unpaused()),
    ]


async def test_opus_carries_a_tone_each_way():
    heard = []

    def script(socket):
        accept(socket)
        decoder = OpusDecoder()
        heard.extend(decoder.decode(socket.recv()[8:]) for _ in range(25))
        for packet in OpusEncoder(40).encode(tone(24_000, 1), last=False):
            socket.send(frame(2, 1, packet))

    with peer(script) as url:
        async with connect(url, extensions=OPUS) as call:
            for piece in np.array_split(tone(16_000, 1), 7):
                await call.send_audio(piece)
            events = await events_to_the_end(call)
    assert [(event.sample_count, len(event.samples)) for event in events] == [(960, 960)] * 25
    assert pitch_and_level(np.concatenate([event.samples for event in events]), 24_000) == (440, 0.21)
    assert pitch_and_level(np.concatenate(heard), 16_000) == (440, 0.21)


async def test_sound_of_a_flushed_or_cancelled_reply_is_dropped_across_the_wrap():
    def script(socket):
        accept(socket)
        send(socket, "playback.flush", reply=65_535)
        for reply in (65_534, 65_535, 0, 0, 1):
            socket.send(frame(1, reply, bytes(2)))
        socket.recv()

    with peer(script) as url:
        async with connect(url, extensions=PCM16) as call:
            assert [await call.receive() for _ in range(2)] == [Flush(65_535), Audio(1, None, 0)]
            await call.cancel()
            assert await events_to_the_end(call) == [Audio(1, None, 1)]


async def test_a_slow_reader_loses_nothing():
    def script(socket):
        accept(socket)
        for unit in range(1000):
            send(socket, DELTA, kind="listen", chunk_index=unit, unit_done=True)
        socket.recv()

    with peer(script) as url:
        async with connect(url) as call:
            while not call._connection._events.full():  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            assert [(await call.receive()).index for _ in range(1000)] == list(range(1000))


@pytest.mark.parametrize("samples", [np.zeros((2, 10)), np.zeros(10, np.int16), [np.nan], b"bytes"])
async def test_audio_that_is_not_a_row_of_floats_is_refused(samples):
    with peer(accept) as url:
        async with connect(url) as call:
            with pytest.raises(ValueError, match="one row of finite floats"):
                await call.send_audio(samples)


def test_without_pyav_it_imports_and_names_what_opus_needs(dead_url):
    program = (
        "import asyncio, sys; sys.modules['av'] = None; from duplex_bench.client import connect\n"
        f"asyncio.run(connect({dead_url!r}, extensions={OPUS}).__aenter__())"
    )
    assert "Opus needs PyAV" in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr


@pytest.mark.parametrize(
    ("message", "kind", "reason"),
    [
        ('{"type":"error","error":{"code":"queue_full","message":"No room."}}', CallRefusedError, "No room"),
        ('{"type":"error","error":{"code":"key_limit","message":"One call."}}', CallRefusedError, "One call"),
        ('{"type":"session.queued"}', CallFailedError, "malformed session.queued"),
        (
            '{"type":"error","error":{"code":"bad_input","message":"top_k"}}',
            CallFailedError,
            "bad_input: top_k",
        ),
        ('{"type":"session.closed","reason":"server_shutdown"}', CallFailedError, "server_shutdown"),
        ('{"type":"some.future.event"}', CallFailedError, "connection ended"),
        ("[]", CallFailedError, "without a type"),
        ("<html>", CallFailedError, "not JSON"),
    ],
)
async def test_a_call_that_does_not_open_says_why(message, kind, reason):
    with peer(lambda socket: socket.send(message)) as url, pytest.raises(kind, match=reason) as caught:
        await open_call(url)
    assert (caught.type, caught.value.retry_after_s) == (kind, None)


async def test_a_queued_call_is_told_its_place_and_may_wait_or_leave():
    seen, positions = [], []

    def script(socket):
        send(socket, "session.queued", position=2, queue_length=3, estimated_wait_s=9.5)
        send(socket, "session.queue_update", position=1, queue_length=1)
        send(socket, "session.queue_done")
        seen.append(json.loads(socket.recv())["type"])
        send(socket, "session.created")
        send(socket, "session.unpaused")

    with peer(script) as url:
        async with connect(url, on_queued=positions.append) as call:
            assert await call.receive() == Unpaused()
        await open_call(url)
        with pytest.raises(CallRefusedError, match="in its queue") as caught:
            await connection.Connection.open(Address.parse(url), False, {})
    assert positions == [Queued(2, 3, 9.5), Queued(1, 1)]
    assert (seen, caught.value.retry_after_s) == (["session.init", "session.init", "session.close"], 9.5)


@pytest.mark.parametrize(("hint", "retry_after_s"), [(7, 7), ("soon", None)])
async def test_an_error_says_when_to_try_again(hint, retry_after_s):
    error = {"code": "not_ready", "retry_after_s": hint}
    with peer(lambda socket: send(socket, "error", error=error)) as url, pytest.raises(CallFailedError) as caught:
        await open_call(url)
    assert (caught.value.code, caught.value.retry_after_s) == ("not_ready", retry_after_s)


def test_a_key_is_not_shown():
    assert "hidden" not in repr(Address.parse("http://127.0.0.1", "hidden"))
    with pytest.raises(BenchError, match="without spaces") as caught:
        Address.parse("http://127.0.0.1", "hidden\nHost: other")
    assert "hidden" not in str(caught.value)


async def test_a_silent_server_does_not_hang_the_run(monkeypatch):
    monkeypatch.setattr(connection, "OPEN_TIMEOUT_S", 1.0)
    with peer(lambda socket: socket.recv()) as url, pytest.raises(CallFailedError, match="within 1 s"):
        await open_call(url)


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (json.dumps({"type": DELTA}), "malformed response.output.delta"),
        (json.dumps({"type": DELTA, "kind": "listen", "unit_done": True}), "no chunk_index"),
        (frame(1, 1, b"odd"), "malformed frame"),
        (frame(2, 1, b""), "malformed audio"),
        (b"short", "could not be read"),
    ],
)
async def test_a_malformed_message_fails_its_call(message, reason):
    with peer(lambda socket: (accept(socket), socket.send(message))) as url:
        async with connect(url, extensions=OPUS) as call:
            with pytest.raises(CallFailedError, match=reason):
                await call.receive()


async def test_loopback_ignores_proxy_settings(monkeypatch, dead_url):
    for name in ("http_proxy", "https_proxy", "ws_proxy"):
        monkeypatch.setenv(name, dead_url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with peer(lambda socket: send(socket, "session.created")) as url:
        assert ask_status(Address.parse(url)).engine == ENGINE
        await open_call(url)


async def test_an_absent_server_is_named(dead_url):
    with pytest.raises(BenchError, match=f"No server answers at {dead_url}"):
        ask_status(Address.parse(dead_url))
    with pytest.raises(CallFailedError, match="could not connect"):
        await open_call(dead_url)


@pytest.mark.parametrize(
    ("status", "body", "reason"),
    [(503, "", "not ready"), (404, "", "HTTP 404"), (200, "<html>", "an engine"), (200, "{}", "an engine")],
)
def test_an_unready_or_foreign_server_is_named(status, body, reason):
    with peer(None, status, body) as url, pytest.raises(BenchError, match=reason):
        ask_status(Address.parse(url))


@pytest.mark.parametrize(
    ("url", "realtime", "loopback"),
    [
        ("http://localhost:8000/", "ws://localhost:8000/v1/realtime?mode=audio", True),
        (
            "ws://[::1]:80/v1/realtime?mode=video&top_k=1",
            "ws://[::1]:80/v1/realtime?mode=audio&top_k=1",
            True,
        ),
        ("https://voice.example/eu/v1", "wss://voice.example/eu/v1/realtime?mode=audio", False),
    ],
)
def test_any_form_of_an_address_is_understood(url, realtime, loopback):
    address = Address.parse(url)
    assert (address.realtime_url(video=False), address.loopback) == (realtime, loopback)


@pytest.mark.parametrize("url", ["", "localhost:8000", "ftp://localhost", "http://localhost:port", "http://[::1"])
async def test_a_bad_address_is_refused(url):
    with pytest.raises(ValueError, match="not a server's address"):
        await open_call(url)
