"""What the turn-taking policy asks of a model."""

from typing import Protocol

from pydantic import Field

from duplex_model.dialogue.reply import Reply
from duplex_model.engine import Frames, Instruct, Note, Notice, Respond, Samples, Usage
from duplex_model.settings import CallSettings

PLAYBACK_BUFFER_MS = 40  # speech leaves ahead of its time, so a player need hardly wait


class DialogueSettings(CallSettings):
    speculate: bool = True
    end_of_turn_ms: int = Field(default=600, ge=200, le=5000)


class Responder(Protocol):
    """Collects the caller's turn, drafts replies to it, and remembers those that were spoken."""

    @property
    def prompt_usage(self) -> Usage: ...

    @property
    def context_tokens(self) -> int: ...

    def resume(self) -> None:
        """The caller begins a turn, or goes on after a pause."""

    def add_sound(self, frame: Samples) -> None:
        """Only speech comes here, with a little of the silence around it."""

    def add_text(self, text: str) -> None:
        """Raises `BadInputError`."""

    def note(self, note: Note) -> Notice | None:
        """Never comes while a reply is spoken. It outlasts a turn that is forgotten. Raises `BadInputError`."""

    def instruct(self, instruct: Instruct) -> None:
        """Raises `BadInputError`."""

    async def see(self, frames: Frames) -> Notice | None: ...

    async def keep_up(self) -> None:
        """Waits while it is behind with the turn's sound."""

    def draft(self, asked: Respond | None) -> Reply:
        """A reply to the turn so far, which may be empty if one is `asked` for.

        Cancelling its `compose` leaves no trace.
        """

    def end_turn(self, answered_by: Reply | None) -> None:
        """Whatever is added next is a new turn. Without a reply, the old one is forgotten."""

    def remember(self, reply: Reply, heard: str, *, cut_off: bool) -> Usage:
        """The reply is over."""

    def amend(self, reply: Reply, heard: str) -> None:
        """Less of the latest reply was heard than was remembered."""

    async def rest(self) -> None:
        """Uses idle time, until it is cancelled."""

    async def close(self) -> None: ...
