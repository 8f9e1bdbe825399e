"""`duplex-server check`: describes this machine, asks the engine a spoken question, and checks its answer."""

import asyncio
import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from duplex_model.cascade.options import DEFAULT_LLM
from duplex_model.engine import (
    INPUT_RATE,
    OUTPUT_RATE,
    CallOptions,
    EngineInfo,
    Notice,
    ReplyChunk,
    Samples,
    Transcript,
    UnitResult,
)
from duplex_model.errors import BadInputError, EngineFaultError, StartupError
from duplex_model.hub import local_folder
from duplex_model.minicpmo.files import FULL_SIZE, fetch, read_json, token2wav_folder
from duplex_model.minicpmo.options import RELEASED_MODEL, RELEASED_REVISION, ModelOptions
from duplex_model.resources import ASSETS, usable_cores
from duplex_model.speech.media import read_audio
from duplex_server.cli.talk import send_input
from duplex_server.engine import gpu
from duplex_server.engine.client import EngineFactory, EngineProcess
from duplex_server.engine.selection import TITLES, EngineChoice, EngineName
from duplex_server.recording.export import printable

_QUESTION = ASSETS / "check_question.wav"
_EXPECTED_ANSWER = re.compile(r"\bParis\b", re.IGNORECASE)
_RECOGNISER = "openai/whisper-base"
_LEAD_IN_S = 2  # so that the question ends after the units in which MiniCPM-o may only listen
_CALL_S = 20
_TIMEOUT_S = 600  # MiniCPM-o on a CPU is far slower than real time
_LINE_CHARACTERS = 600
_PACKAGES = ("torch", "triton", "onnxruntime", "ctranslate2", "piper-tts", "av", "numpy", "huggingface-hub")
_CODECS = {"Opus": "opus", "mp3": "mp3", "aac": "aac", "h264": "h264"}
_UNROUNDED: dict[str, Any] = {"quantize": "auto", "kv_cache": "auto", "token2wav_precision": "fp32"}
_NARROWER: dict[str, dict[str, Any]] = {
    "Voice-fp16": {"token2wav_precision": "fp16"},
    "Cache-fp8": {"kv_cache": "fp8"},
    "LLM-fp8": {"quantize": "fp8"},
    "LLM-int4": {"quantize": "int4"},
}


class Report:
    """A text report without secrets or user names. Each line is printed at once, so a crash keeps the earlier ones."""

    def __init__(self, secrets: Iterable[str | None] = ()) -> None:
        self.failures: list[str] = []
        self._secrets = [secret for secret in (*secrets, os.environ.get("HF_TOKEN")) if secret]

    def add(self, label: str, text: str) -> None:
        print(f"{label:<11}{printable(self._redact(text))[:_LINE_CHARACTERS]}", flush=True)

    def fail(self, label: str, text: str) -> None:
        self.failures.append(label)
        self.add(label, f"FAILED. {text}")

    @contextmanager
    def step(self, label: str) -> Iterator[None]:
        """Reports an exception as a failure of this step, and suppresses it."""
        try:
            yield
        except Exception as error:
            self.fail(label, _cause(error))

    @contextmanager
    def measurement(self, label: str, known: str = "") -> Iterator[None]:
        """For a step that a server does not need. An exception is reported beside what is `known`, as no failure."""
        try:
            yield
        except Exception as error:
            cause = self._redact(_cause(error))[: _LINE_CHARACTERS // 2]  # first, or half a secret might stay
            self.add(label, f"not measured. {cause.rstrip('.')}. {known}".rstrip())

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


def _cause(error: Exception) -> str:
    is_explained = isinstance(error, StartupError | BadInputError | EngineFaultError)
    return str(error) if is_explained else f"{type(error).__name__}: {error}"


@dataclass
class _Answer:
    text: str = ""
    speech: list[Samples] = field(default_factory=list)


async def check(
    choice: EngineChoice, engine_factory: Callable[[EngineChoice], EngineFactory], *, quick: bool = False
) -> None:
    """Prints the report, and exits with 1 if a step failed."""
    report = Report([choice.cascade.llm_api_key])
    _describe_machine(report)
    choice = choice.decided()
    report.add("Engine", f"Using {TITLES[choice.name]}. {choice.reason}")
    report.add("Weights", _describe_weights(choice))

    info = answer = None
    with report.step("Start"):
        started = time.monotonic()
        engine = await EngineProcess.start(engine_factory(choice))
        try:
            info = engine.info
            report.add("Start", f"ready in {time.monotonic() - started:.1f} s, with any download")
            report.add("Details", ", ".join(f"{name}={value}" for name, value in info.details.items()))
            with report.step("Call"):
                report.add("Question", "What is the capital of France?")
                answer = await _ask(engine, report.add)
        finally:
            await engine.close()
    if info and answer:
        with report.step("Answer"):
            _check_answer(answer, info, report)
    if choice.name is EngineName.MINICPMO:
        if quick or not info or info.scripted:
            why = "of --quick" if quick else "the weights are random" if info else "the engine did not start"
            report.add("Narrower", f"not compared, because {why}")
        else:
            with report.measurement("Narrower"):
                await _compare_narrower(choice, engine_factory, info.details, report)
        options = choice.minicpmo
        if info and "token2wav_precision_reason" in info.details:
            options = replace(options, token2wav_precision="fp32")
        with report.measurement("Token2Wav"):
            await _compare_token2wav(options, report, loaded=info is not None)

    report.add("Result", f"FAILED: {', '.join(report.failures)}" if report.failures else "It works.")
    if report.failures:
        sys.exit(1)


def _describe_weights(choice: EngineChoice) -> str:
    if choice.name is EngineName.MINICPMO:
        if choice.minicpmo.random_weights:
            return f"random, at the sizes of {choice.minicpmo.model}"
        model = choice.minicpmo.model
        return _origin(model) + (f", revision {RELEASED_REVISION[:12]}" if model == RELEASED_MODEL else "")
    parts = choice.cascade
    chat = _origin(parts.llm_model or DEFAULT_LLM)
    if parts.llm_url:
        chat = f"{parts.llm_model or 'the first listed'} at {parts.llm_url}"
    voice = f"; voice {_origin(parts.tts_voice)}" if parts.speech else ""
    return f"recogniser {_origin(parts.asr_model)}; chat model {chat}{voice}"


def _origin(model: str) -> str:
    local = model.startswith((".", "/", "~")) or Path(model).exists()
    return f"{model} ({'local' if local else 'Hugging Face hub'})"


async def _ask(engine: EngineProcess, show: Callable[[str, str], None]) -> _Answer:
    """Collects replies until a finished one has the expected word, since MiniCPM-o may begin with a greeting."""
    audio = np.pad(read_audio(_QUESTION), (_LEAD_IN_S * INPUT_RATE, 0))
    conversation = await engine.open(CallOptions(settings={"seed": 0}))
    sending, answer = asyncio.create_task(send_input(conversation, audio, [], _CALL_S)), _Answer()
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            async for output in conversation.outputs():
                if isinstance(output, Notice):
                    show("Warning", output.message)
                elif isinstance(output, Transcript):
                    show("Understood", output.text)
                elif isinstance(chunk := output.chunk if isinstance(output, UnitResult) else output, ReplyChunk):
                    answer.text += chunk.text + " " * chunk.last
                    if chunk.audio is not None:
                        answer.speech.append(chunk.audio)
                    if chunk.last and _EXPECTED_ANSWER.search(answer.text):
                        break
    except TimeoutError:
        raise EngineFaultError(f"The engine did not get through {_CALL_S} s of audio in {_TIMEOUT_S} s.") from None
    finally:
        sending.cancel()
    return answer


def _check_answer(answer: _Answer, info: EngineInfo, report: Report) -> None:
    report.add("Wrote", answer.text.strip() or "(nothing)")
    if info.scripted:
        report.fail("Answer", "The weights are random, so the answer is noise. Leave out --random-weights.")
        return
    words = answer.text
    if info.speech:
        words = _transcribe(answer.speech)
        seconds = sum(map(len, answer.speech)) / OUTPUT_RATE
        report.add("Said", f"{words or '(nothing)'} [{seconds:.1f} s of speech, as {_RECOGNISER} hears it]")
    if _EXPECTED_ANSWER.search(words):
        report.add("Answer", f"The {'speech' if info.speech else 'text'} names Paris.")
    elif _EXPECTED_ANSWER.search(answer.text):
        report.fail("Answer", "The text names Paris and the speech does not, so the fault is in making speech.")
    else:
        report.fail("Answer", f"It does not name Paris. {_size_mismatch(info)}")


def _transcribe(speech: list[Samples]) -> str:
    if not any(map(len, speech)):
        return ""
    import soxr

    from duplex_model.speech.recognition import MAX_SECONDS, Recogniser

    samples = soxr.resample(np.concatenate(speech), OUTPUT_RATE, INPUT_RATE)[: MAX_SECONDS * INPUT_RATE]
    return Recogniser.load(_RECOGNISER, "en", min(usable_cores(), 4)).transcribe(samples)


def _size_mismatch(info: EngineInfo) -> str:
    released = read_json(FULL_SIZE / "config.json")["hidden_size"]
    width = info.details.get("llm_width", released)
    if info.name != EngineName.MINICPMO or width == released:
        return ""
    return f"This checkpoint is not the released model: its LLM is {width} wide, not {released}."


async def _compare_narrower(
    choice: EngineChoice,
    engine_factory: Callable[[EngineChoice], EngineFactory],
    details: Mapping[str, object],
    report: Report,
) -> None:
    """Reports each narrower setting by itself. A worse answer is a finding, and not a failure."""
    unrounded = replace(choice.minicpmo, **_UNROUNDED)
    settings = {"Widest": unrounded} | {label: replace(unrounded, **each) for label, each in _NARROWER.items()}
    if not unrounded.speech:
        del settings["Voice-fp16"]
    reference = "the checkpoint's own 4-bit weights" if details.get("quantize") == "awq" else "unrounded weights"
    report.add("Narrower", f"Starting the engine {len(settings)} more times. The figures compare with {reference}.")
    # The engines run first, since the figures leave a CUDA context in this process.
    answers = {
        label: await _answer_with(engine_factory(replace(choice, minicpmo=options)))
        for label, options in settings.items()
    }
    from duplex_model.minicpmo.loading.rounding_costs import RoundingCosts

    costs = cache(lambda: RoundingCosts(unrounded, read_audio(_QUESTION)))
    report.add("Widest", answers["Widest"])
    for label, options in list(settings.items())[1:]:
        with report.measurement(label, answers[label]):
            figures = costs().of_token2wav() if label == "Voice-fp16" else costs().of_logits(options)
            report.add(label, f"{figures}. {answers[label]}")


async def _answer_with(factory: EngineFactory) -> str:
    try:
        engine = await EngineProcess.start(factory)
        try:
            info, answer = engine.info, await _ask(engine, lambda label, text: None)
        finally:
            await engine.close()
        words = _transcribe(answer.speech) if info.speech else answer.text.strip()
    except Exception as error:  # the other settings may still work
        return f"No answer. {_cause(error)}"
    found = f"It {'names' if _EXPECTED_ANSWER.search(words) else 'does not name'} Paris"
    if "quantize_reason" in info.details:
        found += f", with {info.details['quantize']} weights since wider ones do not fit"
    return f"{found}: {words or '(nothing)'}"


async def _compare_token2wav(options: ModelOptions, report: Report, *, loaded: bool) -> None:
    if options.random_weights or not options.speech:
        report.add("Token2Wav", f"not compared, because of --{'random-weights' if options.speech else 'no-speech'}")
        return
    if not loaded and not local_folder(options.model):  # fetching would start the download that the load refused
        report.add("Token2Wav", "not compared, because the engine did not start")
        return
    from duplex_model.minicpmo.loading import reference
    from duplex_model.minicpmo.loading.devices import open_device, token2wav_dtype

    if not reference.is_installed():
        report.add("Token2Wav", f"not compared with the reference. To do so: {reference.INSTALL}")
        return
    device = open_device(options.device)
    dtype = token2wav_dtype(options, device)
    differences = await reference.compare(
        token2wav_folder(fetch(options.model, weights=True, speech=True)),
        read_audio(ASSETS / "default_voice.wav"),
        read_audio(_QUESTION),
        device=device,
        dtype=dtype,
        steps=options.flow_steps,
    )
    figures = ", ".join(f"{each.name} {each.error:.1e} (limit {each.limit:g})" for each in differences)
    precision = str(dtype).removeprefix("torch.")
    if all(each.acceptable for each in differences):
        report.add("Token2Wav", f"agrees with the reference in {precision}: {figures}")
    else:
        report.fail("Token2Wav", f"It differs from the reference in {precision}: {figures}")


def _describe_machine(report: Report) -> None:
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
            report.add(label, describe())
        except Exception as error:  # the engine may still work
            report.add(label, f"unknown ({type(error).__name__}: {error})")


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
