"""Writes what the caller and the engine say into the call's `History`, and collects the edits for the engine."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import replace

from duplex_model.engine import (
    INPUT_RATE,
    Audio,
    Calls,
    Edit,
    Heard,
    Note,
    Notice,
    ReplyChunk,
    Text,
    Transcript,
)
from duplex_model.history import History, Item, call_item, reply_item, turn_item
from duplex_server.events import Answer, Event, Request
from duplex_server.turn_taking.tracker import Utterance

_FORGETS = Notice("context_trimmed", "The call's history is full, and from now on forgets its oldest items.")
_FRAME_S = 0.04  # an engine counts the caller's audio in whole frames, so its position can be this far behind


class HistoryWriter:
    """A protocol whose clients edit the list does that itself, and gives each `Note` its item."""

    def __init__(self) -> None:
        self._edits: deque[Edit] = deque()  # that have yet to be sent
        self.history = History(self._edits.append)
        self._sending = asyncio.Lock()
        self._warned = False
        self._samples = self._latest_reply = 0
        self._completed_turn = ""

    def on_request(self, request: Request, *, from_backend: bool = False) -> Request:
        """Returns the request, with the id of any item that it has added."""
        history = self.history
        match request:
            case Audio(samples):
                self._samples += len(samples)
                history.now_s = self._samples / INPUT_RATE
            case Text(text, item=""):
                history.append(item := Item(history.new_id(), "user", text.strip()))
                return replace(request, item=item.id)
            case Note(role, text, call, item=""):
                history.append(item := Item(history.new_id(), role, text, call, from_backend=from_backend))
                return replace(request, item=item.id)
        return request

    def on_event(self, event: Event) -> None:
        history = self.history
        match event:
            case Answer(chunk=ReplyChunk() as chunk):
                if chunk.reply > self._latest_reply:
                    self._latest_reply = chunk.reply
                    self._insert(Item(reply_item(chunk.reply), "assistant"), chunk.heard_s)
                if chunk.text and (item := history.find(reply_item(chunk.reply))):
                    item.text += chunk.text
            case Heard(reply, text) if item := history.find(reply_item(reply)):
                item.text, item.cut_off = text, True
            case Calls(calls, heard_s):
                for call in calls:
                    self._insert(Item(call_item(call.id), "assistant", call=call), heard_s)
            case Transcript(text):
                item_id = turn_item(event)
                if item := history.turn if history.turn and history.turn.id == item_id else history.find(item_id):
                    item.add_words(text)
                elif text and not history.was_issued(item_id):  # otherwise the client has deleted it
                    began_s = event.began_s or event.heard_s or math.inf
                    item = Item(item_id, "user", text, at_s=min(began_s, history.now_s))
                    history.insert(item, history.last_before_turn(began_s))
            case Notice(item=refused) if refused:
                history.remove(refused)

    def add_last_words(self, words: str, began_s: float) -> None:
        """Speech that was still without a transcript when the call ended."""
        history = self.history
        if words and (turn := history.turn) and history.find(turn.id):
            turn.add_words(words)
        elif words:
            history.insert(Item("last-words", "user", words, at_s=began_s), history.last_before_turn(began_s))

    async def send_edits(self, send: Callable[[Edit], Awaitable[None]], warn: Callable[[Notice], None]) -> None:
        """Returns once all have been sent, also by another task, so that the engine has them before any later input."""
        while self._edits:
            async with self._sending:
                if self._edits:
                    await send(self._edits[0])
                    self._edits.popleft()
        if self.history.has_forgotten and not self._warned:
            self._warned = True
            warn(_FORGETS)

    def item_of(self, utterance: Utterance) -> str:
        """The id for this audio's transcript. A turn that the protocol has named is completed only once."""
        turn = self.history.turn
        if not turn or turn.id == self._completed_turn:
            return ""
        self._completed_turn = turn.id if utterance.last else ""
        return turn.id

    def _insert(self, item: Item, heard_s: float) -> None:
        """Puts the item before any that came later in the caller's audio, however late the engine reports it."""
        if heard_s:
            item.at_s = heard_s
            self.history.insert(item, self.history.last_before(heard_s + _FRAME_S))
        else:
            self.history.append(item)
