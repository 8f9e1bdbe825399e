import re

import pytest

from duplex_model.cascade.llm import Message
from duplex_model.cascade.llm.remote import startup
from duplex_model.cascade.options import CascadeOptions
from duplex_model.engine import ToolCall
from duplex_model.errors import StartupError
from tests.model.cascade.llm.mock_server import refusal, streamed
from tests.model.cascade.llm.test_remote import said, with_tools


def refusing(refuses):
    return lambda request: refusal("Bad request.") if refuses(request) else streamed("Yes.")


def like_openai(*efforts):
    def refuses(request):
        effort = request.get("reasoning_effort", "medium")
        return "max_tokens" in request or effort not in efforts or ("temperature" in request and effort != "none")

    return refuses


USUAL = {"max_tokens": 20, "temperature": 0, "seed": 0, "reasoning_effort": "none"}


@pytest.mark.parametrize(
    ("refuses", "expected"),
    [
        (like_openai("low", "medium"), {"max_completion_tokens": 2068, "seed": 0, "reasoning_effort": "low"}),
        (
            like_openai("minimal", "low", "medium"),
            {"max_completion_tokens": 2068, "seed": 0, "reasoning_effort": "minimal"},
        ),
        (like_openai("none", "medium"), USUAL | {"max_tokens": None, "max_completion_tokens": 20}),
        (lambda request: "reasoning_effort" in request, USUAL | {"reasoning_effort": None}),
        (lambda request: "seed" in request or "stream_options" in request, USUAL | {"seed": None}),
    ],
    ids=["o3", "gpt-5", "gpt-5.1", "gpt-4o", "strict"],
)
async def test_only_the_fields_that_a_server_refuses_are_changed(server, connect, refuses, expected):
    server.respond = refusing(refuses)
    assert await with_tools(await connect()) == ["Yes."]
    (request,) = server.requests
    assert all(request.get(name) == expected.get(name) for name in (*USUAL, "max_completion_tokens"))
    assert request["tools"]


WITH_RESULT = [
    Message("system", "Be brief."),
    Message("user", "Hi."),
    Message("assistant", "Wait."),
    Message("tool", "rain", call=ToolCall("1", "a", "{}")),
    Message("assistant", "It rains."),
    Message("user", "Well?"),
]


@pytest.mark.parametrize(
    ("refused", "contents"),
    [
        (lambda message: message["content"] == "", ["Wait.", "rain", "It rains."]),
        (lambda message: message["content"] and "tool_calls" in message, ["", "rain", "Wait.\nIt rains."]),
    ],
    ids=["empty content", "text with a call"],
)
async def test_calls_take_the_form_that_the_server_accepts(server, connect, refused, contents):
    server.respond = refusing(lambda request: any(map(refused, request["messages"])))
    await with_tools(await connect(), WITH_RESULT)
    assert [message["content"] for message in server.requests[0]["messages"][2:5]] == contents


async def test_a_model_without_tools_or_a_system_role_reads_both_as_text(server, connect):
    def refuses(request):
        roles = [message["role"] for message in request["messages"]]
        return "tools" in request or roles != ["user", "assistant"] * (len(roles) // 2) + ["user"]

    server.respond = refusing(refuses)
    assert await with_tools(await connect(), WITH_RESULT) == ["Yes."]
    first, call, result, *_ = (message["content"] for message in server.requests[0]["messages"])
    assert re.fullmatch(r'\[Instructions.*Be brief.*"name": "b".*<tool_call>.*]\s+Hi\.', first, re.DOTALL)
    assert call == 'Wait.\n\n<tool_call>{"name": "a", "arguments": {}}</tool_call>'
    assert result == "[Result of the tool a, not words of the user: rain]"


async def test_startup_waits_for_a_model_that_is_loading(server, connect, monkeypatch):
    monkeypatch.setattr(startup, "LOAD_POLL_S", 0)
    server.respond = lambda _: refusal("Loading model", 503) if len(server.requests) < 9 else streamed("Yes.")
    assert (await connect()).name == "small:latest"


async def test_the_context_of_ollamas_loaded_model_limits_the_window(server, connect):
    loaded = [{"name": "small:latest", "context_length": 2048}, {"name": "other", "context_length": 512}]
    server.pages["/api/ps"] = {"models": loaded}
    assert (await connect()).window_tokens == 2048


async def test_extra_fields_are_added_replaced_and_removed(server, connect):
    options = CascadeOptions(llm_url="u", llm_extra_body=' {"top_k": 5, "reasoning_effort": "low", "seed": null} ')
    await said(await connect(extra_body=options.extra_body()))
    (request,) = server.requests
    assert (request["top_k"], request["reasoning_effort"], "seed" in request) == (5, "low", False)


@pytest.mark.parametrize(
    "typed",
    ["{top_k: 5}", "{'top_k': 5}", "top_k=5", '{"a": False}', '{"a": 1,}', "[1]", '{"a": NaN}', '{"stream": 0}'],
)
def test_a_bad_extra_body_is_named(typed):
    with pytest.raises(StartupError, match=r"--llm-extra-body (is not a JSON object.*such as|cannot set stream)"):
        CascadeOptions(llm_url="u", llm_extra_body=typed).extra_body()
