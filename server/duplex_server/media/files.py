"""Decodes uploaded images and videos. Everything here blocks, and runs in a media worker."""

import io
import warnings
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from duplex_model.errors import BadInputError
from duplex_model.messages import Part, video_parts
from duplex_model.speech.media import MAX_PIXELS, has_sound, read_audio, read_frames
from duplex_server import limits

_PICTURE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
_FRAME_SIDE = 896  # twice what the model makes of a video's frame

T = TypeVar("T")


class Runner:
    def run(self, work: Callable[[], T], refusal: type[Exception]) -> T | Exception:
        """Returns a refusal, because an exception that is raised counts as a fault of the worker."""
        try:
            return work()
        except refusal as error:
            return error


def read_video(data: bytes, max_seconds: float) -> list[Part]:
    frames = read_frames(data, max_seconds=max_seconds, max_side=_FRAME_SIDE)
    if not frames:
        raise BadInputError("The clip has no video track.")
    return video_parts(frames, read_audio(data, max_seconds=max_seconds) if has_sound(data) else None)


def read_picture(data: bytes) -> bytes:
    """An upright, opaque JPEG or PNG of a bounded size. A file that already is one is returned unchanged."""
    too_large = BadInputError(f"The picture is over the limit of {MAX_PIXELS // 10**6} million pixels.")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(data), formats=_PICTURE_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            image.load()
            upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
            plain = image.format in ("JPEG", "PNG") and image.mode == "RGB" and not image.has_transparency_data
            if upright and plain and max(image.size) <= limits.PICTURE_SIDE:
                return data
            picture = _opaque(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise BadInputError("The picture is not a JPEG, PNG, WebP or GIF file.") from None
    except BadInputError:
        raise
    except (OSError, SyntaxError, ValueError):
        raise BadInputError("The picture is damaged or cut short.") from None
    picture.thumbnail((limits.PICTURE_SIDE, limits.PICTURE_SIDE))
    picture.info.clear()
    picture.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def _opaque(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
