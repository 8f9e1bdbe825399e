"""The interface of the CPU engine's chat model, embedded or remote."""

from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Literal, NamedTuple, Protocol

from duplex_model.engine import Tool, ToolCall
from duplex_model.errors import BadInputError
from duplex_model.tokenising import may_fit, too_long


class Message(NamedTuple):
    role: Literal["system", "user", "assistant", "tool"]
    text: str
    cut_off: bool = False  # an answer that the caller interrupted
    call: ToolCall | None = None  # with the role `tool`: the assistant made this call, and `text` is its result


class ReplyOptions(NamedTuple):
    max_tokens: int
    temperature: float
    seed: int
    tools: Sequence[Tool] = ()
    must_call: bool = False


class ChatError(RuntimeError):
    """One reply failed. The message names the cause and is safe to show to a caller."""


class Chat(Protocol):
    """One call's session with the model. Every request carries the whole conversation, so nothing needs undoing.

    The embedded model keeps the KV cache of its last request, and computes only what follows the common prefix.
    """

    @property
    def hit_limit(self) -> bool:
        """Whether `max_tokens` ended the latest reply."""

    def count_tokens(self, message: Message) -> int:
        """The model's count, corrected by what its server has counted in this chat's requests."""

    async def prepare(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> None:
        """Prefills these messages before the user's next one. Cancelling keeps the progress."""

    def reply(self, messages: Sequence[Message], options: ReplyOptions) -> AsyncGenerator[str | ToolCall]:
        """The answer in pieces of whole characters, and then any calls. Closing or cancelling stops the work."""

    def close(self) -> None: ...


class ChatModel(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def window_tokens(self) -> int:
        """The most that a request's messages and its reply may have together."""

    @property
    def takes_tools(self) -> bool: ...

    def count_tokens(self, message: Message) -> int:
        """Includes the chat template's tokens. An estimate must err on the high side."""

    def open(self) -> Chat: ...

    async def close(self) -> None: ...


def check_text(text: str, what: str, count: Callable[[Message], int], limit: int) -> None:
    if not may_fit(text, limit):
        raise too_long(what, limit)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadInputError(f"{what} is not valid Unicode: it has a lone surrogate.") from None
    if count(Message("user", text)) > limit:
        raise too_long(what, limit)
