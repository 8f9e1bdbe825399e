"""A finished call or chat is freed by reference counting alone, without the cycle collector."""

import asyncio
import gc
import weakref
from contextlib import aclosing, contextmanager
from types import FrameType

import numpy as np
import pytest

from duplex_model.cascade.engine import CascadeEngine
from duplex_model.cascade.options import CascadeOptions
from duplex_model.engine import Audio, CallOptions, EndOfInput, Interrupt, ReplyChunk, Text
from duplex_model.errors import EngineFaultError
from duplex_model.messages import ChatRequest, Message
from duplex_model.minicpmo import MiniCPMO, ModelOptions
from duplex_model.minicpmo.engine import MiniCPMOEngine
from duplex_model.resources import ASSETS
from duplex_model.speech.activity import VoiceActivity
from duplex_model.speech.media import read_audio
from duplex_model.speech.recognition import Recogniser
from duplex_model.synthetic.script import Scripted
from tests.model.minicpmo.folders import write_small_checkpoint

pytestmark = pytest.mark.asyncio(loop_scope="module")

QUESTION = read_audio(ASSETS / "check_question.wav")
SETTINGS = {"seed": 0, "force_listen_count": 0, "max_turn_tokens": 12}  # with seed 0, the script speaks at once


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return MiniCPMO.load(
        ModelOptions(str(write_small_checkpoint(tmp_path_factory.mktemp("small"))), "cpu", max_calls=2)
    )


@pytest.fixture(scope="module")
def cpu_engine():
    return asyncio.run(CascadeEngine.load(CascadeOptions()))


class Subject:
    def __init__(self, request, monkeypatch):
        self.mode, self._patch = request.param, monkeypatch.setattr
        if self.mode == "cpu":
            self.engine = request.getfixturevalue("cpu_engine")
        else:
            self.engine = MiniCPMOEngine(request.getfixturevalue("model"), Scripted(), VoiceActivity.load().stream)

    def break_the_model(self):
        def fail(*_, **__):
            raise ZeroDivisionError

        if self.mode == "cpu":
            self._patch(Recogniser, "_decode", fail)
        else:
            self._patch(self.engine._model.runtime.llm, "_feed", fail)

    async def open(self):
        return await self.engine.open(CallOptions(settings=SETTINGS, half_duplex=self.mode == "half-duplex"))

    async def settle(self):
        """Waits for the jobs that were already running, which hold their inputs until they finish."""
        if self.mode == "cpu":
            await self.engine._parts.run(int, 0)
        else:
            runtime = self.engine._model.runtime
            await runtime.scheduler.idle()
            # A thread holds a job's error, and so the frames that it was raised in, until it takes its next job.
            for stage in (runtime.llm, runtime.audio, runtime.speech.tts, runtime.speech.token2wav):
                await stage.thread.run(int)
        for _ in range(10):
            await asyncio.sleep(0)


@pytest.fixture(params=["duplex", "half-duplex", "cpu"])
def subject(request, monkeypatch):
    return Subject(request, monkeypatch)


@contextmanager
def no_cycles():
    """Fails if the block leaves an object or a frame of the engine's that only the cycle collector can free."""
    gc.collect()
    gc.disable()
    try:
        yield
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        names = {repr(each.f_code if isinstance(each, FrameType) else type(each)) for each in gc.garbage}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()
    assert sorted(name for name in names if "duplex_model" in name) == []


async def ask(conversation, *more):
    for item in (Audio(QUESTION), Audio(np.zeros(16_000, np.float32)), *more):
        await conversation.send(item)


async def whole_call(subject, conversation):
    sending = asyncio.create_task(ask(conversation, EndOfInput()))
    assert [output async for output in conversation.outputs()]
    await sending


async def closed_in_mid_turn(subject, conversation):
    await conversation.send(Audio(QUESTION[:24_000]))


async def closed_in_mid_reply(subject, conversation):
    sending = asyncio.create_task(ask(conversation))
    async with aclosing(conversation.outputs()) as outputs:
        async for output in outputs:
            if isinstance(getattr(output, "chunk", output), ReplyChunk):
                break
    await sending


async def interrupted(subject, conversation):
    await closed_in_mid_reply(subject, conversation)
    for item in (Interrupt(1, 0.1), Text("Go on."), Audio(QUESTION[:16_000])):
        await conversation.send(item)


async def failed(subject, conversation):
    sending = asyncio.create_task(ask(conversation, EndOfInput()))
    with pytest.raises(EngineFaultError):
        async for _ in conversation.outputs():
            pass
    await sending


async def failed_and_never_read(subject, conversation):
    await ask(conversation, EndOfInput())
    await subject.settle()


@pytest.mark.parametrize(
    "scenario", [whole_call, closed_in_mid_turn, closed_in_mid_reply, interrupted, failed, failed_and_never_read]
)
async def test_a_closed_call_is_freed(subject, scenario):
    with no_cycles():
        conversation = await subject.open()
        if scenario in (failed, failed_and_never_read):
            subject.break_the_model()
        await scenario(subject, conversation)
        await conversation.close()
        conversation = weakref.ref(conversation)
        await subject.settle()
        assert conversation() is None


@pytest.mark.parametrize("subject", ["duplex", "cpu"], indirect=True)
@pytest.mark.parametrize("ending", ["whole", "closed", "cancelled", "failed"])
async def test_a_finished_chat_is_freed(subject, ending):
    request = ChatRequest((Message("user", [QUESTION]),), {"generate_audio": True, "max_turn_tokens": 12})

    async def chat():
        async with aclosing(subject.engine.chat(request)) as outputs:
            async for _ in outputs:
                if ending == "closed":
                    break

    with no_cycles():
        if ending == "failed":
            subject.break_the_model()
            with pytest.raises(ZeroDivisionError):
                await chat()
        elif ending == "cancelled":
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0):
                    await chat()
        else:
            await chat()
        await subject.settle()
