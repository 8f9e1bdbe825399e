"""The program from outside, on the fake engine: routes, limits, signals and exit codes."""

import asyncio
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest
from openbmb_realtime import AudioDelta, RealtimeClient, TextDelta, TurnCompleted
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidStatus

from duplex_server import limits
from tests.server.client import append, dial, second
from tests.server.fakes import PROGRAM
from tests.serving import ROOT, environment, serve

pytestmark = pytest.mark.timeout(120)


@pytest.fixture(scope="module")
def server():
    with serve(program=PROGRAM) as server:
        yield server
        assert "Traceback" not in server.log()


def get(url):
    return httpx.get(url, trust_env=False, timeout=60)


def run(*flags):
    return subprocess.run([*PROGRAM, *flags], cwd=ROOT, env=environment(), capture_output=True, text=True)


@contextmanager
def loading():
    """Yields a server whose engine never finishes loading, and its address."""
    command = [*PROGRAM, "--port", "0", "--model", "endless"]
    with subprocess.Popen(command, cwd=ROOT, env=environment(), stderr=subprocess.PIPE, text=True) as process:
        try:
            port = re.search(r"port (\d+)", process.stderr.readline())[1]
            process.stderr.readline()  # the engine's process has begun to load
            yield process, f"127.0.0.1:{port}"
        finally:
            process.kill()


async def test_readyz_and_session_created_describe_the_engine(server):
    assert get(f"{server.url}/healthz").status_code == 200
    async with dial(server) as caller:
        await caller.start()
        ready = get(f"{server.url}/readyz").json()
    del ready["vitals"]
    assert ready.pop("recognisers") == 0
    assert ready.pop("end_of_turn") == "timer"
    assert ready == {"ready": True, "needs_key": False, "engine": caller.created["engine"], "calls": 1, "queue": 0}
    assert set(ready["engine"]) == {
        "name",
        "max_calls",
        "vision",
        "speech",
        "voice_cloning",
        "transcripts",
        "languages",
        "half_duplex",
        "tools",
        "playback_buffer_ms",
        "scripted",
        "details",
    }


async def test_the_sdk_sees_only_whole_replies_from_a_self_paced_engine(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    # Once a reply has begun, the echo canceller would filter out a constant level.
    client = RealtimeClient(api_key="unused", base_url=f"{server.url}?paced=1&barge_in=0")
    seen = []
    async with await client.audio.connect(model="m") as call:
        for level in (0, 0.5, 0.5, 0, 0, 0.5):
            await call.send_audio(second(level).tobytes())
        async for event in call:
            if isinstance(event, TextDelta | AudioDelta | TurnCompleted):
                seen.append(type(event))
            if seen.count(TurnCompleted) == 3:
                break
    assert seen == [TextDelta, AudioDelta, AudioDelta, TurnCompleted] * 3


async def test_the_page_is_served_and_nothing_beside_it(server):
    page = get(server.url)
    assert (page.headers["content-type"], page.headers["cache-control"]) == (
        "text/html; charset=utf-8",
        "no-cache",
    )
    assert get(f"{server.url}/%2e%2e/pyproject.toml").status_code == 404
    with pytest.raises(InvalidStatus, match="403"):
        await connect(server.realtime_url().replace("realtime", "other"), proxy=None)


async def test_the_subprotocol_is_echoed_and_compression_declined(server):
    async with dial(server, subprotocols=["other", "map.realtime"], compression="deflate") as caller:
        assert caller.socket.subprotocol == "map.realtime"
        assert "Sec-WebSocket-Extensions" not in caller.socket.response.headers


@pytest.mark.parametrize("mode", ["telepathy", ""])
async def test_another_mode_is_refused_by_name(server, mode):
    async with dial(server, f"mode={mode}") as caller:
        error, _, code = await caller.goodbye()
    assert (error["code"], code) == ("unsupported_mode", 1008)
    assert repr(mode) in error["message"]


async def test_a_message_at_the_limit_is_heard_and_one_past_it_ends_the_call(server):
    async with dial(server) as caller:
        await caller.start()
        await caller.send(append(second(0.5)).ljust(limits.MESSAGE_BYTES))
        assert (await caller.unit())[0]["text"] == " unit 0"
        await caller.send(append(second(0.5)).ljust(limits.MESSAGE_BYTES + 1))
        error, _, code = await caller.goodbye()
    assert (error["code"], code) == ("message_too_large", 1009)
    assert str(limits.MESSAGE_BYTES) in error["message"]


async def test_a_message_too_large_to_read_closes_the_socket(server):
    async with dial(server) as caller:
        await caller.start()
        with pytest.raises(ConnectionClosed):  # noqa: PT012 (either step may be the one to notice)
            await caller.send(" " * (limits.SOCKET_MESSAGE_BYTES + 1))
            await caller.event()


async def test_callers_who_vanish_at_any_point_give_their_slots_back(server):
    for attempt in range(6):
        async with dial(server) as caller:
            if attempt % 3:
                await caller.send('{"type": "session.init"}')
            if attempt % 3 == 2:
                await caller.send(append(second(0.5).repeat(30)))
                await caller.event()
            caller.socket.transport.abort()
        while get(f"{server.url}/readyz").json()["calls"]:  # noqa: ASYNC110 (there is no event to wait on)
            await asyncio.sleep(0.01)
    async with dial(server) as a, dial(server) as b, dial(server) as c, dial(server) as d:
        await asyncio.gather(*(caller.start() for caller in (a, b, c, d)))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_a_signal_says_goodbye_and_exits_cleanly(number):
    with serve(program=PROGRAM) as server:
        async with dial(server) as caller:
            engine_pid = (await caller.start()).created["engine"]["details"]["pid"]
            os.kill(engine_pid, number)  # as a service manager does
            os.killpg(server.process.pid, number)
            error, closed, code = await caller.goodbye()
        assert (error, closed["reason"], code) == (None, "server_shutdown", 1001)
        assert server.process.wait() == 0
        assert "Traceback" not in server.log()
        with pytest.raises(ProcessLookupError):
            os.kill(engine_pid, 0)


async def test_while_loading_the_server_is_alive_but_not_ready_and_can_be_stopped():
    with loading() as (process, address):
        ready = get(f"http://{address}/readyz")
        assert (ready.status_code, ready.json()) == (503, {"ready": False, "reason": "The server is loading."})
        assert get(f"http://{address}/healthz").status_code == 200
        async with connect(f"ws://{address}/v1/realtime", proxy=None) as caller:
            assert '"not_ready"' in await caller.recv()
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
        assert process.wait() == 0


def test_a_loading_engine_dies_with_a_killed_server():
    with loading() as (process, _):
        process.kill()
        assert process.stderr.read() == ""  # the pipe ends only when the engine's process has gone too


def test_a_busy_port_fails_before_the_load():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run("--port", str(port), "--model", "endless")
    assert result.returncode == 1
    assert result.stderr.splitlines() == [
        f"Cannot start: Port {port} on 127.0.0.1 is already in use.",
        "Fix: Stop the program that holds it, or choose another with --port.",
    ]


def test_a_failed_load_gives_the_cause_and_the_fix():
    result = run("serve", "--port", "0", "--model", "refused")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.splitlines()[1:] == ["Cannot start: There is no model.", "Fix: Fetch one."]


@pytest.mark.parametrize(
    ("imports", "unwanted"),
    [
        ("duplex_server.cli.commands", {"numpy", "fastapi", "uvicorn"}),
        ("duplex_server.server, duplex_server.cli.talk", {"torch", "av", "soxr", "soundfile"}),
    ],
)
def test_heavy_libraries_stay_out(imports, unwanted):
    code = f"import sys, {imports}; print(*sys.modules)"
    assert not unwanted & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
