"""The weights of a linear layer: as they are, or quantised to 8-bit floats or 4-bit integers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

GROUP = 128  # inputs that share an int4 scale
LEAST_GROUP = 32  # half of one is the least that a matrix instruction takes
_TOP_CODE = 15
_CLIPS = 1.0, 0.95, 0.9, 0.85, 0.8  # shares of a group's range, of which the one with the least error is taken
_CHUNK_ROWS = 2048  # bounds the temporary memory


@dataclass(frozen=True)
class Quantised:
    """Each weight is `(code - zero) * scale`. The activations keep their precision.

    With fp8, a code is the bits of an E4M3 number, there are no zeros, and a row is one group.
    With int4, byte j of a group has its input j in the low half, and its input j + group / 2 in the high half.
    """

    codes: Tensor  # uint8 [outputs, inputs], or with int4 [outputs, inputs / 2]
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None = None  # uint8 [outputs, groups]

    @classmethod
    def of_int4(cls, codes: Tensor, scales: Tensor, zeros: Tensor) -> "Quantised":
        """`codes` is [outputs, inputs]."""
        low, high = codes.to(torch.uint8).reshape(*scales.shape, 2, -1).unbind(2)
        return cls((low | high << 4).flatten(1).contiguous(), scales.contiguous(), zeros.to(torch.uint8).contiguous())

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes + (0 if self.zeros is None else self.zeros.nbytes)


Matrix = Tensor | Quantised
"""[outputs, inputs]"""


def dense(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    if isinstance(matrix, Tensor):
        return matrix
    if matrix.zeros is None:
        return (matrix.codes.view(torch.float8_e4m3fn).float() * matrix.scales).to(dtype)
    halves = matrix.codes.view(*matrix.scales.shape, -1)
    codes = torch.cat([halves & _TOP_CODE, halves >> 4], dim=2).float()
    return ((codes - matrix.zeros[..., None]) * matrix.scales[..., None]).flatten(1).to(dtype)


def stack(parts: Sequence[Matrix]) -> Matrix:
    """One matrix with the outputs of all `parts`, which are of one form."""
    if tensors := [part for part in parts if isinstance(part, Tensor)]:
        return torch.cat(tensors)
    fields = zip(*(vars(part).values() for part in parts), strict=True)
    codes, scales, zeros = (None if field[0] is None else torch.cat(field) for field in fields)
    assert codes is not None
    assert scales is not None
    return Quantised(codes, scales, zeros)


def _fp8(weight: Tensor) -> Quantised:
    most = torch.finfo(torch.float8_e4m3fn).max
    scales = (weight.abs().amax(1, keepdim=True) / most).clamp(min=torch.finfo(torch.float32).tiny)
    return Quantised((weight / scales).clamp(-most, most).to(torch.float8_e4m3fn).view(torch.uint8), scales)


def _int4(weight: Tensor) -> Quantised:
    """Rounds to the nearest. Clipping a group's outliers a little can serve its other weights better."""
    groups = weight.view(len(weight), -1, math.gcd(weight.shape[1], GROUP))
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)

    def rounded(share: float | Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scales = (share * (high - low) / _TOP_CODE).half().clamp(min=2**-24)  # the least above 0
        zeros = (-share * low / scales).round().clamp(0, _TOP_CODE)
        return ((groups / scales).round() + zeros).clamp(0, _TOP_CODE), scales, zeros

    errors = [((codes - zeros) * scales - groups).square().sum(2) for codes, scales, zeros in map(rounded, _CLIPS)]
    codes, scales, zeros = rounded(weight.new_tensor(_CLIPS)[torch.stack(errors).argmin(0)][..., None])
    return Quantised.of_int4(codes, scales[..., 0], zeros[..., 0])


_QUANTISERS: dict[str, Callable[[Tensor], Quantised]] = {"fp8": _fp8, "int4": _int4}


def quantise(weight: Tensor, form: str) -> Matrix:
    """`form` is fp8 or int4. The inputs must be a multiple of `LEAST_GROUP`."""
    if weight.is_meta:
        return _shapes_alone(weight.shape, form)
    return stack([_QUANTISERS[form](chunk.float()) for chunk in weight.split(_CHUNK_ROWS)])


@cache
def _shapes_alone(shape: torch.Size, form: str) -> Quantised:
    """For planning. Every layer has the same shapes, and operations without data are slow."""
    return _QUANTISERS[form](torch.empty(shape, device="meta"))
