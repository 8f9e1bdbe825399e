"""The flags that choose and configure the engine, declared once for every command."""

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from enum import StrEnum
from typing import Annotated, Any

import typer

from duplex_model.cascade.options import DEFAULT_LLM, CascadeOptions
from duplex_model.minicpmo.options import MIN_WINDOW_TOKENS, ModelOptions
from duplex_server.engine.selection import TITLES, EngineChoice, EngineName


class _Precision(StrEnum):
    AUTO = "auto"
    FP32 = "fp32"


class _Cache(StrEnum):
    AUTO = "auto"
    FP8 = "fp8"


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter("give a number of GiB above 0, such as 22.")
    return value


def flag(name: str, help_text: str, **rules: Any) -> Any:
    variable = f"DUPLEX_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", envvar=variable, help=help_text, **rules)


def _minicpmo(name: str, help_text: str, **rules: Any) -> Any:
    default = getattr(ModelOptions, name.replace("-", "_"))
    return flag(name, f"MiniCPM-o: {help_text}", show_default=default and str(default), **rules)


def _cascade(name: str, help_text: str) -> Any:
    return flag(name, f"CPU engine: {help_text}", show_default=getattr(CascadeOptions, name.replace("-", "_")) or False)


@dataclass(frozen=True)
class _EngineFlags:
    """Named as the fields of the engines' options. None is a flag that was not given."""

    engine: Annotated[
        EngineName, flag("engine", "auto takes minicpmo on a GPU that fits it, and otherwise cascade, the CPU engine.")
    ] = EngineName.AUTO
    device: Annotated[str | None, flag("device", "cuda, cuda:N or cpu. With cpu, auto takes the CPU engine.")] = None
    no_speech: Annotated[bool, flag("no-speech", "Answer in text alone, without loading the speech models.")] = False
    max_calls: Annotated[int | None, flag("max-calls", "Calls at once. Unset: what the machine holds.", min=1)] = None
    window_tokens: Annotated[
        int, flag("window-tokens", "The most context that a call keeps.", min=MIN_WINDOW_TOKENS)
    ] = ModelOptions.window_tokens
    asr_model: Annotated[
        str | None,
        flag("asr-model", "The recogniser: a Whisper's folder or hub name.", show_default=CascadeOptions.asr_model),
    ] = None
    asr_language: Annotated[
        str | None, flag("asr-language", "The code of the callers' language. Unset: auto, or en with the CPU engine.")
    ] = None

    model: Annotated[str | None, _minicpmo("model", "a checkpoint folder, or a name on the Hugging Face hub.")] = None
    weights: Annotated[str | None, _minicpmo("weights", "a file of fine-tuned tensors to lay over the checkpoint.")] = (
        None
    )
    random_weights: Annotated[
        bool, _minicpmo("random-weights", "measure speed without a download, on random weights and scripted turns.")
    ] = False
    flow_steps: Annotated[int | None, _minicpmo("flow-steps", "solver steps for each second of speech.", min=1)] = None
    precision: Annotated[_Precision | None, _minicpmo("precision", "auto is bf16 on a GPU and fp32 on a CPU.")] = None
    token2wav_precision: Annotated[
        _Precision | None, _minicpmo("token2wav-precision", "auto is fp16 on a GPU and fp32 on a CPU.")
    ] = None
    kv_cache: Annotated[_Cache | None, _minicpmo("kv-cache", "fp8 halves a context's memory, and rounds it.")] = None
    gpu_memory: Annotated[
        float | None, _minicpmo("gpu-memory", "the most to take, in GiB. Unset: all that is free.", callback=_positive)
    ] = None

    tts_voice: Annotated[str | None, _cascade("tts-voice", "a Piper voice's name, or its .onnx file.")] = None
    llm_model: Annotated[
        str | None, _cascade("llm-model", f"the chat model. Unset: {DEFAULT_LLM}, or the first at --llm-url.")
    ] = None
    llm_url: Annotated[
        str | None, _cascade("llm-url", "an OpenAI-compatible server that replaces the embedded chat model.")
    ] = None
    llm_api_key: Annotated[str | None, _cascade("llm-api-key", "the key for --llm-url.")] = None


_OWN_FLAGS = {
    EngineName.MINICPMO: (
        "model",
        "weights",
        "random_weights",
        "flow_steps",
        "precision",
        "token2wav_precision",
        "kv_cache",
        "gpu_memory",
    ),
    EngineName.CASCADE: ("tts_voice", "llm_model", "llm_url", "llm_api_key"),
}


def with_engine_flags(*, max_calls: int | None = None) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command the engine flags in place of its parameter `choice`, which receives their `EngineChoice`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**given: Any) -> None:
            flags = _EngineFlags(**{field.name: given.pop(field.name) for field in fields(_EngineFlags)})
            command(choice=_choice(flags), **given)

        own = [each for each in inspect.signature(command).parameters.values() if each.name != "choice"]
        shared = dict(inspect.signature(_EngineFlags).parameters)
        shared["max_calls"] = shared["max_calls"].replace(default=max_calls)
        take_parameters(run, [*own, *shared.values()])
        return run

    return decorate


def take_parameters(command: Callable[..., None], parameters: list[inspect.Parameter]) -> None:
    """Makes these the ones that typer sees."""
    named = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
    command.__signature__ = inspect.Signature(named)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}


def _choice(flags: _EngineFlags) -> EngineChoice:
    given = {name: value.value if isinstance(value, StrEnum) else value for name, value in asdict(flags).items()}
    own: dict[EngineName, dict[str, Any]] = {
        engine: {name: given[name] for name in names if given[name] not in (None, False)}
        for engine, names in _OWN_FLAGS.items()
    }
    # For each engine that is called for, the first flag that does so.
    demands = {engine: f"--{next(iter(names)).replace('_', '-')}" for engine, names in own.items() if names}
    if flags.device not in (None, "cpu"):
        demands.setdefault(EngineName.MINICPMO, f"--device {flags.device}")

    if flags.engine is not EngineName.AUTO:
        demands[flags.engine] = f"--engine {flags.engine}"
    if len(demands) > 1:
        sides = (f"{demands[engine]} is for {title}" for engine, title in TITLES.items())
        raise typer.BadParameter(f"{' and '.join(sides)}. Leave one out, or unset its DUPLEX_ variable.")
    if flags.device == "cpu" and not demands:
        demands[EngineName.CASCADE] = "--device cpu"
    name, cause = next(iter(demands.items()), (EngineName.AUTO, None))

    common: dict[str, Any] = {
        "speech": not flags.no_speech,
        "max_calls": flags.max_calls,
        "window_tokens": flags.window_tokens,
    }
    device: dict[str, Any] = {} if flags.device is None else {"device": flags.device}
    asr: dict[str, Any] = {name: given[name] for name in ("asr_model", "asr_language") if given[name] is not None}
    return EngineChoice(
        name,
        f"{cause} asks for it." if cause else "",
        ModelOptions(**(own[EngineName.MINICPMO] | common | device)),
        CascadeOptions(**(own[EngineName.CASCADE] | common | asr)),
        **asr,
    )
