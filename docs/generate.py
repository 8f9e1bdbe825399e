"""Writes the tables of docs/reference from the code's own declarations. `make docs` runs it.

A page marks each table with `<!-- generated: NAME -->` and `<!-- end -->`. Where the code has no description of a row,
the page's own is kept, so those are edited on the page.
"""

import inspect
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from duplex_model.cascade.models import CascadeChatSettings, CascadeSettings
from duplex_model.minicpmo.settings import ChatSettings, DuplexSettings, HalfDuplexSettings, ModelSettings
from duplex_model.options import Declaration, Option, declarations
from duplex_model.settings import CallSettings
from duplex_server import limits
from duplex_server.api.errors import CAUSE_CODES, EXCEPTION_CODES
from duplex_server.cli import commands
from duplex_server.engine.flags import OWN_OPTIONS, SHARED_OPTIONS
from duplex_server.engine.selection import EngineName
from duplex_server.errors import Cause
from duplex_server.options import ServerOptions
from duplex_server.options.flags import flag_name
from duplex_server.protocols import close_codes
from duplex_server.protocols.openai import messages as openai
from duplex_server.protocols.openbmb import messages as openbmb
from duplex_server.telemetry.metrics import Metrics, Status
from duplex_server.turn_taking.controller import TurnSettings

ROOT = Path(__file__).resolve().parent.parent
REFERENCE = ROOT / "docs" / "reference"
UNDESCRIBED = "TODO"

Schema = dict[str, Any]
FieldPath = tuple[str, ...]
Meanings = Mapping[str, str]  # the last cell of each row that is on the page now, by its first cell

_BLOCK = re.compile(r"(<!-- generated: (.+?) -->\n)(.*?)(<!-- end -->)", re.DOTALL)
_WARNING = re.compile(r'(?:Notice|MalformedError|\.warn)\(\s*"(\w+)"')
_LIMIT = re.compile(r"^([A-Z_]+) = [^#]+(?:# (.+))?$")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(str(cell).replace("|", r"\|") for cell in row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:], ""])


def described(header: Sequence[str], rows: Iterable[Sequence[object]], meanings: Meanings) -> str:
    return table([*header, "Meaning"], ([*row, meanings.get(str(row[0]), UNDESCRIBED)] for row in rows))


def code(value: object) -> str:
    return "" if value is None or value == "" else f"`{value}`"


def number(value: float) -> str:
    power = int(value).bit_length() - 1
    return f"2^{power}" if power >= 24 and value == 2**power else f"{value:,.10g}"


def bounds(least: float | None, most: float | None) -> str:
    if least is not None and most is not None:
        return f"{number(least)} to {number(most)}"
    return f"{number(least)} or more" if least is not None else f"up to {number(most)}" if most is not None else ""


def flags(options: Iterable[Declaration]) -> str:
    def row(declared: Declaration) -> list[str]:
        _, kind, default, option = declared
        values = ", ".join(map(code, get_args(kind))) if get_origin(kind) is Literal else bounds(option.min, option.max)
        if kind is EngineName:
            values = ", ".join(map(code, kind))
        elif float in (kind, *get_args(kind)) and not values:
            values = "above 0" * option.positive
        shown = "off" if kind is bool else option.unset or code(None if default == () else default)
        name = f"--{flag_name(declared)}"
        values = values or code(option.metavar)
        cells = [f"{name} ({values})" if values else name, shown, option.help]
        return [re.sub(r"--[\w-]+", r"`\g<0>`", cell) for cell in cells]

    return table(["Flag", "Default", "Meaning"], map(row, options))


def own_options(command: Callable[..., None]) -> Iterator[Declaration]:
    """The options that a command declares itself, as typer parameters."""
    for parameter in inspect.signature(inspect.unwrap(command)).parameters.values():
        if parameter.default is not parameter.empty:
            kind, info = get_args(parameter.annotation)
            help_text, _, unset = info.help.partition(" Unset: ")
            option = Option(help_text, unset.rstrip("."), info.min, info.max, metavar=info.metavar)
            yield Declaration(info.default.removeprefix("--"), kind, parameter.default, option)


def variants(schema: Schema, root: Schema) -> Iterator[Schema]:
    """The members of a union, other than null, with their references resolved."""
    if "$ref" in schema:
        yield from variants(root["$defs"][schema["$ref"].rpartition("/")[2]], root)
    elif members := schema.get("anyOf") or schema.get("oneOf"):
        for member in members:
            yield from variants(member, root)
    elif schema.get("type") != "null":
        yield schema


def allowed(schema: Schema, root: Schema) -> list[str]:
    """The types and values that a schema allows, in words."""
    words: list[str] = []
    for each in variants(schema, root):
        if values := each.get("enum") or ([each["const"]] if "const" in each else []):
            words += map(code, values)
        elif each.get("type") == "array":
            words.append(f"list of {' or '.join(allowed(each.get('items', {}), root))}")
        else:
            most = each.get("maximum", each.get("exclusiveMaximum"))
            words.append(f"{each.get('type', 'any')} {bounds(each.get('minimum'), most)}".strip())
    return [*dict.fromkeys(words)]


def default_of(schema: Schema) -> str:
    default = schema.get("default")
    return "" if default is None or isinstance(default, dict | list) else code(json.dumps(default).removesuffix(".0"))


def settings(model: type[BaseModel], base: type[BaseModel] | None, meanings: Meanings) -> str:
    """A table of the settings that `model` adds to `base`, and a line for those that it changes."""
    schema, inherited = model.model_json_schema(), base.model_json_schema()["properties"] if base else {}
    rows, changed = [], []
    for name, field in schema["properties"].items():
        values = ", ".join(allowed(field, schema))
        if name not in inherited:
            rows.append((code(name), values, default_of(field)))
        elif field != inherited[name]:
            new_values = f" ({values})" * (allowed(field, schema) != allowed(inherited[name], schema))
            changed.append(f"{code(name)} is {default_of(field)}{new_values}")
    other_defaults = f"\nThese defaults differ: {', '.join(changed)}.\n" if changed else ""
    return described(["Setting", "Values", "Default"], rows, meanings) + other_defaults


def fields(schema: Schema, root: Schema, path: FieldPath = ()) -> Iterator[tuple[FieldPath, Schema, bool, str]]:
    """Each nested field's path and schema, whether it is required, and the `type` that its object must have."""
    members = [*variants(schema, root)]
    for each in members:
        if each.get("type") == "array":
            yield from fields(each.get("items", {}), root, path)
        properties = each.get("properties", {})
        kinds = allowed(properties["type"], root) if len(members) > 1 and "type" in properties else []
        for name, field in properties.items():
            yield (*path, name), field, name in each.get("required", ()), "" if name == "type" else ", ".join(kinds)
            yield from fields(field, root, (*path, name))


def field_list(root: Schema) -> Iterator[str]:
    """An event's fields, as the items of a nested list."""
    by_path: dict[FieldPath, list[tuple[Schema, bool, str]]] = {}
    for path, field, required, kind in fields(root, root):
        if path != ("type",):
            by_path.setdefault(path, []).append((field, required, kind))
    for path, uses in by_path.items():
        values = " or ".join(dict.fromkeys(word for field, _, _ in uses for word in allowed(field, root)))
        default = "" if uses[0][0].get("default") is False else default_of(uses[0][0])
        facts = [
            "" if values in ("any", "object") else values.replace(" 0 to 2^53", ""),
            "required" if all(required for _, required, _ in uses) else default and f"default {default}",
        ]
        kinds = ", ".join(dict.fromkeys(kind for _, _, kind in uses if kind))
        sentences = dict.fromkeys([kinds and f"For {kinds}.", *(field.get("description") for field, _, _ in uses)])
        meaning = " ".join(filter(None, sentences))
        item = code(path[-1]) + f" ({', '.join(filter(None, facts))})" * any(facts)
        yield "  " * (len(path) - 1) + f"- {item}{meaning and ': '}{meaning}\n"


def native_events() -> str:
    sections: dict[str, str] = {}
    for model in openbmb.CLIENT_MESSAGES:
        root = model.model_json_schema()
        title = code(root["properties"]["type"]["const"])
        title += " in chat mode" * (title in sections)
        listed = "".join(field_list(root))
        sections[title] = f"### {title}\n\n{root['description']}\n" + (listed and f"\n{listed}")
    return "\n".join(sections.values())


def openai_events() -> str:
    """OpenAI documents what they do, and their fields."""
    names = (code(model.model_json_schema()["properties"]["type"]["const"]) for model in openai.CLIENT_MESSAGES)
    return f"The server takes {', '.join(names)}.\n"


def errors(meanings: Meanings) -> str:
    def row(cause: Cause) -> list[str]:
        native, theirs = close_codes.OPENBMB[cause], close_codes.OPENAI[cause]
        status, http_code = CAUSE_CODES.get(cause, ("", ""))
        other = f" (OpenAI: {code(theirs.error_code)})" * (theirs.error_code != native.error_code)
        socket = f"{native.close_code} {code(native.error_code)}".strip() + other
        return [code(cause.name.lower()), socket, f"{status} {code(http_code)}".strip()]

    return described(["Cause", "WebSocket", "HTTP"], map(row, Cause), meanings)


def http_errors(meanings: Meanings) -> str:
    others = set(EXCEPTION_CODES.values()) - set(CAUSE_CODES.values())
    return described(["Error code", "Status"], ((code(name), status) for status, name in sorted(others)), meanings)


def warnings(meanings: Meanings) -> str:
    """The codes that are raised by name, and those of the page that the code still has elsewhere."""
    source = "".join(path.read_text() for folder in ("model", "server") for path in (ROOT / folder).rglob("*.py"))
    known = {name for cell in meanings if f'"{(name := cell.strip("`"))}"' in source and cell != name}
    return described(["Code"], ([code(name)] for name in sorted(known | set(_WARNING.findall(source)))), meanings)


def amount(name: str, value: float) -> str:
    rate = " a second" if name.endswith("_PER_S") else ""
    if "BYTES" in name:
        return (f"{value / 2**20:g} MiB" if value >= 2**20 else f"{value / 2**10:g} KiB") + rate
    unit = " s" if name.endswith(("_S", "_SECONDS")) else " characters" if name.endswith("_CHARACTERS") else ""
    return number(value) + (rate or unit)


def limit_tables() -> str:
    sections: dict[str, list[list[str]]] = {}
    for line in Path(limits.__file__).read_text().splitlines():
        if line.startswith("# "):
            rows = sections[line.removeprefix("# ")] = []
        elif match := _LIMIT.match(line):
            limited, _, beyond = (match[2] or UNDESCRIBED).partition(". ")
            rows.append([limited, amount(match[1], getattr(limits, match[1])), beyond])
    return "\n".join(
        f"## {name}\n\n{table(['Limited', 'Limit', 'Beyond it'], rows)}" for name, rows in sections.items()
    )


def metrics() -> str:
    """prometheus_client has no public way to ask for the labels of a metric that has no sample yet."""
    declared, rows = Metrics(), []
    collectors = declared._registry._names_to_collectors
    for family in sorted(declared.families(Status()), key=lambda family: family.name):
        if family.name.startswith("duplex_"):
            name = family.name + "_total" * (family.type == "counter")
            labels = vars(collectors.get(name, family))["_labelnames"]
            rows.append((code(name + f"{{{','.join(labels)}}}" * bool(labels)), family.type, family.documentation))
    return table(["Metric", "Type", "Meaning"], rows)


TABLES: Mapping[str, Callable[[Meanings], str]] = {
    "server flags": lambda _: flags(declarations(ServerOptions)),
    "engine flags": lambda _: flags(SHARED_OPTIONS.values()),
    "minicpmo flags": lambda _: flags(OWN_OPTIONS[EngineName.MINICPMO]),
    "cascade flags": lambda _: flags(OWN_OPTIONS[EngineName.CASCADE]),
    "cluster flags": lambda _: flags(own_options(commands.cluster)),
    "talk flags": lambda _: flags(own_options(commands.talk)),
    "check flags": lambda _: flags(own_options(commands.check)),
    "turn settings": partial(settings, TurnSettings, None),
    "common settings": partial(settings, CallSettings, None),
    "minicpmo settings": partial(settings, ModelSettings, CallSettings),
    "duplex settings": partial(settings, DuplexSettings, ModelSettings),
    "half-duplex settings": partial(settings, HalfDuplexSettings, ModelSettings),
    "chat settings": partial(settings, ChatSettings, ModelSettings),
    "cascade settings": partial(settings, CascadeSettings, CallSettings),
    "cascade chat settings": partial(settings, CascadeChatSettings, CallSettings),
    "native client events": lambda _: native_events(),
    "openai client events": lambda _: openai_events(),
    "errors": errors,
    "http errors": http_errors,
    "warnings": warnings,
    "limits": lambda _: limit_tables(),
    "metrics": lambda _: metrics(),
}


def regenerated(page: str) -> str:
    def replace(block: re.Match[str]) -> str:
        rows = (line.strip("| ").split(" | ") for line in block[3].splitlines())
        return f"{block[1]}\n{TABLES[block[2]]({row[0]: row[-1] for row in rows})}\n{block[4]}"

    return _BLOCK.sub(replace, page)


if __name__ == "__main__":
    for path in REFERENCE.glob("*.md"):
        path.write_text(regenerated(path.read_text()))
