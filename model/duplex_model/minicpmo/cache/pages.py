"""Paged KV caches.

A page holds one position of a cache, in all layers. Pages this small waste no memory, and make a window, a snapshot
or a shared voice prompt a plain list of page ids. Keys are written once, and never changed.

Page ids are virtual. Allocating never fails and touches no device memory. A page gets a *slot* on the device when a
batch is about to use it. If no slot is free, other lists are *parked* in host memory. A page's copy there stays right
after the page is fetched, so parking a list again copies only the pages that it has gained.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import takewhile
from operator import attrgetter

import numpy as np
import torch
from numpy.typing import NDArray

from duplex_model.minicpmo.cache.host import NOWHERE, SCRATCH_SLOT, HostPages, Ids

logger = logging.getLogger(__name__)

_ACTIVE_SECONDS = 0.5  # after its last use, for a list whose owner does not say when it rests
_COLD_SECONDS = 3
_QUEUED_MOVES = 6  # a fetch is usually two: one parks another list's newest pages
_NO_IDS: Ids = np.empty(0, np.int32)


def _joined(*parts: Ids) -> Ids:
    """np.concatenate would give up the GIL, which under load takes far longer to get back than the copy does."""
    return np.frombuffer(bytearray().join(parts), np.int32)  # type: ignore[arg-type]


class _Stack:
    def __init__(self, items: Ids) -> None:
        self._items = items.copy()
        self.size = len(items)

    def push(self, items: Ids) -> None:
        end = self.size + len(items)
        if end > len(self._items):
            self._items = np.resize(self._items, 2 * end)
        self._items[self.size : end] = items
        self.size = end

    def pop(self, count: int) -> Ids:
        self.size -= count
        return self._items[self.size : self.size + count].copy()


class PagePool:
    """`data` is [layers, slots, *page_shape]. One stage owns it, and has one batch in flight at a time.

    Moves run beside that batch. So no page is freed before `end_batch`, and each slot remembers the
    last move that touches it, for which the next batch to use it waits.
    """

    def __init__(
        self,
        capacity: int,
        layers: int,
        page_shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        *,
        pinned_pages: int = 0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.capacity, self.pinned_pages = capacity, pinned_pages
        self.page_bytes = layers * math.prod(page_shape) * dtype.itemsize
        self.data = torch.empty((layers, capacity + 1, *page_shape), dtype=dtype, device=device)
        self.data[:, SCRATCH_SLOT] = 0
        self.pages_parked = 0
        self.pages_moved = 0  # to or from the host, since the start
        self._clock, self._host = clock, HostPages(self.data, pinned_pages)
        self._free_slots = _Stack(np.arange(1, capacity + 1, dtype=np.int32))
        self._free_ids = _Stack(_NO_IDS)
        self._refcounts = self._slots = self._places = _NO_IDS  # by page; a place is that of its copy on the host
        self._lists: dict[Pages, None] = {}  # all that have pages
        self._resting: dict[Pages, None] = {}  # in the order in which they began to
        self._copied: dict[Pages, None] = {}  # those with a copy on the host, in the order of their last parking
        self._batch: Sequence[Pages] = ()
        self._dropped_in_batch: list[Ids] = []
        self._moves: dict[int, Future[None]] = {}  # by number; those that may not have ended
        self._move_count = 0
        self._last_move = np.zeros(capacity + 1, np.int64)  # by slot
        self._batch_move: Future[None] | None = None

    @property
    def pages_in_use(self) -> int:
        return len(self._refcounts) - self._free_ids.size

    @property
    def share_in_use(self) -> float:
        return self.pages_in_use / (self.capacity + self.pinned_pages)

    def new(self, count: int = 0) -> "Pages":
        return Pages(self, self._allocate(count))

    def place(self, batch: Sequence["Pages"]) -> list[Ids]:
        """Begins a batch, and returns the slots of each list's pages. They may name `capacity` different pages.

        The slots hold those pages once `wait` has returned.
        """
        self.end_batch()
        unplaced = [pages.unplaced for pages in batch]
        absent = self._absent(ids := _joined(*unplaced))
        if not self._make_room(len(absent), batch, spare_active=False):
            raise MemoryError(f"one batch needs more than the pool's {self.capacity} pages")
        self._bring(absent)
        now, found, stop = self._clock(), self._slots[ids], 0
        for pages, some in zip(batch, unplaced, strict=True):
            start, stop = stop, stop + len(some)
            pages.slots = _joined(pages.slots, found[start:stop])
            pages.use(now)
        self._batch, self._batch_move = batch, self._move_for(found)
        return [pages.slots for pages in batch]

    def wait(self) -> None:
        """Blocks until the batch's pages have arrived. Any thread may call it."""
        if move := self._batch_move:
            move.result()
        self.check()

    def check(self) -> None:
        if self._host.failure:
            raise RuntimeError(f"Pages were lost on their way to or from host memory: {self._host.failure}")

    def end_batch(self) -> None:
        self._batch, dropped, self._dropped_in_batch = (), self._dropped_in_batch, []
        if dropped:
            self._release(*np.unique(_joined(*dropped), return_counts=True))

    def is_parked(self, pages: "Pages") -> bool:
        return self.pages_parked > 0 and len(self._absent(pages.unplaced)) > 0

    def fetch(self, pages: "Pages") -> bool:
        """Says that a list will soon be used, and starts to bring it back.

        False if only active lists have the room, or if the link is busy. A list that took its room and then queued for
        the link would push out another, which would queue in its turn, so that a backlog never ended.
        """
        pages.use(self._clock())
        if self.pages_parked and len(absent := self._absent(pages.unplaced)):
            if sum(not move.done() for move in self._moves.values()) >= _QUEUED_MOVES:
                return False
            if not self._make_room(len(absent), [pages, *self._batch], spare_active=True):
                return False
            self._bring(absent)
        return True

    def arrival(self, pages: "Pages") -> Future[None] | None:
        """The move that is bringing a list back, if any."""
        if not (self._moves and len(pages.unplaced)):
            return None
        return self._move_for(self._slots[pages.unplaced].clip(min=SCRATCH_SLOT))

    def _absent(self, ids: Ids) -> Ids:
        absent: Ids = ids[self._slots[ids] == NOWHERE]
        return np.unique(absent) if (self._refcounts[absent] > 1).any() else absent

    def _bring(self, absent: Ids) -> None:
        self._slots[absent] = self._free_slots.pop(len(absent))
        if self.pages_parked and len(parked := absent[self._places[absent] != NOWHERE]):
            self.pages_parked -= len(parked)
            self._start(self._host.read, parked)

    def _make_room(self, count: int, kept: Sequence["Pages"], *, spare_active: bool) -> bool:
        if count > self._free_slots.size:
            staying = set(kept)
            for pages in self._victims(spare_active):
                if pages not in staying:
                    self._park(self._give_up(pages, staying), for_fetch=spare_active)
                if count <= self._free_slots.size:
                    break
        return count <= self._free_slots.size

    def _victims(self, spare_active: bool) -> Iterator["Pages"]:
        """Calls take turns, so the list used last is needed last. Parking the same ones spares the host's memory."""
        now = self._clock()

        def is_cold(pages: Pages) -> bool:
            return now - pages.used_at > _COLD_SECONDS

        yield from list(takewhile(is_cold, self._resting))
        yield from [pages for pages in reversed(self._resting) if pages in self._copied]
        unused = [pages for pages in self._lists if now - pages.used_at > _ACTIVE_SECONDS and not pages.is_busy]
        idle = sorted(self._resting | dict.fromkeys(filter(self._is_worth_parking, unused)), key=lambda p: -p.used_at)
        yield from [pages for pages in idle if pages in self._copied or is_cold(pages)]
        for pages in idle:
            if spare_active and self._host.lacks_room(len(pages)) and any(map(self._is_worth_parking, self._copied)):
                return  # its copy would push out that of a list which will soon rest
            yield pages
        if not spare_active:  # twice, since a list gives up its own pages before those that it shares
            yield from 2 * sorted(self._lists, key=attrgetter("is_busy", "used_at"))

    def _is_worth_parking(self, pages: "Pages") -> bool:
        return not pages.is_parked and len(pages.ids) >= self._host.block_pages

    def _give_up(self, pages: "Pages", kept: set["Pages"]) -> Ids:
        """The pages on the device that parking a list takes."""
        ids: Ids = pages.ids[self._slots[pages.ids] != NOWHERE]
        pages.slots, pages.is_parked = _NO_IDS, True
        self._resting.pop(pages, None)
        self._copied[pages] = self._copied.pop(pages, None)
        own: Ids = ids[self._refcounts[ids] == 1]
        if len(own) or not len(ids):
            return own
        for other in self._lists.keys() - kept:
            other.slots = _NO_IDS
        return ids[~np.isin(ids, np.concatenate([each.ids for each in kept]), kind="table")]

    def _park(self, ids: Ids, *, for_fetch: bool) -> None:
        places = self._places[ids]
        copied, new = ids[places != NOWHERE], ids[places == NOWHERE]
        freed = [self._vacate(copied)]  # first, or their copies could be dropped as spare
        if len(new):
            if not (self.pages_moved or self.pinned_pages):
                logger.warning("A cache pool is full, so some of its pages wait in host memory. Calls may be late.")
            if self._host.lacks_room(len(new)):
                self._drop_spare_copies(len(new))
            self._places[new] = self._host.allocate(len(new))
            self._start(self._host.write, new)
            freed.append(self._vacate(new))
        # The slots freed last are taken first. A fetch follows that move anyway, but a batch would have to wait for it.
        self._free_slots.push(_joined(*(freed if for_fetch else reversed(freed))))

    def _vacate(self, ids: Ids) -> Ids:
        slots: Ids = self._slots[ids]
        self._slots[ids] = NOWHERE
        self.pages_parked += len(ids)
        return slots

    def _drop_spare_copies(self, count: int) -> None:
        """Makes room on the host for `count` pages, from the lists on the device that were parked longest ago."""
        for pages in [each for each in self._copied if not each.is_parked]:
            ids = pages.ids[(self._places[pages.ids] != NOWHERE) & (self._slots[pages.ids] != NOWHERE)]
            self._host.free(self._places[ids])
            self._places[ids] = NOWHERE
            del self._copied[pages]
            if not self._host.lacks_room(count):
                break

    def _start(self, move: Callable[[Ids, Ids], Future[None]], ids: Ids) -> None:
        self._move_count += 1
        self._moves[self._move_count] = move(self._places[ids], self._slots[ids])
        self._last_move[self._slots[ids]] = self._move_count
        self.pages_moved += len(ids)

    def _move_for(self, slots: Ids) -> Future[None] | None:
        """Moves end in the order in which they started, so the last one stands for all."""
        self._moves = {number: move for number, move in self._moves.items() if not move.done()}
        return self._moves.get(int(self._last_move[slots].max(initial=0))) if self._moves else None

    def _allocate(self, count: int) -> Ids:
        if count > self._free_ids.size:
            known, more = len(self._refcounts), max(count, self.capacity)
            self._refcounts = np.concatenate([self._refcounts, np.ones(more, np.int32)])
            self._slots = np.concatenate([self._slots, np.full(more, NOWHERE, np.int32)])
            self._places = np.concatenate([self._places, np.full(more, NOWHERE, np.int32)])
            self._free_ids.push(np.arange(known, known + more, dtype=np.int32))
        return self._free_ids.pop(count)

    def _hold(self, ids: Ids) -> Ids:
        self._refcounts[ids] += 1
        return ids

    def _drop(self, ids: Ids) -> None:
        if len(ids):
            (self._dropped_in_batch.append if self._batch else self._release)(ids)

    def _release(self, ids: Ids, counts: NDArray[np.intp] | int = 1) -> None:
        at = ids.astype(np.intp)  # or each lookup would convert them
        left = self._refcounts[at] - counts
        self._refcounts[at] = np.maximum(left, 1)  # a free page's is ready for its next list
        at = at[left == 0]
        slots = self._slots[at]
        self._free_slots.push(slots[slots != NOWHERE])
        if self.pages_moved and (copied := self._places[at] != NOWHERE).any():
            self.pages_parked -= int((copied & (slots == NOWHERE)).sum())
            self._host.free(self._places[at[copied]])
            self._places[at] = NOWHERE
        self._slots[at] = NOWHERE
        self._free_ids.push(at.astype(np.int32))


class Pages:
    """An ordered list of distinct pages. Its owner must `clear` it; a page is freed when no list holds it."""

    def __init__(self, pool: PagePool, ids: Ids) -> None:
        self.pool = pool
        self._set(ids)
        # The pool's notes. `slots` are those of the first pages, so a step looks up only the pages that it adds.
        self.slots, self.used_at = _NO_IDS, -math.inf
        self.is_parked = self.is_busy = False

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def unplaced(self) -> Ids:
        return self.ids[len(self.slots) :]

    def use(self, now: float) -> None:
        self.used_at, self.is_parked = now, False
        self.pool._resting.pop(self, None)

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Keeps the list active while its request waits, however long that takes."""
        self.is_busy = True
        try:
            yield
        finally:
            self.is_busy, self.used_at = False, self.pool._clock()

    def rest(self) -> None:
        """Says that the list will not be used for a while, so it may be parked."""
        if self.pool._is_worth_parking(self):
            self.pool._resting[self] = None

    def grow(self, count: int) -> None:
        """Appends new pages, whose contents are undefined until a stage writes them."""
        self._set(_joined(self.ids, self.pool._allocate(count)))

    def fork(self, start: int = 0, stop: int | None = None) -> "Pages":
        """A second list of the same pages. Nothing is copied."""
        fork = Pages(self.pool, self.pool._hold(self.ids[start:stop]))
        fork.used_at = self.used_at
        return fork

    def splice(self, start: int, stop: int, replacement: "Pages | None" = None) -> None:
        """Drops positions [start, stop) and moves in the pages of `replacement`, which is left empty."""
        moved = _NO_IDS
        if replacement is not None:
            moved, replacement.slots = replacement.ids, _NO_IDS
            replacement._set(_NO_IDS)
        self.pool._drop(self.ids[start:stop])
        self._set(_joined(self.ids[:start], moved, self.ids[stop:]))
        self.slots = self.slots[:start]

    def truncate(self, length: int) -> None:
        self.splice(length, len(self))

    def clear(self) -> None:
        self.truncate(0)

    def _set(self, ids: Ids) -> None:
        self.ids = ids  # replaced and never written to, so forks may share the array
        if len(ids):
            self.pool._lists[self] = None
        else:
            for lists in (self.pool._lists, self.pool._resting, self.pool._copied):
                lists.pop(self, None)
