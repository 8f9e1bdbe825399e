"""The messages of a chat and the pieces of its answer, for any engine. They are plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from duplex_model.engine import INPUT_RATE, Calls, Notice, Samples, Tool, ToolCall, Usage
from duplex_model.errors import BadInputError

_MOST_VIDEO_FRAMES = 64


@dataclass(frozen=True)
class Picture:
    """A JPEG or PNG file."""

    data: bytes
    max_slices: int | None = None  # None: as the chat's settings say


Part = str | Samples | Picture
"""Audio is at `INPUT_RATE`."""

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True)
class Message:
    role: Role
    content: str | list[Part] | tuple[Part, ...]
    call: ToolCall | None = None  # with the role `tool`: what the assistant called, and `content` is the result

    def __post_init__(self) -> None:
        if self.role not in ("system", "user", "assistant", "tool"):
            raise BadInputError(f"A message's role is system, user, assistant or tool, not {str(self.role)[:32]!r}.")
        if (self.role == "tool") != (self.call is not None):
            raise BadInputError("A tool's message needs the call that it answers, and no other message has one.")
        if not isinstance(self.content, str | list | tuple):
            raise BadInputError("A message's content is a text or a list of parts.")

    @property
    def parts(self) -> list[Part]:
        return [self.content] if isinstance(self.content, str) else list(self.content)


Preset = Literal["assistant", "roleplay", "read_aloud"]


@dataclass(frozen=True)
class ChatRequest:
    messages: tuple[Message, ...]
    settings: Mapping[str, object] = field(default_factory=dict)  # the engine checks them
    streamed: bool = True  # otherwise an engine may speak the answer only once it is whole
    voice: Samples | None = None  # to answer in
    preset: Preset = "assistant"  # how the prompt introduces that voice
    tools: tuple[Tool, ...] = ()
    must_call: bool = False
    has_slot: bool = True  # a tool pass has none, since it runs beside its call
    read_aloud: str = ""  # in place of answering `messages`, speak exactly this text


@dataclass(frozen=True)
class Piece:
    """A piece of a chat's answer. Its text is slightly ahead of its audio."""

    text: str
    audio: Samples | None  # 24 kHz
    thought: str = ""  # reasoning, which is not spoken


@dataclass(frozen=True)
class Finished:
    """A chat's last output."""

    usage: Usage
    whole: bool  # the answer ended by itself, not at the token limit


ChatOutput = Piece | Calls | Notice | Finished


def video_parts(frames: list[bytes], sound: Samples | None = None) -> list[Part]:
    """Each second's frame, and then its audio. A longer video keeps 64 frames, evenly spaced, and all its audio."""
    count = min(len(frames), _MOST_VIDEO_FRAMES)
    seconds = [index * len(frames) // count for index in range(count)]
    parts: list[Part] = []
    for second, following in zip(seconds, [*seconds[1:], None], strict=False):
        parts.append(Picture(frames[second], max_slices=1))
        if sound is not None and len(audio := sound[second * INPUT_RATE : following and following * INPUT_RATE]):
            parts.append(audio)
    return parts
