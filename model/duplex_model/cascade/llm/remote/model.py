"""The remote `ChatModel`, and one call's `Chat` with it."""

import logging
import math
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing

from duplex_model.cascade.llm import ChatError, Message, ReplyOptions
from duplex_model.cascade.llm.remote.client import ApiClient, ContextOverflowError, ServerError
from duplex_model.cascade.llm.remote.completion import Completion, Deadline
from duplex_model.cascade.llm.remote.startup import Profile, examine
from duplex_model.cascade.llm.remote.tokens import AnswerLimit
from duplex_model.cascade.options import LLM_TIMEOUT_S
from duplex_model.engine import Tool, ToolCall
from duplex_model.tokenising import BYTES_PER_TOKEN
from duplex_model.tools import declaration_lines

THOUGHT_TOKENS = 2048  # added to the limit of a model that thinks, since servers count its thoughts
_MAX_LOAD_S = 45.0
_MIN_CORRECTED_TOKENS = 128

logger = logging.getLogger(__name__)


class RemoteChatModel:
    takes_tools = True

    def __init__(self, client: ApiClient, profile: Profile, window_tokens: int, timeout_s: float | None) -> None:
        self.client, self.profile, self.name = client, profile, profile.name
        self.window_tokens = min(window_tokens, profile.context_tokens or window_tokens)
        # Ollama unloads an idle model, and abandons loading it if we hang up.
        self.timeout_s = timeout_s or LLM_TIMEOUT_S + min(profile.load_s, _MAX_LOAD_S)
        self.last_began_in_thought = profile.may_open_thoughts

    @classmethod
    async def connect(
        cls,
        url: str,
        model: str | None,
        api_key: str | None,
        window_tokens: int,
        extra_body: Mapping[str, object] | None = None,
        timeout_s: float | None = None,
    ) -> "RemoteChatModel":
        client = ApiClient(url, api_key)
        try:
            return cls(client, await examine(client, model, extra_body or {}), window_tokens, timeout_s)
        except BaseException:
            await client.close()
            raise

    def count_tokens(self, message: Message) -> int:
        return self.profile.tokens.count(message)

    def open(self) -> "RemoteChat":
        return RemoteChat(self)

    async def close(self) -> None:
        await self.client.close()


class RemoteChat:
    def __init__(self, model: RemoteChatModel) -> None:
        self.hit_limit = False
        self._model, self._profile = model, model.profile
        self._thinks = self._profile.thinks or self._profile.dialect.hides_thoughts
        self._opens_thoughts = self._profile.opens_thoughts
        self._token_ratio = 1.0  # the server's count of this call's latest request, over the estimate

    def count_tokens(self, message: Message) -> int:
        return math.ceil(self._model.count_tokens(message) * self._token_ratio)

    async def prepare(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> None:
        """Servers cache the prefixes of recent requests themselves."""

    async def reply(self, messages: Sequence[Message], options: ReplyOptions) -> AsyncGenerator[str | ToolCall]:
        deadline, spoke = Deadline(self._model.timeout_s), False
        try:
            while True:
                knew_thinks = self._thinks
                try:
                    async with aclosing(self._attempt(messages, options, deadline)) as pieces:
                        async for piece in pieces:
                            spoke = True
                            yield piece
                except ServerError as error:
                    if spoke:
                        raise
                    await deadline.before_retry(error)
                    continue
                if spoke:
                    return
                if knew_thinks:  # otherwise the next attempt has room for the thoughts
                    raise ChatError("The chat model's thoughts used up its tokens, so its reply had no text.")
        except ChatError as error:
            logger.warning("A reply failed. %s", error)
            raise

    def close(self) -> None:
        """Each reply closes its own connection."""

    async def _attempt(
        self, messages: Sequence[Message], options: ReplyOptions, deadline: Deadline
    ) -> AsyncGenerator[str | ToolCall]:
        """Yields nothing only if thoughts used up the tokens."""
        model, profile = self._model, self._profile
        declared = [Message("user", declaration_lines(options.tools))] if options.tools else []
        estimate = sum(map(model.count_tokens, [*messages, *declared]))
        maybe_open = self._opens_thoughts or model.last_began_in_thought
        for_thoughts = self._thought_tokens(estimate, options.max_tokens) if self._thinks or maybe_open else 0
        body = profile.dialect.body(
            model.name, messages, options._replace(max_tokens=options.max_tokens + for_thoughts)
        )
        completion = Completion(options.tools, options.max_tokens * BYTES_PER_TOKEN, maybe_open=maybe_open)
        limit = AnswerLimit(profile.tokens, options.max_tokens if for_thoughts else math.inf)
        must_call, spoke, self.hit_limit = options.must_call and bool(options.tools), False, False
        try:
            async with aclosing(completion.read(model.client.stream(body, private=True), deadline)) as texts:
                async for text in texts:
                    if must_call:
                        continue
                    spoke = True
                    if allowed := limit.allow(text):
                        yield allowed
                    if allowed != text:
                        self.hit_limit = True
                        return
        except ContextOverflowError as error:
            self._correct(estimate, max(error.prompt_tokens, round(estimate * self._token_ratio * 1.25)))
            raise
        finally:
            self._learn(completion)
        self.hit_limit = completion.hit_limit
        self._correct(estimate, completion.prompt_tokens)
        calls = completion.calls()
        for call in calls:
            yield call
        if not (spoke or calls or (completion.hit_limit and completion.thoughts.thought)):
            raise ChatError(_why_empty(completion, must_call=must_call))

    def _thought_tokens(self, estimate: int, max_tokens: int) -> int:
        """vLLM refuses a limit that its context cannot hold."""
        context = self._profile.context_tokens
        left = context - round(estimate * self._token_ratio * 1.25) - max_tokens if context else THOUGHT_TOKENS
        return max(0, min(THOUGHT_TOKENS, left))

    def _learn(self, completion: Completion) -> None:
        """A caller can make a model write a closing tag. So other calls hold text back only until a reply lacks one."""
        thoughts = completion.thoughts
        self._thinks |= thoughts.thought
        self._opens_thoughts |= thoughts.was_open
        if thoughts.was_open or (completion.finish_reason and not completion.hit_limit):
            self._model.last_began_in_thought = thoughts.was_open

    def _correct(self, estimate: int, counted: int) -> None:
        """Short requests are ignored, since a template's own text can outweigh their messages."""
        if min(estimate, counted) >= _MIN_CORRECTED_TOKENS and max(estimate, counted) >= self._model.window_tokens / 4:
            self._token_ratio = min(max(1.05 * counted / estimate, 0.3), 4.0)


def _why_empty(completion: Completion, *, must_call: bool) -> str:
    if must_call:
        return "The chat model called no tool, although tool_choice demands it. Its server may ignore tool_choice."
    if completion.tried_to_call:
        return "The chat model only called a tool, although it was offered none."
    if completion.finish_reason == "content_filter":
        return "The chat server's content filter withheld the reply."
    return "The chat server's reply had no text."
