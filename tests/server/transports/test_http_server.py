"""What a connection can hold or cost below the application."""

import struct
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from duplex_server import limits
from duplex_server.transports import http_server
from tests.server.api.api import listening
from tests.server.client import append, init, second
from tests.server.fakes import FakeEngine
from tests.server.in_process import InProcess
from tests.server.troublemakers import dropped, frame, raw
from tests.serving import until

pytestmark = pytest.mark.timeout(60)


@pytest.fixture
def sockets(monkeypatch):
    """The server's side of each WebSocket."""
    made, connection_made = [], http_server._WebSocket.connection_made
    monkeypatch.setattr(
        http_server._WebSocket, "connection_made", lambda self, end: (made.append(self), connection_made(self, end))
    )
    return made


@asynccontextmanager
async def server(key=None):
    engine = FakeEngine()
    async with listening(InProcess(engine, data_dir="unused"), key) as api:
        yield SimpleNamespace(url=str(api.http.base_url), engine=engine, http=api.http)


async def test_a_refused_socket_is_neither_buffered_nor_parsed_for_long(sockets):
    unfinished = struct.pack(">BBQ", 0x81, 255, limits.MESSAGE_BYTES) + bytes(2**22)
    async with server("a-key-of-sixteen-letters") as guarded:
        for junk in (unfinished, frame("") * 100_000):
            async with raw(guarded, "mode=audio") as (reader, writer):
                await reader.readuntil(b"session.closed")
                await until(lambda: sockets[-1].close_sent)
                writer.write(junk)
                await dropped(reader)
    assert len(sockets[0].conn.reader.buffer) < 2**20
    assert sockets[1]._parsed < 2000


async def test_many_small_frames_are_parsed_in_turns_and_none_is_lost(sockets, monkeypatch):
    turns, parse = [], http_server._WebSocket._parse
    monkeypatch.setattr(
        http_server._WebSocket, "_parse", lambda self, data: (parse(self, data), turns.append(self._parsed))
    )
    async with server() as open_server, raw(open_server, "mode=audio") as (reader, writer):
        writer.write(frame(init(extensions={"audio": True})))
        await reader.readuntil(b"session.created")
        writer.write(frame(struct.pack("<BBHI", 1, 0, 0, 0) + bytes(64), 0x82) * 2000)
        for unit in range(4):
            await reader.readuntil(b'"chunk_index":%d' % unit)
    assert (sum(turns), max(turns) < 600) == (2001, True)


async def test_a_body_in_tiny_chunks_is_cut_and_a_bad_one_after_its_answer_logs_nothing(caplog):
    head = b"POST /v1/voices HTTP/1.1\r\nHost: 127.0.0.1\r\nTransfer-Encoding: chunked\r\n\r\n"
    async with server("a-key-of-sixteen-letters") as guarded:
        for body in (b"1\r\na\r\n" * 100_000, b"zz\r\n"):
            async with raw(guarded) as (reader, writer):
                writer.write(head)
                assert b" 401 " in await reader.readline()
                writer.write(body)
                await dropped(reader)
    assert not caplog.records


async def test_a_ping_is_not_overdue_while_the_server_holds_the_callers_input_back(sockets):
    async with server() as open_server, raw(open_server, "mode=audio") as (_, writer):
        writer.write(frame(init(config={"stuck": True})) + frame(append(second(0))) * 8)
        await until(lambda: open_server.engine.conversations and sockets[0].read_paused)
        sockets[0].keepalive_timeout()
        assert not sockets[0].transport.is_closing()
        sockets[0].read_paused = False
        sockets[0].keepalive_timeout()
        assert sockets[0].transport.is_closing()


async def test_connections_past_the_limit_are_cut(monkeypatch):
    monkeypatch.setattr(limits, "CONNECTIONS", 1)
    monkeypatch.setattr(limits, "REQUEST_TIMEOUT_S", 1000)
    async with server() as open_server, raw(open_server, "mode=audio") as (first, _), raw(open_server) as (other, _):
        await dropped(other)
        assert await first.readuntil(b"queue_done")


@pytest.mark.parametrize("query", ["call_id=rtc_1", "intent=transcription", "intent=&model=m", "call_id=1&mode=audio"])
async def test_a_kind_of_connection_that_is_not_served_is_refused_by_name(query):
    async with server() as open_server, raw(open_server, query) as (reader, _):
        first = await reader.readuntil(b"}")
    assert b'"type":"error"' in first
    assert f"The URL parameter {query.partition('=')[0]} is not supported".encode() in first
    assert (b"event_id" in first) == ("mode=audio" not in query)
