"""Tool declarations and results, as both engines present them to a model."""

import json
import secrets
from bisect import bisect_left
from collections.abc import Callable, Sequence

from duplex_model.engine import Notice, Tool

NO_RESULT_YET = "The result has not come yet."
TEXT_CUT = Notice("text_cut", "A result or an instruction was too long for the model, which reads only its start.")
MOST_CALLS = 16  # in one answer
_FIRST_TRY_CHARACTERS = 256


def declarations(tools: Sequence[Tool]) -> list[dict[str, object]]:
    """In OpenAI's form, which chat models are trained on."""
    return [
        {
            "type": "function",
            "function": {
                "name": tool.name,
                "description": tool.description,
                "parameters": tool.parameters or {"type": "object", "properties": {}},
            },
        }
        for tool in tools
    ]


def declaration_lines(tools: Sequence[Tool]) -> str:
    return "\n".join(json.dumps(each, ensure_ascii=False) for each in declarations(tools))


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def cut_to_fit(text: str, fits: Callable[[str], bool]) -> str:
    """Shortens `text` until it fits, since part of a result is more useful than none."""
    return text[: longest_fit(len(text), lambda length: fits(text[:length]))]


def longest_fit(most: int, fits: Callable[[int], bool]) -> int:
    """Tries short lengths first, so that the cost follows what is kept and not what was given."""
    fitting, length = 0, min(most, _FIRST_TRY_CHARACTERS)
    while fitting < most and fits(length):
        fitting, length = length, min(most, 4 * length)
    return fitting + bisect_left(range(fitting + 1, length), True, key=lambda each: not fits(each))
