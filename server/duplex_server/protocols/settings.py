"""What every wire format configures in the same way: a call's settings, its voice and its tools."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import orjson
from pydantic import BeforeValidator, Field, PlainValidator

from duplex_model.engine import Tool
from duplex_server import limits
from duplex_server.errors import MalformedError, quoted
from duplex_server.protocols.validation import Name, Parser, WireModel

_SDK_NAMES = {
    "tts_enabled": "generate_audio",
    "max_kv_tokens": "basic_window_high_tokens",
    "max_tokens": "max_turn_tokens",
    "max_new_tokens": "max_turn_tokens",
}
_HD_SLICES = 4
_SWITCH_WORDS = {"true": True, "1": True, "false": False, "0": False}
_INVALID = "invalid_field"
_TOOL_PARSER = Parser(
    {
        "type:.*": (_INVALID, "Only functions can be tools, and not {value}."),
        ":.*": (_INVALID, "Each tool must be an object."),
        "name:.*": (_INVALID, "A tool's name has 1 to 64 letters, digits, dots, - and _, unlike {value}."),
        ".*": (_INVALID, "The description of {root[name]} must be a string, and its parameters a JSON schema."),
    }
)


def translate_settings(given: Mapping[str, Any]) -> dict[str, object]:
    """Bounds the settings, and translates the names of OpenBMB's SDK. The engine's own name wins over those."""
    if len(given) > limits.SETTINGS:
        raise MalformedError(_INVALID, f"There are more settings than the limit of {limits.SETTINGS}.")
    own: dict[str, object] = {}
    translated: dict[str, object] = {}
    for name, value in given.items():
        if len(name) > limits.NAME_CHARACTERS:
            raise MalformedError(
                _INVALID, f"A setting's name is over the limit of {limits.NAME_CHARACTERS} characters."
            )
        if len(str(value)) > limits.SETTING_CHARACTERS:
            raise MalformedError(
                _INVALID, f"{quoted(name)} is over the limit of {limits.SETTING_CHARACTERS} characters."
            )
        if name == "vision_hd":
            if parse_switch(value, name):
                translated["max_slice_nums"] = _HD_SLICES
        elif name not in _SDK_NAMES:
            own[name] = value
        elif value is not None:
            translated[_SDK_NAMES[name]] = value
    return translated | own


def _to_bool(value: object) -> object:
    return False if value is None else _SWITCH_WORDS.get(str(value).lower(), value)


Switch = Annotated[bool, BeforeValidator(_to_bool)]  # also accepts the words of a URL, and null for false


def parse_switch(value: object, name: str) -> bool:
    if not isinstance(state := _to_bool(value), bool):
        raise MalformedError(_INVALID, f"{name} must be true or false, not {quoted(value)}.")
    return state


class CustomVoice(WireModel):
    id: Name


class FunctionTool(WireModel):
    """A function that the model may call. The fields after `type` may also be nested under `function`."""

    type: Literal["function"] | None = None
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")
    description: Annotated[str, BeforeValidator(lambda value: value or "")] = ""
    parameters: Annotated[dict[str, Any], BeforeValidator(lambda value: value or {})] = Field(
        default={}, description="A JSON schema of the arguments."
    )


def _parse_tools(value: object) -> tuple[Tool, ...]:
    if value is None:
        return ()
    if not isinstance(value, list):
        raise MalformedError(_INVALID, "tools must be a list.")
    if len(value) > limits.TOOLS:
        raise MalformedError(_INVALID, f"{len(value)} tools are over the limit of {limits.TOOLS}.")
    if len(orjson.dumps(value)) > limits.PROMPT_CHARACTERS:
        raise MalformedError(_INVALID, f"The tools are over the limit of {limits.PROMPT_CHARACTERS} bytes of JSON.")
    tools = [_TOOL_PARSER.parse(FunctionTool, _unnested(each)) for each in value]
    if len({tool.name for tool in tools}) < len(tools):
        raise MalformedError(_INVALID, "Two tools have the same name.")
    return tuple(Tool(tool.name, tool.description, tool.parameters) for tool in tools)


def _unnested(tool: object) -> object:
    if not (isinstance(tool, dict) and "function" in tool):
        return tool
    return tool["function"] | {"type": tool.get("type")} if isinstance(tool["function"], dict) else None


Tools = Annotated[tuple[Tool, ...], PlainValidator(_parse_tools, json_schema_input_type=list[FunctionTool])]
