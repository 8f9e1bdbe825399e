"""The unmodified SDK against a real server process, on each engine."""

import asyncio
import base64
import json

import httpx
import numpy as np
import openai
import psutil
import pytest

from duplex_bench.client import Notice, UnitDone, connect
from tests.model.cascade.llm.mock_server import DONE, Server, delta
from tests.model.minicpmo.folders import write_small_checkpoint
from tests.model.test_jpeg import progressive
from tests.paths import DATA, VECTORS
from tests.server.api import prompted
from tests.server.api.api import audio_part, body, file_part, sdk_options, spoken, until
from tests.server.api.recordings import wav
from tests.serving import serve

QUESTION = audio_part((DATA / "questions/italy.flac").read_bytes())
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
CITY = '{"city": "Oslo"}'
POOLS = "engine_workers", "recognisers"
RAW = {"headers": {"Content-Type": "audio/wav"}}


def both_ways(sdk, content, **fields):
    whole = sdk.chat.completions.create(**body(content, **fields))
    with sdk.chat.completions.stream(**body(content, **fields), stream_options={"include_usage": True}) as stream:
        return whole, stream.until_done().current_completion_snapshot


def speech(answer):
    return np.frombuffer(base64.b64decode(answer.choices[0].message.audio.data, validate=True), "<i2") / 32768


def with_result(answer):
    (choice,) = answer.choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name, call.function.arguments) == ("tool_calls", "weather", CITY)
    return [*body("Weather?")["messages"], choice.message, {"role": "tool", "tool_call_id": call.id, "content": "rain"}]


def test_the_cpu_engine_hears_and_speaks():
    with (
        serve("--engine", "cascade", "--no-recogniser") as server,
        openai.OpenAI(**sdk_options(server.url, openai.DefaultHttpxClient)) as sdk,
    ):
        for answer in both_ways(sdk, [QUESTION], **spoken()):
            assert "Rome" in answer.choices[0].message.audio.transcript
            assert len(speech(answer)) > 12_000
        echo = audio_part(wav(speech(answer), 24_000))
        ask = {"type": "text", "text": "Which city was just named?"}
        assert "Rome" in sdk.chat.completions.create(**body([echo, ask])).choices[0].message.content
        with pytest.raises(openai.BadRequestError, match="--llm-url"):
            sdk.chat.completions.create(**body("Weather?", tools=TOOLS, stream=True))
        assert "Traceback" not in server.log()


async def test_the_cpu_engine_calls_a_function():
    model = Server()

    def converse(url):
        flags = ("--llm-url", url, "--no-speech", "--no-recogniser")
        with serve(*flags) as server, openai.OpenAI(**sdk_options(server.url, openai.DefaultHttpxClient)) as sdk:
            call = {"index": 0, "id": "a", "function": {"name": "weather", "arguments": CITY}}
            model.body = delta("tool_calls", tool_calls=[call]) + DONE
            answers = both_ways(sdk, "Weather?", tools=TOOLS)
            assert model.requests[-1]["tools"][0]["function"]["name"] == "weather"
            model.body = delta("stop", content="It rains.") + DONE
            for answer in answers:
                said = sdk.chat.completions.create(model="any", messages=with_result(answer), tools=TOOLS)
                assert said.choices[0].message.content == "It rains."
                assert model.requests[-1]["messages"][-1]["content"] == "rain"

    async with await asyncio.start_server(model.handle, "127.0.0.1", 0) as listener:
        await asyncio.to_thread(converse, f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}")


def test_minicpmo_hears_sees_speaks_and_calls_a_function(tmp_path):
    (folder := tmp_path / "checkpoint").mkdir()
    flags = ("--model", write_small_checkpoint(folder), "--device", "cpu", "--max-calls", 2, "--no-recogniser")
    cue = tmp_path / "cue"
    with (
        serve(*flags, program=prompted.PROGRAM, env={"CUE_FILE": str(cue)}) as server,
        openai.OpenAI(**sdk_options(server.url, openai.DefaultHttpxClient)) as sdk,
    ):
        picture = file_part((VECTORS / "inputs/small.png").read_bytes())
        whole, streamed = both_ways(sdk, [QUESTION, picture], seed=1, max_tokens=8)
        assert whole.choices[0].message.content == streamed.choices[0].message.content != ""
        assert whole.usage == streamed.usage
        assert min(whole.usage.prompt_tokens_details.to_dict().values()) > 0

        cue.write_text("Hi")
        sdk.post("/voices?name=mine", cast_to=object, content=(VECTORS / "inputs/voice.wav").read_bytes(), options=RAW)
        answers = both_ways(sdk, "Hello", seed=1, **spoken(voice="mine"))
        assert [answer.choices[0].message.audio.transcript for answer in answers] == ["Hi", "Hi"]
        assert all(speech(answer).any() for answer in answers)

        cue.write_text(f"<tool_call>{json.dumps({'name': 'weather', 'arguments': json.loads(CITY)})}</tool_call>")
        answers = both_ways(sdk, "Weather?", tools=TOOLS)
        cue.write_text("Rain")
        for answer in answers:
            said = sdk.chat.completions.create(model="any", messages=with_result(answer), tools=TOOLS)
            assert said.choices[0].message.content == "Rain"
            assert said.usage.prompt_tokens > answer.usage.prompt_tokens
        assert "Traceback" not in server.log()


async def test_a_costly_frame_is_refused_in_a_worker_and_readyz_follows_the_recogniser(tmp_path):
    (folder := tmp_path / "checkpoint").mkdir()
    with serve("--model", write_small_checkpoint(folder), "--device", "cpu", "--max-calls", 1) as server:

        def ready():
            return httpx.get(f"{server.url}/readyz", trust_env=False).json()

        async with connect(server.url, video=True) as call:
            await call.send_image(progressive(5000))
            await call.send_image((VECTORS / "inputs/small.png").read_bytes())
            await call.send_audio(np.zeros(16_000))
            events = [await call.receive()]
            while not isinstance(events[-1], UnitDone):
                events.append(await call.receive())
        (notice,) = (event for event in events if isinstance(event, Notice))
        assert (notice.code, "limit of 32 scans" in notice.message) == ("bad_frame", True)
        await until(lambda: min(ready()["vitals"].get(f"{pool}_used_bytes", 0) for pool in POOLS) > 10**7)

        assert (ready()["recognisers"], ready()["engine"]["transcripts"]) == (1, True)
        children = psutil.Process(server.process.pid).children()
        (recogniser,) = (child for child in children if "duplex_server.ipc.worker" in child.cmdline())
        recogniser.kill()
        await until(lambda: ((now := ready())["recognisers"], now["engine"]["transcripts"]) == (0, False))
        await until(lambda: ready()["engine"]["transcripts"])
