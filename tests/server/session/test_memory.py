"""An ended call is freed by reference counting alone. It holds up to a megabyte, and the collector runs rarely."""

import asyncio
import gc
import logging

import pytest

from duplex_server.session.session import Session
from tests.clock import simulated
from tests.server.in_process import ScriptedRecogniser, SpeechModels
from tests.server.phone import QUESTION, Phone
from tests.server.turn_taking.test_controller import unit_engine

EVERYTHING = {"audio": {"output": "pcm16"}, "resume": True, "playback": True, "transcripts": True}


@pytest.fixture
def garbage():
    """Gives the server's objects that only the collector would free."""

    def collect():
        gc.collect()
        return sorted({type(each).__name__ for each in gc.garbage if type(each).__module__.startswith("duplex_")})

    gc.collect()
    gc.disable()
    logging.disable()  # pytest would keep a logged traceback
    gc.set_debug(gc.DEBUG_SAVEALL)
    yield collect
    gc.set_debug(0)
    gc.garbage.clear()
    gc.enable()
    logging.disable(logging.NOTSET)


def count_sessions():
    return sum(type(each) is Session for each in gc.get_objects())


@pytest.mark.parametrize("ending", ["hang_up", "reset", "silence", "fault", "refusal"])
@simulated
async def test_an_ended_call_leaves_no_cycle(ending, garbage):
    before = count_sessions()
    phone = Phone(unit_engine(), SpeechModels(ScriptedRecogniser("wait")))
    await phone.dial(EVERYTHING, fail_at=3 if ending == "fault" else -1, refuse=ending == "refusal")
    await phone.stay(2.2, QUESTION)
    await phone.stay(2.2, QUESTION[:9000])
    phone.send("no.such.event")
    await phone.stay(0.4, QUESTION)
    if ending == "hang_up":
        await phone.hang_up()
    elif ending == "reset":
        phone.wire.reset()
    elif ending == "silence":
        phone.wire.dead = True
    await asyncio.gather(*phone.tasks)
    await asyncio.sleep(1)
    assert (garbage(), count_sessions()) == ([], before)
