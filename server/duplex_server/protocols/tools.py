"""Reads an application's functions, for any wire format."""

import re

import orjson

from duplex_model.engine import Tool
from duplex_server import limits
from duplex_server.errors import MalformedError, quoted

_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")


def read_tools(value: object) -> tuple[Tool, ...]:
    """Each is `{name, description, parameters}`, perhaps under `function`. Raises `MalformedError`."""
    if value is None:
        return ()
    if not isinstance(value, list):
        raise _invalid("tools must be a list.")
    if len(value) > limits.TOOLS:
        raise _invalid(f"{len(value)} tools are over the limit of {limits.TOOLS}.")
    if len(orjson.dumps(value)) > limits.PROMPT_CHARACTERS:
        raise _invalid(f"The tools are over the limit of {limits.PROMPT_CHARACTERS} bytes of JSON.")
    tools = tuple(map(_tool, value))
    if len({tool.name for tool in tools}) < len(tools):
        raise _invalid("Two tools have the same name.")
    return tools


def _tool(given: object) -> Tool:
    if isinstance(given, dict) and given.get("type") not in (None, "function"):
        raise _invalid(f"Only functions can be tools, and not {quoted(given['type'])}.")
    fields = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(fields, dict):
        raise _invalid("Each tool must be an object.")
    name, description, parameters = fields.get("name"), fields.get("description") or "", fields.get("parameters") or {}
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise _invalid(f"A tool's name has 1 to 64 letters, digits, dots, - and _, unlike {quoted(name)}.")
    if not (isinstance(description, str) and isinstance(parameters, dict)):
        raise _invalid(f"The description of {name} must be a string, and its parameters a JSON schema.")
    return Tool(name, description, parameters)


def _invalid(message: str) -> MalformedError:
    return MalformedError("invalid_field", message)
