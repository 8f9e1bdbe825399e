"""Decodes a frame and cuts it into the pieces that the vision encoder takes (SPEC 4.1)."""

import io
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from duplex_model.errors import BadInputError
from duplex_model.isolation import Bounds
from duplex_model.jpeg import check_scans
from duplex_model.minicpmo.config import VisionConfig

MAX_SLICES = 9
MAX_PIXELS = 25_000_000
MAX_ASPECT = 16
FRAME_BOUNDS = Bounds("The frame", cpu_seconds=5, memory_bytes=384 * 2**20)

Size = tuple[int, int]


@dataclass(frozen=True)
class Frame:
    """An image's overview, then its slices, each as [height, width, 3]."""

    pieces: tuple[NDArray[np.uint8], ...]
    columns: int = 1  # of the slices


@dataclass(frozen=True)
class Geometry:
    overview: Size
    grid: Size | None = None  # columns, rows
    slice: Size = (0, 0)


def most_patches(config: VisionConfig) -> int:
    """Rounding to whole patches adds half a patch to each side at most, which counts most in the longest image."""
    side, stretch = config.piece_pixels / config.patch_pixels, math.sqrt(MAX_ASPECT)
    return 16 * math.ceil((side * stretch + 0.5) * (side / stretch + 0.5) / 16)


def _snap(length: float, step: int) -> int:
    return max(step, round(length / step) * step)


def _fit(width: float, height: float, config: VisionConfig) -> Size:
    aspect = width / height
    fitted_height = int(config.piece_pixels / math.sqrt(aspect))
    return _snap(int(fitted_height * aspect), config.patch_pixels), _snap(fitted_height, config.patch_pixels)


def geometry(size: Size, max_slices: int, config: VisionConfig) -> Geometry:
    width, height = size
    overview = _fit(width, height, config)
    ideal = min(math.ceil(width * height / config.piece_pixels**2), max_slices)
    if ideal <= 1:
        return Geometry(overview)
    counts = [count for count in (ideal - 1, ideal, ideal + 1) if 1 < count <= max_slices]
    grids = [(columns, n // columns) for n in counts for columns in range(1, n + 1) if n % columns == 0]
    columns, rows = min(grids, key=lambda grid: abs(math.log(width / height) - math.log(grid[0] / grid[1])))
    return Geometry(
        overview, (columns, rows), _fit(_snap(width, columns) / columns, _snap(height, rows) / rows, config)
    )


def cut_frame(data: bytes, max_slices: int, config: VisionConfig) -> Frame:
    """Takes a JPEG or PNG file. Its cost is the sender's choice, so it runs within `FRAME_BOUNDS`."""
    if not 1 <= max_slices <= MAX_SLICES:
        raise BadInputError(f"The slice limit must be from 1 to {MAX_SLICES}, not {max_slices}.")
    if not isinstance(data, bytes | bytearray | memoryview):
        raise BadInputError(f"A frame is the bytes of a JPEG or PNG file, not a {type(data).__name__}.")
    check_scans(data, "The frame")
    image = _decode(data)
    plan = geometry(image.size, max_slices, config)
    pieces = [np.asarray(image.resize(plan.overview, Image.Resampling.BICUBIC))]
    if plan.grid:
        (columns, rows), (width, height) = plan.grid, plan.slice
        whole = np.asarray(image.resize((columns * width, rows * height), Image.Resampling.BICUBIC))
        pieces += [piece for band in np.split(whole, rows) for piece in np.split(band, columns, axis=1)]
    return Frame(tuple(pieces), plan.grid[0] if plan.grid else 1)


def _decode(data: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=("JPEG", "PNG"))
        width, height = image.size
        if width * height <= MAX_PIXELS and max(image.size) <= MAX_ASPECT * min(image.size):
            ImageOps.exif_transpose(image, in_place=True)
            return image if image.mode == "RGB" else image.convert("RGB")
    except UnidentifiedImageError:
        raise BadInputError("The frame is not a JPEG or PNG image.") from None
    except Image.DecompressionBombError:
        raise BadInputError(f"The frame has more than {MAX_PIXELS} pixels.") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's parsers raise errors of many types on a damaged file
        raise BadInputError(f"The frame is damaged: {error}.") from None
    raise BadInputError(
        f"The frame is {width}x{height}. It may have {MAX_PIXELS} pixels at most, "
        f"and one side may be {MAX_ASPECT} times the other at most."
    )
