"""Tools in a chat, in the format that the base LLM was trained on: JSON between tags."""

import json
from collections.abc import Sequence

from duplex_model.engine import Tool, ToolCall
from duplex_model.minicpmo.processing.prompt import PromptBuilder
from duplex_model.minicpmo.processing.tokenizer import Vocabulary
from duplex_model.tools import MOST_CALLS, declaration_lines, new_call_id

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


def declare(builder: PromptBuilder, vocabulary: Vocabulary, tools: Sequence[Tool]) -> None:
    builder.write(f"# Tools\n\nThese functions are yours to call:\n<tools>\n{declaration_lines(tools)}\n</tools>\n\n")
    builder.write("Write each call as one JSON object, like this:\n")
    builder.add_marked(vocabulary.call_marks, '{"name": NAME, "arguments": OBJECT}')


def add_result(
    builder: PromptBuilder, vocabulary: Vocabulary, call: ToolCall, result: str, *, answer_is_open: bool
) -> None:
    """Writes the call and closes its message. The message that holds the result is left open."""
    if answer_is_open:
        builder.write("\n")
    else:
        builder.open_message("assistant")
    builder.add_marked(vocabulary.call_marks, f'{{"name": {json.dumps(call.name)}, "arguments": {call.arguments}}}')
    builder.close_message()
    builder.open_message("user")
    builder.add_marked(vocabulary.result_marks, result)


class ToolCallParser:
    """Separates an answer's text from its tool calls, however the answer is chunked."""

    def __init__(self, tools: Sequence[Tool], *, in_call: bool) -> None:
        self._names = {tool.name for tool in tools}
        self._held = _OPEN if in_call else ""

    def feed(self, piece: str) -> str:
        """Returns the text that cannot belong to a call. Everything after the first call is held back."""
        text = self._held + piece
        end = text.find(_OPEN)
        if end < 0:
            end = len(text) - max(size for size in range(len(_OPEN)) if text.endswith(_OPEN[:size]))
        self._held = text[end:]
        return text[:end]

    def finish(self) -> tuple[str, list[ToolCall], int]:
        """The rest of the text, the calls, and how many more were unusable."""
        rest, *written = self._held.split(_OPEN)
        calls = [call for text in written if (call := self._parse(text.partition(_CLOSE)[0]))][:MOST_CALLS]
        return rest, calls, len(written) - len(calls)

    def _parse(self, text: str) -> ToolCall | None:
        try:
            match json.loads(text):
                case {"name": str(name), **others} if name in self._names:
                    arguments = others.get("arguments", {})
                    if isinstance(arguments, dict):
                        return ToolCall(new_call_id(), name, json.dumps(arguments, allow_nan=False))
        except (ValueError, RecursionError):
            pass
        return None
