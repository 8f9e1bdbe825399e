"""Speech that is not finite, here from a voice whose mel is NaN, is reported once for each reply in every mode."""

from dataclasses import replace

import numpy as np
import pytest

from duplex_model.engine import CallOptions, EndOfInput, Notice, ReplyChunk, Respond, UnitResult
from duplex_model.messages import ChatRequest, Message
from duplex_model.minicpmo.engine import MiniCPMOEngine
from duplex_server.telemetry.metrics import Metrics, Status
from tests.model.minicpmo.duplex.test_conversation import Reluctant

VOICES = {
    fails: np.random.default_rng(int(fails)).uniform(-0.1, 0.1, 16_000).astype(np.float32) for fails in (False, True)
}
SETTINGS = {"generate_audio": True, "seed": 0, "tts_repetition_penalty": 1}


@pytest.fixture
async def engine(cpu_model, monkeypatch):
    frontend, plan = cpu_model.voices._frontend, cpu_model.runtime.speech.tts._result

    def spoil(clip):
        prompt = frontend(clip)
        return replace(prompt, mel=prompt.mel * np.nan) if np.array_equal(clip, VOICES[True]) else prompt

    def briefly(request, *others):
        result = plan(request, *others)
        return result if request.lead is None else replace(result, codes=[])

    monkeypatch.setattr(cpu_model.voices, "_frontend", spoil)
    monkeypatch.setattr(cpu_model.runtime.speech.tts, "_result", briefly)
    yield (engine := MiniCPMOEngine(cpu_model, Reluctant("Yes"), lambda: lambda frame: 0.0))
    await engine.close()


def failures(engine):
    [line] = [
        line
        for line in Metrics().text(Status(vitals=engine.vitals())).decode().splitlines()
        if line.startswith("duplex_speech_failures_total")
    ]
    return float(line.split()[1])


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("half_duplex", [False, True])
async def test_a_call_is_warned(engine, half_duplex, fails):
    before, codes = failures(engine), []
    call = await engine.open(CallOptions(voice=VOICES[fails], settings=SETTINGS, half_duplex=half_duplex))
    outputs = call.outputs()
    for _ in range(2):
        await call.send(Respond())
        async for output in outputs:
            codes += [output.code] if isinstance(output, Notice) else []
            chunk = output.chunk if isinstance(output, UnitResult) else output
            if isinstance(chunk, ReplyChunk) and chunk.last:
                break
    await call.send(EndOfInput())
    codes += [output.code async for output in outputs if isinstance(output, Notice)]
    assert (codes, failures(engine) > before) == (["speech_failed"] * 2 * fails, fails)


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("streamed", [False, True])
async def test_a_chat_is_warned(engine, streamed, fails):
    request = ChatRequest((Message("user", "Hi"),), SETTINGS, streamed, VOICES[fails])
    codes = [output.code async for output in engine.chat(request) if isinstance(output, Notice)]
    assert codes == ["speech_failed"] * fails
