"""Runs the real `duplex-server` program on loopback for a test."""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from tests.paths import SMART_TURN, TINY

ROOT = Path(__file__).parents[1]
PROGRAM = (sys.executable, "-m", "duplex_server")
TINY_FLAGS = ("--engine", "minicpmo", "--model", str(TINY), "--device", "cpu", "--no-speech")


@dataclass(frozen=True)
class Served:
    url: str  # http://127.0.0.1:PORT
    process: subprocess.Popen[str]
    log_file: Path

    def realtime_url(self, query: str = "mode=audio") -> str:
        return f"{self.url.replace('http', 'ws', 1)}/v1/realtime?{query}"

    def log(self) -> str:
        return self.log_file.read_text()


def environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """This process's variables, without the developer's own server settings."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("DUPLEX_")}
    return inherited | {"DUPLEX_TURN_MODEL": "none"} | dict(extra or {})


@contextmanager
def serve(*flags: object, env: Mapping[str, str] | None = None, program: Sequence[str] = PROGRAM) -> Iterator[Served]:
    """Yields once the server has printed its address, which it does when it is ready."""
    command = [*program, "--host", "127.0.0.1", "--port", "0", *map(str, flags)]
    if "cascade" in command:  # a real conversation has the turn model, as a user's does
        env = {"DUPLEX_TURN_MODEL": str(SMART_TURN), **(env or {})}
    with (
        tempfile.NamedTemporaryFile("w", suffix=".log") as log,
        tempfile.TemporaryDirectory() as data_dir,
        subprocess.Popen(
            command,
            cwd=ROOT,
            env=environment({"DUPLEX_DATA_DIR": data_dir, "DUPLEX_DRAIN_SECONDS": "0", **(env or {})}),
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,
        ) as process,
    ):
        try:
            for line in process.stdout:
                if address := re.search(r"https?://127\.0\.0\.1:\d+", line):
                    yield Served(address[0], process, Path(log.name))
                    return
            raise RuntimeError(f"The server exited with {process.wait()}:\n{Path(log.name).read_text()}")
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()
                print(Path(log.name).read_text(), end="", file=sys.stderr)  # pytest shows it on a failure


def shared_link(server: Served) -> str:
    return next(link[0] for line in server.process.stdout if (link := re.search(r"https://\S+#key=\S+", line)))


def readings(server: Served, key: str = "unused") -> dict[str, float]:
    """Every series of /metrics, by its name and labels as they are written there."""
    text = httpx.get(
        f"{server.url}/metrics", headers={"Authorization": f"Bearer {key}"}, trust_env=False, timeout=60
    ).text
    return {name: float(value) for name, value in re.findall(r"^(\w.*) (\S+)$", text, re.MULTILINE)}


async def until(condition: Callable[[], object]) -> None:
    """For what has no event to wait on."""
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.05)
