"""`duplex-server check`: asks the engine a spoken question, and listens to its answer."""

import asyncio
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from duplex_model.cascade.options import DEFAULT_LLM
from duplex_model.engine import (
    INPUT_RATE,
    OUTPUT_RATE,
    Audio,
    CallOptions,
    Conversation,
    EndOfInput,
    Engine,
    EngineInfo,
    Notice,
    ReplyChunk,
    Samples,
    Transcript,
    UnitResult,
)
from duplex_model.errors import EngineFaultError
from duplex_model.hub import local_folder
from duplex_model.minicpmo.files import FULL_SIZE, TOKEN2WAV, fetch, read_json
from duplex_model.minicpmo.options import RELEASED_MODEL, RELEASED_REVISION, ModelOptions
from duplex_model.resources import ASSETS, usable_cores
from duplex_model.speech.media import read_audio
from duplex_server.cli.report import Report, describe_machine
from duplex_server.engine.client import EngineFactory, EngineProcess
from duplex_server.engine.selection import TITLES, EngineChoice, EngineName

_QUESTION = ASSETS / "check_question.wav"
_RIGHT = re.compile(r"\bParis\b", re.IGNORECASE)
_RECOGNISER = "openai/whisper-base"
_LEAD_IN_S = 2  # so that the question ends after the units in which MiniCPM-o may only listen
_CALL_S = 20
_PATIENCE_S = 600  # MiniCPM-o on a CPU is far slower than real time


@dataclass
class _Answer:
    text: str = ""
    speech: list[Samples] = field(default_factory=list)


async def check(choice: EngineChoice, engine_factory: Callable[[EngineChoice], EngineFactory]) -> None:
    """Prints the report, and exits with 1 if a step failed."""
    report = Report([choice.cascade.llm_api_key])
    describe_machine(report)
    choice = choice.decided()
    report.say("Engine", f"Using {TITLES[choice.name]}. {choice.reason}")
    report.say("Weights", _weights(choice))

    info = answer = None
    with report.step("Start"):
        started = time.monotonic()
        engine = await EngineProcess.start(engine_factory(choice))
        try:
            info = engine.info
            report.say("Start", f"ready in {time.monotonic() - started:.1f} s, with any download")
            report.say("Details", ", ".join(f"{name}={value}" for name, value in info.details.items()))
            with report.step("Call"):
                answer = await _ask(engine, report)
        finally:
            await engine.close()
    if info and answer:
        with report.step("Answer"):
            _judge(answer, info, report)
    if choice.name is EngineName.MINICPMO:
        with report.step("Token2Wav"):
            await _compare_token2wav(choice.minicpmo, report, loaded=info is not None)

    report.say("Result", f"FAILED: {', '.join(report.failures)}" if report.failures else "It works.")
    if report.failures:
        sys.exit(1)


def _weights(choice: EngineChoice) -> str:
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


async def _ask(engine: Engine, report: Report) -> _Answer:
    """Listens until a finished reply has the right word, since MiniCPM-o may begin with a greeting."""
    sound = np.pad(read_audio(_QUESTION), (_LEAD_IN_S * INPUT_RATE, _CALL_S * INPUT_RATE))[: _CALL_S * INPUT_RATE]
    report.say("Question", "What is the capital of France?")
    conversation = await engine.open(CallOptions(settings={"seed": 0}))
    feeding, answer = asyncio.create_task(_feed(conversation, sound)), _Answer()
    try:
        async with asyncio.timeout(_PATIENCE_S):
            async for output in conversation.outputs():
                if isinstance(output, Notice):
                    report.say("Warning", output.message)
                elif isinstance(output, Transcript):
                    report.say("Understood", output.text)
                elif isinstance(chunk := output.chunk if isinstance(output, UnitResult) else output, ReplyChunk):
                    answer.text += chunk.text + " " * chunk.last
                    if chunk.audio is not None:
                        answer.speech.append(chunk.audio)
                    if chunk.last and _RIGHT.search(answer.text):
                        break
    except TimeoutError:
        raise EngineFaultError(f"The engine did not get through {_CALL_S} s of sound in {_PATIENCE_S} s.") from None
    finally:
        feeding.cancel()
    return answer


async def _feed(conversation: Conversation, sound: Samples) -> None:
    for second in np.split(sound, _CALL_S):
        await conversation.send(Audio(second))
    await conversation.send(EndOfInput())


def _judge(answer: _Answer, info: EngineInfo, report: Report) -> None:
    report.say("Wrote", answer.text.strip() or "(nothing)")
    if info.scripted:
        report.fail("Answer", "The weights are random, so the answer is noise. Leave out --random-weights.")
        return
    words = answer.text
    if info.speech:
        words = _transcribe(answer.speech)
        seconds = sum(map(len, answer.speech)) / OUTPUT_RATE
        report.say("Said", f"{words or '(nothing)'} [{seconds:.1f} s of speech, as {_RECOGNISER} hears it]")
    if _RIGHT.search(words):
        report.say("Answer", f"The {'speech' if info.speech else 'text'} names Paris.")
    elif _RIGHT.search(answer.text):
        report.fail("Answer", "The text names Paris and the speech does not, so the fault is in making speech.")
    else:
        report.fail("Answer", f"It does not name Paris. {_size_remark(info)}")


def _transcribe(speech: list[Samples]) -> str:
    if not any(map(len, speech)):
        return ""
    import soxr

    from duplex_model.speech.recognition import MAX_SECONDS, Recogniser

    samples = soxr.resample(np.concatenate(speech), OUTPUT_RATE, INPUT_RATE)[: MAX_SECONDS * INPUT_RATE]
    return Recogniser.load(_RECOGNISER, "en", min(usable_cores(), 4)).transcribe(samples)


def _size_remark(info: EngineInfo) -> str:
    released = read_json(FULL_SIZE / "config.json")["hidden_size"]
    width = info.details.get("llm_width", released)
    if info.name != EngineName.MINICPMO or width == released:
        return ""
    return f"This checkpoint is not the released model: its LLM is {width} wide, not {released}."


async def _compare_token2wav(options: ModelOptions, report: Report, *, loaded: bool) -> None:
    if options.random_weights or not options.speech:
        report.say("Token2Wav", f"not compared, because of --{'random-weights' if options.speech else 'no-speech'}")
        return
    if not loaded and not local_folder(options.model):  # fetching would start the download that the load refused
        report.say("Token2Wav", "not compared, because the engine did not start")
        return
    from duplex_model.minicpmo import reference
    from duplex_model.minicpmo.loading import open_device, token2wav_dtype

    if not reference.is_installed():
        report.say("Token2Wav", f"not compared with the reference. To do so: {reference.INSTALL}")
        return
    device = open_device(options.device)
    dtype = token2wav_dtype(options, device)
    differences = await reference.compare(
        fetch(options.model, weights=True, speech=True) / TOKEN2WAV,
        read_audio(ASSETS / "default_voice.wav"),
        read_audio(_QUESTION),
        device=device,
        dtype=dtype,
        steps=options.flow_steps,
    )
    figures = ", ".join(f"{each.name} {each.error:.1e} (limit {each.limit:g})" for each in differences)
    precision = str(dtype).removeprefix("torch.")
    if all(each.acceptable for each in differences):
        report.say("Token2Wav", f"agrees with the reference in {precision}: {figures}")
    else:
        report.fail("Token2Wav", f"It differs from the reference in {precision}: {figures}")
