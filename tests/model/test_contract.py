"""What the server relies on, from both engines with their real code and models."""

import asyncio
import pickle

import numpy as np
import pytest
import pytest_asyncio

from duplex_model.cascade.engine import CascadeEngine
from duplex_model.cascade.options import CascadeOptions
from duplex_model.engine import (
    Audio,
    CallOptions,
    EndOfInput,
    Frames,
    Interrupt,
    Notice,
    Step,
    Text,
    Transcript,
)
from duplex_model.errors import BadInputError, EngineFullError
from duplex_model.minicpmo import MiniCPMO, ModelOptions
from duplex_model.minicpmo.engine import MiniCPMOEngine
from duplex_model.resources import ASSETS
from duplex_model.speech.media import read_audio
from duplex_model.synthetic.script import Scripted
from tests.model.minicpmo.folders import write_small_checkpoint
from tests.paths import VECTORS

pytestmark = pytest.mark.asyncio(loop_scope="module")

QUESTION = np.resize(np.pad(read_audio(ASSETS / "check_question.wav"), (0, 160_000)), 152_000)  # 9.5 s
SETTINGS = {"seed": 7, "generate_audio": False}  # with this seed, the scripted MiniCPM-o speaks in units 3 to 7


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=["minicpmo", "cascade"])
async def loaded(request, tmp_path_factory):
    if request.param == "cascade":
        engine = await CascadeEngine.load(CascadeOptions(max_calls=2))
    else:
        folder = write_small_checkpoint(tmp_path_factory.mktemp("small"))
        engine = MiniCPMOEngine(MiniCPMO.load(ModelOptions(str(folder), "cpu", max_calls=2)), Scripted())
    yield engine
    await engine.close()


@pytest.fixture
def engine(loaded):
    yield loaded
    assert loaded.free_calls == 2


async def converse(engine, inputs, settings=(), **options):
    conversation = await engine.open(CallOptions(settings=SETTINGS | dict(settings), **options))

    async def send():
        for item in [*inputs, EndOfInput()]:
            await conversation.send(item)

    sending = asyncio.create_task(send())
    outputs = [output async for output in conversation.outputs()]
    await sending
    await conversation.close()
    assert conversation.prompt_usage.input_text_tokens > 0
    return outputs


def only(kind, outputs):
    return [output for output in outputs if isinstance(output, kind)]


def text(outputs):
    return "".join(step.text for step in only(Step, outputs))


async def test_a_question_gets_one_spoken_turn_and_every_second_a_step(engine):
    outputs = pickle.loads(pickle.dumps(await converse(engine, [Audio(QUESTION)], {"generate_audio": True})))
    steps = only(Step, outputs)
    assert [step.index for step in steps if step.index is not None] == list(range(10))
    assert not any(step.text or step.audio is not None for step in steps if step.listening)
    (end,) = [place for place, step in enumerate(steps) if step.end_of_turn]
    assert all(step.listening for step in steps[end + 1 :])
    speech = np.concatenate([step.audio for step in steps if step.audio is not None])
    assert speech.dtype == np.float32
    assert len(speech) > 12_000
    assert 0 < np.abs(speech).max() <= 1
    assert text(outputs)
    assert sum(step.usage.output_text_tokens for step in steps) > 0
    assert [step.heard_s for step in steps] == pytest.approx(sorted(step.heard_s for step in steps), abs=0.04)
    assert len(only(Transcript, outputs)) == engine.info.transcripts
    assert not only(Notice, outputs)


async def test_neither_chunking_nor_a_neighbour_changes_the_answer(engine):
    alone = await converse(engine, [Audio(QUESTION)])
    chunks = [Audio(chunk) for chunk in np.split(QUESTION, [0, 1, *range(333, len(QUESTION), 333)])]
    together, _ = await asyncio.gather(converse(engine, chunks), converse(engine, [Text("Count to three.")]))
    assert text(together) == text(alone) != ""
    assert all(step.audio is None for step in only(Step, alone))


async def test_typed_text_is_answered_and_bad_text_gets_a_notice(engine):
    inputs = [Text(" "), Text("word " * 50_000), *[Audio(np.zeros(48_000, np.float32))], Text("Say hello.")]
    outputs = await converse(engine, inputs)
    assert [notice.code for notice in only(Notice, outputs)] == ["bad_text"] * 2
    assert text(outputs)


async def test_an_interrupt_ends_the_turn(engine):
    conversation = await engine.open(CallOptions(settings=SETTINGS | {"generate_audio": True}))
    steps, outputs = [], conversation.outputs()

    async def hear(second):
        await conversation.send(Audio(np.resize(np.pad(QUESTION, (0, 960_000))[16_000 * second :], 16_000)))
        while not (isinstance(output := await anext(outputs), Step) and output.index == second):
            steps.append(output)
        steps.append(output)

    second = 0
    while not text(steps):
        await hear(second)
        second += 1
    assert not any(step.end_of_turn for step in only(Step, steps))
    await conversation.send(Interrupt())
    await hear(second)
    await conversation.close()
    assert [step.listening for step in only(Step, steps) if step.end_of_turn] == [True]
    assert steps[-1].listening


async def test_what_an_engine_cannot_do_is_in_its_info_and_named_in_a_notice(engine):
    picture = Frames(((VECTORS / "inputs" / "small.png").read_bytes(),))
    outputs = await converse(engine, [picture, picture, Audio(QUESTION[:100])], voice=QUESTION[:32_000])
    warned = [notice.message for notice in only(Notice, outputs) if notice.code == "unsupported"]
    assert sum("vision" in message for message in warned) == (not engine.info.vision)
    assert sum("voice cloning" in message for message in warned) == (not engine.info.voice_cloning)
    assert any(step.usage.input_vision_tokens for step in only(Step, outputs)) == engine.info.vision


async def test_unknown_settings_are_announced_and_bad_ones_refused(engine):
    (notice,) = await converse(engine, [], {"colour": "red", "temperature": "0.5"})
    assert (notice.code, "'colour'" in notice.message) == ("unknown_setting", True)
    with pytest.raises(BadInputError, match="temperature"):
        await engine.open(CallOptions(settings={"temperature": "hot"}))
    with pytest.raises(BadInputError, match="system prompt is too long"):
        await engine.open(CallOptions("word " * 50_000))


async def test_calls_beyond_the_limit_are_refused_until_one_ends(engine):
    first, second, third = await asyncio.gather(*(engine.open(CallOptions()) for _ in range(3)), return_exceptions=True)
    assert isinstance(third, EngineFullError)
    await first.close()
    await first.close()
    assert engine.free_calls == 1
    await second.close()


async def test_a_sender_waits_for_its_reader_and_closing_frees_it(engine):
    conversation = await engine.open(CallOptions(settings=SETTINGS))
    sending = asyncio.create_task(conversation.send(Audio(np.zeros(40 * 16_000, np.float32))))
    await converse(engine, [Audio(np.zeros(50 * 16_000, np.float32))])  # time enough for the first to have finished
    assert not sending.done()
    await conversation.close()
    await sending
    assert [step.index for step in [output async for output in conversation.outputs()]][:8] == list(range(8))
