"""The real programs, on the fake engine."""

import resource
import subprocess
import sys

import psutil
import soundfile

from duplex_server.recording import layout
from duplex_server.recording.reader import Recording
from tests.server import fakes
from tests.server.client import append, dial, second
from tests.serving import environment, readings, serve, until


def bench(*arguments):
    command = [sys.executable, "-m", "duplex_bench", *map(str, arguments)]
    return subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=60)


async def test_a_call_outlives_a_full_disk_and_the_next_recording_outlives_a_crash(tmp_path):
    async def say(client):
        await client.send(append(second(0.5)))
        return (await client.unit())[0]["text"]

    async def answered_on_disk(client):
        def found():
            paths = tmp_path.glob(f"recordings/*-{client.created['session_id']}/{layout.EVENTS}")
            return [path.parent for path in paths if Recording(path).of("answer")]

        await until(found)
        return found()[0]

    with serve("--record", "--data-dir", tmp_path, program=fakes.PROGRAM) as server:
        limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (50_001, limits[1]))
        async with dial(server) as client:
            await say(await client.start(config={"barge_in": False}))
            truncated = await answered_on_disk(client)
            await say(client)
            await until(lambda: "The recording has stopped, and the call goes on. File too large." in server.log())
            assert await say(client) == " unit 2"
        assert readings(server)["duplex_recording_failures_total"] == 1
        assert len(Recording(truncated).of("answer")) == 1

        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)
        async with dial(server) as client:
            await say(await client.start(config={"barge_in": False}))
            crashed = await answered_on_disk(client)
            replayed = bench("replay", crashed, "--url", server.url)
            for process in (parent := psutil.Process(server.process.pid), *parent.children(recursive=True)):
                process.kill()
    assert (replayed.returncode, replayed.stdout.splitlines()[-1]) == (0, "The replies have the same words.")
    exported = bench("export", crashed, "--out", tmp_path / "out")
    assert "The recording has no end" in exported.stderr
    audio, rate = soundfile.read(exported.stdout.splitlines()[0])
    assert audio[-rate // 2, 1] == 0.5
