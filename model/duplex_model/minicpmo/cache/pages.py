"""Paged KV caches.

A page holds one position of a cache, in all layers. Pages this small waste no memory, and make a window, a snapshot
or a shared voice prompt a plain list of page ids. Keys are written once, and never moved or changed.

Page ids are virtual. Allocating never fails and touches no device memory. A page gets a *slot* on the device when a
batch is about to use it. If no slot is free, pages outside that batch are offloaded to host memory.
"""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

logger = logging.getLogger(__name__)

Ids = NDArray[np.int32]

SCRATCH_SLOT = 0
"""Belongs to no page. The padding rows of a batch write here, so it may hold anything, even NaN."""

_UNPLACED = -1
_COLD_SECONDS = 3
_TRANSFER_BYTES = 32 << 20
_NO_IDS: Ids = np.empty(0, np.int32)


class _Stack:
    def __init__(self, items: Ids) -> None:
        self._items = items[::-1].copy()
        self.size = len(items)

    def push(self, items: Ids) -> None:
        end = self.size + len(items)
        if end > len(self._items):
            self._items = np.resize(self._items, 2 * end)
        self._items[self.size : end] = items[::-1]
        self.size = end

    def pop(self, count: int) -> Ids:
        self.size -= count
        return self._items[self.size : self.size + count][::-1].copy()


@dataclass
class _Offloaded:
    contents: Tensor | None = None  # once its move has run


class PagePool:
    """`data` is [layers, slots, *page_shape]. One stage owns it and calls `place` only between its batches."""

    def __init__(
        self,
        capacity: int,
        layers: int,
        page_shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.capacity = capacity
        self.page_bytes = layers * math.prod(page_shape) * dtype.itemsize
        self.data = torch.empty((layers, capacity + 1, *page_shape), dtype=dtype, device=device)
        self.data[:, SCRATCH_SLOT] = 0
        self.pages_moved = 0  # to or from the host, since the start
        self._clock = clock
        self._free_slots = _Stack(np.arange(1, capacity + 1, dtype=np.int32))
        self._free_ids = _Stack(_NO_IDS)
        self._refcounts = _NO_IDS  # by page: its reference count
        self._slots = _NO_IDS  # by page
        self._used_at = np.empty(0)  # by page
        self._offloaded: dict[int, _Offloaded] = {}
        self._moves: list[Callable[[], None]] = []

    @property
    def pages_in_use(self) -> int:
        return len(self._refcounts) - self._free_ids.size

    @property
    def pages_offloaded(self) -> int:
        return len(self._offloaded)

    def new(self, count: int = 0) -> "Pages":
        return Pages(self, self._allocate(count))

    def place(self, batch: Sequence["Pages"]) -> list[Ids]:
        """The slots of each list's pages. Together they may name at most `capacity` different pages.

        The slots hold those pages once `take_moves` has been carried out.
        """
        ids = np.concatenate([pages.ids for pages in batch], dtype=np.intp)
        slots = self._slots[ids]
        self._used_at[ids] = self._clock()
        absent = np.flatnonzero(slots == _UNPLACED)
        wanted = np.unique(ids[absent])
        if len(wanted) > self._free_slots.size:
            self._offload(len(wanted) - self._free_slots.size, keep=ids)
        self._slots[wanted] = self._free_slots.pop(len(wanted))
        if self._offloaded and (back := [page for page in wanted.tolist() if page in self._offloaded]):
            self._move(self._copy_in, [self._offloaded.pop(page) for page in back], self._slots[back])
        slots[absent] = self._slots[ids[absent]]
        return [slots[start:end] for start, end in pairwise(accumulate(map(len, batch), initial=0))]

    def take_moves(self) -> list[Callable[[], None]]:
        """The copies between device and host that `place` has called for. Run them in order, before the batch."""
        moves, self._moves = self._moves, []
        return moves

    def _offload(self, count: int, keep: NDArray[np.intp]) -> None:
        movable = self._slots != _UNPLACED
        movable[keep] = False
        pages = np.flatnonzero(movable)
        if len(pages) < count:
            raise MemoryError(f"one batch needs more than the pool's {self.capacity} pages")
        # Cold pages go first. Live calls take turns, so of their pages the one used longest ago is needed next;
        # always giving up the highest ids instead leaves all the others in place.
        cold = self._used_at[pages] < self._clock() - _COLD_SECONDS
        victims = np.concatenate([pages[~cold], pages[cold]])[-count:]
        offloaded = [_Offloaded() for _ in victims]
        self._offloaded.update(zip(victims.tolist(), offloaded, strict=True))
        self._move(self._copy_out, offloaded, self._slots[victims])
        self._free_slots.push(self._slots[victims])
        self._slots[victims] = _UNPLACED

    def _move(self, copy: Callable[[list[_Offloaded], Tensor], None], offloaded: list[_Offloaded], slots: Ids) -> None:
        if not self.pages_moved:
            logger.warning("A cache pool is full, so some of its pages wait in host memory. Calls may be late.")
        self.pages_moved += len(offloaded)
        step = max(1, _TRANSFER_BYTES // self.page_bytes)  # little enough to gather on a device that is full
        for start in range(0, len(offloaded), step):
            self._moves.append(
                partial(copy, offloaded[start : start + step], torch.from_numpy(slots[start : start + step]))
            )

    def _copy_out(self, offloaded: list[_Offloaded], slots: Tensor) -> None:
        contents = self.data[:, slots].transpose(0, 1).contiguous().cpu()
        for page, content in zip(offloaded, contents, strict=True):
            page.contents = content.clone()  # so that one page does not keep its neighbours' memory alive

    def _copy_in(self, offloaded: list[_Offloaded], slots: Tensor) -> None:
        contents = torch.stack([cast(Tensor, page.contents) for page in offloaded])
        self.data[:, slots] = contents.to(self.data.device).transpose(0, 1)

    def _allocate(self, count: int) -> Ids:
        if count > self._free_ids.size:
            known, more = len(self._refcounts), max(count, self.capacity)
            self._refcounts = np.concatenate([self._refcounts, np.zeros(more, np.int32)])
            self._slots = np.concatenate([self._slots, np.full(more, _UNPLACED, np.int32)])
            self._used_at = np.concatenate([self._used_at, np.zeros(more)])
            self._free_ids.push(np.arange(known, known + more, dtype=np.int32))
        ids = self._free_ids.pop(count)
        self._refcounts[ids] = 1
        return ids

    def _hold(self, ids: Ids) -> Ids:
        self._refcounts[ids] += 1
        return ids

    def _drop(self, ids: Ids) -> None:
        if not len(ids):
            return
        self._refcounts[ids] -= 1
        unused = ids[self._refcounts[ids] == 0]
        slots = self._slots[unused]
        self._free_slots.push(slots[slots != _UNPLACED])
        self._slots[unused] = _UNPLACED
        self._free_ids.push(unused)
        if self._offloaded:
            for page in unused.tolist():
                self._offloaded.pop(page, None)


class Pages:
    """An ordered list of distinct pages. Its owner must `clear` it; a page is freed when no list holds it."""

    def __init__(self, pool: PagePool, ids: Ids) -> None:
        self.pool = pool
        self.ids = ids  # replaced and never written to, so forks may share the array

    def __len__(self) -> int:
        return len(self.ids)

    def grow(self, count: int) -> None:
        """Appends new pages, whose contents are undefined until a stage writes them."""
        self.ids = np.concatenate([self.ids, self.pool._allocate(count)])

    def fork(self, start: int = 0, stop: int | None = None) -> "Pages":
        """A second list of the same pages. Nothing is copied."""
        return Pages(self.pool, self.pool._hold(self.ids[start:stop]))

    def splice(self, start: int, stop: int, replacement: "Pages | None" = None) -> None:
        """Drops positions [start, stop) and moves in the pages of `replacement`, which is left empty."""
        moved = _NO_IDS
        if replacement is not None:
            moved, replacement.ids = replacement.ids, _NO_IDS
        self.pool._drop(self.ids[start:stop])
        self.ids = np.concatenate([self.ids[:start], moved, self.ids[stop:]])

    def truncate(self, length: int) -> None:
        self.splice(length, len(self))

    def clear(self) -> None:
        self.truncate(0)
