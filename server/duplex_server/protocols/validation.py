"""The base of every client message's model, and the translation of pydantic's errors into ours."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails, PydanticUseDefault

from duplex_server import limits
from duplex_server.errors import MalformedError, quoted

T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)

# By pydantic's type of error. Any other type keeps pydantic's own words.
_PROBLEMS = {
    "missing": "is missing",
    "string_type": "must be a string",
    "bool_type": "must be true or false",
    "int_type": "must be a whole number",
    "float_type": "must be a number",
    "list_type": "must be a list",
    "dict_type": "must be an object",
    "string_too_long": "is over the limit of {max_length} characters",
    "literal_error": "must be {or_choices}, not {value}",
    "value_error": "{error}",
}


class WireModel(BaseModel):
    """Converts no types, and keeps unknown fields in `model_extra` so that a warning can name them."""

    model_config = ConfigDict(strict=True, frozen=True, extra="allow")


class RefusedError(MalformedError):
    """A client message is refused and changes nothing. `param` is the path of the field at fault."""

    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        super().__init__(code, message)
        self.param = param


def _default_for_null(value: object) -> object:
    if value is None:
        raise PydanticUseDefault
    return value


OrDefault = Annotated[T, BeforeValidator(_default_for_null)]  # null means the field's default
List = Annotated[list[T], Field(fail_fast=True)]  # a list of bad items costs one error
Name = Annotated[str, Field(max_length=limits.NAME_CHARACTERS)]
Prompt = Annotated[str, Field(max_length=limits.PROMPT_CHARACTERS)]


def between(low: int, high: int) -> AfterValidator:
    """A range whose error names both ends."""

    def check(number: int) -> int:
        if not low <= number <= high:
            raise ValueError(f"must be from {low} to {high}")
        return number

    return AfterValidator(check)


def by_type(models: Iterable[type[Model]]) -> dict[str, type[Model]]:
    return {get_args(model.model_fields["type"].annotation)[0]: model for model in models}


class Parser:
    """Validates JSON values, and reports the first problem in one wire format's words.

    Each key of `wording` is a regular expression over `PARAM:TYPE`, such as `item.content[0].text:string_type`. The
    first that matches gives the error's code and message. A group named `param` replaces the path. A message may use
    `{param}`, `{problem}`, `{value}`, `{choices}`, `{root[NAME]}` and the fields of pydantic's error context.
    A `MalformedError` that a validator raises keeps its own code and message.
    """

    def __init__(self, wording: Mapping[str, tuple[str, str]]) -> None:
        self._wording = [(re.compile(pattern, re.DOTALL), *error) for pattern, error in wording.items()]

    def parse(self, model: type[Model], root: object) -> Model:
        """Raises `RefusedError`."""
        try:
            return model.model_validate(root)
        except ValidationError as error:
            raise self._translate(error.errors(include_url=False), root) from None

    def _translate(self, errors: list[ErrorDetails], root: object) -> RefusedError:
        # A union has an error for each member. The one that got furthest into the value is the one that was meant.
        paths = [_path(error, root) for error in errors[:4]]
        path = max((path for path in paths if path[: len(paths[0])] == paths[0]), key=len)
        error = errors[paths.index(path)]
        context = {"max_length": limits.NAME_CHARACTERS, **error.get("ctx", {})}
        if isinstance(cause := context.get("error"), MalformedError):
            return RefusedError(cause.notice.code, str(cause))
        kind, value = _classify(error)
        param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")
        choices = re.findall(r"'([^']*)'", str(context.get("expected") or context.get("expected_tags")))
        fields = {**context, "value": quoted(value), "choices": ", ".join(choices), "or_choices": " or ".join(choices)}
        problem = _PROBLEMS[kind].format(**fields) if kind in _PROBLEMS else f"is invalid: {error['msg']}"
        for pattern, code, message in self._wording:
            if match := pattern.fullmatch(f"{param}:{kind}"):
                param = match.groupdict().get("param") or param
                return RefusedError(code, message.format(**fields, param=param, problem=problem, root=root), param)
        code = "missing_required_parameter" if kind == "missing" else "invalid_value"
        return RefusedError(code, f"{param} {problem}.", param)


def _path(error: ErrorDetails, value: Any) -> list[str | int]:
    """The error's location in the JSON, without the names that pydantic gives to the members of a union."""
    path: list[str | int] = []
    missing = error["type"] == "missing"
    for step in error["loc"][: -1 if missing else None]:
        if (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
            path, value = [*path, step], value[step]  # type: ignore[index]
    if error["type"].startswith("union_tag"):
        return [*path, error["ctx"]["discriminator"].strip("'")]
    return [*path, error["loc"][-1]] if missing else path


def _classify(error: ErrorDetails) -> tuple[str, object]:
    """The type of an error and the value at fault. A null that is not allowed counts as a missing field."""
    kind, value = error["type"], error["input"]
    if kind.startswith("union_tag"):
        kind, value = "literal_error", value.get(error["ctx"]["discriminator"].strip("'"))
    if kind == "missing" or value is None:
        return "missing", None
    if kind == "literal_error" and not isinstance(value, str):
        return "string_type", value
    if kind == "literal_error" and len(value) > limits.NAME_CHARACTERS:
        return "string_too_long", value
    return "dict_type" if kind.startswith("model_") else kind, value
