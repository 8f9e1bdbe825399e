"""The real program, with its recogniser in the engine's process."""

import asyncio
import re
import sys

import httpx
import numpy as np
import psutil
import pytest

from duplex_model.engine import INPUT_RATE
from tests.paths import TINY
from tests.server.client import append, dial
from tests.server.phone import QUESTION
from tests.serving import TINY_FLAGS, serve, until

PROGRAM = (sys.executable, "-m", "tests.server.coordinator.whisper_in_engine")


async def transcript_of_a_call(server):
    async with dial(server) as client:
        await client.start(extensions={"transcripts": True})
        for piece in np.array_split(np.pad(QUESTION, (0, 3 * INPUT_RATE)), 20):
            await client.send(append(piece))
        while (event := await client.event())["type"] != "input.transcript":
            assert event.get("code") != "transcript_lost"
        return event["text"]


def details(server):
    return httpx.get(f"{server.url}/readyz", trust_env=False, timeout=60).json()["engine"]["details"]


async def test_transcripts_come_from_the_engine_and_from_workers_if_the_next_has_no_room(tmp_path):
    flags = *TINY_FLAGS, "--max-calls", 2, "--asr-model", "openai/whisper-base"
    with serve(*flags, program=PROGRAM, env={"NO_ROOM_FILE": str(tmp_path / "full")}) as server:
        assert "France" in await transcript_of_a_call(server)
        assert details(server)["recogniser_device"] == "cpu"
        (tmp_path / "full").touch()
        children = psutil.Process(server.process.pid).children()
        next(child for child in children if "duplex_server.engine.host" in child.cmdline()).kill()
        await until(lambda: "ready again" in server.log() or server.process.poll() is not None)
        assert "recogniser_device" not in details(server)
        assert "France" in await transcript_of_a_call(server)
        assert "Traceback" not in server.log()


@pytest.mark.gpu
async def test_a_gpu_with_many_calls_runs_the_recogniser():
    with serve("--model", TINY, "--device", "cuda", "--no-speech", "--random-weights", "--max-calls", 20) as server:
        assert details(server)["recogniser_device"] == "cuda"
        for text in await asyncio.gather(*(transcript_of_a_call(server) for _ in range(12))):
            assert re.fullmatch(r"\(\d\.\d s of speech\)", text)
        assert "Traceback" not in server.log()
