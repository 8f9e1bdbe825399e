"""Decodes uploaded images and videos. Everything here blocks, and runs in a media worker."""

import io
import warnings
from typing import cast

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from duplex_model.errors import BadInputError
from duplex_model.isolation import Bounds
from duplex_model.jpeg import check_scans
from duplex_model.messages import Part, video_parts
from duplex_model.speech.media import MAX_PIXELS, has_sound, read_audio, read_frames
from duplex_server import limits

_PICTURE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
_FRAME_SIDE = 896  # twice what the model makes of a video's frame
_BAND_ROWS = 128
_MOST_CAMERA_PIXELS = 4096 * 2304


def bounds(what: str = "The file") -> Bounds:
    return Bounds(what, limits.MEDIA_TIMEOUT_S, limits.MEDIA_MEMORY_BYTES)


def read_video(data: bytes, max_seconds: float) -> list[Part]:
    frames = read_frames(data, max_seconds=max_seconds, max_side=_FRAME_SIDE)
    if not frames:
        raise BadInputError("The clip has no video track.")
    return video_parts(frames, read_audio(data, max_seconds=max_seconds) if has_sound(data) else None)


def read_key_frame(codec: str, data: bytes) -> bytes:
    """One of a WebRTC camera's, as a JPEG file."""
    import av

    decoder = cast("av.VideoCodecContext", av.CodecContext.create(codec, "r"))
    decoder.options, decoder.thread_count = {"max_pixels": str(_MOST_CAMERA_PIXELS)}, 1
    try:
        picture = [*decoder.decode(av.Packet(data)), *decoder.decode(None)][0].to_image()  # type: ignore[no-untyped-call]
    except (av.FFmpegError, IndexError):
        raise BadInputError("The camera's frame is damaged or too large.") from None
    picture.thumbnail((_FRAME_SIDE, _FRAME_SIDE))
    picture.save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


def read_picture(data: bytes) -> bytes:
    """An upright, opaque JPEG or PNG of a bounded size. A file that already is one is returned unchanged."""
    too_large = BadInputError(f"The picture is over the limit of {MAX_PIXELS // 10**6} million pixels.")
    check_scans(data, "The picture")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(data), formats=_PICTURE_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            small = max(image.size) <= limits.PICTURE_SIDE
            image.draft(None, (limits.PICTURE_SIDE, limits.PICTURE_SIDE))
            image.load()
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
            plain = image.format in ("JPEG", "PNG") and image.mode == "RGB" and not image.has_transparency_data
            if orientation == 1 and plain and small:
                return data
            picture = _reduced(image)
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise BadInputError("The picture is not a JPEG, PNG, WebP or GIF file.") from None
    except BadInputError:
        raise
    except (OSError, SyntaxError, ValueError):
        if data[8:12] == b"WEBP":  # its decoder needs four copies, and has one error for everything
            limit = f"the limit of {limits.MEDIA_MEMORY_BYTES >> 20} MiB"
            raise BadInputError(f"The picture is damaged, or needs more memory than {limit}.") from None
        raise BadInputError("The picture is damaged or cut short.") from None
    picture.thumbnail((limits.PICTURE_SIDE, limits.PICTURE_SIDE))
    picture.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(picture, in_place=True)
    picture.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def _reduced(image: Image.Image) -> Image.Image:
    """Opaque, and under twice the limit. It goes in bands, since each step on the whole would be another copy."""
    (width, height), factor = image.size, max(1, max(image.size) // limits.PICTURE_SIDE)
    reduced = Image.new("RGB", (-(-width // factor), -(-height // factor)))
    for top in range(0, height, rows := _BAND_ROWS * factor):
        band = _opaque(image.crop((0, top, width, min(top + rows, height))))
        reduced.paste(band.reduce(factor), (0, top // factor))
    return reduced


def _opaque(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
