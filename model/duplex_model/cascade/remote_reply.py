"""One call's replies from an OpenAI-compatible server: the request, and the text and calls that come back."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from typing import Any

from duplex_model.cascade.chat import CHARACTERS_PER_TOKEN, ChatError, Message
from duplex_model.cascade.chat_stream import CallParser, ThoughtFilter, field_at
from duplex_model.engine import Tool, ToolCall
from duplex_model.tools import declarations

TEXT_TIMEOUT_S = 60.0  # for each piece of text; a server may load its model before the first


class RemoteChat:
    def __init__(self, complete: Callable[[dict[str, Any]], AsyncGenerator[Any]]) -> None:
        self._complete = complete
        self.met_limit = False

    async def prepare(self, messages: Sequence[Message]) -> None:
        """Servers keep the keys of recent requests themselves."""

    async def reply(
        self,
        messages: Sequence[Message],
        *,
        max_tokens: int,
        temperature: float,
        seed: int,
        tools: Sequence[Tool] = (),
        must_call: bool = False,
    ) -> AsyncGenerator[str | ToolCall]:
        request = {
            "messages": _on_the_wire(messages),
            "max_tokens": max_tokens,
            "temperature": temperature,
            "seed": seed % 2**31,
            "stream": True,
        }
        if tools:
            request |= {"tools": declarations(tools)} | ({"tool_choice": "required"} if must_call else {})
        limit = room = max_tokens * CHARACTERS_PER_TOKEN  # for a server that ignores max_tokens
        thoughts, parser, self.met_limit = ThoughtFilter(), CallParser(), False
        async with contextlib.aclosing(self._complete(request)) as choices:
            while room > 0 and (piece := await self._next_piece(choices, thoughts, parser)):
                yield _encodable(piece[:room])
                room -= len(piece)
        self.met_limit |= room <= 0
        calls = [_checked(call, tools) for call in parser.finish()]
        if room == limit and not calls:
            raise ChatError(
                "The chat server's reply had no text. A model that reasons first must have that turned off."
            )
        for call in calls:
            yield call

    async def _next_piece(self, choices: AsyncIterator[Any], thoughts: ThoughtFilter, parser: CallParser) -> str:
        """Empty at the end. The clock runs until there is text, since keep-alives and thoughts can go on for ever."""
        try:
            async with asyncio.timeout(TEXT_TIMEOUT_S):
                async for choice in choices:
                    self.met_limit |= field_at(choice, "finish_reason") == "length"
                    parser.feed(field_at(choice, "delta", "tool_calls"))
                    content = field_at(choice, "delta", "content")
                    if isinstance(content, str) and (piece := thoughts.feed(content)):
                        return piece
        except TimeoutError:
            raise ChatError(f"The chat server sent no text for {TEXT_TIMEOUT_S:g} s.") from None
        return thoughts.flush()

    def close(self) -> None:
        """Each reply closes its own connection."""


def _on_the_wire(messages: Sequence[Message]) -> list[dict[str, object]]:
    sent: list[dict[str, object]] = []
    for role, text, _, call in messages:
        if call:
            if not sent or sent[-1]["role"] != "assistant":
                sent.append({"role": "assistant", "content": ""})
            function = {"name": call.name, "arguments": call.arguments}
            sent[-1]["tool_calls"] = [{"id": call.id, "type": "function", "function": function}]
        sent.append({"role": role, "content": text} | ({"tool_call_id": call.id} if call else {}))
    return sent


def _checked(call: ToolCall, tools: Sequence[Tool]) -> ToolCall:
    """A broken call would also spoil every later request, which repeats it."""
    if call.name not in {tool.name for tool in tools}:
        raise ChatError(f"The chat model called {call.name[:64]!a}, which is not one of the tools.")
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(json.loads(call.arguments), dict):
            return ToolCall(call.id, call.name, _encodable(call.arguments))
    raise ChatError(f"The chat model's arguments for {call.name} are not a whole JSON object.")


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
