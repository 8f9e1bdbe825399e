"""What the CPU engine asks of a chat model, embedded or remote."""

from collections.abc import AsyncGenerator, Sequence
from typing import Literal, NamedTuple, Protocol

MAX_REPLY_TOKENS = 160


class Message(NamedTuple):
    role: Literal["system", "user", "assistant"]
    text: str
    cut_off: bool = False  # an answer that the caller interrupted


class ChatError(RuntimeError):
    """One reply failed. The message names the cause and is safe to show to a caller."""


class Chat(Protocol):
    """One call's use of the model. Every request states the whole conversation, so going back is just asking again.

    An embedded model keeps the keys of its last request, and computes only what follows their common start.
    """

    async def prepare(self, messages: Sequence[Message]) -> None:
        """Uses idle time to get ready for a user's message after these. Cancelling keeps what was done."""

    def reply(
        self, messages: Sequence[Message], *, max_tokens: int, temperature: float, seed: int
    ) -> AsyncGenerator[str]:
        """The answer to the last message, in pieces of whole characters. Closing or cancelling stops the work."""

    def close(self) -> None: ...


class ChatModel(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def window_tokens(self) -> int:
        """The most that a request's messages and its reply may have together."""

    def count_tokens(self, message: Message) -> int:
        """With its share of the chat template. An estimate must err on the high side."""

    def open(self) -> Chat: ...

    async def close(self) -> None: ...
