"""Chooses the part of a history that a model reads, when the whole does not fit its context.

The rule, with a warning for each step that loses something:

1. Earlier exchanges are left out, oldest first. System items and the live turn are not.
2. The live turn's tool results are cut to equal shares of the room that is left.
3. System items beyond half of the room are left out, oldest first, and so is the start of the live turn.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from duplex_model.engine import Notice, ToolCall
from duplex_model.history import Item
from duplex_model.tools import NO_RESULT_YET, TEXT_CUT, cut_to_fit, longest_fit

CONTEXT_TRIMMED = Notice("context_trimmed", "The model's context is full, so it no longer reads the oldest words.")
SYSTEM_TRIMMED = Notice("context_trimmed", "The model's context is full, so it does not read the oldest system items.")

LATE_RESULT = "[The next call was made before the caller's latest words. Its result has just come.]"

_Cost = Callable[[Item], int]


def readable(items: Iterable[Item]) -> list[Item]:
    """The items that have something to read. A call is read with its result, where that result stands."""
    items, kept = list(items), []
    answered = {item.call for item in items if item.role == "tool" and item.call}
    results = set()
    turns = 0  # of the caller, so far
    made: dict[ToolCall | None, int] = {}  # how many there were at each call
    for item in items:
        if item.role == "tool":
            if made.pop(item.call, turns) < turns:
                kept.append(Item(f"late {item.id}", "assistant", LATE_RESULT))
            kept += [item] * ((item.call, item.text) not in results)  # some clients repeat a result
            results.add((item.call, item.text))
        elif item.call in answered:
            made[item.call] = turns
        elif item.call:
            kept.append(replace(item, role="tool", text=NO_RESULT_YET))
        elif item.text:
            kept.append(item)
            turns += item.role == "user"
    return kept


@dataclass
class Fit:
    items: list[Item]
    size: int
    left_out: list[Item]
    shortened: list[Item]  # copies, which are in `items`


class ContextWindow:
    """`fit` changes nothing, so a draft can be discarded. What `keep` has left out or cut stays so."""

    def __init__(self) -> None:
        self._left_out: set[str] = set()
        self._system_left_out: set[str] = set()  # these come back when there is room
        self._shortened: dict[str, str] = {}

    def fit(self, history: Iterable[Item], cost: _Cost, room: int) -> Fit:
        items, cost = self._remaining(history), cache(cost)
        system, earlier, live = _split(items)
        system_size = sum(map(cost, _newest(system, cost, room)))
        changed = _share_results(live, cost, room, system_size)
        live_room = room - min(system_size, room // 2)
        kept = _newest(live := [changed.get(item.id, item) for item in live], cost, live_room)
        if live and not kept and (end := _end_of(live[-1], cost, live_room)).text:
            changed[end.id], kept = end, [end]
        whole = len(kept) == len(live)
        kept += _newest(system, cost, room - sum(map(cost, kept)))
        recent = _newest(earlier, cost, room - sum(map(cost, kept))) if whole else []
        while recent and len(recent) < len(earlier) and recent[0].role != "user":  # an answer goes with its question
            del recent[0]
        chosen = {item.id: item for item in (*kept, *recent)}
        return Fit(
            [chosen[item.id] for item in items if item.id in chosen],
            sum(map(cost, chosen.values())),
            [item for item in items if item.id not in chosen],
            [item for item in changed.values() if item.id in chosen],
        )

    def keep(self, fit: Fit) -> list[Notice]:
        """Returns the warnings for what is newly missing."""
        system = {item.id for item in fit.left_out if item.role == "system"}
        others = {item.id for item in fit.left_out} - system
        due = {
            CONTEXT_TRIMMED: others or any(item.role != "tool" for item in fit.shortened),
            SYSTEM_TRIMMED: system - self._system_left_out,
            TEXT_CUT: any(item.role == "tool" for item in fit.shortened),
        }
        self._left_out |= others
        self._system_left_out = system
        self._shortened |= {item.id: item.text for item in fit.shortened}
        return [notice for notice, applies in due.items() if applies]

    def make_room(self, history: Iterable[Item], cost: _Cost, room: int) -> list[Notice]:
        """Above three quarters of the room, trims to half. Trims are kept rare, since each invalidates a KV cache."""
        items, cost = list(history), cache(cost)
        ids = {item.id for item in items}
        self._left_out &= ids | {item.id for item in readable(items)}
        self._shortened = {item_id: text for item_id, text in self._shortened.items() if item_id in ids}
        system, earlier, live = _split(self._remaining(items))
        free = room - sum(map(cost, _newest(system, cost, room)))
        if len(_newest([*earlier, *live], cost, free * 3 // 4)) == len(earlier) + len(live):
            return []
        live_size = sum(map(cost, _newest(live, cost, room)))
        return self.keep(self.fit(items, cost, min(room, room - free + max(free // 2, live_size))))

    def _remaining(self, history: Iterable[Item]) -> list[Item]:
        items = (item for item in readable(history) if item.id not in self._left_out)
        return [replace(item, text=self._shortened[item.id]) if item.id in self._shortened else item for item in items]


def _split(items: list[Item]) -> tuple[list[Item], list[Item], list[Item]]:
    """The system items, the earlier exchanges and the live turn: the caller's latest words and all that followed."""
    talk = [item for item in items if item.role != "system"]
    start = max((index for index, item in enumerate(talk) if item.role == "user"), default=max(0, len(talk) - 1))
    while start and talk[start - 1].role != "assistant":
        start -= 1
    return [item for item in items if item.role == "system"], talk[:start], talk[start:]


def _newest(items: Sequence[Item], cost: _Cost, room: int) -> list[Item]:
    start = len(items)
    while start and (room := room - cost(items[start - 1])) >= 0:
        start -= 1
    return list(items[start:])


def _share_results(live: list[Item], cost: _Cost, room: int, system_size: int) -> dict[str, Item]:
    """Returns the results that had to be cut. They leave a quarter of the room for a further question."""
    if len(_newest(live, cost, room - system_size)) == len(live):
        return {}
    results = sorted((item for item in live if item.role == "tool"), key=cost)
    words = sum(map(cost, _newest([item for item in live if item.role != "tool"], cost, room)))
    left, cut = max(room * 3 // 4 - system_size - words, room // 4), {}
    for index, result in enumerate(results):
        if cost(result) > (share := left // (len(results) - index)):
            result = cut[result.id] = _start_of(result, cost, share)
        left -= cost(result)
    return cut


def _start_of(item: Item, cost: _Cost, room: int) -> Item:
    return replace(item, text=cut_to_fit(item.text, lambda text: cost(replace(item, text=text)) <= room))


def _end_of(item: Item, cost: _Cost, room: int) -> Item:
    """A question usually comes last."""
    kept = longest_fit(len(item.text), lambda length: cost(replace(item, text=item.text[-length:])) <= room)
    return replace(item, text=item.text[len(item.text) - kept :])
