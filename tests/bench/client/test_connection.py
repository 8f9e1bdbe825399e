"""The client over a connection that breaks."""

import asyncio
import json
import struct
import threading
import time

import numpy as np
import pytest

from duplex_bench.client import Audio, CallFailedError, Resumed, Text, ToolCall, connect, connection
from duplex_bench.client.address import Address
from tests.bench.peer import accept, frame, peer, send

ASKED = {"audio": {"input": "pcm16", "output": "pcm16"}, "resume": True}


def say(socket, text, seq):
    send(socket, "response.output.delta", kind="text", text=text, seq=seq)


def read(socket):
    """The next message that is not an acknowledgement. A frame is given as its number."""
    for message in socket:
        if isinstance(message, bytes):
            return struct.unpack_from("<I", message, 4)[0]
        if (event := json.loads(message))["type"] != "session.ack":
            return event
    return None


def in_turn(*scripts):
    """One script for each socket."""
    waiting = iter(scripts)
    return peer(lambda socket: next(waiting)(socket))


def opened(socket):
    accept(socket, session_id="s", resume_token="first", seq=2)


@pytest.mark.parametrize(("stale_s", "repeated"), [(600, [3, 4, 5, 6, 7]), (0, [3, 4, 5, 7])], ids=["fresh", "stale"])
async def test_nothing_is_lost_or_doubled_but_a_stale_picture(monkeypatch, stale_s, repeated):
    monkeypatch.setattr(connection, "STALE_S", stale_s)
    seen, away, sent_meanwhile = [], threading.Event(), threading.Event()

    def first(socket):
        opened(socket)
        for _ in range(3):
            read(socket)
        say(socket, "a", 3)
        socket.send(frame(1, 1, bytes(2), seq=5))

    def second(socket):
        seen.extend([socket.request.path, socket.request.headers["Authorization"], read(socket)])
        say(socket, "not yet resumed", 1)
        away.set()
        sent_meanwhile.wait()
        send(socket, "session.resumed", last_seq=2, resume_token="second")
        numbers = [read(socket) for _ in repeated]
        seen.append([each["seq"] if isinstance(each, dict) else each for each in numbers])
        send(socket, "session.ack", seq=7)
        say(socket, "a", 3)
        socket.send(frame(1, 1, bytes(2), seq=5))
        say(socket, "b", 6)

    def third(socket):
        seen.append(read(socket))
        send(socket, "session.resumed", last_seq=0, resume_token="third")
        say(socket, "c", 7)
        seen.append(read(socket)["type"])

    with in_turn(first, second, third) as url:
        async with connect(url, key="k", extensions=ASKED) as call:
            await call.send_text("got")
            await call.send_audio(np.zeros(10))
            await call.send_text("lost")
            await asyncio.to_thread(away.wait)
            await call.send_audio(np.zeros(10))
            await call.send_image(b"png")
            await call.pause()
            sent_meanwhile.set()
            events = [await call.receive() for _ in range(6)]
    assert events == [Text("a"), Audio(1, None, 1), Resumed(), Text("b"), Resumed(), Text("c")]
    assert seen == [
        "/v1/realtime?mode=audio&resume=1",
        "Bearer k",
        {"type": "session.resume", "session_id": "s", "resume_token": "first", "last_seq": 5},
        repeated,
        {"type": "session.resume", "session_id": "s", "resume_token": "second", "last_seq": 6},
        "session.close",
    ]


async def test_a_sender_waits_when_too_much_is_unacknowledged_and_no_speech_is_dropped(monkeypatch):
    monkeypatch.setattr(connection, "_MAX_KEPT_BYTES", 4 * 32_008)
    seen = []

    def first(socket):
        opened(socket)
        seen.append(json.loads(socket.recv()))
        seen.extend(read(socket) for _ in range(5))

    def second(socket):
        read(socket)
        send(socket, "session.resumed", last_seq=3, resume_token="second")
        while isinstance(seq := read(socket), int):
            seen.append(seq)
            send(socket, "session.ack", seq=seq)

    with in_turn(first, second) as url:
        async with connect(url, extensions=ASKED) as call:
            await asyncio.sleep(0)
            await call.send_audio(np.zeros(16_000 * 20))
    assert seen == [{"type": "session.ack", "seq": 2}, *range(2, 7), *range(4, 22)]


async def test_a_tool_result_is_repeated_however_old_it_is(monkeypatch):
    monkeypatch.setattr(connection, "STALE_S", 0)
    tools, seen = [{"name": "clock", "description": "The time.", "parameters": {"type": "object"}}], []

    def first(socket):
        send(socket, "session.queue_done")
        seen.extend([socket.request.path, read(socket)["payload"]])
        send(socket, "session.created", session_id="s", resume_token="first", seq=2)
        send(socket, "response.tool_call", tool_call_id="c1", name="clock", arguments="{}", seq=3)
        read(socket)

    def second(socket):
        read(socket)
        send(socket, "session.resumed", last_seq=1, resume_token="second")
        seen.append(read(socket))
        send(socket, "response.output.delta", kind="text", text="Noon.", metrics={"after_turn_ms": 4}, seq=4)
        read(socket)

    with in_turn(first, second) as url:
        async with connect(url, voice="ada", tools=tools, half_duplex=True, extensions={"resume": True}) as call:
            assert await call.receive() == ToolCall("c1", "clock", "{}")
            await call.send_tool_result("c1", "12:00")
            assert await call.receive() == Resumed()
            assert (await call.receive()).metrics == {"after_turn_ms": 4}
    assert seen == [
        "/v1/realtime?mode=half_duplex",
        {"voice": "ada", "tools": tools, "extensions": {"resume": True}},
        {"seq": 2, "type": "input.tool_result", "tool_call_id": "c1", "contents": [{"kind": "text", "text": "12:00"}]},
    ]


async def test_it_acknowledges_and_leaves_a_socket_that_has_gone_silent(monkeypatch):
    monkeypatch.setattr(connection, "ACK_INTERVAL_S", 0.01)
    monkeypatch.setattr(connection, "SILENCE_S", 0.5)
    acks = []

    def silent(socket):
        opened(socket)
        say(socket, "a", 9)
        acks.extend(map(json.loads, socket))

    def gone(socket):
        socket.recv()
        send(socket, "error", error={"code": "resume_failed", "message": "No such call."})

    with peer(lambda socket: (gone if "resume" in socket.request.path else silent)(socket)) as url:
        async with connect(url, extensions=ASKED) as call:
            assert await call.receive() == Text("a")
            with pytest.raises(CallFailedError, match="No such call") as caught:
                await call.receive()
    assert (caught.value.code, acks[-1]) == ("resume_failed", {"type": "session.ack", "seq": 9})


async def test_a_resume_whose_answer_never_comes_is_asked_again_and_the_new_token_is_acknowledged(monkeypatch):
    monkeypatch.setattr(connection, "SILENCE_S", 0.5)
    monkeypatch.setattr(connection, "ACK_INTERVAL_S", 600)
    unanswered, answered = [], []

    def answering(socket):
        answered.append(json.loads(socket.recv()))
        send(socket, "session.resumed", last_seq=1, resume_token="second")
        answered.append(json.loads(socket.recv()))
        say(socket, "a", 3)
        read(socket)

    with in_turn(opened, lambda socket: unanswered.extend(map(json.loads, socket)), answering) as url:
        async with connect(url, extensions=ASKED) as call:
            assert [await call.receive(), await call.receive()] == [Resumed(), Text("a")]
    request = {"type": "session.resume", "session_id": "s", "resume_token": "first", "last_seq": 2}
    assert (unanswered, answered) == ([request], [request, {"type": "session.ack", "seq": 2}])


async def test_it_gives_up_on_a_server_that_never_takes_the_call_back(monkeypatch):
    monkeypatch.setattr(connection, "RESUME_WITHIN_S", 0.2)
    with peer(lambda socket: "resume" in socket.request.path or opened(socket)) as url:
        async with connect(url, extensions=ASKED) as call:
            with pytest.raises(CallFailedError, match=r"no other could be made within 0\.2 s"):
                await call.receive()


async def test_a_call_that_the_server_closes_is_not_resumed():
    with in_turn(lambda socket: (opened(socket), send(socket, "session.closed", reason="timeout", seq=3))) as url:
        async with connect(url, extensions=ASKED) as call:
            with pytest.raises(CallFailedError, match="closed the call: timeout"):
                await call.receive()


async def test_an_event_has_the_time_of_its_arrival_and_not_that_of_its_parsing():
    def script(socket):
        accept(socket)
        socket.recv()
        for text in "ab":
            socket.protocol.send_text(
                json.dumps({"type": "response.output.delta", "kind": "text", "text": text}).encode()
            )
        socket.socket.sendall(b"".join(socket.protocol.data_to_send()))
        socket.recv()

    with peer(script) as url:
        opened = await connection.Connection.open(Address.parse(url, None), False, {})
        before_s = time.perf_counter()
        await opened.send(b"{}")
        first, second = await opened.receive(), await opened.receive()
        await opened.close(goodbye=False)
    assert before_s < first.received_s == second.received_s < time.perf_counter()
