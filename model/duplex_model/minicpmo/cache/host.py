"""Copies of a pool's pages in host memory, and the moves that make and fetch them.

One kernel carries a whole move to or from pinned memory, beside the stages' kernels. Transfers by the copy engines
would take Python for every block, and the stages' own small transfers would wait behind them.
"""

import logging
import math
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from duplex_model.errors import StartupError

logger = logging.getLogger(__name__)

Ids = NDArray[np.int32]

SCRATCH_SLOT = 0
"""Belongs to no page. The padding rows of a batch write here, so it may hold anything, even NaN."""

NOWHERE = -1
_BLOCK_BYTES = 32 << 20  # torch rounds pinned memory up to a power of two
_LEAST_BLOCKS = 16  # that a pool's pages would fill
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


class _Mover(NamedTuple):
    """One thread starts all moves, in order. Another waits for them, so that the link is not idle between two."""

    starter: ThreadPoolExecutor
    waiter: ThreadPoolExecutor
    stream: torch.cuda.Stream | None


@cache
def _mover(device: torch.device) -> _Mover:
    stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
    return _Mover(ThreadPoolExecutor(1, "page-moves"), ThreadPoolExecutor(1, "page-waits"), stream)


class HostPages:
    """A *place* is a page's position among the blocks. `pinned_pages` of them are set aside at once.

    Any further block is in ordinary memory, which is slower and is given back when it empties.
    """

    def __init__(self, data: Tensor, pinned_pages: int) -> None:
        """`data` is the pool's, [layers, slots, *page_shape]."""
        flat = data.flatten(2).view(torch.uint8)
        self._data = flat.view(_WORDS[math.gcd(flat.shape[2], 8)])
        self._page_bytes = self._data[:, 0].nbytes
        self.block_pages = max(1, min(_BLOCK_BYTES // self._page_bytes, data.shape[1] // _LEAST_BLOCKS))
        self._blocks: dict[int, Tensor] = {}
        try:
            for number in range(-(-pinned_pages // self.block_pages)):
                self._blocks[number] = self._new_block(pinned=data.is_cuda)
        except RuntimeError:  # WSL, for one, limits pinned memory
            logger.warning(
                "Only %.1f GiB of host memory could be pinned, so calls may be late when all slots are taken. "
                "Pass that as --host-memory.",
                sum(block.nbytes for block in self._blocks.values()) / 2**30,
            )
        self._pinned = len(self._blocks)
        self._addresses = np.array([block.data_ptr() for block in self._blocks.values() if data.is_cuda], np.int64)
        self._is_free = np.ones((self._pinned, self.block_pages), np.bool_)
        self._room = self._is_free.sum(1)  # by block
        self.failure: BaseException | None = None
        if len(self._addresses):  # compiles the kernels
            for move in (self.write, self.read):
                move(np.zeros(1, np.int32), np.full(1, SCRATCH_SLOT, np.int32)).result()
        if self.failure:
            raise StartupError(f"The GPU could not use pinned host memory: {self.failure}.", "Pass --host-memory 0.")

    def lacks_room(self, pages: int) -> bool:
        """Whether there are pinned blocks, and too few free places in them for that many pages."""
        return self._pinned > 0 and pages > int(self._room[: self._pinned].sum())

    def allocate(self, count: int) -> Ids:
        """The lowest free places, so the pinned ones go first."""
        if (lacking := count - int(self._room.sum())) > 0:
            more = np.ones((-(-lacking // self.block_pages), self.block_pages), np.bool_)
            self._is_free, self._room = np.concatenate([self._is_free, more]), np.append(self._room, more.sum(1))
        blocks = np.flatnonzero(self._room[: np.searchsorted(self._room.cumsum(), count) + 1])
        rows, indices = (each[:count] for each in np.nonzero(self._is_free[blocks]))
        self._is_free[blocks[rows], indices] = False
        self._room[blocks] -= np.bincount(rows)
        for block in set(blocks.tolist()).difference(self._blocks):
            self._blocks[block] = self._new_block(pinned=False)
        places: Ids = (blocks[rows] * self.block_pages + indices).astype(np.int32)
        return places

    def free(self, places: Ids) -> None:
        self._is_free.flat[places] = True
        self._room += np.bincount(places // self.block_pages, minlength=len(self._room))
        for block in np.flatnonzero(self._room[self._pinned :] == self.block_pages).tolist():
            self._blocks.pop(self._pinned + block, None)

    def write(self, places: Ids, slots: Ids) -> Future[None]:
        """Starts to copy `slots` to `places`."""
        return self._move(places, slots, to_host=True)

    def read(self, places: Ids, slots: Ids) -> Future[None]:
        """Starts to copy `places` to `slots`."""
        return self._move(places, slots, to_host=False)

    def _move(self, places: Ids, slots: Ids, *, to_host: bool) -> Future[None]:
        mover, pinned_places = _mover(self._data.device), len(self._addresses) * self.block_pages
        ordinary = np.unique(places[places >= pinned_places] // self.block_pages).tolist()
        blocks = {number: self._blocks[number] for number in ordinary}  # which may be freed before the move

        def start() -> torch.cuda.Event | None:
            numbers, indices = np.divmod(places.astype(np.int64), self.block_pages)
            with torch.cuda.stream(mover.stream):
                if (pinned := places < pinned_places).any():
                    addresses = self._addresses[numbers[pinned]] + indices[pinned] * self._page_bytes
                    self._copy_pinned(np.stack([addresses, slots[pinned]], axis=1), to_host=to_host)
                for number, block in blocks.items():
                    self._copy(block, indices[numbers == number], slots[numbers == number], to_host=to_host)
            return None if mover.stream is None else mover.stream.record_event(torch.cuda.Event(blocking=True))

        def wait() -> None:
            try:
                if (end := started.result()) is not None:
                    end.synchronize()  # a blocking event does not spin on a core
            except Exception as error:  # some slots now hold the wrong pages, so nothing may read the pool again
                self.failure = error

        started = mover.starter.submit(start)
        return mover.waiter.submit(wait)

    def _copy_pinned(self, table: NDArray[np.int64], *, to_host: bool) -> None:
        from duplex_model.minicpmo.kernels.fused.pages import move_pages

        move_pages(self._data, torch.from_numpy(table).to(self._data.device, non_blocking=True), to_host=to_host)

    def _copy(self, block: Tensor, indices: NDArray[np.int64], slots: Ids, *, to_host: bool) -> None:
        pages, at = self._data.transpose(0, 1), torch.from_numpy(slots).to(self._data.device)
        if to_host:
            block[torch.from_numpy(indices)] = pages[at].cpu()
        else:
            pages[at] = block[torch.from_numpy(indices)].to(pages.device)

    def _new_block(self, *, pinned: bool) -> Tensor:
        return torch.empty((self.block_pages, *self._data[:, 0].shape), dtype=self._data.dtype, pin_memory=pinned)
