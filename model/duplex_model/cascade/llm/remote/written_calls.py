"""Finds the tool calls that a model wrote into its text, because the server did not parse them."""

import ast
import json
import re
from collections.abc import Sequence
from itertools import islice
from typing import Any

from duplex_model.cascade.llm.remote.stream_parsers import MAX_CALL_CHARACTERS, field_at, parse_json, text_at
from duplex_model.engine import Tool

Calls = list[tuple[str, str]]  # each a name and its arguments

_TAGS = (  # whatever follows one of these is a call, even if it cannot be read
    *("<tool_call>", "<tool_calls>", "<toolcall>", "<function_call>", "<function_calls>", "<tool_use>"),
    *("[tool_calls]", "[tool_request]", "<|python_tag|>", "<|tool_call|>", "<|tool_call>", "<|tool_call_start|>"),
    *("<|tool_calls_section_begin|>", "<\uff5ctool▁calls▁begin\uff5c>", "<|channel|>commentary"),
    *("<seed:tool_call>", "<minimax:tool_call>", "```tool_code", "```tool_call", "<function="),
)
_STRAY_TAGS = ("</tool_call>", "</function>")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_CALL_KEYS = ("name", "type", "id", "function", "tool_call", "tool_calls", *_ARGUMENT_KEYS)
_JSON_STARTS = tuple(
    f'{fence}{bracket}{{"{key}"' for fence in ("", "```", "```json") for bracket in ("", "[") for key in _CALL_KEYS
)
_LOOKAHEAD = 96  # characters, enough for any start and its white space
_MAX_BRACKETS = 64  # that are tried as the end of a call in Python's syntax
_FIRST = re.compile(r"[<\[{`]")
_FENCE = re.compile(r"(```(json)?)?\s*", re.IGNORECASE)
_SEPARATOR = re.compile(r"[\s;,]*")
_CLOSING = re.compile(
    r"([\s;]*(</[\w:]*(tool|function)\w*>|<\|(tool_call_end|/tool_call|eom_id|eot_id)\|>|\[END_TOOL_REQUEST]))*",
    re.IGNORECASE,
)
_CLOSING_FENCE = re.compile(r"(\s*```)?")
_NAME = re.compile(r"(?:<function=)?([\w.-]+)>?\s*(?:\[CALL_ID]\w*)?(?:\[ARGS])?")
_PARAMETER = re.compile(
    r"\s*(?:<parameter=([^>]+)>\n?(.*?)\n?</parameter>|<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>)",
    re.DOTALL,
)


class WrittenCalls:
    """Passes text on until a call may start. The rest is held, and divided into text and calls at the end."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self.calls: Calls = []
        self.unreadable = False  # a call began, and was malformed or unfinished
        self._tools = {tool.name: tool for tool in tools}
        self._starts = (*_TAGS, *_STRAY_TAGS, *_JSON_STARTS, *(f"[{name.lower()}(" for name in self._tools))
        self._beginnings = {start[:size] for start in self._starts for size in range(1, len(start) + 1)}
        self._held = ""

    def feed(self, piece: str) -> str:
        text = self._held + piece
        place, _ = self._next_start(text, 0)
        self._held = text[place:]
        return text[:place]

    def finish(self) -> str:
        text, spoken, end = self._held, "", 0
        while True:
            place, start = self._next_start(text, end)
            spoken += text[end:place]
            if not start:
                return spoken + text[place:]
            if start in _STRAY_TAGS:
                end = text.index(">", place) + 1
                continue
            try:
                calls, end = self._tagged(text, place, start) if start in _TAGS else self._untagged(text, place)
            except (ValueError, RecursionError):
                self.unreadable = True
                return spoken
            self.calls += calls
            if not calls:
                spoken += text[place:end]
                continue
            end = _skip(_CLOSING_FENCE, text, end) if start[0] == "`" else end
            end = _skip(_SEPARATOR, text, _skip(_CLOSING, text, end))

    def _next_start(self, text: str, place: int) -> tuple[int, str]:
        """Where a call may start, and with what. The latter is empty if the text ends too soon to tell."""
        for first in _FIRST.finditer(text, place):
            ahead = text[first.start() : first.start() + _LOOKAHEAD]
            squeezed = "".join(ahead.lower().split())
            for start in self._starts if squeezed.startswith(self._starts) else ():
                if (ahead.lower() if start in _TAGS else squeezed).startswith(start):
                    return first.start(), start
            if len(ahead) < _LOOKAHEAD and squeezed in self._beginnings:
                return first.start(), ""
        return len(text), ""

    def _tagged(self, text: str, place: int, tag: str) -> tuple[Calls, int]:
        place = _skip(_SEPARATOR, text, place + (0 if tag == "<function=" else len(tag)))
        if text[place:].lower().startswith(("<tool_call>", "<function_call>")):  # inside a tag for several
            return self._tagged(text, place, text[place : text.index(">", place) + 1])
        if (name := _NAME.match(text, place)) and not text.startswith("(", name.end()):
            arguments, end = self._arguments(name[1], text, name.end())
            return [(name[1], _as_text(arguments))], end
        calls, end = (
            _json_calls(text, place, tagged=True) if re.match(r"[\s\[]*{", text[place:]) else _python(text, place)
        )
        if not calls:
            raise ValueError
        return calls, end

    def _untagged(self, text: str, place: int) -> tuple[Calls, int]:
        """JSON that is not a call is part of the answer."""
        inside = _skip(_FENCE, text, place)
        if not re.match(r"[\s\[]*{", text[inside:]):
            return _python(text, inside)
        try:
            calls, end = _json_calls(text, inside, tagged=False, names=tuple(self._tools))
        except ValueError:
            if any(f'"{word}"' in text[inside:] for word in (*_ARGUMENT_KEYS, *self._tools)):
                raise
            return [], place + 1
        return calls, end

    def _arguments(self, name: str, text: str, place: int) -> tuple[object, int]:
        """JSON, or a tag for each value, as Qwen3-Coder and GLM write them."""
        if text.startswith("{", place):
            return json.JSONDecoder().raw_decode(text, place)
        arguments, schema = {}, self._tools[name].parameters if name in self._tools else None
        while found := _PARAMETER.match(text, place):
            key, value = found.group(1, 2) if found[1] else found.group(3, 4)
            parsed = None if field_at(schema, "properties", key, "type") == "string" else parse_json(value)
            arguments[key], place = value if parsed is None and value != "null" else parsed, found.end()
        if _skip(_CLOSING, text, place) == place:
            raise ValueError
        return arguments, place


def _skip(pattern: re.Pattern[str], text: str, place: int) -> int:
    return found.end() if (found := pattern.match(text, place)) else place


def _as_text(arguments: object) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False)


def _json_calls(text: str, place: int, *, tagged: bool, names: Sequence[str] = ()) -> tuple[Calls, int]:
    value, end = json.JSONDecoder(strict=False).raw_decode(text, place)
    value = field_at(value, "tool_calls") or field_at(value, "tool_call") or value
    calls = []
    for each in value if isinstance(value, list) else [value]:
        call: Any = each["function"] if isinstance(field_at(each, "function"), dict) else each
        name = text_at(call, "name") or text_at(call, "function")
        given = [call[key] for key in _ARGUMENT_KEYS if name and key in call]
        if not name or not (tagged or ((given or name in names) and call.keys() <= set(_CALL_KEYS))):
            return [], end
        calls.append((name, _as_text(given[0] if given else {k: v for k, v in call.items() if k not in _CALL_KEYS})))
    return calls, end


def _python(text: str, place: int) -> tuple[Calls, int]:
    """`[weather(city="Rome")]`, as Llama 3.2 and 4 write it. Nothing is run: the values must be literals."""
    for bracket in islice(re.compile(r"[)\]]").finditer(text, place, place + MAX_CALL_CHARACTERS), _MAX_BRACKETS):
        try:
            tree = ast.parse(text[place : bracket.end()], mode="eval").body
        except (SyntaxError, MemoryError):  # the latter for deep nesting
            continue
        return [_python_call(node) for node in (tree.elts if isinstance(tree, ast.List) else [tree])], bracket.end()
    raise ValueError


def _python_call(node: ast.expr) -> tuple[str, str]:
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name) or node.args:
        raise ValueError
    try:
        return node.func.id, _as_text({each.arg: _literal(each.value) for each in node.keywords})
    except TypeError:  # a value that JSON lacks
        raise ValueError from None


def _literal(node: ast.expr) -> object:
    return json.loads(node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)  # true, false and null
