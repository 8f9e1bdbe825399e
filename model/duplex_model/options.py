"""How an option is declared, and the options that both engines have.

An option is a dataclass field annotated with `Option`. Its flag, its environment variable, its bounds check and its
row in the manual all come from that one declaration.
"""

import math
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

DEFAULT_RECOGNISER = "openai/whisper-base"
DEFAULT_TURN_MODEL = "pipecat-ai/smart-turn-v3"
NO_TURN_MODEL = "none"


@dataclass(frozen=True)
class Option:
    help: str
    unset: str = ""  # what happens without the option, where the default value does not show it
    min: int | None = None
    max: int | None = None
    positive: bool = False  # a float that must not be 0; every float must be finite and not negative
    expected: str = ""  # describes a valid float in the error message
    metavar: str | None = None
    any_engine: bool = False  # an engine's option that does not select that engine

    def problem(self, value: object) -> str | None:
        """Describes a valid value, if `value` is out of bounds."""
        if not isinstance(value, int | float):
            return None
        if self.min is not None and value < self.min:
            return f"at least {self.min}"
        if self.max is not None and value > self.max:
            return f"at most {self.max}"
        if not 0 <= value < math.inf or (self.positive and not value):
            return self.expected or ("a number above 0" if self.positive else "a number, 0 or more")
        return None


class Declaration(NamedTuple):
    name: str
    type: Any
    default: Any
    option: Option


def declarations(options_class: Any) -> list[Declaration]:
    """The options of a dataclass, in the order of its fields."""
    annotated = [each for each in fields(options_class) if get_origin(each.type) is Annotated]
    return [Declaration(each.name, get_args(each.type)[0], each.default, get_args(each.type)[1]) for each in annotated]


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    speech: Annotated[bool, Option("Answer in text only, without loading the speech models.", any_engine=True)] = True
    max_calls: Annotated[
        int | None, Option("Concurrent calls.", "by memory, or by cores for the CPU engine", 1, any_engine=True)
    ] = None
    window_tokens: Annotated[int, Option("The most context that a call keeps.", min=256, any_engine=True)] = 4000

    def __post_init__(self) -> None:
        for name, kind, _, option in declarations(self):
            value = getattr(self, name)
            if get_origin(kind) is Literal and value not in get_args(kind):
                raise ValueError(f"{name} must be {' or '.join(map(repr, get_args(kind)))}, not {value!r}")
            if expected := option.problem(value):
                raise ValueError(f"{name} must be {expected}, not {value}")
