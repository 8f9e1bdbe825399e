"""A plain-text report that is fit to publish, and the facts about this machine that go into it."""

import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from duplex_model.errors import BadInputError, EngineFaultError, StartupError
from duplex_model.resources import usable_cores
from duplex_server.engine import gpu

_LINE_CHARACTERS = 600
_PACKAGES = ("torch", "triton", "onnxruntime", "ctranslate2", "piper-tts", "av", "numpy", "huggingface-hub")
_CODECS = {"Opus": "opus", "mp3": "mp3", "aac": "aac", "h264": "h264"}


class Report:
    """Prints each line at once, so that a crash or Ctrl-C leaves those before it."""

    def __init__(self, secrets: Iterable[str | None] = ()) -> None:
        self.failures: list[str] = []
        self._secrets = [secret for secret in (*secrets, os.environ.get("HF_TOKEN")) if secret]

    def say(self, label: str, text: str) -> None:
        text = "".join(character if character.isprintable() else " " for character in self._redact(text))
        print(f"{label:<11}{text.strip()[:_LINE_CHARACTERS]}", flush=True)

    def fail(self, label: str, text: str) -> None:
        self.failures.append(label)
        self.say(label, f"FAILED. {text}")

    @contextmanager
    def step(self, label: str) -> Iterator[None]:
        """Whatever goes wrong inside becomes a line, and the report goes on."""
        try:
            yield
        except (StartupError, BadInputError, EngineFaultError) as error:
            self.fail(label, str(error))
        except Exception as error:
            self.fail(label, f"{type(error).__name__}: {error}")

    def _redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        text = re.sub(r"(?<=://)[^/\s]*@", "***@", text)
        text = re.sub(r"(://[^\s?]*\?)\S+", r"\1***", text)
        home = Path.home()
        if home.name:
            text = re.sub(rf"(?<![\w/]){re.escape(str(home))}(?![\w-])", "~", text)
        text = re.sub(r"(/home/|/Users/)[^/\s]+", r"\1USER", text)
        for user in filter(None, (home.name, os.environ.get("USER"), os.environ.get("LOGNAME"))):
            text = re.sub(rf"(/(?:[^/\s]*[-_.])?){re.escape(user)}(?![^\W_])", r"\1USER", text)
        return text


def describe_machine(report: Report) -> None:
    for label, describe in {
        "Version": lambda: f"duplex-server {_version('duplex-server')} on Python {platform.python_version()}",
        "Libraries": lambda: ", ".join(f"{name} {_version(name)}" for name in _PACKAGES),
        "System": platform.platform,
        "CPU": lambda: f"{platform.machine()}, {usable_cores()} of {os.cpu_count()} cores usable",
        "Memory": _memory,
        "GPU": _gpus,
        "Codecs": _codecs,
    }.items():
        try:
            report.say(label, describe())
        except Exception as error:  # a fact that is missing does not stop an engine from working
            report.say(label, f"unknown ({type(error).__name__}: {error})")


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "missing"


def _memory() -> str:
    memory = psutil.virtual_memory()
    return f"{memory.available / 2**30:.1f} of {memory.total / 2**30:.1f} GiB free"


def _gpus() -> str:
    if not gpu.has_driver():
        return "no NVIDIA driver"
    if not shutil.which("nvidia-smi"):
        return "an NVIDIA driver, without nvidia-smi to describe it"
    query = ["nvidia-smi", "--query-gpu=name,memory.free,memory.total,driver_version", "--format=csv,noheader"]
    rows = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout.splitlines()
    return "; ".join("{}, {} of {} free, driver {}".format(*row.rsplit(", ", 3)) for row in rows)


def _codecs() -> str:
    import av

    def decodes(name: str) -> bool:
        try:
            av.Codec(name, "r")
        except ValueError:
            return False
        return True

    return "PyAV decodes " + ", ".join(f"{title} {'yes' if decodes(name) else 'NO'}" for title, name in _CODECS.items())
