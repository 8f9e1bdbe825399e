"""What the chat model is told of a call: its opening, its tools and its recent messages."""

from collections.abc import Callable, Sequence

from duplex_model.cascade.chat import Message
from duplex_model.cascade.prompt import Prompt
from duplex_model.engine import Tool, ToolCall
from duplex_model.tools import NO_RESULT_YET, declaration_lines


class Memory:
    def __init__(
        self, prompt: Prompt, count: Callable[[Message], int], limit_tokens: int, tools: Sequence[Tool] = ()
    ) -> None:
        """`limit_tokens` leaves room for a reply."""
        self.prompt, self.tools, self._opening, self._count = prompt, tools, prompt.opening, count
        declared = count(Message("user", declaration_lines(tools))) if tools else 0
        self._opening_tokens = sum(map(count, prompt.opening)) + declared
        self.room_tokens = limit_tokens - self._opening_tokens
        self._recent: list[tuple[Message, int]] = []
        self._answer: Message | None = None  # the latest that was spoken

    @property
    def messages(self) -> list[Message]:
        return self._opening + [message for message, _ in self._recent]

    @property
    def tokens(self) -> int:
        return self._opening_tokens + sum(tokens for _, tokens in self._recent)

    def request(self, said: str, instructions: str = "") -> list[Message]:
        """The messages that ask for an answer to `said`. This changes nothing, so a reply can be thrown away."""
        message = Message("user", "\n\n".join(filter(None, (said, instructions))))
        while self._count(message) > self.room_tokens and message.text:  # a question usually comes last
            message = Message("user", message.text[len(message.text) // 8 + 1 :])
        if not message.text and self._recent and self._recent[-1][0].role != "assistant":
            return self.messages
        if not message.text:  # many templates need a user before an answer
            message = Message("user", "Go on." if self._recent else "Hello.")
        return [*self._opening, *(each for each, _ in self._newest(self.room_tokens - self._count(message))), message]

    def remember(self, said: str, answered: str, *, cut_off: bool = False, calls: Sequence[ToolCall] = ()) -> None:
        if self.prompt.refusal(said):
            self._answer = None
            return  # the model would go on to decline other questions
        answer = Message("assistant", answered, cut_off)
        self._answer = answer if answered or not calls else self._answer
        waiting = (Message("tool", NO_RESULT_YET, call=call) for call in calls)
        self._add(*[Message("user", said)] * bool(said), answer, *waiting)

    def note(self, message: Message) -> None:
        """A result comes last, however late it is, since that is where a model looks for it."""
        if message.call:
            self._recent = [each for each in self._recent if each[0].call != message.call]
        self._add(message)

    def amend(self, answered: str) -> None:
        """Replaces the latest answer."""
        for place, (message, _) in enumerate(self._recent):
            if message is self._answer:
                self._answer = Message("assistant", answered, cut_off=True)
                self._recent[place] = self._answer, self._count(self._answer)

    def take_over(self, earlier: "Memory") -> None:
        self._recent, self._answer = earlier._recent, earlier._answer
        self._add()

    def _add(self, *messages: Message) -> None:
        """Past three quarters of the room, this cuts to half: the model must then read all that is kept again."""
        self._recent += [(message, self._count(message)) for message in messages]
        if self.tokens - self._opening_tokens > self.room_tokens * 3 // 4:
            start = max((place for place, (each, _) in enumerate(self._recent) if each.role == "user"), default=0)
            last_turn = sum(tokens for _, tokens in self._recent[start:])
            self._recent = self._newest(max(self.room_tokens // 2, min(last_turn, self.room_tokens)))

    def _newest(self, room: int) -> list[tuple[Message, int]]:
        """An answer is dropped with its question."""
        start = len(self._recent)
        while start and (room := room - self._recent[start - 1][1]) >= 0:
            start -= 1
        while 0 < start < len(self._recent) and self._recent[start][0].role == "assistant":
            start += 1
        return self._recent[start:]
