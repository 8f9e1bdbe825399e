"""Clients that misbehave, each in its own way. Each checks what the server made of it."""

import asyncio
import base64
import io
import json
import socket
import struct
import zlib
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from urllib.parse import urlsplit

import httpx
import numpy as np
import psutil
import soundfile
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

from duplex_server import limits
from tests.cluster.callers import answer, call, hang_up, next_event, resumed
from tests.server.client import append, b64, dial, init, second

FEW_FILES = 256
WITH_FEW_FILES = ("sh", "-c", f'ulimit -n {FEW_FILES} && exec "$@"', "sh")  # and then a command
_UPGRADE = (
    "GET /v1/realtime?{} HTTP/1.1\r\nHost: 127.0.0.1\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\nAuthorization: Bearer {}\r\n\r\n"
)


def png_bomb(side):
    """A few kilobytes that unpack to a black square."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = zlib.compress(bytes((side // 8 + 1) * side))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def flac_bomb():
    file = io.BytesIO()
    soundfile.write(file, np.zeros(1000 * 3600, np.int16), 1000, format="FLAC")
    return file.getvalue()


def frame(data, opcode=0x81):
    """A client's WebSocket frame, with a mask of zeros."""
    data = data.encode() if isinstance(data, str) else data
    size = len(data)
    length = (
        bytes([128 + size])
        if size < 126
        else struct.pack(">BH", 254, size)
        if size < 2**16
        else struct.pack(">BQ", 255, size)
    )
    return bytes([opcode]) + length + bytes(4) + data


def unfinished_frame(size):
    return struct.pack(">BBQ", 0x81, 255, size + 1) + bytes(4 + size)


@asynccontextmanager
async def raw(server, query=None, key="none", ssl=None):
    """A connection that reads nothing unless it is told to, and ends with a reset."""
    end = socket.socket()
    end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    end.setblocking(False)
    await asyncio.get_running_loop().sock_connect(end, ("127.0.0.1", urlsplit(server.url).port))
    reader, writer = await asyncio.open_connection(sock=end, limit=2048, ssl=ssl, server_hostname=ssl and "127.0.0.1")
    try:
        if query is not None:
            writer.write(_UPGRADE.format(query, key).encode())
            assert b" 101 " in await reader.readuntil(b"\r\n\r\n")
        yield reader, writer
    finally:
        writer.transport.abort()


async def dropped(reader):
    with suppress(ConnectionError):
        while await reader.read(2**16):
            pass


async def crowding(server, key, expired_token, **tls):
    """For a server that may open `FEW_FILES`: more silent connections than that, and resumes that never finish."""
    options, address = {"additional_headers": {"Authorization": f"Bearer {key}"}, **tls}, urlsplit(server.url)
    processes = [main := psutil.Process(server.process.pid), *main.children()]
    async with call(server, **options) as live, AsyncExitStack() as stack:
        for number in range(2 * FEW_FILES):
            end = stack.enter_context(socket.create_connection(("127.0.0.1", address.port)))
            end.send((b"\x16" if tls else b"G") * (number % 2))  # half of them begin a handshake or a request
        async with call(server, **options) as newcomer:
            assert max(process.num_fds() for process in processes) < FEW_FILES
            assert (await answer(live), await answer(newcomer)) == (0, 0)
            await hang_up(newcomer)

        before, junk = sum(process.memory_info().rss for process in processes), unfinished_frame(2**23)
        for _ in range(20):
            reader, writer = await stack.enter_async_context(raw(server, "resume=1", expired_token, **tls))
            writer.write(junk)
            await reader.readuntil(b"resume_failed")
        assert sum(process.memory_info().rss for process in processes) - before < 40 * 2**20
        options["additional_headers"] = {"Authorization": f"Bearer {expired_token}"}
        async with resumed(server, live, **options) as back:
            assert ((await next_event(back))["type"], await answer(back)) == ("session.resumed", 1)
            await hang_up(back)
    assert 1 <= server.log().count("Connections are being closed") <= len(processes)
    assert "Traceback" not in server.log()


async def malformed(server):
    header = struct.Struct("<BBHI").pack
    cases = [
        *[
            (text, "invalid_json")
            for text in ("", "{", "[]", '"\\ud800"', "[" * 100_000, f'{{"a": [{"0," * 20_000}0]}}')
        ],
        ('{"type": {}}', "unknown_event"),
        ('{"type": "input.append", "input": 3}', "invalid_field"),
        ('{"type": "playback.ack", "reply": -1}', "invalid_field"),
        ('{"type": "input.tool_result"}', "unknown_tool_call"),
        (json.dumps({"type": "input.standalone", "contents": [{"kind": "text", "text": "a" * 5000}]}), "bad_text"),
        (append("not base64!"), "invalid_base64"),
        (append([np.nan, np.inf]), "invalid_samples"),
        (append(video_frames=["AA=="] * 9), "too_many_frames"),
        (append(video_frames=[b64(b"no picture")]), "bad_frame"),
        *[(append(video_frames=[b64(png_bomb(side))]), "bad_frame") for side in (6000, 20_000)],
        (init(), "already_started"),
        (b"\x01", "invalid_frame"),
        (header(9, 0, 0, 0), "invalid_frame"),
        (header(1, 0, 0, 0) + b"odd", "bad_audio"),
        (header(2, 0, 0, 0) + b"\xff" * 3, "bad_audio"),
    ]
    async with dial(server) as caller:
        await caller.start(extensions={"audio": {"input": "opus"}})
        for message, code in cases:
            await caller.send(message)
            assert (await caller.event())["code"] == code, message[:80]
        await caller.send(append(second(0.1)))
        assert await caller.unit()


async def refused_starts(server):
    for payload in (
        3,
        {"system_prompt": "a" * 70_000},
        {"system_prompt": "a " * 30_000},
        {"config": {"top_k": "x"}},
        {"voice": {"ref_audio_base64": b64(second(0))}},
        {"tools": [{}] * 65},
    ):
        async with dial(server) as caller:
            await caller.send(json.dumps({"type": "session.init", "payload": payload}))
            assert (await caller.goodbye())[0]["code"] == "invalid_request"


async def malformed_in_other_protocols(server):
    async with connect(server.realtime_url("model=m"), proxy=None) as caller:
        await caller.recv()
        for message in (
            b"\0",
            "{",
            '{"type": "other"}',
            '{"type": "input_audio_buffer.append", "audio": 1}',
            '{"type": "session.update", "session": {"audio": []}}',
            '{"type": "conversation.item.create"}',
        ):
            await caller.send(message)
            assert json.loads(await caller.recv())["error"]["type"] == "invalid_request_error"
    async with dial(server, "mode=chat") as caller:
        await caller.start()
        for messages in (3, [{"role": "king"}], [{"role": "user", "content": "a " * 20_000}]):
            await caller.send(append(messages=messages))
            assert ((await caller.event())["code"], (await caller.event())["reason"]) == ("bad_chat", "stopped")


async def oversized(server):
    async with dial(server) as caller:
        await caller.start()
        await caller.send(" " * (limits.MESSAGE_BYTES + 1))
        assert (await caller.goodbye())[0]["code"] == "message_too_large"
    for data in (struct.pack(">BBQ", 0x81, 255, 2**40) + bytes(4), frame(b"\xff"), frame("", 0x83), b"\x81\x01a"):
        async with raw(server, "mode=audio") as (reader, writer):
            writer.write(data)
            await dropped(reader)


async def bad_requests(server):
    def chat(*content):
        return json.dumps({"messages": [{"role": "user", "content": list(content)}]})

    bomb = {"url": f"data:image/png;base64,{b64(png_bomb(20_000))}"}
    hour = {"data": base64.b64encode(flac_bomb()).decode(), "format": "wav"}
    async with httpx.AsyncClient(base_url=server.url, trust_env=False, timeout=None) as http:
        for body, cause in (
            (b"\xff", ""),
            ("[" * 100_000, "16 levels"),
            (chat({"type": "image_url", "image_url": bomb}), "pixels"),
            (chat({"type": "input_audio", "input_audio": hour}), "limit of"),
            (chat({"type": "text", "text": "a " * 20_000}), "too long"),
        ):
            response = await http.post("/v1/chat/completions", content=body)
            assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True), response.text
    for request in (b"\0\r\n\r\n", b"GET / HTTP/1.1\r\nA: " + b"a" * 200_000, b"GET / HT", b""):
        async with raw(server) as (reader, writer):
            writer.write(request)
            await dropped(reader)


@asynccontextmanager
async def never_reading(server):
    """Each update is echoed, which soon fills every buffer. The connection stays open on this side."""
    async with raw(server, "model=m") as (_, writer):
        writer.write(frame(json.dumps({"type": "input_audio_buffer.append", "audio": b64(bytes(96_000))})))
        writer.write(
            frame(
                json.dumps(
                    {
                        "type": "session.update",
                        "session": {"tools": [{"type": "function", "name": "f", "description": "a" * 60_000}]},
                    }
                )
            )
        )
        writer.write(frame('{"type": "session.update", "session": {}}') * 400)
        yield


async def flooding(server):
    async with dial(server) as caller:
        await caller.start()
        with suppress(ConnectionClosed):
            for _ in range(20_000):
                await caller.send('{"type": "playback.ack", "reply": 0, "played_ms": 0}')
                await asyncio.sleep(0)  # or it would never read its refusal
        assert (await caller.goodbye())[0]["code"] == "too_many_events"
    pings, fragments = frame("", 0x89) * 50_000, frame("", 0x01) + frame("", 0x00) * 50_000
    for flood in (pings, fragments):
        async with raw(server, "mode=audio") as (reader, writer):
            writer.write(flood)
            await dropped(reader)


async def vanishing(server, number):
    """At a different point for each number: before the upgrade, in the queue, at the start, or with work under way."""
    query = [None, "resume=1", "mode=audio", "mode=video", "mode=half_duplex", "model=m", "mode=chat"][number % 7]
    async with raw(server, query) as (reader, writer):
        if query and number % 3:
            chat = append(messages=[{"role": "user", "content": "Hello."}])
            writer.write(
                frame(init(extensions={"resume": number % 2}))
                + frame(chat if query == "mode=chat" else append(second(0.3)))
            )
            with suppress(ConnectionError):
                await writer.drain()
        if number % 3 == 2 and query not in (None, "resume=1"):
            with suppress(asyncio.IncompleteReadError, asyncio.LimitOverrunError, ConnectionError):
                await reader.readuntil(b"session.created")
