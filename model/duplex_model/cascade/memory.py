"""What the chat model is told of a call: its opening and its recent turns."""

from collections.abc import Callable

from duplex_model.cascade.chat import Message
from duplex_model.cascade.prompt import Prompt


class Memory:
    def __init__(self, prompt: Prompt, count: Callable[[Message], int], limit_tokens: int) -> None:
        """`limit_tokens` leaves room for a reply."""
        self.prompt, self._opening, self._count = prompt, prompt.opening, count
        self._opening_tokens = sum(map(count, prompt.opening))
        self.room_tokens = limit_tokens - self._opening_tokens
        self._turns: list[tuple[Message, Message, int]] = []

    @property
    def messages(self) -> list[Message]:
        return self._opening + [message for said, answer, _ in self._turns for message in (said, answer)]

    @property
    def tokens(self) -> int:
        return self._opening_tokens + sum(tokens for _, _, tokens in self._turns)

    def request(self, said: str) -> list[Message]:
        """The messages that ask for an answer to `said`. This changes nothing, so a reply can be thrown away."""
        message = Message("user", said)
        while self._count(message) > self.room_tokens and message.text:  # a question usually comes last
            message = Message("user", message.text[len(message.text) // 8 + 1 :])
        kept = self._newest(self.room_tokens - self._count(message))
        return [*self._opening, *(each for turn in kept for each in turn[:2]), message]

    def remember(self, said: str, answered: str, *, cut_off: bool = False) -> None:
        """Past three quarters of the room, this cuts to half: the model must then read all that is kept again."""
        if self.prompt.refusal(said):
            return  # the model would go on to decline other questions
        turn = Message("user", said), Message("assistant", answered, cut_off)
        self._turns.append((*turn, sum(map(self._count, turn))))
        if self.tokens - self._opening_tokens > self.room_tokens * 3 // 4:
            self._turns = self._newest(max(self.room_tokens // 2, min(self._turns[-1][2], self.room_tokens)))

    def amend(self, said: str, answered: str) -> None:
        """Replaces the answer of the latest turn, if that is the one in which the caller `said` this."""
        if self._turns and self._turns[-1][0].text == said:
            self._turns.pop()
            self.remember(said, answered, cut_off=True)

    def _newest(self, room: int) -> list[tuple[Message, Message, int]]:
        start = len(self._turns)
        while start and (room := room - self._turns[start - 1][2]) >= 0:
            start -= 1
        return self._turns[start:]
