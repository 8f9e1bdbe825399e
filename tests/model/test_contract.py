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
    ReplyChunk,
    Text,
    Transcript,
    UnitResult,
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


def chunks(outputs):
    return only(ReplyChunk, [output.chunk if isinstance(output, UnitResult) else output for output in outputs])


def text(outputs):
    return "".join(chunk.text for chunk in chunks(outputs))


async def test_a_question_gets_one_reply_and_every_second_a_result(engine):
    outputs = pickle.loads(pickle.dumps(await converse(engine, [Audio(QUESTION)], {"generate_audio": True})))
    answers, units = only(UnitResult | ReplyChunk, outputs), only(UnitResult, outputs)
    assert [unit.index for unit in units] == list(range(10))
    assert all(unit.chunk is unit.reply is None for unit in units if unit.listening)
    assert {unit.reply for unit in units} <= {None, 1}
    assert bool(only(ReplyChunk, outputs)) == engine.info.turn_based
    assert {(chunk.reply, chunk.interrupted) for chunk in chunks(outputs)} == {(1, False)}
    (end,) = [place for place, answer in enumerate(answers) if any(chunk.last for chunk in chunks([answer]))]
    assert all(unit.listening for unit in answers[end + 1 :])
    speech = np.concatenate([chunk.audio for chunk in chunks(outputs) if chunk.audio is not None])
    assert speech.dtype == np.float32
    assert len(speech) > 12_000
    assert 0 < np.abs(speech).max() <= 1
    assert text(outputs)
    assert sum(answer.usage.output_text_tokens for answer in answers) > 0
    heard_s = [answer.heard_s for answer in answers]
    assert heard_s == pytest.approx(sorted(heard_s), abs=0.04)
    assert len(only(Transcript, outputs)) == engine.info.transcripts
    assert not only(Notice, outputs)


async def test_neither_chunking_nor_a_neighbour_changes_the_answer(engine):
    alone = await converse(engine, [Audio(QUESTION)])
    pieces = [Audio(piece) for piece in np.split(QUESTION, [0, 1, *range(333, len(QUESTION), 333)])]
    together, _ = await asyncio.gather(converse(engine, pieces), converse(engine, [Text("Count to three.")]))
    assert text(together) == text(alone) != ""
    assert all(chunk.audio is None for chunk in chunks(alone))


async def test_typed_text_is_answered_and_bad_text_gets_a_notice(engine):
    inputs = [Text(" "), Text("word " * 50_000), *[Audio(np.zeros(48_000, np.float32))], Text("Say hello.")]
    outputs = await converse(engine, inputs)
    assert [notice.code for notice in only(Notice, outputs)] == ["bad_text"] * 2
    assert text(outputs)


async def test_an_interrupt_ends_the_turn(engine):
    conversation = await engine.open(CallOptions(settings=SETTINGS | {"generate_audio": True}))
    received, outputs = [], conversation.outputs()

    async def hear(second):
        await conversation.send(Audio(np.resize(np.pad(QUESTION, (0, 960_000))[16_000 * second :], 16_000)))
        while not (isinstance(output := await anext(outputs), UnitResult) and output.index == second):
            received.append(output)
        received.append(output)

    second = 0
    while not text(received):
        await hear(second)
        second += 1
    assert not any(chunk.last for chunk in chunks(received))
    await conversation.send(Interrupt())
    await hear(second)
    await conversation.close()
    assert [chunk.interrupted for chunk in chunks(received) if chunk.last] == [True]
    assert received[-1].listening


async def test_what_an_engine_cannot_do_is_in_its_info_and_named_in_a_notice(engine):
    picture = Frames(((VECTORS / "inputs" / "small.png").read_bytes(),))
    outputs = await converse(engine, [picture, picture, Audio(QUESTION[:100])], voice=QUESTION[:32_000])
    warned = [notice.message for notice in only(Notice, outputs) if notice.code == "unsupported"]
    assert sum("vision" in message for message in warned) == (not engine.info.vision)
    assert sum("voice cloning" in message for message in warned) == (not engine.info.voice_cloning)
    assert any(unit.usage.input_vision_tokens for unit in only(UnitResult, outputs)) == engine.info.vision


async def test_unknown_settings_are_announced_and_bad_ones_refused(engine):
    (notice,) = await converse(engine, [], {"colour": "red", "temperature": "0.5"})
    assert (notice.code, "'colour'" in notice.message) == ("unknown_setting", True)
    with pytest.raises(BadInputError, match="temperature"):
        await engine.open(CallOptions(settings={"temperature": "hot"}))
    with pytest.raises(BadInputError, match="system prompt is too long"):
        await engine.open(CallOptions("word " * 50_000))


async def test_calls_beyond_the_limit_are_refused_until_one_ends(engine):
    opened = await asyncio.gather(*(engine.open(CallOptions()) for _ in range(3)), return_exceptions=True)
    first, second = (each for each in opened if not isinstance(each, EngineFullError))  # any one may be the last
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
    assert [unit.index for unit in [output async for output in conversation.outputs()]][:8] == list(range(8))
