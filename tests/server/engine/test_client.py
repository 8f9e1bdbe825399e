import asyncio
import os
import signal
from contextlib import suppress
from functools import partial

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_model.engine import Audio, CallOptions, EndOfInput, Interrupt
from duplex_model.errors import BadInputError, EngineFaultError, EngineFullError, StartupError
from duplex_server.engine.client import EngineProcess, UnitJoiner
from duplex_server.engine.messages import WINDOW_BYTES
from tests.server import fakes
from tests.server.client import second

pytestmark = pytest.mark.timeout(60)


@pytest.fixture
async def engine():
    engine = await EngineProcess.start(partial(fakes.load, max_calls=2))
    yield engine
    await engine.close()
    assert not psutil.pid_exists(engine.info.details["pid"])


async def feed(conversation, seconds, sent):
    for index in range(seconds):
        await conversation.send(Audio(second(0.5), input_id=str(index)))
        sent.append(index)
    await conversation.send(EndOfInput())


async def whole_call(engine, seconds):
    conversation = await engine.open(CallOptions())
    feeding = asyncio.create_task(feed(conversation, seconds, []))
    steps = [step async for step in conversation.outputs()]
    await feeding
    await conversation.close()
    return steps


async def test_a_call_far_longer_than_the_window_loses_nothing(engine):
    assert engine.info.details["pid"] != os.getpid()
    steps = await whole_call(engine, 200)
    assert [(step.index, step.input_id) for step in steps] == [(index, str(index)) for index in range(200)]
    assert np.array_equal(steps[-1].chunk.audio, np.full(24_000, 0.5))


async def test_an_item_larger_than_the_window_passes(engine):
    conversation = await engine.open(CallOptions())
    await conversation.send(Audio(np.zeros(100 * 16_000, np.float32)))
    ending = asyncio.create_task(conversation.send(EndOfInput()))
    assert len([step async for step in conversation.outputs()]) == 100
    await ending


async def free_calls(engine):
    """Found by taking them all."""
    opened = []
    with suppress(EngineFullError):
        while True:
            opened.append(await engine.open(CallOptions()))
    for conversation in opened:
        await conversation.close()
    return len(opened)


async def test_slots_and_refusals_cross_the_boundary(engine):
    with pytest.raises(BadInputError, match="refuse must be off"):
        await engine.open(CallOptions(settings={"refuse": True}))
    first, _ = await engine.open(CallOptions()), await engine.open(CallOptions())
    assert (first.prompt_usage, await free_calls(engine)) == (fakes.PROMPT_USAGE, 0)
    with pytest.raises(EngineFullError):
        await engine.open(CallOptions())
    await first.close()
    await first.close()
    assert await free_calls(engine) == 1


async def test_an_abandoned_open_returns_its_slot(engine):
    opening = asyncio.create_task(engine.open(CallOptions()))
    await asyncio.sleep(0)
    opening.cancel()
    await asyncio.wait([opening])
    assert opening.cancelled()
    await engine.open(CallOptions())
    assert await free_calls(engine) == 1


async def test_an_engine_that_is_behind_holds_back_that_call_alone(engine):
    stuck, sent = await engine.open(CallOptions(settings={"stuck": True})), []
    feeding = asyncio.create_task(feed(stuck, 1000, sent))
    assert len(await whole_call(engine, 100)) == 100
    assert 0 < len(sent) <= WINDOW_BYTES // 64_000 + 1
    await stuck.close()
    await feeding  # closing releases a sender that waits


async def test_a_reader_that_is_behind_holds_back_that_call_alone(engine):
    unread, sent = await engine.open(CallOptions()), []
    feeding = asyncio.create_task(feed(unread, 300, sent))
    assert len(await whole_call(engine, 300)) == 300
    assert 0 < len(sent) < 30
    assert [step.index async for step in unread.outputs()] == list(range(300))
    await feeding


async def test_a_fault_ends_one_conversation_after_its_earlier_answers(engine):
    broken = await engine.open(CallOptions(settings={"fail_at": 1}))
    await feed(broken, 2, [])
    outputs = broken.outputs()
    assert (await anext(outputs)).index == 0
    with pytest.raises(EngineFaultError, match="log has the cause"):
        await anext(outputs)
    await broken.close()
    assert await free_calls(engine) == 2
    assert len(await whole_call(engine, 3)) == 3


async def test_the_death_of_the_process_reaches_every_waiter(engine):
    conversation = await engine.open(CallOptions(settings={"stuck": True}))
    feeding = asyncio.create_task(feed(conversation, 100, []))
    os.kill(engine.info.details["pid"], signal.SIGKILL)
    for waiter in (engine.open(CallOptions()), anext(conversation.outputs()), engine.open(CallOptions())):
        with pytest.raises(EngineFaultError, match="was killed"):
            await waiter
    await feeding
    await conversation.close()
    assert "out of memory" in await engine.lost()


async def test_closing_lets_the_engine_leave_by_itself(engine):
    await engine.open(CallOptions())
    await engine.close()
    assert await engine.lost() == "The engine process exited with code 0."


@pytest.mark.parametrize(
    ("model", "cause"),
    [("refused", "There is no model. Fetch one."), ("buggy", "KeyError: 'oops'"), ("crashing", "code 9")],
)
async def test_a_failed_load_is_a_startup_error_and_leaves_no_process(model, cause):
    before = psutil.Process().children()
    with pytest.raises(StartupError, match=cause):
        await EngineProcess.start(partial(fakes.load, model))
    assert psutil.Process().children() == before


_SOUNDS = st.tuples(st.sampled_from([1, 640, 8000, 16_000, 17_000]), st.sampled_from([None, "a", "b"]))


@given(st.lists(_SOUNDS | st.just(Interrupt()), max_size=40))
def test_joined_audio_gives_the_same_units_just_as_soon(steps):
    def units(items):
        """Each whole unit's samples, id, and whether it listens."""
        done, samples, input_id, forced = [], [], None, False
        for item in items:
            forced |= isinstance(item, Interrupt)
            rest = getattr(item, "samples", [])
            while len(rest):
                room = 16_000 - sum(map(len, samples))
                samples, rest, input_id = [*samples, rest[:room]], rest[room:], item.input_id or input_id
                if len(samples[-1]) == room:
                    done.append((np.concatenate(samples).tobytes(), input_id, forced))
                    samples, input_id, forced = [], None, False
        return done

    joiner, given_items, sent = UnitJoiner(), [], []
    for number, step in enumerate(steps):
        given_items.append(Audio(np.full(step[0], number, np.float32), step[1]) if isinstance(step, tuple) else step)
        sent += joiner.add(given_items[-1])
    assert units(sent) == units(given_items)
