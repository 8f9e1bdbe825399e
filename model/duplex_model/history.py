"""A call's conversation as one ordered list of items.

The session owns the list. The client's items, the tool pass and the recording are views of it. An engine that can edit
its context keeps a copy, to which it applies the same edits by item id.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from duplex_model.engine import Edit, Notice, Place, Remove, StartOfTurn, ToolCall, Transcript

MOST_ITEMS = 512
MOST_CHARACTERS = 2**20

HISTORY_FIXED = Notice(
    "history_fixed",
    "This engine's context only grows at its end, so the model does not see this edit.",
)
_ISSUED = "item-"


@dataclass(eq=False)
class Item:
    """With `call`, an assistant's item is that tool call, and a tool's item is its result."""

    id: str
    role: Literal["system", "user", "assistant", "tool"] = "user"
    text: str = ""  # of a reply that was cut off, only what the caller heard
    call: ToolCall | None = None
    cut_off: bool = False
    at_s: float = 0  # a position in the caller's audio
    from_backend: bool = False  # a sideband or an agent has added it, so the caller may not change it

    @property
    def characters(self) -> int:
        return len(self.text) + (len(self.call.arguments) if self.call else 0)

    def add_words(self, words: str) -> None:
        self.text = " ".join(filter(None, (self.text, words)))


def reply_item(reply: int) -> str:
    return f"reply-{reply}"


def call_item(call_id: str) -> str:
    return f"call-{call_id}"


def turn_item(transcript: Transcript) -> str:
    return transcript.item or f"turn-{transcript.turn}"


class History:
    """Beyond its limits it forgets its oldest items. System items go last, unless they take up half of a limit."""

    def __init__(self, on_edit: Callable[[Edit], object] = lambda _: None, scale: int = 1) -> None:
        """A copy has a larger `scale` of the limits, so that only the original decides what is forgotten."""
        self._on_edit, self._most_items, self._most_characters = on_edit, scale * MOST_ITEMS, scale * MOST_CHARACTERS
        self._items: list[Item] = []
        self._issued = 0
        self.now_s = 0.0  # how much audio the caller has sent
        self.turn: Item | None = None  # the spoken turn that `start_turn` has named, until it ends
        self.has_forgotten = False

    def __iter__(self) -> Iterator[Item]:
        return iter(self._items)

    def __reversed__(self) -> Iterator[Item]:
        return reversed(self._items)

    def find(self, item_id: str | None) -> Item | None:
        return next((item for item in reversed(self._items) if item.id == item_id), None)

    def before(self, item: Item) -> Item | None:
        return self._items[index - 1] if (index := self._items.index(item)) else None

    def last_before(self, at_s: float) -> Item | None:
        """The item after which to put something that happened at this position in the caller's audio."""
        return next((item for item in reversed(self._items) if item.at_s < at_s), None)

    def last_before_turn(self, began_s: float) -> Item | None:
        """The same for a spoken turn. It follows results and system items that came meanwhile, to be read last."""
        after = self.last_before(began_s)
        later = self._items[self._items.index(after) + 1 if after else 0 :]
        return [after, *takewhile(lambda item: item.role in ("tool", "system"), later)][-1]

    def new_id(self) -> str:
        self._issued += 1
        return f"{_ISSUED}{self._issued}"

    def was_issued(self, item_id: str) -> bool:
        return item_id.startswith(_ISSUED)

    def start_turn(self, item: Item) -> None:
        """The caller's next words belong to `item`, which need not be in the list yet."""
        self.turn = item
        self._on_edit(StartOfTurn(item.id))

    def append(self, item: Item) -> None:
        item.at_s = self.now_s
        self.insert(item, self._items[-1] if self._items else None)

    def insert(self, item: Item, after: Item | None) -> None:
        """Moves an item that is in the list already. With `after` None it goes first."""
        if item in self._items:
            self._items.remove(item)
        self._items.insert(self._items.index(after) + 1 if after else 0, item)
        self._on_edit(Place(item.id, after.id if after else None))
        while self._fills(self._items, 1):
            keeps_system = not self._fills([each for each in self._items if each.role == "system"], 0.5)
            others = (each for each in self._items if each is not item)
            if not (oldest := next((each for each in others if not (keeps_system and each.role == "system")), None)):
                break
            self._items.remove(oldest)
            self.has_forgotten = True
            self._on_edit(Remove(oldest.id, forgotten=True))

    def remove(self, item_id: str) -> None:
        if item := self.find(item_id):
            self._items.remove(item)
            self._on_edit(Remove(item_id))
        if self.turn and self.turn.id == item_id:
            self.turn = None

    def apply(self, edit: Place | Remove) -> None:
        """For a copy. An item that it does not know yet is added without words."""
        if isinstance(edit, Remove):
            self.remove(edit.item)
        else:
            self.insert(self.find(edit.item) or Item(edit.item, at_s=self.now_s), self.find(edit.after))

    def _fills(self, items: list[Item], share: float) -> bool:
        characters = sum(item.characters for item in items)
        return len(items) > share * self._most_items or characters > share * self._most_characters
