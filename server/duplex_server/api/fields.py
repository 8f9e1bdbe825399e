"""Reads a JSON object field by field, and names the field at fault."""

from collections.abc import Collection, Iterator
from typing import Any, TypeVar, cast

from duplex_server.api.errors import invalid
from duplex_server.errors import quoted

_KINDS: dict[type, str] = {
    str: "a string",
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    list: "a list",
}

T = TypeVar("T")


class Fields:
    """A null counts as absent."""

    def __init__(self, value: object, path: str = "") -> None:
        if not isinstance(value, dict):
            raise invalid(path, "must be an object.", "invalid_type")
        self._values: dict[str, Any] = value
        self._taken: set[str] = set()
        self.path = path

    def at(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    def raw(self, name: str) -> Any:
        self._taken.add(name)
        return self._values.get(name)

    def get(self, name: str, kind: type[T]) -> T | None:
        value = self.raw(name)
        if value is None or type(value) is kind or (kind is float and type(value) is int):
            return cast(T | None, value)
        raise invalid(self.at(name), f"must be {_KINDS[kind]}.", "invalid_type")

    def need(self, name: str, kind: type[T]) -> T:
        if (value := self.get(name, kind)) is None:
            raise invalid(self.at(name), "is required.", "missing_required_parameter")
        return value

    def choice(self, name: str, choices: Collection[str], default: str | None = None) -> str:
        value = self.get(name, str)
        if value is None:
            value = default or self.need(name, str)
        if value not in choices:
            raise invalid(self.at(name), f"is one of {', '.join(choices)}, and not {quoted(value)}.")
        return value

    def child(self, name: str) -> "Fields":
        return Fields({} if (value := self.raw(name)) is None else value, self.at(name))

    def children(self, name: str) -> Iterator["Fields"]:
        for index, value in enumerate(self.get(name, list) or ()):
            yield Fields(value, f"{self.at(name)}[{index}]")

    def ignored(self) -> list[str]:
        """The fields that nobody read, but for those that ask for nothing, such as a penalty of 0."""
        return [self.at(name) for name, value in self._values.items() if value and name not in self._taken]
