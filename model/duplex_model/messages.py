"""The messages of a chat, for any engine. They are plain data."""

from dataclasses import dataclass
from typing import Literal

from duplex_model.engine import INPUT_RATE, Samples
from duplex_model.errors import BadInputError

_MOST_VIDEO_FRAMES = 64


@dataclass(frozen=True)
class Picture:
    """A JPEG or PNG file."""

    data: bytes
    max_slices: int | None = None  # None: as the chat's settings say


Part = str | Samples | Picture
"""Sound is at `INPUT_RATE`."""


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant"]
    content: str | list[Part] | tuple[Part, ...]

    def __post_init__(self) -> None:
        if self.role not in ("system", "user", "assistant"):
            raise BadInputError(f"A message's role is system, user or assistant, not {str(self.role)[:32]!r}.")
        if not isinstance(self.content, str | list | tuple):
            raise BadInputError("A message's content is a text or a list of parts.")

    @property
    def parts(self) -> list[Part]:
        return [self.content] if isinstance(self.content, str) else list(self.content)


def video_parts(frames: list[bytes], sound: Samples | None = None) -> list[Part]:
    """Each second's frame, and then its sound. A longer video keeps 64 frames, evenly spaced, and all its sound."""
    count = min(len(frames), _MOST_VIDEO_FRAMES)
    seconds = [index * len(frames) // count for index in range(count)]
    parts: list[Part] = []
    for second, following in zip(seconds, [*seconds[1:], None], strict=False):
        parts.append(Picture(frames[second], max_slices=1))
        if sound is not None and len(heard := sound[second * INPUT_RATE : following and following * INPUT_RATE]):
            parts.append(heard)
    return parts
