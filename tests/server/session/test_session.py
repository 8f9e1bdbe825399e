"""A call on the fake engine and a socket made of queues."""

import asyncio
import json
from dataclasses import replace

import pytest

from duplex_server import limits
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.options import ServerOptions
from duplex_server.protocols.openbmb.protocol import OpenBMBProtocol
from duplex_server.telemetry import logs
from tests.server.client import Client, append, init, second
from tests.server.fakes import FakeEngine
from tests.server.in_process import InProcess

pytestmark = pytest.mark.timeout(30)


class ServerEnd:
    def __init__(self):
        self.up, self.down = asyncio.Queue(), asyncio.Queue(4)
        self.closed = asyncio.get_running_loop().create_future()

    async def receive(self):
        if (message := await self.up.get()) is None:
            raise EndOfCallError(Cause.DISCONNECTED)
        return message

    async def send(self, message):
        await self.down.put(message)

    async def close(self, code):
        self.closed.set_result(code)


class CallerEnd:
    def __init__(self, server_end):
        self.send, self.recv = server_end.up.put, server_end.down.get
        self._closed = server_end.closed

    async def wait_closed(self):
        self.close_code = await self._closed


class Exchange:
    def __init__(self):
        self.engine = FakeEngine(max_calls=2)
        self.server = InProcess(self.engine, max_queue=0)
        self.tasks = []

    def dial(self, **query):
        end = ServerEnd()
        self.tasks.append(asyncio.create_task(self.server.sessions.connect(end, OpenBMBProtocol(query))))
        return Client(CallerEnd(end))


@pytest.fixture
async def exchange():
    """Whatever a test did to its calls, every slot and every task must come back."""
    exchange = Exchange()
    yield exchange
    exchange.server.end_calls(Cause.SHUTDOWN)
    await asyncio.gather(*exchange.tasks)
    assert exchange.server.admission.calls == 0
    assert all(conversation.closed for conversation in exchange.engine.conversations)
    assert asyncio.all_tasks() == {asyncio.current_task()}


@pytest.fixture
async def advance(monkeypatch):
    """Lets every task run until it waits, then moves the loop's clock, which otherwise stands still."""
    loop = asyncio.get_running_loop()
    now = [loop.time()]
    monkeypatch.setattr(loop, "time", lambda: now[0])

    async def advance(seconds):
        for step in (0, seconds):
            now[0] += step
            for _ in range(50):
                await asyncio.sleep(0)

    return advance


async def test_each_spoken_turn_has_its_own_id_and_usage_adds_up(exchange):
    caller = await exchange.dial().start()
    ids = []
    for level in (0, 0.5, 0.5, 0, 0, 0.5):
        await caller.send(append(second(level)))
        ids.append({delta["response_id"] for delta in await caller.unit()})
    first, next_one = (f"{caller.created['session_id']}-{turn}" for turn in (1, 2))
    assert ids == [{None}, {first}, {first}, {first}, {None}, {next_one}]

    await caller.send(json.dumps({"type": "session.close", "reason": "done here"}))
    error, closed, code = await caller.goodbye()
    assert (error, closed["reason"], code) == (None, "done here", 1000)
    assert (closed["usage"]["input_tokens"], closed["usage"]["output_tokens"]) == (7 + 60, 6)


async def events_of_unit(caller, level):
    await caller.send(append(second(level)))
    events = [await caller.event()]
    while not events[-1].get("unit_done"):
        events.append(await caller.event())
    return events


async def test_a_self_paced_engines_units_neither_start_nor_end_a_reply(exchange):
    caller = await exchange.dial().start(config={"paced": True})
    for index, level in enumerate((0.5, 0.5)):
        *reply, unit = await events_of_unit(caller, level)
        assert {delta["response_id"] for delta in reply} == {f"{caller.created['session_id']}-{index + 1}"}
        assert (unit["kind"], unit["chunk_index"], unit["response_id"]) == ("speak", index, None)


@pytest.mark.parametrize(
    ("query", "payload", "types", "granted"),
    [
        ({}, {}, [], None),
        ({"transcripts": "0"}, {"extensions": {}}, [], {"transcripts": False}),
        ({}, {"extensions": {"transcripts": True}}, ["input.transcript"], {"transcripts": True}),
        ({"transcripts": "1"}, {}, ["user.transcript"], None),
    ],
)
async def test_transcripts_come_only_in_the_form_that_was_asked_for(exchange, query, payload, types, granted):
    caller = await exchange.dial(**query).start(config={"paced": True}, **payload)
    assert caller.created.get("extensions") == granted
    others = [event for event in await events_of_unit(caller, 0.5) if event["type"] != "response.output.delta"]
    assert [(event["type"], event["text"]) for event in others] == [(name, "sound") for name in types]
    assert exchange.engine.conversations[0].options.settings == {"paced": True}


async def test_an_engine_without_transcripts_says_so(exchange):
    exchange.engine.info = replace(exchange.engine.info, transcripts=False)
    caller = await exchange.dial().start(extensions={"transcripts": True})
    warning = await caller.event()
    assert (caller.created["extensions"], warning["code"]) == ({"transcripts": False}, "unsupported")
    assert "transcripts" in warning["message"]


async def test_a_full_server_refuses_and_a_goodbye_frees_the_slot(exchange):
    talking = await exchange.dial().start()
    assert await exchange.dial().event() == {"type": "session.queue_done"}  # holds a slot before its init
    error, _, code = await exchange.dial().goodbye()
    assert (error["code"], code) == ("queue_full", 1013)
    assert "limit of calls (2)" in error["message"]

    await talking.send(json.dumps({"type": "session.close"}))
    assert (await talking.event())["reason"] == "user_stop"
    await exchange.dial().start()


async def test_a_vanished_caller_frees_the_slot(exchange):
    caller = await exchange.dial().start()
    await caller.send(None)
    await exchange.tasks[0]
    assert (exchange.server.admission.calls, exchange.engine.free_calls) == (0, 2)


async def test_input_out_of_order_is_a_warning(exchange):
    caller = exchange.dial()
    for message in (append(second(0.5)), init(), init(system_prompt="again"), append(second(0))):
        await caller.send(message)
    events = [await caller.event() for _ in range(5)]
    assert [event.get("code") or event.get("kind") or event["type"] for event in events] == [
        "session.queue_done",
        "not_started",
        "session.created",
        "already_started",
        "listen",
    ]
    assert len(exchange.engine.conversations) == 1


async def test_options_that_the_engine_refuses_end_the_call_with_its_reason(exchange):
    caller = exchange.dial()
    await caller.send(init(config={"refuse": True}))
    error, _, code = await caller.goodbye()
    assert (error["code"], error["message"], code) == ("invalid_request", "refuse must be off.", 1008)


async def test_an_unforeseen_error_ends_one_call_and_stays_in_the_log(exchange, caplog):
    healthy = await exchange.dial().start()
    broken = await exchange.dial().start(config={"fail_at": 0})
    await broken.send(append(second(0)))
    error, closed, code = await broken.goodbye()
    assert (error["code"], closed["reason"], code) == ("session_failed", "backend_error", 1011)
    assert "a secret" in caplog.text
    assert "a secret" not in error["message"]
    await healthy.send(append(second(0.5)))
    assert (await healthy.unit())[0]["text"] == " unit 0"


@pytest.mark.parametrize(
    ("quiet", "lines"), [(False, ["Call started", "Call failed", "Call ended"]), (True, ["Call failed"])]
)
async def test_a_fault_is_logged_with_or_without_the_call_log(exchange, caplog, monkeypatch, quiet, lines):
    monkeypatch.setenv("DUPLEX_LOG_FORMAT", "text")
    with caplog.at_level("INFO", logs.calls.name):
        logs.choose(ServerOptions(no_call_log=quiet))
        broken = await exchange.dial().start(config={"fail_at": 0})
        await broken.send(append(second(0)))
        await broken.goodbye()
    assert caplog.messages == lines


async def test_only_a_call_that_never_starts_times_out(exchange, advance):
    silent, started = exchange.dial(), await exchange.dial().start()
    await advance(limits.START_TIMEOUT_S - 1)
    assert exchange.server.admission.calls == 2
    await advance(2)
    error, closed, _ = await silent.goodbye()
    assert (error["code"], closed["reason"]) == ("init_timeout", "timeout")
    assert "limit of 30 s" in error["message"]
    await started.send(append(second(0)))
    assert await started.unit()


async def test_a_caller_who_stops_reading_is_held_back_and_then_dropped(exchange, advance):
    caller = await exchange.dial().start()
    for _ in range(50):
        await caller.send(append(second(0.5)))
    await advance(limits.SEND_TIMEOUT_S - 1)
    (conversation,) = exchange.engine.conversations
    assert len(conversation.received) < 10
    assert not conversation.closed
    await advance(2)
    assert conversation.closed
    await advance(10)  # the goodbye cannot be delivered either
    assert exchange.tasks[0].done()


async def test_a_shutdown_reaches_calls_in_every_state(exchange):
    waiting, blocked = exchange.dial(), await exchange.dial().start(config={"stuck": True})
    await blocked.send(append(second(0)))
    await waiting.event()
    exchange.server.end_calls(Cause.SHUTDOWN)
    for caller in (waiting, blocked):
        error, closed, code = await caller.goodbye()
        assert (error, closed["reason"], code) == (None, "server_shutdown", 1001)
    error, _, code = await exchange.dial().goodbye()
    assert (error["code"], code) == ("not_ready", 1013)
