"""`--llm-url` against llama.cpp's real server, with a real model and strict chat templates."""

import json

import httpx
import pytest

from duplex_model.cascade.llm import ChatError, Message, ReplyOptions
from duplex_model.cascade.llm.remote import RemoteChatModel
from tests.clients.test_openai_clients import connect
from tests.model.cascade.llm.llama_cpp import TEMPLATES, llama_server, write_gguf
from tests.model.cascade.llm.test_remote_tokens import RUSSIAN
from tests.server.protocols.openai.record import message, words_of
from tests.serving import serve

WEATHER = {"type": "function", "name": "weather", "description": "The weather in Rome."}


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    yield (path := write_gguf(tmp_path_factory.mktemp("llama") / "model.gguf"))
    path.unlink()


@pytest.fixture(scope="module")
def like_mistral(gguf):
    with llama_server(gguf, TEMPLATES / "like_mistral.jinja") as url:
        yield url


@pytest.fixture
def like_gemma(gguf):
    with llama_server(gguf, TEMPLATES / "like_gemma.jinja") as url:
        yield url


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


async def test_the_servers_limits_counts_and_refusals_are_understood(like_mistral):
    model = await RemoteChatModel.connect(like_mistral, None, None, 4000, timeout_s=120)
    async with httpx.AsyncClient() as http:
        counted = await http.post(like_mistral.replace("/v1", "/tokenize"), json={"content": RUSSIAN})
    assert 1 <= model.count_tokens(Message("user", RUSSIAN)) / len(counted.json()["tokens"]) < 1.5
    assert model.window_tokens == 2048
    for messages, cause in [
        ([Message("user", RUSSIAN * 2)], "longer than the chat server's context"),
        ([Message("user", "Hello")] * 2, "400: Roles must alternate"),
    ]:
        with pytest.raises(ChatError, match=cause):
            await anext(model.open().reply(messages, ReplyOptions(5, 0, 0)))
    await model.close()


@pytest.mark.parametrize("template", ["like_mistral", "like_gemma"])
async def test_a_whole_call_passes_a_strict_template(template, request):
    async def respond(*items, **response):
        for item in items:
            await client.sdk.conversation.item.create(item=item)
        await client.sdk.response.create(response={"max_output_tokens": 10} | response)
        done = (await client.until("response.done")).response
        assert done.status in ("completed", "incomplete"), done.status_details
        return done

    def result(call_id):
        return {"type": "function_call_output", "call_id": call_id, "output": "rain"}

    flags = ("--llm-url", request.getfixturevalue(template), "--llm-timeout", 120, "--no-speech", "--no-recogniser")
    with serve(*flags) as server:
        async with connect(server, {"instructions": "Be brief.", "output_modalities": ["text"]}) as client:
            await respond()
            await respond(message("Hello."), message("What is the capital of France?"))
            assert "Paris" in words_of(client.responses[-1])
            await respond(message("Be polite.", "system"), message("What is the capital of Italy?"))
            assert "Rome" in words_of(client.responses[-1])

            await client.sdk.session.update(session={"type": "realtime", "tools": [WEATHER]})
            made_up = {"type": "function_call", "call_id": "the client's id", "name": "weather", "arguments": "{}"}
            asked = [message("Weather?"), made_up, result(made_up["call_id"]), message("Weather?")]
            forced = await respond(*asked, tool_choice="required", max_output_tokens=40)
            call = forced.output[-1]
            assert (call.type, call.name, json.loads(call.arguments)) == ("function_call", "weather", {})
            await respond(result(call.call_id), message("What is the capital of Spain?"), tool_choice="none")
            assert "Madrid" in words_of(client.responses[-1])
        assert "A reply failed" not in server.log()
