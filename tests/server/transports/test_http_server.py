"""What a connection can hold or cost below the application."""

import asyncio
import json
import struct
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from types import SimpleNamespace

import pytest

from duplex_server import limits
from duplex_server.auth.keys import Key
from duplex_server.auth.tokens import issue_token
from duplex_server.transports import connections, parsers
from tests.cluster.callers import next_event, resumed
from tests.server.api.api import listening
from tests.server.client import append, dial, init, second
from tests.server.fakes import FakeEngine
from tests.server.in_process import InProcess
from tests.server.troublemakers import dropped, frame, raw, unfinished_frame
from tests.serving import until

pytestmark = pytest.mark.timeout(60)

KEY = "0123456789abcdef" * 2
GET = b"GET /healthz HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n"


@pytest.fixture
def sockets(monkeypatch):
    """The server's side of each WebSocket."""
    made, connection_made = [], parsers.WebSocket.connection_made
    monkeypatch.setattr(
        parsers.WebSocket, "connection_made", lambda self, end: (made.append(self), connection_made(self, end))
    )
    update = parsers.WebSocket._update_reading

    def measure(self):
        queued = sum(100 + len(each.get("text") or each.get("bytes") or "") for each in self.queue._queue)
        held = len(self._held) + len(self.conn.reader.buffer) + sum(map(len, self.frames)) + queued
        self.most_held = max(getattr(self, "most_held", 0), held)
        update(self)

    monkeypatch.setattr(parsers.WebSocket, "_update_reading", measure)
    return made


@asynccontextmanager
async def server(key=None, **facts):
    engine = FakeEngine(**facts)
    async with listening(InProcess(engine, data_dir="unused"), key) as api:
        url, to_call = str(api.http.base_url), f"ws://127.0.0.1:{api.port}/v1/realtime?{{}}".format
        yield SimpleNamespace(url=url, realtime_url=to_call, engine=engine, http=api.http, metric=api.server.metric)


async def test_a_refused_socket_is_neither_buffered_nor_parsed_for_long(sockets):
    async with server("a-key-of-sixteen-letters") as guarded:
        for junk in (unfinished_frame(2**22), frame("") * 100_000):
            async with raw(guarded, "mode=audio") as (reader, writer):
                await reader.readuntil(b"session.closed")
                await until(lambda: sockets[-1].close_sent)
                writer.write(junk)
                await dropped(reader)
    assert sockets[0].most_held < 2**20
    assert sockets[1]._parsed < 2000


async def test_many_small_frames_are_parsed_in_turns_and_none_is_lost(sockets, monkeypatch):
    turns, parse = [], parsers.WebSocket._parse_some
    monkeypatch.setattr(parsers.WebSocket, "_parse_some", lambda self: (parse(self), turns.append(self._parsed)))
    async with server() as open_server, raw(open_server, "mode=audio") as (reader, writer):
        writer.write(frame(init(extensions={"audio": True})))
        await reader.readuntil(b"session.created")
        writer.write(frame(struct.pack("<BBHI", 1, 0, 0, 0) + bytes(64), 0x82) * 2000)
        for unit in range(4):
            await reader.readuntil(b'"chunk_index":%d' % unit)
    assert (sum(turns), max(turns) < 600) == (2001, True)


async def test_small_binary_frames_share_a_write_and_keep_their_order(sockets):
    async with server() as open_server, dial(open_server) as client:
        await client.start()
        writes, transport = [], sockets[0].transport
        sockets[0].transport = SimpleNamespace(
            write=lambda data: (writes.append(data), transport.write(data)), is_closing=transport.is_closing
        )
        sent = [*(bytes([n]) * 160 for n in range(25)), "between", bytes(2**15), b"last"]
        for each in sent:
            await sockets[0].send({"type": "websocket.send", "text" if isinstance(each, str) else "bytes": each})
        await asyncio.sleep(0)
        sockets[0].transport = transport
        assert [await client.socket.recv() for _ in sent] == sent
        assert len(writes) == 3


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
    async with server() as open_server, raw(open_server, "mode=audio") as (first, _):
        await first.readuntil(b"queue_done")
        async with raw(open_server) as (other, _):
            await dropped(other)
        assert await open_server.metric('connections_dropped_total{limit="all"}') == 1


@pytest.mark.parametrize(
    ("query", "named"),
    [
        ("call_id=rtc_1", "has no call"),
        ("intent=&model=m", "intent must be transcription"),
        ("call_id=1&mode=audio", "call_id belongs to OpenAI's protocol"),
    ],
)
async def test_a_kind_of_connection_that_is_not_served_is_refused_by_name(query, named):
    async with server() as open_server, raw(open_server, query) as (reader, _):
        first = await reader.readuntil(b"}")
    assert b'"type":"error"' in first
    assert named.encode() in first
    assert (b"event_id" in first) == ("mode=audio" not in query)


@pytest.mark.parametrize("key", [issue_token(Key(KEY), 1), KEY], ids=["expired token", "key"])
@pytest.mark.parametrize(
    "junk",
    [unfinished_frame(2**22), frame("a", 0x01) + frame(bytes(1000), 0x00) * 4000, frame("") * 500_000],
    ids=["frame", "fragments", "messages"],
)
async def test_a_socket_that_has_resumed_nothing_holds_one_read_and_is_refused_at_once(sockets, monkeypatch, key, junk):
    monkeypatch.setattr(limits, "RESUME_TIMEOUT_S", 1000)
    async with server(KEY) as guarded, raw(guarded, "resume=1", key) as (reader, writer):
        writer.write(junk)
        await reader.readuntil(b"resume_failed")
        await until(lambda: sockets[0]._late_bytes > 2**18)
    assert sockets[0].most_held < 2**19 + 2**17


async def test_a_call_resumes_with_an_expired_token_and_may_then_send_large_messages():
    large = append(second(0.5)) + " " * 2 * limits.EARLY_BYTES
    async with server(KEY) as guarded, dial(guarded, additional_headers={"Authorization": f"Bearer {KEY}"}) as first:
        await first.start(extensions={"resume": True})
        async with resumed(guarded, first, subprotocols=["map.realtime", f"bearer.{issue_token(Key(KEY), 1)}"]) as back:
            await back.send(large)  # without waiting for the answer
            assert (await next_event(back))["type"] == "session.resumed"
            assert (await next_event(back))["text"] == " unit 0"


async def test_a_queued_callers_large_message_is_left_unread_until_it_has_a_slot(sockets):
    async with server(max_calls=1) as full, dial(full) as first, raw(full, "mode=audio") as (reader, writer):
        await reader.readuntil(b"session.queued")
        writer.write(frame(init() + " " * 2**23))
        await until(lambda: sockets[1]._unfinished_bytes > limits.EARLY_BYTES)
        assert (await full.http.get("/healthz")).is_success
        assert sockets[1].most_held < limits.EARLY_BYTES + 2**19
        await first.socket.close()
        await reader.readuntil(b"session.created")


async def test_one_keys_large_messages_take_turns_and_a_stalled_one_gives_way(sockets, monkeypatch):
    monkeypatch.setattr(limits, "LARGE_MESSAGES", 1)
    message = frame(init() + " " * 2**22)
    async with server(max_calls=3) as site, AsyncExitStack() as stack:
        stalled, *others = [await stack.enter_async_context(raw(site, "mode=audio")) for _ in range(3)]
        stalled[1].write(message[:-1])
        await until(lambda: sockets[0]._unfinished_bytes > 2**22)
        for _, writer in others:
            writer.write(message)
        await until(lambda: all(each._unfinished_bytes > limits.EARLY_BYTES for each in sockets))
        assert (await site.http.get("/healthz")).is_success
        assert max(each.most_held for each in sockets[1:]) < limits.EARLY_BYTES + 2**19
        for _ in range(limits.LARGE_MESSAGE_S + 1):
            sockets[0].check()
        await dropped(stalled[0])
        for reader, _ in others:
            await reader.readuntil(b"session.created")
    assert not sockets[0].conn.reader.buffer


async def test_a_socket_that_is_replaced_gives_up_its_unfinished_message(sockets):
    async with server() as site, raw(site, "mode=audio") as (reader, writer):
        writer.write(frame(init(extensions={"resume": True})) + unfinished_frame(2**22))
        await reader.readuntil(b'{"type":"session.created",')
        created = json.loads(b"{" + await reader.readuntil(b'"seq":2}'))
        await until(lambda: sockets[0]._unfinished_bytes >= 2**22)
        async with resumed(site, SimpleNamespace(created=created)):
            await until(lambda: sockets[0].close_sent)
            assert not sockets[0].conn.reader.buffer


@pytest.mark.parametrize("rest", [b"A: " + b"a" * 100_000, b"a:b\n" * 2000], ids=["bytes", "lines"])
async def test_headers_beyond_their_limits_are_refused_even_if_they_come_whole(rest):
    async with server() as site, raw(site) as (reader, writer):
        writer.write(GET[:-2] + rest + b"\r\n\r\n")
        with suppress(ConnectionError):
            assert b" 200 " not in await reader.readline()


async def test_anonymous_requests_take_turns_even_if_pipelined_and_a_newcomer_goes_first(monkeypatch):
    spent = []
    monkeypatch.setattr(connections.Bucket, "spend", lambda self, amount: spent.append(amount) or 0)
    async with server(KEY) as site, AsyncExitStack() as stack:
        busy = [await stack.enter_async_context(raw(site)) for _ in range(10)]
        for _, writer in busy:
            writer.write(GET * 30)
        await busy[-1][0].readuntil(b"alive")
        async with raw(site) as (reader, writer):
            writer.write(GET)
            await reader.readuntil(b"alive")
            assert len(spent) < 100
        for number, (reader, _) in enumerate(busy):
            for _ in range(30 - (number == 9)):
                await reader.readuntil(b"alive")
    assert len(spent) == 10 * (30 - 4)


async def test_a_refused_upload_gets_its_answer_and_the_connection_goes_on():
    async with server(KEY) as site:
        assert (await site.http.post("/v1/voices?name=a", content=bytes(2**22))).status_code == 401
        assert (await site.http.get("/v1/models", headers={"Authorization": f"Bearer {KEY}"})).is_success


async def test_wrong_keys_are_limited_on_every_route_that_would_tell(monkeypatch):
    for name, value in {"WRONG_KEY_BURST": 1, "WRONG_KEYS_PER_S": 0.001, "WAITING_KEYS": 1}.items():
        monkeypatch.setattr(limits, name, value)
    right, wrong = ({"Authorization": f"Bearer {key}"} for key in ("hunter2", "hunter3"))
    async with server("hunter2") as site, dial(site, additional_headers=right) as live:
        await live.start(extensions={"resume": True})
        assert (await site.http.get("/v1/models", headers=wrong)).status_code == 401
        async with dial(site, additional_headers=wrong, close_timeout=0):  # which fills the line
            for headers in (right, wrong):
                refused = await site.http.get("/v1/models", headers=headers)
                assert (refused.status_code, "Retry-After" in refused.headers) == (429, True)
                assert "calls" not in (await site.http.get("/readyz", headers=headers)).json()
                async with dial(site, additional_headers=headers) as caller:
                    assert (await caller.goodbye())[0]["code"] == "too_many_wrong_keys"
            async with resumed(site, live, additional_headers=wrong) as stranger:
                assert (await stranger.goodbye())[0]["code"] == "resume_failed"
            async with resumed(site, live, additional_headers=right) as back:
                assert (await next_event(back))["type"] == "session.resumed"
