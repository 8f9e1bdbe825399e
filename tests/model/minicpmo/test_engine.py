"""MiniCPM-o behind the `Engine` contract."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from duplex_model.engine import (
    Audio,
    CallOptions,
    EndOfInput,
    Frames,
    Heard,
    Interrupt,
    Notice,
    Text,
    UnitResult,
)
from duplex_model.errors import BadInputError, EngineFaultError
from duplex_model.minicpmo.engine import MiniCPMOEngine
from duplex_model.synthetic.script import Scripted
from tests.model.minicpmo.duplex.scenarios import Scenario, audio
from tests.paths import VECTORS

SPEECH = audio({"file": "inputs/speech.wav"})
PICTURE = (VECTORS / "inputs" / "small.png").read_bytes()
QUIET = {"generate_audio": False, "force_listen_count": 0, "seed": 0}


@pytest.fixture
async def engine(cpu_model):
    engine = MiniCPMOEngine(replace(cpu_model, max_calls=2), Scripted())
    yield engine
    await engine.close()
    assert engine.free_calls == 2
    assert cpu_model.runtime.llm.pool.pages_in_use == 0


async def converse(engine, inputs, **options):
    conversation = await engine.open(CallOptions(**{"settings": QUIET} | options))

    async def send():
        for item in [*inputs, EndOfInput()]:
            await conversation.send(item)

    sending = asyncio.create_task(send())
    try:
        return [output async for output in conversation.outputs()]
    finally:
        await sending
        await conversation.close()


def text_of(unit):
    return unit.chunk.text if unit.chunk else ""


@pytest.mark.parametrize("chunk", [641, 16000, 1 << 20])
async def test_audio_of_any_length_is_cut_into_the_same_units(cpu_model, chunk):
    scenario = Scenario("duplex_audio")
    sound = np.concatenate([audio(unit["input"]["audio"]) for unit in scenario.units])
    units = await converse(
        MiniCPMOEngine(cpu_model),
        map(Audio, np.split(sound, range(chunk, len(sound), chunk))),
        voice=audio(scenario.vector["prepare"]["ref_audio"]),
        settings=scenario.vector["settings"] | {"generate_audio": "false"},
    )
    assert [(unit.listening, text_of(unit)) for unit in units] == [(u["is_listen"], u["text"]) for u in scenario.units]


async def test_the_script_speaks_half_the_time(engine):
    units = await converse(engine, [Audio(SPEECH[: 11 * 16000])], settings=QUIET | {"generate_audio": True})
    assert [text_of(unit) for unit in units] == [" bla"] * 5 + [""] * 5 + [" bla"]
    assert [unit.index for unit in units if unit.chunk and unit.chunk.last] == [4]
    assert [unit.reply for unit in units] == [1] * 5 + [None] * 5 + [2]
    assert [unit.usage.output_audio_tokens for unit in units[1:4]] == [25] * 3


async def test_an_interrupt_waits_for_its_unit_and_ends_the_turn(engine):
    inputs = [Audio(SPEECH[:24000]), Interrupt(), Audio(SPEECH[:4000]), Audio(SPEECH[:4100], "b")]
    units = await converse(engine, inputs)
    assert [(unit.listening, unit.reply, unit.chunk.last, unit.chunk.interrupted, unit.input_id) for unit in units] == [
        (False, 1, False, False, None),
        (True, 1, True, True, "b"),
        (False, 2, False, False, "b"),
    ]


async def test_a_unit_takes_the_latest_good_frames_and_bad_input_gets_a_notice(engine):
    inputs = [Frames((PICTURE,)), Frames((PICTURE, PICTURE)), Frames((b"junk",)), Frames((PICTURE,), (1, 1))]
    inputs += [Frames((PICTURE,), 99), Audio(SPEECH[:32000]), Text(" "), Text("Hello.")]
    outputs = await converse(engine, inputs)
    assert [output.code for output in outputs if isinstance(output, Notice)] == ["bad_frame"] * 3 + ["bad_text"]
    units = [output for output in outputs if isinstance(output, UnitResult)]
    assert [(unit.usage.input_vision_tokens, unit.usage.input_audio_tokens) for unit in units] == [
        (128, 10),
        (0, 10),
        (0, 0),
    ]


async def test_what_is_ignored_or_changed_is_announced(engine):
    settings = QUIET | {"colour": "red", "basic_window_high_tokens": 8192}
    outputs = await converse(engine, [], voice=SPEECH[: 11 * 16000], settings=settings)
    assert [output.code for output in outputs] == ["unknown_setting", "window_lowered", "voice_cut"]
    assert "'colour'" in outputs[0].message


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"temperature": "nan"}, "temperature"),
        ({"top_k": -1}, "top_k"),
        ({"decode_mode": ["greedy"]}, "decode_mode"),
        ({"basic_window_high_tokens": 100, "basic_window_low_tokens": 200}, "may not exceed"),
    ],
)
async def test_a_bad_setting_is_refused_by_name(engine, settings, cause):
    with pytest.raises(BadInputError, match=cause):
        await engine.open(CallOptions(settings=settings))


async def test_a_fault_ends_its_own_call_alone(cpu_model):
    class Dividing:
        def units(self, vocabulary, seed, prompt):
            return lambda unit, slot, picked: picked // seed

    engine, inputs = MiniCPMOEngine(cpu_model, Dividing()), [Audio(SPEECH[: 6 * 16000])]
    broken, healthy = await asyncio.gather(
        *(converse(engine, inputs, settings=QUIET | {"seed": seed}) for seed in (0, 1)), return_exceptions=True
    )
    assert isinstance(broken, EngineFaultError)
    assert len(healthy) == 6


async def test_text_after_a_cut_ends_the_old_turn_and_leaves_the_next_unit_free(engine):
    conversation = await engine.open(CallOptions(settings=QUIET))
    outputs, second = conversation.outputs(), Audio(SPEECH[:16_000])
    await conversation.send(second)
    assert (await anext(outputs)).chunk.text == " bla"
    for item in (Interrupt(1, 0.0), Text("enough"), second):
        await conversation.send(item)
    heard, closing, answer = [await anext(outputs) for _ in range(3)]
    assert heard == Heard(1, "bla", 0.0)  # without speech, the text was there to read
    assert (closing.listening, closing.chunk.last, answer.chunk.text) == (True, True, " bla")
