"""Continuing a conversation in another call."""

import json

import numpy as np
import pytest

from duplex_bench.client import Audio, Text, Transcript, Truncated, TurnEnd, connect
from duplex_bench.client.history import CallHistory
from tests.bench.client.test_call import DELTA, events_to_the_end
from tests.bench.peer import accept, peer, send


def said(messages):
    return [f"{message['role']}: {message['content']}" for message in messages]


async def test_a_call_starts_from_a_history_speaks_first_and_gives_the_history_for_the_next():
    earlier, seen = [{"role": "user", "content": "I am Ada."}], []

    def script(socket):
        send(socket, "session.queue_done")
        seen.append(json.loads(socket.recv())["payload"])
        send(socket, "session.created")
        seen.append(json.loads(socket.recv()))
        send(socket, DELTA, kind="text", text="Hello, Ada. Today we", response_id="s-1")
        send(socket, DELTA, kind="listen", text="", response_id="s-1", incomplete=True)
        socket.recv()
        send(socket, "input.transcript", item_id="a", text="Two pizzas.", final=True, before={"text": 1})
        send(socket, DELTA, kind="text", text="Three pizzas,", response_id="s-2")
        send(socket, DELTA, kind="text", text=" then.", response_id="s-2")
        send(socket, "input.transcript", item_id="b", text="Quick.", final=True, before={"response_id": "s-2"})
        send(socket, DELTA, kind="listen", text="", response_id="s-2")
        send(socket, "response.truncated", reply=2, response_id="s-2", text="Three", played_ms=300)

    with peer(script) as url:
        async with connect(url, history=earlier) as call:
            await call.respond("Greet her.")
            assert [await call.receive() for _ in range(2)][-1] == TurnEnd(incomplete=True)
            await call.send_text("Make that three.")
            assert TurnEnd(incomplete=False) in await events_to_the_end(call)
    assert seen == [
        {"history": earlier, "extensions": {"transcripts": True}},
        {"type": "response.create", "instructions": "Greet her."},
    ]
    assert said(call.history) == [
        *("user: I am Ada.", "assistant: Hello, Ada. Today we"),
        *("user: Two pizzas.", "user: Make that three.", "user: Quick.", "assistant: Three"),
    ]


@pytest.mark.parametrize("act", [lambda call: call.send_audio(np.float32([0.5])), lambda call: call.cancel()])
async def test_a_history_that_would_lack_words_is_refused(act):
    with peer(lambda socket: (accept(socket), [socket.recv() for _ in range(4)])) as url:
        async with connect(url) as call:
            await call.send_audio(np.zeros(10))
            await call.send_text("Hello.")
            assert said(call.history) == ["user: Hello."]
            await act(call)
    with pytest.raises(RuntimeError, match="no transcripts"):
        _ = call.history


def test_of_a_reply_that_is_still_playing_only_the_clauses_that_were_played_count():
    history = CallHistory([])
    for clause in ("One.", " Two.", " Three."):
        history.on_event(Text(clause, 1, response_id="s-1"))
        history.on_event(Audio(24_000, None, 1))
    assert said(history.messages()) == ["assistant: One. Two."]
    history.on_event(TurnEnd(1))
    for played_ms, heard in [(2900, ["assistant: One. Two. Three."]), (1200, ["assistant: One."]), (100, [])]:
        history.on_played(1, played_ms)
        assert said(history.messages()) == heard
    history.on_event(Truncated(1, "On", 100, "s-1"))
    assert said(history.messages()) == ["assistant: On"]


def test_the_history_stays_within_the_servers_limits_and_keeps_its_system_messages():
    history = CallHistory([{"role": "system", "content": "Rule."}])
    for number in range(600):
        history.add_text(str(number))
    assert (len(history.messages()), said(history.messages())[:2]) == (512, ["system: Rule.", "user: 89"])
    history.on_event(Transcript("a", "x" * (2**20 - 8), final=True))
    assert said(history.messages())[:-1] == ["system: Rule.", "user: 599"]


def test_a_text_that_the_server_refuses_is_counted_and_not_kept():
    history = CallHistory([])
    history.add_text("x" * 4097)
    history.add_text("Second.")
    history.on_event(Transcript("a", "First.", final=True, before=(2,)))
    assert said(history.messages()) == ["user: First.", "user: Second."]
