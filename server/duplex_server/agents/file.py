"""The file of `--agents`. It is the only source of the addresses that the server calls for a caller."""

import difflib
import re
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Self, cast
from zoneinfo import ZoneInfo

import httpx
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, JsonValue, ValidationError, model_validator
from pydantic_core import ErrorDetails

from duplex_model.engine import Tool
from duplex_model.errors import BadInputError, StartupError
from duplex_server import limits
from duplex_server.errors import quoted
from duplex_server.media.voices import DEFAULT_NAMES, check_name
from duplex_server.options.toml_file import read_toml

HANG_UP = Tool("hang_up", "Ends the call. Use it when the caller says goodbye, or needs nothing more.")

_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_PLACEHOLDER = re.compile(r"\{\{? *(date|time) *\}\}?", re.IGNORECASE)
_FORMAT_HINT = 'Write each agent as [NAME] with the line instructions = "..." below it, and a tool as [[NAME.tools]].'
_SCHEMA_KEYS = (  # that an object's schema may have at its top
    *("type", "properties", "required", "additionalProperties", "patternProperties", "propertyNames", "title"),
    *("description", "examples", "default", "definitions", "allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
)
_PROBLEMS = {  # by pydantic's type of error
    "missing": "is missing",
    "string_type": "must be text in quotes",
    "bool_type": "must be true or false, without quotes",
    "float_type": "must be a number, without quotes",
    "dict_type": "must be a table",
    "model_type": "must be a table",
    "list_type": "must be a list of tables, each under a heading with double brackets",
    "string_too_short": "is empty",
    "string_too_long": "is over the limit of {max_length} characters",
    "too_long": "is over the limit of {max_length} entries",
    "greater_than_equal": "must be {ge:g} or more",
    "less_than_equal": "must be {le:g} or less",
    "invalid-json-value": "is a date or a time, which needs quotes here",
    "value_error": "{error}",
}


def _check_url(text: str) -> str:
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not re.fullmatch(r"[\w.:-]+", url.host) or (url.port or 0) >= 2**16:
        raise ValueError("must be a whole address, such as https://app.example.com/calls")
    return text


def _check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError("must be 1 to 64 letters, digits, dots, - and _")
    return name


def _check_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError("must name a time zone that this system knows, such as Europe/Paris") from None
    return name


def _check_language(code: str) -> str:
    if not (found := re.fullmatch(r"(auto|[a-z]{2,3})([-_]\w+)?", code.lower())):
        raise ValueError("must be a code, such as en")
    return found[1]


def _check_voice(name: str) -> str:
    try:
        return name if name.lower() in DEFAULT_NAMES else check_name(name)
    except BadInputError:
        raise ValueError("must be a voice's name, which has only letters, digits, - and _") from None


def _check_placement(schema: object) -> None:
    """A line that is added at the end of the file lands in its last table, which is often part of a schema."""
    if isinstance(schema, dict):
        arguments = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
        keys = [*schema, *(name for name, value in arguments.items() if not isinstance(value, dict))]
        if key := next((key for key in keys if key in {*Agent.model_fields, "url", "timeout_seconds"}), None):
            raise ValueError(f"has {key}, which must stand higher, under the agent's or the tool's own heading")
        for inner in (*arguments.values(), schema.get("items")):
            _check_placement(inner)


def _check_schema(schema: dict[str, Any]) -> dict[str, Any]:
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if schema.get("type", "object") != "object" or not isinstance(properties, dict) or not isinstance(required, list):
        raise ValueError('must be like { type = "object", properties = { time = { type = "string" } } }')
    if schema and not schema.keys() & {"type", "properties"}:
        raise ValueError("must have its arguments under `properties`")
    _check_placement(schema)
    if strays := [key for key in schema if key not in _SCHEMA_KEYS and not key.startswith("$")]:
        similar = "".join(f", which may mean {each}" for each in difflib.get_close_matches(strays[0], _SCHEMA_KEYS, 1))
        raise ValueError(f"has the unknown key {quoted(strays[0])}{similar}")
    if unknown := [name for name in required if not (isinstance(name, str) and name in properties)]:
        raise ValueError(f"requires {quoted(unknown[0])}, which is not among its properties")
    return schema and {"type": "object", **schema}


_Url = Annotated[str, AfterValidator(_check_url)]
_Words = Annotated[str, Field(max_length=limits.TEXT_CHARACTERS)]


class _Table(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", str_strip_whitespace=True)


class HttpTool(_Table):
    name: Annotated[str, AfterValidator(_check_name)]
    url: _Url = Field(repr=False)
    description: _Words = ""
    parameters: Annotated[dict[str, JsonValue], AfterValidator(_check_schema)] = {}
    timeout_seconds: float = Field(default=10, ge=0.1, le=120)

    @property
    def required(self) -> list[str]:
        return cast(list[str], self.parameters.get("required", []))


class Agent(_Table):
    instructions: str = Field(min_length=1, max_length=limits.PROMPT_CHARACTERS)
    greeting: _Words = ""
    voice: Annotated[str, AfterValidator(_check_voice)] | None = None
    language: Annotated[str, AfterValidator(_check_language)] | None = None
    timezone: Annotated[str, AfterValidator(_check_zone)] | None = None
    reminder: _Words = ""
    reminder_seconds: float = Field(default=10, ge=1, le=3600)
    can_hang_up: bool = False
    goodbye: _Words = Field(default="Goodbye.", min_length=1)
    webhook: _Url | None = Field(default=None, repr=False)
    tools: list[HttpTool] = Field(default=[], max_length=limits.TOOLS)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        names = [tool.name for tool in self.declared_tools]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"has two tools called {twice[0]}")
        if "reminder_seconds" in self.model_fields_set and not self.reminder:
            raise ValueError("has reminder_seconds, but no reminder to say")
        if "goodbye" in self.model_fields_set and not self.can_hang_up:
            raise ValueError("has a goodbye, which needs can_hang_up = true")
        return self

    @property
    def declared_tools(self) -> tuple[Tool, ...]:
        own = (Tool(tool.name, tool.description, tool.parameters) for tool in self.tools)
        return *own, *[HANG_UP] * self.can_hang_up

    def dated(self, text: str, now: datetime) -> str:
        """Fills in {date} and {time}. Any other braces are left, since a prompt may show JSON."""
        now = now.astimezone(ZoneInfo(self.timezone) if self.timezone else None)
        values = {"date": f"{now:%A, %B} {now.day}, {now.year}", "time": f"{now.hour % 12 or 12}:{now:%M %p}"}
        return _PLACEHOLDER.sub(lambda found: values[found[1].lower()], text)


def read_agents(path: Path) -> dict[str, Agent]:
    """Raises `StartupError`."""
    return {
        name: _agent(path, name, table) for name, table in read_toml(path, "agents", "--agents", _FORMAT_HINT).items()
    }


def _agent(path: Path, name: str, table: object) -> Agent:
    if not isinstance(table, dict):
        problem = "has double brackets" if isinstance(table, list) else "stands above the first agent's heading"
        problem = "lacks its agent's name, as in [[NAME.tools]]" if name == "tools" else problem
        raise StartupError(f"In {path}, {quoted(name)} {problem}.", _FORMAT_HINT)
    if not _NAME.fullmatch(name):
        problem = f"In {path}, {quoted(name)} cannot name an agent."
        raise StartupError(problem, "Use 1 to 64 letters, digits, dots, - and _.")
    try:
        return Agent.model_validate(table)
    except ValidationError as error:
        # A misspelt key is also a missing one, and its spelling is the better clue.
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        raise StartupError(f"In {path}, {_describe(name, table, first)}.", "Correct it, and start again.") from None


def _describe(agent: str, table: Mapping[str, Any], error: ErrorDetails) -> str:
    steps, place, known = list(error["loc"]), f"[{agent}]", list(Agent.model_fields)
    if steps[:1] == ["tools"] and len(steps) > 1:
        place, known, steps = f"tool {int(steps[1]) + 1} of {place}", list(HttpTool.model_fields), steps[2:]
    if error["type"] == "extra_forbidden":
        key = str(steps[0])
        if similar := difflib.get_close_matches(key.lower(), known, 1):
            return f"{place} has the unknown key {quoted(key)}, which may mean {similar[0]}"
        if key in Agent.model_fields:
            return f"{place} has the agent's {key}, which must stand above the first [[{agent}.tools]]"
        return f"{place} has the unknown key {quoted(key)}. It may have {', '.join(known)}"
    if steps == ["instructions"] and table.keys() == {"tools"}:
        return f"there is [[{agent}.tools]], but no agent {place} with instructions"
    problem = _PROBLEMS.get(error["type"], "is not valid").format(**error.get("ctx", {}))
    return f"{steps[0]} of {place} {problem}" if steps else f"{place} {problem}"
