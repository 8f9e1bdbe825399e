"""The flags that select and configure the engine."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import typer

from duplex_model.cascade.options import CascadeOptions
from duplex_model.minicpmo.options import ModelOptions
from duplex_model.options import DEFAULT_TURN_MODEL, NO_TURN_MODEL, Declaration, Option, declarations
from duplex_server.engine.selection import TITLES, EngineChoice, EngineName
from duplex_server.options.flags import Command, flag_name, with_flags

_OPTIONS = {EngineName.MINICPMO: declarations(ModelOptions), EngineName.CASCADE: declarations(CascadeOptions)}
_ENGINE = Option(
    "auto takes minicpmo on a GPU that fits it, with rounded weights if need be, and otherwise cascade, the CPU engine."
)
_TURN_MODEL = Option(
    f"Hears when a caller has finished: a hub name, a folder or an .onnx file. {NO_TURN_MODEL} leaves it to a timer.",
    DEFAULT_TURN_MODEL,
)

SHARED_OPTIONS = {
    "engine": Declaration("engine", EngineName, EngineName.AUTO, _ENGINE),
    **{each.name: each for options in _OPTIONS.values() for each in options if each.option.any_engine},
    "turn_model": Declaration("turn_model", str | None, None, _TURN_MODEL),
}
OWN_OPTIONS = {
    engine: [declared for declared in options if not declared.option.any_engine] for engine, options in _OPTIONS.items()
}


def with_engine_flags(*, max_calls: int | None = None) -> Callable[[Command], Command]:
    """Replaces a command's parameter `choice` with the engine flags. The parameter receives their `EngineChoice`."""
    shared = dict(SHARED_OPTIONS)
    if max_calls is not None:
        calls = shared["max_calls"]
        shared["max_calls"] = calls._replace(default=max_calls, option=replace(calls.option, unset=""))
    own = [
        declared._replace(option=replace(declared.option, help=f"For {TITLES[engine]}. {declared.option.help}"))
        for engine, options in OWN_OPTIONS.items()
        for declared in options
    ]
    return with_flags("choice", [*shared.values(), *own], _choice)


def _choice(values: dict[str, Any], given: set[str]) -> EngineChoice:
    name, cause = _selected_engine(values, given)
    minicpmo, cascade = ({each.name: values[each.name] for each in options} for options in _OPTIONS.values())
    return EngineChoice(
        name,
        f"{cause} asks for it." if cause else "",
        ModelOptions(**minicpmo),
        CascadeOptions(**cascade),
        **{option: values[option] for option in given & {"asr_model", "asr_language", "turn_model"}},
    )


def _selected_engine(values: dict[str, Any], given: set[str]) -> tuple[EngineName, str | None]:
    """The engine that the flags imply, and the flag that implies it."""
    causes: dict[EngineName, str] = {}
    for engine, options in OWN_OPTIONS.items():
        for declared in options:
            if declared.name in given and values[declared.name] is not False:
                causes.setdefault(engine, f"--{flag_name(declared)}")
    if "device" in given and values["device"] != "cpu":
        causes.setdefault(EngineName.MINICPMO, f"--device {values['device']}")
    if values["engine"] is not EngineName.AUTO:
        causes[values["engine"]] = f"--engine {values['engine']}"

    if len(causes) > 1:
        sides = (f"{causes[engine]} is for {title}" for engine, title in TITLES.items())
        raise typer.BadParameter(f"{' and '.join(sides)}. Leave one out, or unset its DUPLEX_ variable.")
    if not causes and values["device"] == "cpu":
        return EngineName.CASCADE, "--device cpu"
    return next(iter(causes.items()), (EngineName.AUTO, None))
