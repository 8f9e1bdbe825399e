"""What a request asks of the engine, and what the unmodified SDK makes of the answer."""

import base64
import io

import numpy as np
import openai
import pytest
import soundfile

from duplex_model.engine import Calls, Notice, Tool, ToolCall, Usage
from duplex_model.errors import BadInputError, EngineFaultError, EngineFullError
from duplex_model.messages import Finished, Message, Piece
from duplex_model.speech.media import read_audio
from tests.server.api.api import refusal, spoken
from tests.server.clips import tone

pytestmark = pytest.mark.asyncio(loop_scope="module")

END = Finished(Usage(1, 2, 4, 8, 16), whole=True)
CALLS = (ToolCall("a", "weather", '{"city": "Oslo"}'), ToolCall("b", "time", "{}"))
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("weather", "time")]
WITH_USAGE = {"stream_options": {"include_usage": True}}


async def both_ways(api, **fields):
    return await api.create(**fields), await api.streamed(**fields, **WITH_USAGE)


async def test_whole_and_streamed_answers_agree(api):
    api.engine.script = [Notice("odd", "Odd."), Piece("", None, "Hm."), Piece("Héllo", None), Piece("\n\n!", None), END]
    for answer in await both_ways(api, reasoning_effort="low", frequency_penalty=1, presence_penalty=0):
        (choice,) = answer.choices
        assert (choice.message.role, choice.message.content, choice.finish_reason) == (
            "assistant",
            "Héllo\n\n!",
            "stop",
        )
        assert choice.message.reasoning_content == "Hm."
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens) == (7, 24, 31)
        assert answer.warnings == [
            {"code": "ignored_parameter", "message": "These parameters were ignored: 'frequency_penalty'."},
            {"code": "odd", "message": "Odd."},
        ]
    assert [request.streamed for request in api.engine.chats] == [False, True]


async def test_a_stream_ends_with_done_and_has_usage_only_if_asked(api):
    response = await api.post(stream=True)
    assert response.headers["content-type"] == "text/event-stream"
    assert response.text.endswith('"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n')
    assert "usage" not in response.text
    assert "warnings" not in response.text


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({"n": 1, "logprobs": False, "stop": None, "response_format": {"type": "text"}}, {}),
        ({"temperature": 0, "top_p": 0.5, "seed": -1}, {"temperature": 0, "top_p": 0.5, "seed": 2**64 - 1}),
        ({"max_tokens": 9, "max_completion_tokens": 5}, {"max_turn_tokens": 5}),
        ({"max_tokens": 10**6}, {"max_turn_tokens": 2048}),
        ({"reasoning_effort": "high"}, {"enable_thinking": True}),
        ({"reasoning_effort": "none"}, {}),
        ({"chat_template_kwargs": {"enable_thinking": True}}, {"enable_thinking": True}),
        ({"length_penalty": 1.2, "max_slice_nums": 2}, {"length_penalty": 1.2, "max_slice_nums": 2}),
        (spoken(), {"generate_audio": True}),
    ],
)
async def test_parameters_become_settings(api, fields, settings):
    answer = (await api.post(**fields)).json()
    assert api.engine.chats[0].settings == settings
    assert ("warnings" in answer) == (fields.get("max_tokens") == 10**6)


async def test_the_limit_of_tokens_and_a_stop_sequence_end_an_answer(api):
    for answer in await both_ways(api, max_tokens=1):
        assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("one", "length")
    for answer in await both_ways(api, content="one two three four", stop=["wo th"], max_tokens=3):
        assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("one t", "stop")
        assert answer.usage.completion_tokens == 3
    for answer in await both_ways(api, stop="two and"):
        assert answer.choices[0].message.content == "one two"
    api.engine.script = [Piece("a.b", None), AssertionError("the work went on")]
    assert (await api.streamed(stop=".")).choices[0].message.content == "a"


async def test_streamed_audio_adds_up_to_the_whole(api):
    sound = tone(1, 24_000)[:20_000]
    api.engine.script = [Piece("Hi", None), *(Piece(".", part) for part in np.split(sound, [1, 1001, 5000])), END]
    for answer in await both_ways(api, **spoken()):
        audio = answer.choices[0].message.audio
        assert (audio.transcript, audio.id.count("audio_"), audio.expires_at) == ("Hi....", 1, answer.created)
        samples = np.frombuffer(base64.b64decode(audio.data, validate=True), "<i2") / 32768
        assert np.abs(samples - sound).max() <= 2**-16


@pytest.mark.parametrize(
    ("name", "start"), [("wav", b"RIFF"), ("mp3", b"ID3"), ("flac", b"fLaC"), ("opus", b"OggS"), ("aac", b"\xff\xf1")]
)
async def test_a_whole_answer_comes_in_the_format_asked_for(api, name, start):
    api.engine.script = [Piece("Hum", tone(1, 24_000)), END]
    data = base64.b64decode((await api.create(**spoken(name))).choices[0].message.audio.data)
    assert data.startswith(start)
    samples = read_audio(data, 24_000)
    assert np.abs(np.fft.rfft(samples, 24_000)).argmax() == 440
    if name != "aac":  # which has no way to state its padding
        assert soundfile.info(io.BytesIO(data)).duration == 1


async def test_a_spoken_answer_can_be_sent_back(api):
    message = (await api.create(**spoken(preset="roleplay"))).choices[0].message
    await api.create(messages=[message, {"role": "user", "content": "more"}])
    assert (api.engine.chats[0].voice, api.engine.chats[0].preset) == (None, "roleplay")
    assert api.engine.chats[1].messages[0] == Message("assistant", ["one two"])


async def test_calls_go_out_and_their_results_come_back(api):
    api.engine.script = [Calls(CALLS), END]
    for answer in await both_ways(api, tools=TOOLS):
        message = answer.choices[0].message
        assert answer.choices[0].finish_reason == "tool_calls"
        assert tuple(ToolCall(c.id, c.function.name, c.function.arguments) for c in message.tool_calls) == CALLS
        results = [{"role": "tool", "tool_call_id": name, "content": f"for {name}"} for name in "ba"]
        await api.create(messages=[{"role": "developer", "content": "Be brief."}, message, *results])
        assert api.engine.chats[-1].messages == (
            Message("system", ["Be brief."]),
            Message("tool", ["for b"], CALLS[1]),
            Message("tool", ["for a"], CALLS[0]),
        )
    assert len((await api.create(tools=TOOLS, parallel_tool_calls=False)).choices[0].message.tool_calls) == 1


@pytest.mark.parametrize(
    ("choice", "names", "must_call"),
    [
        ("auto", ["weather", "time"], False),
        ("none", [], False),
        ("required", ["weather", "time"], True),
        (TOOLS[1], ["time"], True),
    ],
)
async def test_tool_choice(api, choice, names, must_call):
    await api.create(tools=TOOLS, tool_choice=choice)
    assert (api.engine.chats[0].tools, api.engine.chats[0].must_call) == (tuple(map(Tool, names)), must_call)


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"n": 2}, "n", "must be 1"),
        ({"logprobs": True}, "logprobs", "not supported"),
        ({"response_format": {"type": "json_object"}}, "response_format", "only the type text"),
        ({"temperature": "hot"}, "temperature", "a number"),
        ({"max_tokens": 0}, "max_tokens", "at least 1"),
        ({"stop": [1]}, "stop", "strings"),
        ({"stop": "a", **spoken()}, "stop", "with audio"),
        ({"stream": True, **spoken("mp3")}, "audio.format", "pcm16"),
        (spoken(voice="nobody"), "audio.voice", "no voice called 'nobody'"),
        ({"tools": [{"name": "a b"}]}, "tools", "name"),
        ({"tool_choice": TOOLS[0]}, "tool_choice", "not in tools"),
        ({"messages": []}, "messages", "at least one"),
        ({"messages": [{"role": "king", "content": ""}]}, "messages[0].role", "'king'"),
        ({"messages": [{"role": "tool", "tool_call_id": "a"}]}, "messages[0].tool_call_id", "no open call"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": "a", **TOOLS[0]}]}]}, "messages", "no tool message"),
        ({"messages": [{"role": "assistant", "audio": {"id": "a"}}]}, "messages[0].audio", "keeps no answers"),
    ],
)
async def test_a_refusal_names_its_parameter(api, fields, param, cause):
    error = refusal(await api.post(**fields), 400)
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert cause in error["message"]
    assert not api.engine.chats


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("error", "status"),
    [(BadInputError("No."), 400), (EngineFullError("No."), 429), (EngineFaultError("No."), 500), (KeyError("x"), 500)],
)
async def test_an_error_before_the_first_piece_has_its_status(api, stream, error, status):
    api.engine.script = [Notice("odd", "Odd."), error]
    message = refusal(await api.post(stream=stream), status)["message"]
    assert message == ("The server failed. Its log has the cause." if isinstance(error, KeyError) else "No.")
    assert api.server.admission.calls == 0


async def test_an_error_in_mid_stream_reaches_the_sdk(api):
    api.engine.script = [Piece("Hi", None), EngineFaultError("It broke.")]
    with pytest.raises(openai.APIError, match="It broke"):
        await api.streamed()


async def test_models_and_wrong_addresses(api):
    (model,) = (await api.sdk.models.list()).data
    assert (model.id, model.capabilities["vision"]) == ("fake", True)
    assert await api.sdk.models.retrieve("some/other") == model
    assert refusal(await api.http.post("/v1/embeddings"), 404)["code"] == "unknown_url"
    refusal(response := await api.http.get("/v1/chat/completions"), 405)
    assert response.headers["allow"] == "POST"
