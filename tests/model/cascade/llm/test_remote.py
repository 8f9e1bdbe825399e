import asyncio
import contextlib
import json
import logging
import re
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_model.cascade.llm import ChatError, Message, ReplyOptions, remote
from duplex_model.cascade.llm.remote import RemoteChatModel
from duplex_model.cascade.llm.stream_parsers import MAX_EVENT_BYTES, EventParser, ReasoningFilter
from duplex_model.engine import Tool, ToolCall
from duplex_model.errors import StartupError

KEY = "sk-open-sesame"
DONE = b"data: [DONE]\n\n"


def delta(finish_reason=None, **fields):
    return f"data: {json.dumps({'choices': [{'delta': fields, 'finish_reason': finish_reason}]})}\n\n".encode()


class Server:
    """Like llama.cpp, it lists its models for anyone, and checks the key only for completions."""

    def __init__(self):
        self.listing = {"data": [{"id": "small:latest"}, {"id": "large", "max_model_len": 2048}]}
        self.key = None
        self.status, self.body = 200, delta(content="Yes.") + DONE
        self.then_repeat = None  # sent again and again after the body, until the client hangs up
        self.requests = []
        self.hung_up = asyncio.Event()

    async def handle(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            length = re.search(r"content-length: (\d+)", head, re.IGNORECASE)
            request = json.loads(await reader.readexactly(int(length[1]))) if length else None
            status, body = self.answer(head, request)
            writer.write(f"HTTP/1.1 {status} -\r\nConnection: close\r\n\r\n".encode() + body)
            if request and self.then_repeat is not None:
                while not reader.at_eof() and not writer.is_closing():
                    writer.write(self.then_repeat)
                    await asyncio.sleep(0.002)
                self.hung_up.set()

    def answer(self, head, request):
        if head.startswith("GET /v1/models "):
            return 200, json.dumps(self.listing).encode()
        if not head.startswith("POST /v1/chat/completions "):
            return 404, b"<html>"
        if self.key and f"Bearer {self.key}\r\n" not in head:
            return 401, json.dumps({"error": {"message": f"Bad key in {head}"}}).encode()
        if not request:
            return 400, b'{"error": "messages is required"}'
        self.requests.append(request)
        return self.status, self.body


@pytest.fixture
async def server():
    server = Server()
    async with await asyncio.start_server(server.handle, "127.0.0.1", 0) as server.listener:
        server.url = f"http://127.0.0.1:{server.listener.sockets[0].getsockname()[1]}"
        yield server


@pytest.fixture
async def model(server):
    server.key = KEY
    model = await RemoteChatModel.connect(server.url, None, KEY, 4000)
    yield model
    await model.close()


@pytest.fixture
def dead_url():
    with socket.socket() as bound:  # holds the port, and never listens
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


def reply(model, text="Well?"):
    messages = [Message("system", "Be brief."), Message("user", text)]
    return model.open().reply(messages, ReplyOptions(max_tokens=20, temperature=0.5, seed=7))


async def said(model, text="Well?"):
    return "".join([piece async for piece in reply(model, text)])


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
async def test_any_form_of_the_url_works_and_loopback_needs_no_proxy(server, suffix, dead_url, monkeypatch):
    for name in ("http_proxy", "all_proxy", "no_proxy"):
        for spelling in (name, name.upper()):
            monkeypatch.setenv(spelling, "" if name == "no_proxy" else dead_url)
    model = await RemoteChatModel.connect(server.url + suffix, None, None, 4000)
    assert await said(model) == "Yes."
    await model.close()


async def test_the_request_states_the_conversation_and_its_settings(server, model):
    await said(model, "Café \ud800")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Café \ud800"}]
    settings = {"model": "small:latest", "max_tokens": 20, "temperature": 0.5, "seed": 7, "stream": True}
    assert server.requests == [{"messages": messages} | settings]


@pytest.mark.parametrize(("name", "window"), [("small", 4000), ("large", 2048)])
async def test_a_model_is_found_without_its_default_tag_and_limits_the_window(server, name, window):
    model = await RemoteChatModel.connect(server.url, name, None, 4000)
    assert (model.name, model.window_tokens) == (name, window)
    await model.close()


@pytest.mark.parametrize(
    ("settings", "path", "name", "key", "expected"),
    [
        ({}, "", "medium", None, "no model medium.*small:latest, large"),
        ({"listing": {"data": None}}, "", None, None, "lists no models"),
        ({"listing": ["hello"]}, "", None, None, "not answer with a list of models"),
        ({}, "/ui", None, None, "404.*OpenAI-compatible"),
        ({"key": "another"}, "", None, KEY, "key is missing or was refused"),
        ({"key": "another"}, "", None, None, "key is missing or was refused"),
        ({}, "", None, f"{KEY}\nrest", "characters"),
    ],
)
async def test_a_start_that_cannot_work_says_why(server, settings, path, name, key, expected):
    vars(server).update(settings)
    with pytest.raises(StartupError, match=expected) as caught:
        await RemoteChatModel.connect(server.url + path, name, key, 4000)
    assert KEY not in str(caught.value)


async def test_a_server_that_is_down_is_named_without_its_password(dead_url):
    with pytest.raises(StartupError, match=f"Could not reach.*Start the server at {dead_url}/v1"):
        await RemoteChatModel.connect(dead_url.replace("//", "//me:secret@"), None, None, 4000)


@pytest.mark.parametrize("url", ["localhost:11434", "", "http://", "http://127.0.0.1:port", "http://127.0.0.1:99999"])
async def test_a_malformed_url_is_refused(url):
    with pytest.raises(StartupError, match="URL is not valid"):
        await RemoteChatModel.connect(url, None, None, 4000)


async def test_thoughts_are_never_spoken(server, model):
    events = [delta(role="assistant", content=None), delta(reasoning_content="Hm."), delta(reasoning="Hm.")]
    events += [delta(content=text) for text in ("<thi", "nk>Hm.</th", "ink>\n\n", "1 ", "<", " 2 <")]
    server.body = b"".join([*events, delta("stop"), b'data: {"choices": [], "usage": {}}\n\n'])
    assert await said(model) == "1 < 2 <"


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (500, json.dumps({"error": {"message": f"No memory\nfor {KEY}"}}).encode(), r"500: No memory for \*\*\*"),
        (502, b"<html>", "HTTP 502"),
        (200, f'data: {{"error": "{KEY} ran out"}}\n\n'.encode(), r"failed: \*\*\* ran out"),
        (200, delta(content="Half"), "whole reply"),
        (200, b"data: {oops\n\n", "not a JSON object"),
        (200, delta(content="<think>Hm") + delta("length") + DONE, "no text"),
        (200, b"data: " + b"x" * MAX_EVENT_BYTES, "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_failed_reply_names_its_cause_and_spares_the_next(server, model, status, body, expected, caplog):
    caplog.set_level(logging.DEBUG)
    server.status, server.body = status, body
    with pytest.raises(ChatError, match=expected):
        await said(model)
    server.status, server.body = 200, delta(content="Back.") + DONE
    assert await said(model) == "Back."
    assert KEY not in caplog.text


async def test_a_server_that_went_away_fails_the_reply(server, model):
    server.listener.close()
    with pytest.raises(ChatError, match="Could not reach"):
        await said(model)


@pytest.mark.parametrize("how", ["close", "cancel"])
async def test_text_streams_and_stopping_hangs_up(server, model, how):
    server.body, server.then_repeat = delta(content="First"), b""
    pieces = reply(model)
    assert await anext(pieces) == "First"
    assert not server.hung_up.is_set()
    if how == "close":
        await pieces.aclose()
    else:
        waiting = asyncio.ensure_future(anext(pieces))
        await asyncio.sleep(0)
        waiting.cancel()
    await asyncio.wait_for(server.hung_up.wait(), 30)


@pytest.mark.parametrize("filler", [b"", b": ping\n\n", delta(reasoning="Hm.")], ids=["silence", "pings", "thoughts"])
async def test_a_reply_without_text_times_out(server, model, filler, monkeypatch):
    monkeypatch.setattr(remote, "TEXT_TIMEOUT_S", 0.1)
    server.body, server.then_repeat = b"", filler
    with pytest.raises(ChatError, match="sent no text"):
        await said(model)


async def test_endless_replies_are_cut_off(server, model, monkeypatch):
    server.body, server.then_repeat = b"", delta(content="and so on " * 7)
    assert await said(model) == "and so on " * 32
    await asyncio.wait_for(server.hung_up.wait(), 30)
    monkeypatch.setattr(remote, "MAX_BODY_BYTES", 1000)
    server.then_repeat = delta(reasoning="Hm.")
    with pytest.raises(ChatError, match="too large"):
        await said(model)


def cut(whole, data):
    edges = sorted(data.draw(st.lists(st.integers(0, len(whole)), max_size=len(whole))))
    return [whole[start:end] for start, end in zip([0, *edges], [*edges, len(whole)], strict=True)]


@given(
    st.lists(st.lists(st.text("a: é\u2028😀", max_size=5), min_size=1, max_size=3), min_size=1, max_size=4),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["", "\ufeff"]),
    st.data(),
)
def test_events_survive_any_cutting_and_any_line_ending(events, newline, mark, data):
    stream = mark
    for lines in events:
        for line in lines:
            stream += f"data: {line}\n" + data.draw(st.sampled_from(["", ": ping\n", "event: data\n", "database: 1\n"]))
        stream += "\n"
    parser = EventParser()
    chunks = cut((stream + "data: unfinished\n").replace("\n", newline).encode(), data)
    expected = ["\n".join(lines) for lines in events if "".join(lines).strip(" ")]
    assert [event for chunk in chunks for event in parser.feed(chunk)] == expected


@given(st.lists(st.sampled_from(["<think>", "</think>", "<", "<th", "ink>", " ", "word"])).map("".join), st.data())
def test_thoughts_are_removed_wherever_the_text_is_cut(text, data):
    thoughts = ReasoningFilter()
    spoken = "".join(map(thoughts.feed, cut(text, data))) + thoughts.flush()
    assert spoken == re.sub("<think>.*?(</think>|$)", "", text).lstrip()


def calling(index=0, **function):
    return delta(tool_calls=[{"index": index, "function": function}])


async def with_tools(model, messages=None):
    pieces = model.open().reply(
        messages or [Message("user", "Hi.")],
        ReplyOptions(max_tokens=9, temperature=0, seed=0, tools=[Tool("a"), Tool("b")]),
    )
    return [piece async for piece in pieces]


@pytest.mark.parametrize(
    "body",
    [
        calling(name="a") + calling(1, name="b") + calling(arguments='{"x"') + calling(arguments=": 1}"),
        calling(name="a", arguments={"x": 1}) + calling(name="b", arguments=""),
    ],
    ids=["in pieces", "whole, with one index"],
)
async def test_calls_come_whole_after_the_text(server, model, body):
    server.body = delta(content="Wait.") + body + DONE
    text, *calls = await with_tools(model)
    assert (text, [(call.name, call.arguments) for call in calls]) == ("Wait.", [("a", '{"x": 1}'), ("b", "{}")])
    assert calls[0].id != calls[1].id
    assert [tool["function"]["name"] for tool in server.requests[0]["tools"]] == ["a", "b"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (calling(name="c"), "'c', which is not one of the tools"),
        (calling(name="a", arguments='{"x"'), "not a whole JSON object"),
        (calling(name="a") * 17, "too many"),
    ],
    ids=range(3),
)
async def test_an_unusable_call_fails_the_reply(server, model, body, cause):
    server.body = body + DONE
    with pytest.raises(ChatError, match=cause):
        await with_tools(model)


async def test_each_result_follows_its_own_call(server, model):
    results = [Message("tool", f"{name}!", call=ToolCall(name, name, "{}")) for name in "ab"]
    await with_tools(model, [Message("user", "Hi."), Message("assistant", "Wait."), *results])
    sent = server.requests[0]["messages"]
    assert [(each["role"], each["content"]) for each in sent[1:]] == [
        ("assistant", "Wait."),
        ("tool", "a!"),
        ("assistant", ""),
        ("tool", "b!"),
    ]
    assert [each.get("tool_call_id") or each["tool_calls"][0]["id"] for each in sent[1:]] == list("aabb")
