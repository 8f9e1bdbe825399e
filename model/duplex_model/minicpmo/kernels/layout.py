"""How a ragged batch sits in a page pool."""

from dataclasses import dataclass

from torch import Tensor

TILE_ROWS = 64
"""A tile's queries, times the query heads that share a key head, may not exceed this."""


@dataclass(frozen=True)
class Layout:
    """The rows of a batch belong to different sequences and are attended in tiles.

    A tile is (first row, rows, first key, keys). Its queries see the pages in `slots[first key:][:keys]`; if the
    layout is causal, the last query sees all of them and each earlier one a page fewer. A tile of no rows is
    padding, and a row that is in no tile gets undefined values.
    """

    slots: Tensor  # [any] int32: the slots of one sequence after another
    tiles: Tensor  # [tiles, 4] int32
    writes: Tensor  # [rows] int64: the slot that takes each row's key and value
    causal: bool = False
    splits: int = 1  # how many programs share a tile's keys; more than one pays when tiles are few and keys many
    steps: bool = False  # tile i is row i alone, or padding
