"""The definitions of an application's functions, which every wire format shares."""

from typing import Annotated, Any, Literal

import orjson
from pydantic import BeforeValidator, Field, PlainValidator

from duplex_model.engine import Tool
from duplex_server import limits
from duplex_server.errors import MalformedError
from duplex_server.protocols.validation import Parser, WireModel

_INVALID = "invalid_field"
_PARSER = Parser(
    {
        "type:.*": (_INVALID, "Only functions can be tools, and not {value}."),
        ":.*": (_INVALID, "Each tool must be an object."),
        "name:.*": (_INVALID, "A tool's name has 1 to 64 letters, digits, dots, - and _, unlike {value}."),
        ".*": (_INVALID, "The description of {root[name]} must be a string, and its parameters a JSON schema."),
    }
)


class FunctionTool(WireModel):
    """A function that the model may call. The fields after `type` may also be nested under `function`."""

    type: Literal["function"] | None = None
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")
    description: Annotated[str, BeforeValidator(lambda value: value or "")] = ""
    parameters: Annotated[dict[str, Any], BeforeValidator(lambda value: value or {})] = Field(
        default={}, description="A JSON schema of the arguments."
    )


def read_tools(value: object) -> tuple[Tool, ...]:
    if value is None:
        return ()
    if not isinstance(value, list):
        raise MalformedError(_INVALID, "tools must be a list.")
    if len(value) > limits.TOOLS:
        raise MalformedError(_INVALID, f"{len(value)} tools are over the limit of {limits.TOOLS}.")
    if len(orjson.dumps(value)) > limits.PROMPT_CHARACTERS:
        raise MalformedError(_INVALID, f"The tools are over the limit of {limits.PROMPT_CHARACTERS} bytes of JSON.")
    tools = [_PARSER.parse(FunctionTool, _unnested(each)) for each in value]
    if len({tool.name for tool in tools}) < len(tools):
        raise MalformedError(_INVALID, "Two tools have the same name.")
    return tuple(Tool(tool.name, tool.description, tool.parameters) for tool in tools)


def _unnested(tool: object) -> object:
    if not (isinstance(tool, dict) and "function" in tool):
        return tool
    return tool["function"] | {"type": tool.get("type")} if isinstance(tool["function"], dict) else None


Tools = Annotated[tuple[Tool, ...], PlainValidator(read_tools, json_schema_input_type=list[FunctionTool])]
