"""The conversation so far, in the form that the next call starts from."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from duplex_bench.client.events import Audio, Event, Text, Transcript, Truncated, TurnEnd
from duplex_model.engine import OUTPUT_RATE
from duplex_server import limits

_SLACK_MS = 300  # a player's latest report can be this old


@dataclass(eq=False)
class _Message:
    role: str
    content: str
    key: object = None  # a transcript's or a reply's id, or the number of a typed text


@dataclass
class _Reply:
    """The latest reply, which the caller may not have heard to its end."""

    number: int | None
    message: _Message | None = None
    audio_ms: float = 0
    pieces: list[tuple[int, float]] = field(default_factory=list)  # where each begins, in the text and in the audio
    played_ms: float | None = None
    ended: bool = False

    def heard(self, text: str) -> str:
        """The pieces whose audio has been played to its end."""
        played_ms = (self.audio_ms if self.played_ms is None else self.played_ms) + _SLACK_MS
        if not self.audio_ms or (self.ended and played_ms >= self.audio_ms):
            return text
        return text[: max((at for at, ms in self.pieces if ms <= played_ms), default=0)]


class CallHistory:
    """Beyond the server's limits it forgets its oldest messages, and system messages last."""

    def __init__(self, earlier: Iterable[Mapping[str, str]]) -> None:
        self._messages = [_Message(each.get("role", ""), each.get("content", "")) for each in earlier]
        self._texts = 0
        self._reply = _Reply(None, ended=True)

    @property
    def in_reply(self) -> bool:
        return not self._reply.ended

    def messages(self) -> list[dict[str, str]]:
        reply = self._reply
        said = (
            (each.role, reply.heard(each.content) if each is reply.message else each.content) for each in self._messages
        )
        return [{"role": role, "content": content.strip()} for role, content in said if content.strip()]

    def add_text(self, text: str) -> None:
        self._texts += 1
        if len(text) <= limits.TEXT_CHARACTERS:  # the server refuses a longer one, and counts it
            self._add(_Message("user", text, self._texts))

    def on_played(self, reply: int | None, played_ms: float) -> None:
        if reply in (None, self._reply.number):
            self._reply.played_ms = played_ms

    def on_event(self, event: Event) -> None:
        match event:
            case Audio():
                self._current(event.reply).audio_ms += 1000 * event.sample_count / OUTPUT_RATE
            case Text():
                reply = self._current(event.reply)
                if not reply.message:
                    reply.message = self._add(_Message("assistant", "", event.response_id), event.before)
                reply.pieces.append((len(reply.message.content), reply.audio_ms))
                reply.message.content += event.text
                self._trim()
            case TurnEnd():
                self._reply.ended = True
            case Truncated() if message := self._find(event.response_id):
                message.content = event.text
                if message is self._reply.message:
                    self._reply.audio_ms = 0  # the server has said what was heard
            case Transcript() if message := self._find(event.item_id):
                message.content = event.text
            case Transcript():
                self._add(_Message("user", event.text, event.item_id), event.before)

    def _current(self, number: int | None) -> _Reply:
        if self._reply.ended:
            self._reply = _Reply(number)
        return self._reply

    def _find(self, key: object) -> _Message | None:
        return next((each for each in reversed(self._messages) if key and each.key == key), None)

    def _add(self, message: _Message, before: Iterable[object] = ()) -> _Message:
        later = (self._messages.index(each) for each in map(self._find, before) if each)
        self._messages.insert(min(later, default=len(self._messages)), message)
        self._trim()
        return message

    def _trim(self) -> None:
        messages = self._messages
        while (
            len(messages) > limits.HISTORY_ITEMS
            or sum(len(each.content) for each in messages) > limits.HISTORY_CHARACTERS
        ):
            messages.remove(next((each for each in messages[:-1] if each.role != "system"), messages[0]))
