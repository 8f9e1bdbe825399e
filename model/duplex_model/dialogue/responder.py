"""The interface between the turn-taking policy and a model."""

from typing import Protocol

from pydantic import Field

from duplex_model.dialogue.reply import Reply
from duplex_model.engine import Frames, Instruct, Note, Notice, Respond, Samples, Usage
from duplex_model.settings import CallSettings

PLAYBACK_BUFFER_MS = 40  # speech is sent ahead of real time, so a player hardly needs to buffer


class DialogueSettings(CallSettings):
    speculate: bool = True
    end_of_turn_ms: int = Field(default=600, ge=200, le=5000)


class Responder(Protocol):
    """Collects the caller's turn, drafts replies to it, and commits those that were spoken to the context."""

    @property
    def prompt_usage(self) -> Usage: ...

    @property
    def context_tokens(self) -> int: ...

    def speech_started(self) -> None:
        """The caller begins a turn, or continues after a pause."""

    def add_audio(self, frame: Samples) -> None:
        """Receives only speech, with a short margin of silence around it."""

    def add_text(self, text: str) -> None:
        """Raises `BadInputError`."""

    def add_note(self, note: Note) -> Notice | None:
        """Never called during a reply. The note survives a discarded turn. Raises `BadInputError`."""

    def instruct(self, instruct: Instruct) -> None:
        """Raises `BadInputError`."""

    async def add_images(self, frames: Frames) -> Notice | None: ...

    async def wait_for_backlog(self) -> None:
        """Waits while too much of the turn's audio is unprocessed."""

    def draft(self, asked: Respond | None) -> Reply:
        """A reply to the turn so far, which may be empty after a `Respond`. Cancelling it changes no state."""

    def end_turn(self, answered_by: Reply | None) -> None:
        """Later input starts a new turn. Without a reply, the old turn is discarded."""

    def commit_reply(self, reply: Reply, heard: str, *, cut_off: bool) -> Usage:
        """Adds the finished or interrupted reply to the context."""

    def truncate_reply(self, reply: Reply, heard: str) -> None:
        """Shortens the latest reply in the context to what the caller heard."""

    async def run_idle(self) -> None:
        """Prepares for the next reply, until it is cancelled."""

    async def close(self) -> None: ...
