"""Checks whether MiniCPM-o fits the GPU. A subprocess does so, to keep torch and a CUDA context out of this one."""

import ctypes
import json
import subprocess
import sys
from dataclasses import asdict, replace

from duplex_model.errors import StartupError
from duplex_model.minicpmo.options import ModelOptions

_TIMEOUT_S = 300


def has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def why_unusable(options: ModelOptions) -> str | None:
    """Why the GPU cannot hold the released model and one call, even with rounded weights. None if it can."""
    if not has_driver():
        return "This machine has no NVIDIA driver."
    # If --max-calls is too high, loading should fail rather than fall back to the CPU engine.
    command = [sys.executable, "-P", "-m", __name__, json.dumps(asdict(replace(options, max_calls=1)))]
    try:
        probe = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return f"The GPU did not answer within {_TIMEOUT_S} s."
    if probe.returncode == 0:
        return None
    last_line = probe.stdout.strip().rpartition("\n")[2] or probe.stderr.strip().rpartition("\n")[2]
    return last_line or f"Opening the GPU ended with exit code {probe.returncode}."


def _probe(options: ModelOptions) -> None:
    from duplex_model.minicpmo.files import FULL_SIZE
    from duplex_model.minicpmo.loading.devices import open_device
    from duplex_model.minicpmo.loading.loader import Loader

    try:
        Loader(options, FULL_SIZE, open_device(options.device), weights=False)
    except StartupError as error:
        print(error.cause)
        sys.exit(1)
    except RuntimeError as error:  # from CUDA, for example when the GPU is full; its first line has the cause
        first_line = str(error).strip().partition("\n")[0].rstrip(".")
        print(f"The GPU cannot be opened: {first_line}.")
        sys.exit(1)


if __name__ == "__main__":
    _probe(ModelOptions(**json.loads(sys.argv[1])))
