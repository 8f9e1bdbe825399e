"""Copies of a pool's pages in host memory, and the moves that make and fetch them.

The copies are kept in blocks, and a list's pages fill a block in order. So a context travels in a few large transfers,
which the GPU's copy engines carry out beside the stages' kernels.
"""

import logging
import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import cycle

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

logger = logging.getLogger(__name__)

Ids = NDArray[np.int32]

SCRATCH_SLOT = 0
"""Belongs to no page. The padding rows of a batch write here, so it may hold anything, even NaN."""

NOWHERE = -1
_BLOCK_BYTES = 32 << 20  # torch rounds pinned memory up to a power of two
_LEAST_BLOCKS = 16  # that a pool's pages would fill
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


@cache
def _mover(device: torch.device) -> tuple[ThreadPoolExecutor, list[torch.cuda.Stream]]:
    """One thread carries out all moves, in order. With two streams, a block is scattered while the next arrives."""
    streams = [torch.cuda.Stream(device, priority=-1) for _ in range(2)] if device.type == "cuda" else []
    return ThreadPoolExecutor(1, "page-moves"), streams


class HostPages:
    """A *place* is a page's position among the blocks. `pinned_pages` of them are set aside at once.

    Any further block is in ordinary memory, which is slower and is given back when it empties.
    """

    def __init__(self, data: Tensor, pinned_pages: int) -> None:
        """`data` is the pool's, [layers, slots, *page_shape]."""
        flat = data.flatten(2).view(torch.uint8)
        self._data = flat.view(_WORDS[math.gcd(flat.shape[2], 8)]).transpose(0, 1)
        self.block_pages = max(1, min(_BLOCK_BYTES // self._data[0].nbytes, len(self._data) // _LEAST_BLOCKS))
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
        self._pinned, self._empty = len(self._blocks), list(reversed(self._blocks))
        self._filled: dict[int, int] = {}  # by block in use: the places given out
        self._live: dict[int, int] = {}  # and those of them that are not yet freed
        self.failure: BaseException | None = None

    def lacks_room(self, pages: int) -> bool:
        """Whether there are pinned blocks, and too few empty ones for that many pages."""
        return self._pinned > 0 and pages > len(self._empty) * self.block_pages

    def allocate(self, count: int, after: int) -> Ids:
        """Places for `count` pages, which go on from the place `after` if the rest of its block is unused."""
        places, (block, index) = [np.empty(0, np.int32)], divmod(after + 1, self.block_pages)
        while count:
            if not index or self._filled.get(block) != index:
                block, index = self._take_block(), 0
            some = min(count, self.block_pages - index)
            places.append(block * self.block_pages + np.arange(index, index + some, dtype=np.int32))
            self._filled[block], self._live[block] = index + some, self._live.get(block, 0) + some
            count, index = count - some, 0
        return np.concatenate(places)

    def free(self, places: Ids) -> None:
        blocks, counts = np.unique(places // self.block_pages, return_counts=True)
        for block, count in zip(blocks.tolist(), counts.tolist(), strict=True):
            self._live[block] -= count
            if not self._live[block]:
                del self._live[block], self._filled[block]
                if block < self._pinned:
                    self._empty.append(block)
                else:
                    del self._blocks[block]

    def write(self, places: Ids, slots: Ids) -> Future[None]:
        """Starts to copy `slots` to `places`, which come from one `allocate`."""

        def copy(block: Tensor, slots: Tensor) -> None:
            block.copy_(self._data.index_select(0, slots), non_blocking=True)

        return self._move(copy, places, slots)

    def read(self, places: Ids, slots: Ids) -> Future[None]:
        """Starts to copy `places` to `slots`. What lies between them in a block goes to the scratch slot."""

        def copy(block: Tensor, slots: Tensor) -> None:
            self._data[slots] = block.to(self._data.device, non_blocking=True)

        return self._move(copy, places, slots)

    def _move(self, copy: Callable[[Tensor, Tensor], None], places: Ids, slots: Ids) -> Future[None]:
        spans, targets = self._spans(places, slots)
        thread, streams = _mover(self._data.device)

        def run() -> None:
            try:
                with torch.cuda.stream(streams[0] if streams else None):
                    indices = torch.from_numpy(targets).to(self._data.device)
                for span, some, stream in zip(spans, indices.split(list(map(len, spans))), cycle(streams or [None])):
                    with torch.cuda.stream(stream):
                        copy(span, some)
                for stream in streams:
                    stream.record_event(torch.cuda.Event(blocking=True)).synchronize()  # without spinning on a core
            except Exception as error:  # some slots now hold the wrong pages, so nothing may read the pool again
                self.failure = error

        return thread.submit(run)

    def _spans(self, places: Ids, slots: Ids) -> tuple[list[Tensor], NDArray[np.int64]]:
        """Each block's part from the first of `places` to the last, and a slot for every page of those parts."""
        order = np.argsort(places, kind="stable")
        places, slots = places[order], slots[order]
        new_block = np.diff(places // self.block_pages, prepend=-1) > 0
        steps = np.where(new_block, 1, np.diff(places, prepend=0))
        targets = np.full(steps.sum(), SCRATCH_SLOT, np.int64)
        targets[steps.cumsum() - 1] = slots
        blocks, starts = np.divmod(places[new_block], self.block_pages)
        stops = places[np.roll(new_block, -1)] % self.block_pages + 1
        bounds = zip(blocks.tolist(), starts.tolist(), stops.tolist(), strict=True)
        return [self._blocks[block][start:stop] for block, start, stop in bounds], targets

    def _take_block(self) -> int:
        if self._empty:
            return self._empty.pop()
        block = next(number for number in range(self._pinned, len(self._blocks) + 1) if number not in self._blocks)
        self._blocks[block] = self._new_block(pinned=False)
        return block

    def _new_block(self, *, pinned: bool) -> Tensor:
        return torch.empty((self.block_pages, *self._data.shape[1:]), dtype=self._data.dtype, pin_memory=pinned)
