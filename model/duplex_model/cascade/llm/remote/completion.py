"""One streamed completion: its answer, its calls, its deadline and whether to try it again."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Sequence
from contextlib import aclosing
from typing import Any, TypeVar

from duplex_model.cascade.llm import ChatError
from duplex_model.cascade.llm.remote.client import ServerError
from duplex_model.cascade.llm.remote.stream_parsers import (
    MAX_CALL_CHARACTERS,
    TOO_MANY_CALLS,
    CallParser,
    count_at,
    field_at,
    is_object,
    parse_json,
    text_at,
)
from duplex_model.cascade.llm.remote.thoughts import ThoughtFilter
from duplex_model.cascade.llm.remote.written_calls import WrittenCalls
from duplex_model.engine import Tool, ToolCall
from duplex_model.tools import MOST_CALLS, new_call_id

RETRY_DELAYS_S = (0.25, 1.0)
_MAX_RETRY_AFTER_S = 5.0  # a caller is waiting
_SECONDS_PER_BYTE = 0.25  # about a token a second, which is a quarter of the pace of speech

logger = logging.getLogger(__name__)
T = TypeVar("T")


class Deadline:
    """How long a reply may still wait for the server, over all its attempts.

    Each piece of the answer gives some time back, so a steady reply can be of any length while a trickle runs out.
    Thoughts and keep-alives give none. Time that the reader spends on a piece is not counted.
    """

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = self._left_s = timeout_s
        self._answered = False
        self._delays_s = iter(RETRY_DELAYS_S)

    def extend(self, answer_bytes: int) -> None:
        self._answered |= answer_bytes > 0
        self._left_s = min(self._timeout_s, self._left_s + answer_bytes * _SECONDS_PER_BYTE)

    async def wait(self, work: Awaitable[T]) -> T:
        clock = asyncio.get_running_loop().time
        end = clock() + self._left_s
        try:
            async with asyncio.timeout_at(end):
                return await work
        except TimeoutError:
            what = "stalled, or was too slow to speak," if self._answered else "sent no text"
            raise ChatError(f"The chat server {what} for {self._timeout_s:.0f} s (--llm-timeout).") from None
        finally:
            self._left_s = end - clock()

    async def before_retry(self, error: ServerError) -> None:
        """Waits for the next attempt, or raises `error` if there should be none."""
        delay_s = next(self._delays_s, None)
        if delay_s is None or not error.transient or error.retry_after_s > _MAX_RETRY_AFTER_S:
            raise error
        if (delay_s := max(delay_s, error.retry_after_s)) >= self._left_s:
            raise error
        logger.warning("%s Trying again in %.2g s.", error, delay_s)
        self._left_s -= delay_s
        await asyncio.sleep(delay_s)


class Completion:
    def __init__(self, tools: Sequence[Tool], max_characters: int, *, maybe_open: bool = False) -> None:
        """`max_characters` is for a server that ignores the token limit. `maybe_open` is `ThoughtFilter`'s."""
        self.thoughts = ThoughtFilter(maybe_open=maybe_open)
        self.has_text = False
        self.finish_reason = ""
        self.prompt_tokens = 0  # if the server reports them
        self._names = {tool.name for tool in tools}
        self._calls, self._written = CallParser(self._names), WrittenCalls(tools)
        self._room = max_characters

    @property
    def hit_limit(self) -> bool:
        return self.finish_reason in ("length", "model_length") or self._room <= 0

    async def read(self, stream: AsyncGenerator[list[dict[str, Any]]], deadline: Deadline) -> AsyncGenerator[str]:
        """The text to speak."""
        async with aclosing(stream):
            while self._room > 0 and (events := await deadline.wait(anext(stream, None))) is not None:
                called = self._calls.characters
                answer = self._within_room(self.thoughts.feed("".join(map(self._content, events))))
                deadline.extend(len(answer.strip().encode()) + max(0, self._calls.characters - called))
                if text := self._trimmed(self._written.feed(answer)):
                    yield text
        answer = self._within_room(self.thoughts.finish(cut_short=self.hit_limit))
        if text := self._trimmed(self._written.feed(answer) + self._written.finish()):
            yield text

    @property
    def tried_to_call(self) -> bool:
        return bool(self._calls.characters or self._written.calls or self._written.unreadable)

    def calls(self) -> list[ToolCall]:
        """They get new ids, since some servers number each reply's calls from 0."""
        if not self._names:
            return []
        calls = self._calls.finish()
        parsed = [(name, parse_json(arguments)) for name, arguments in calls]  # some servers leave these in the text
        calls += [call for call in self._written.calls if (call[0], parse_json(call[1])) not in parsed]
        if len(calls) > MOST_CALLS or any(len(arguments) > MAX_CALL_CHARACTERS for _, arguments in calls):
            raise ChatError(TOO_MANY_CALLS)
        if (self._written.unreadable and not parsed) or not all(is_object(arguments) for _, arguments in calls):
            cause = "the token limit cut it short" if self.hit_limit else "it is not a whole JSON object"
            raise ChatError(f"The chat model's tool call cannot be read: {cause}.")
        if any(name not in self._names for name, _ in calls):
            raise ChatError("The chat model called a function that is not one of the tools.")
        return [ToolCall(new_call_id(), name, _encodable(arguments)) for name, arguments in calls]

    def _content(self, event: dict[str, Any]) -> str:
        """Returns the event's text, and records the rest."""
        delta = field_at(event, "choices", 0, "delta")
        self.finish_reason = text_at(event, "choices", 0, "finish_reason") or self.finish_reason
        self.prompt_tokens = count_at(event, "usage", "prompt_tokens") or self.prompt_tokens
        self._calls.feed(field_at(delta, "tool_calls") or [{"function": field_at(delta, "function_call")}])
        parts = content if isinstance(content := field_at(delta, "content"), list) else []  # Mistral's
        if (
            any(field_at(delta, name) for name in ("reasoning", "reasoning_content", "thinking"))
            or any(text_at(part, "type") == "thinking" for part in parts)
            or count_at(event, "usage", "completion_tokens_details", "reasoning_tokens")
        ):
            self.thoughts.thought_elsewhere()
        texts = [text_at(part, "text") for part in parts if text_at(part, "type") == "text"]
        return "".join([text_at(delta, "content"), text_at(delta, "refusal"), *texts])

    def _within_room(self, answer: str) -> str:
        answer = answer[: self._room]
        self._room -= len(answer)
        return _encodable(answer)

    def _trimmed(self, text: str) -> str:
        """Without the white space before the first word."""
        text = text if self.has_text else text.lstrip()
        self.has_text |= bool(text)
        return text


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
