"""The interface between the turn-taking policy and a model."""

import asyncio
from typing import Protocol, TypeVar

from duplex_model.dialogue.reply import Reply
from duplex_model.engine import (
    Frames,
    Instruct,
    Note,
    Notice,
    Place,
    Recognised,
    Remove,
    Respond,
    Samples,
    Text,
    ToolCall,
    Usage,
)
from duplex_model.history import Item
from duplex_model.settings import CallSettings

NO_SPEECH = "[no speech]"  # stands in for the caller's turn, where a model needs one and there was none
PLAYBACK_BUFFER_MS = 40  # speech is sent ahead of real time, so a player hardly needs to buffer

Written = TypeVar("Written", Text, Note)


class DialogueSettings(CallSettings):
    speculate: bool = True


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

    def speech_fades(self, fades: bool) -> None:
        """True at the first silent frame, which may begin a pause. False if speech follows before it is one."""

    async def open_words(self) -> Recognised:
        """Those of the audio since the latest `close_turn`, if the model recognises any. Only in a pause."""

    def close_turn(self, item: str, began_s: float) -> "asyncio.Future[str] | None":
        """The audio so far is a turn for good, with this item id. Returns its words, if the model recognises them."""

    def discard_audio(self) -> None:
        """Forgets the audio since the latest `close_turn`."""

    async def checked(self, written: Written) -> tuple[Written, Notice | None]:
        """What `add_text` or `add_note` takes, with a warning if it was cut. Raises `BadInputError`."""

    def add_text(self, text: Text, now_s: float) -> None:
        """Raises `BadInputError`."""

    def add_note(self, note: Note, now_s: float) -> None:
        """Raises `BadInputError`."""

    def edit(self, edit: Place | Remove, now_s: float) -> None: ...

    async def instruct(self, instruct: Instruct) -> None:
        """Raises `BadInputError`."""

    async def add_images(self, frames: Frames) -> Notice | None: ...

    async def wait_for_backlog(self) -> None:
        """Waits while too much of the turn's audio is unprocessed."""

    def draft(self, asked: Respond | None, turn: Item) -> Reply:
        """A reply to all so far, where `turn` will be the item of any open turn. Cancelling it changes no state."""

    @property
    def draft_is_stale(self) -> bool:
        """Whether the latest draft has read items that have since been moved or removed."""

    def end_turn(self, answered_by: Reply | None) -> None:
        """Nothing so far is waiting for an answer any more. It all stays in the context."""

    def start_reply(self, number: int, now_s: float) -> None:
        """The reply's first chunk is being sent."""

    def add_calls(self, calls: tuple[ToolCall, ...], now_s: float) -> None: ...

    def commit_reply(self, reply: Reply, heard: str, *, cut_off: bool) -> Usage:
        """Gives the finished or interrupted reply its words in the context."""

    def truncate_reply(self, number: int, heard: str) -> None:
        """Shortens a reply in the context to what the caller heard."""

    async def run_idle(self) -> None:
        """Prepares for the next reply, until it is cancelled."""

    async def close(self) -> None: ...
