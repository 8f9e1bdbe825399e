"""A Ray of our own on this machine, in a process apart from the gateway's. Both ends of their pipe are here.

Standard input brings the configuration, then a line for each update, and ends when the replicas should stop.
Standard output has lines of JSON: the number of replicas, a line for the log, or a `StartupError`'s two sentences.
"""

import asyncio
import json
import logging
import os
import pickle
import secrets
import select
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from subprocess import PIPE
from typing import Any, TextIO

from duplex_model.errors import StartupError
from duplex_server.cluster.reports import KEY_VARIABLE, ReplicaConfig

log = logging.getLogger(__name__)

_APP = "duplex"
_FINISH_S = 6
_EXIT_TIMEOUT_S = 30
_QUIET_RAY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: loopback, and no look for the route to 8.8.8.8
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # or it may still report that reports are off
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",  # calls are in real time
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # Ray warns of its own use of itself
    "RAY_raylet_start_wait_time_s": "180",  # for a busy machine
    "RAY_DEDUP_LOGS": "0",
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",
}


class Driver:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin
        assert process.stdout
        self._process, self._commands, self._messages = process, process.stdin, process.stdout

    @classmethod
    async def start(cls, config: ReplicaConfig, replicas: int | None, key: str) -> "Driver":
        variables = {
            KEY_VARIABLE: key,
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", __name__),
            stdin=PIPE,
            stdout=PIPE,
            env={**os.environ, **_QUIET_RAY, **variables},
            start_new_session=True,
        )
        self = cls(process)
        self._commands.write(pickle.dumps((config, replicas)).hex().encode() + b"\n")
        return self

    async def replicas(self) -> int:
        """The first time, how many are being started. After that it only raises `StartupError`, if Ray fails."""
        while line := await self._messages.readline():
            match json.loads(line):
                case int(count):
                    return count
                case str(trouble):
                    log.error("%s", trouble)
                case [cause, fix]:
                    raise StartupError(cause, fix)
        raise StartupError("Ray has stopped.", "The log above has the cause.")

    def update(self) -> None:
        self._commands.write(b"\n")

    def drain(self) -> None:
        self._commands.close()

    async def close(self) -> None:
        """After `drain`, replicas have a moment to finish their recordings. One that is loading is not waited for."""
        if self._commands.is_closing():
            await self._wait(_FINISH_S)
        with suppress(ProcessLookupError):
            self._process.send_signal(signal.SIGINT)
        await self._wait(_EXIT_TIMEOUT_S)
        with suppress(ProcessLookupError):
            self._process.kill()

    async def _wait(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), seconds)


def _drive(folder: Path, messages: TextIO) -> None:
    commands = os.fdopen(sys.stdin.fileno(), "rb", buffering=0)
    config, replicas = pickle.loads(bytes.fromhex(commands.readline().decode()))
    # Ray asks the clouds' metadata addresses where it runs, unless this file is in its home.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    home = {"HOME": os.path.expanduser("~")}  # noqa: PTH111 (never raises)
    os.environ["HOME"] = str(folder)

    import ray
    from ray import serve

    from duplex_server.cluster.deployment import application, wants_gpu

    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    try:
        ray.init(
            "local",
            num_cpus=0,
            include_dashboard=False,
            object_store_memory=80 * 2**20,  # about the least; nothing is kept there
            logging_level=logging.WARNING,
            _temp_dir=str(folder),
        )
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the gateway stops us, after the calls
        gpus = int(ray.cluster_resources().get("GPU", 0)) if wants_gpu(config.choice) else 0
        replicas = replicas or gpus or 1
        if 0 < gpus < replicas:
            raise StartupError(f"{replicas} replicas need a GPU each, and there are {gpus}.", "Lower --replicas.")
        quiet = {"log_level": "WARNING"}
        serve.start(proxy_location="Disabled", logging_config=quiet)
        target = serve.RunTarget(application(config, replicas, gpus > 0, home), _APP, None, quiet)
        print(replicas, file=messages, flush=True)
        follow = partial(
            _follow_rollout, lambda: serve.status().applications[_APP], lambda: select.select([commands], [], [], 1)[0]
        )
        serve.run_many([target], wait_for_applications_running=False)
        follow(None)
        while commands.readline():
            serve.run_many([target], wait_for_applications_running=False)
            follow(lambda trouble: print(json.dumps(trouble), file=messages, flush=True))
        serve.delete(_APP, _blocking=False)
        while _APP in serve.status().applications:
            time.sleep(0.2)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        ray.shutdown()


def _follow_rollout(
    status: Callable[[], Any], await_command: Callable[[], object], warn: Callable[[str], None] | None
) -> None:
    """Returns once it has succeeded, or at the next command. Without `warn` it is the first. Raises `StartupError`."""
    warned = False
    while not await_command() and (app := status()).status != "RUNNING":
        if app.status != "DEPLOY_FAILED":
            continue
        if not (warn and any(each.replica_states for each in app.deployments.values())):
            raise StartupError("The replicas did not start.", "The log above has the cause.")
        if not warned:
            warn("The update has failed. No replica is replaced, even if it dies, until you fix that and send SIGHUP.")
        warned = True


def _main() -> None:
    messages = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as folder,
    ):
        try:
            _drive(Path(folder), messages)
        except StartupError as error:
            print(json.dumps([error.cause, error.fix]), file=messages, flush=True)


if __name__ == "__main__":
    _main()
