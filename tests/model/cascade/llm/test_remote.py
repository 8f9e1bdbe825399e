import asyncio
import json
import logging
import re
import socket
import time
from email.utils import formatdate

import pytest

from duplex_model.cascade.llm import ChatError, Message, ReplyOptions
from duplex_model.cascade.llm.remote import RemoteChatModel, client
from duplex_model.cascade.llm.remote.stream_parsers import MAX_EVENT_BYTES
from duplex_model.engine import Tool, ToolCall
from duplex_model.errors import StartupError
from tests.model.cascade.llm.mock_server import DONE, KEY, delta, refusal, streamed

TOOLS = (Tool("a"), Tool("b"))


@pytest.fixture
async def model(connect):
    return await connect()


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
    settings |= {"stream_options": {"include_usage": True}, "reasoning_effort": "none"}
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
        ({"respond": lambda _: refusal("It only embeds.")}, "", None, None, "400: It only embeds. Check that small"),
        ({"respond": lambda _: refusal("No credit.", 429)}, "", None, None, "429: No credit.*limits"),
        ({"respond": lambda _: refusal("Out of memory.", 500)}, "", None, None, "500: Out of memory"),
        ({"body": b"<html>"}, "", None, None, "did not stream"),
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
        (200, delta("content_filter") + DONE, "content filter"),
        (200, delta("error") + DONE, "failed"),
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
    assert re.search(f"A reply failed.*{expected}", caplog.text)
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


async def test_endless_replies_are_cut_off(server, model, monkeypatch):
    server.body, server.then_repeat = b"", delta(content="and so on " * 7)
    assert await said(model) == "and so on " * 32
    await asyncio.wait_for(server.hung_up.wait(), 30)
    monkeypatch.setattr(client, "MAX_BODY_BYTES", 1000)
    server.then_repeat = delta(reasoning="Hm.")
    with pytest.raises(ChatError, match="too large"):
        await said(model)


def calling(index=0, **function):
    return delta(tool_calls=[{"index": index, "function": function}])


async def with_tools(model, messages=None, **options):
    pieces = model.open().reply(
        messages or [Message("user", "Hi.")],
        ReplyOptions(max_tokens=20, temperature=0, seed=0, tools=TOOLS)._replace(**options),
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
        (calling(name="c"), "not one of the tools"),
        (calling(name="a", arguments='{"x"'), "not a whole JSON object"),
        (b"".join(calling(index, name="a") for index in range(17)), "too many"),
        (delta(content='<tool_call>{"name": "a", "argu') + delta("length"), "token limit"),
    ],
    ids=range(4),
)
async def test_an_unusable_call_fails_the_reply(server, model, body, cause):
    server.body = body + DONE
    with pytest.raises(ChatError, match=cause):
        await with_tools(model)


WRITTEN = '<tool_call>{"name": "a", "arguments": {"x": 1}}</tool_call>'


@pytest.mark.parametrize("also", [b"", calling(name="a", arguments='{"x":1}')], ids=["alone", "and parsed"])
async def test_a_call_in_the_text_is_one_call_and_is_not_spoken(server, model, also):
    server.body = delta(content=f"<think>{WRITTEN}</think>Wait.") + delta(content=WRITTEN) + also + DONE
    text, call = await with_tools(model)
    assert (text, call.name, json.loads(call.arguments)) == ("Wait.", "a", {"x": 1})


@pytest.mark.parametrize("call", [calling(name="a"), delta(content=WRITTEN)], ids=["parsed", "written"])
async def test_no_call_is_passed_on_if_no_tool_was_offered(server, model, call):
    server.body = delta(content="Wait.") + call + DONE
    assert await with_tools(model, tools=()) == ["Wait."]
    server.body = call + DONE
    with pytest.raises(ChatError, match="offered none"):
        await with_tools(model, tools=())


async def test_a_required_call_is_made_or_nothing_is_said(server, model):
    with pytest.raises(ChatError, match="tool_choice"):
        await anext(model.open().reply([Message("user", "Hi.")], ReplyOptions(9, 0, 0, TOOLS, must_call=True)))
    assert server.requests[0]["tool_choice"] == "required"
    server.body = delta(content="Well.") + calling(name="b") + DONE
    assert [call.name for call in await with_tools(model, must_call=True)] == ["b"]


async def test_calls_are_sent_as_strict_templates_want_them(server, model):
    calls = [ToolCall("call_é", "a", '{"x": 1}'), ToolCall("call_é", "a", ""), ToolCall("", "b", "Rome")]
    results = [Message("tool", str(number), call=call) for number, call in enumerate(calls)]
    messages = [Message("user", "Hi."), Message("assistant", "Wait."), *results]
    await with_tools(model, messages)
    await with_tools(model, [*messages, Message("assistant", " ", cut_off=True), Message("user", "Well?")])
    first, second = (request["messages"] for request in server.requests)
    assert second[: len(first)] == first
    assert [each["role"] for each in first[1:]] == ["assistant", "tool"] * 3
    assert [each["content"] for each in second[1:]] == ["Wait.", "0", "", "1", "", "2", "[no reply]", "Well?"]
    made = [call for each in first[1::2] for call in each["tool_calls"]]
    ids = [each["tool_call_id"] for each in first[2::2]]
    assert [call["id"] for call in made] == ids
    assert len({each for each in ids if re.fullmatch("[A-Za-z0-9]{9}", each)}) == 3
    assert [json.loads(call["function"]["arguments"]) for call in made] == [{"x": 1}, {}, {"arguments": "Rome"}]


async def test_thinking_is_turned_off_in_the_template_if_the_effort_is_ignored(server, connect):
    def respond(request):
        off = request.get("chat_template_kwargs", {}).get("enable_thinking") is False
        return streamed("Yes.") if off else (200, delta("length", reasoning_content="Hm") + DONE)

    server.respond = respond
    assert await said(await connect()) == "Yes."
    assert [request["max_tokens"] for request in server.requests] == [20]


def thinker(opening, answer="Yes."):
    """Its thoughts take 500 tokens, and cannot be turned off."""

    def respond(request):
        if request["max_tokens"] < 500:
            return streamed(opening, "Let me see. ", finish_reason="length")
        return streamed(opening, "Let me see. " * 9000, "</think>", "\n\n", answer)  # more than one read

    return respond


@pytest.mark.parametrize("opening", ["<think>", ""], ids=["in the reply", "in the template"])
async def test_a_model_that_must_think_gets_room_for_it_and_is_not_heard(server, connect, opening):
    server.respond = thinker(opening)
    model = await connect()
    assert await said(model) == "Yes."
    assert len(server.requests) == 1
    server.respond = lambda _: streamed(opening, "Let me see.", finish_reason="length")
    with pytest.raises(ChatError, match="thoughts used up"):
        await anext(reply(model))


async def test_an_answer_cannot_use_the_room_for_thoughts(server, connect):
    server.respond = thinker("<think>", "and so on " * 30)
    chat = (await connect()).open()
    answer = "".join([piece async for piece in chat.reply([Message("user", "Hi.")], ReplyOptions(20, 0, 0))])
    assert 15 <= len(answer.split()) <= 30
    assert chat.hit_limit


async def test_a_reply_that_only_thought_is_asked_for_again_with_more_room(server, model):
    server.respond = thinker("<think>")
    assert await said(model) == "Yes."


async def test_a_closing_tag_holds_later_replies_back_only_until_one_lacks_it(server, model):
    server.body = delta(content="Hm.</think>Yes.") + DONE
    assert await said(model) == "Yes."
    server.respond = thinker("")
    assert await said(model) == "Yes."
    server.respond = lambda _: streamed("No.")
    assert await said(model) == "No."
    server.respond, server.then_repeat = lambda _: (200, delta(content="First")), b""
    pieces = reply(model)
    assert await anext(pieces) == "First"
    await pieces.aclose()


@pytest.mark.parametrize(
    ("failure", "attempts"),
    [(refusal("Busy", 429), 3), (refusal("Busy", 503), 3), ((200, b""), 3), (refusal("No"), 1), (refusal("", 401), 1)],
    ids=["429", "503", "hang-up", "400", "401"],
)
async def test_only_passing_failures_are_retried_and_only_twice(server, model, failure, attempts):
    server.respond = lambda _: failure
    with pytest.raises(ChatError):
        await said(model)
    assert len(server.requests) == attempts


async def test_a_reply_is_not_retried_once_it_has_spoken(server, model):
    server.body = delta(content="Half")
    with pytest.raises(ChatError, match="whole reply"):
        await said(model)
    assert len(server.requests) == 1


@pytest.mark.parametrize(("value", "attempts"), [("60", 1), ("date", 1), ("0", 3), ("-1", 3), ("nan", 3), ("soon", 3)])
async def test_a_long_retry_after_fails_the_reply_at_once(server, model, value, attempts):
    value = formatdate(time.time() + 3600, usegmt=True) if value == "date" else value
    server.status, server.headers = 429, f"Retry-After: {value}\r\n"
    with pytest.raises(ChatError, match="429"):
        await said(model)
    assert len(server.requests) == attempts


@pytest.mark.parametrize(
    "quote",
    [json.dumps, repr, lambda request: request["messages"][-1]["content"][3:-2], lambda r: ascii(str(r))[-330:]],
)
async def test_an_error_that_quotes_the_request_is_logged_without_its_words(server, model, quote, caplog):
    server.respond = lambda request: refusal(f"Cannot parse: {quote(request)}", 500)
    with pytest.raises(ChatError, match="500: Cannot parse") as caught:
        await said(model, "Swordfish\nPIN 4821, пароль Zanzibar")
    assert "Cannot parse" in caplog.text
    assert not re.search("rdfish|PIN|4821|пароль|u043f|Zanzi", caplog.text + str(caught.value))
