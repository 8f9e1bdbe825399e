"""Decodes the files of one chat, and bounds their total number, size and decoding time."""

import asyncio
from functools import partial

import numpy as np

from duplex_model.engine import INPUT_RATE
from duplex_model.errors import BadInputError
from duplex_model.isolation import Runner
from duplex_model.messages import Part, Picture
from duplex_model.speech.media import read_audio
from duplex_server import limits
from duplex_server.events import File
from duplex_server.media.files import bounds, read_picture, read_video


class ChatFiles:
    def __init__(self, run: Runner) -> None:
        self._run = run
        self._deadline = asyncio.get_running_loop().time() + limits.CHAT_DECODING_S
        self._files = self._samples = self._picture_bytes = 0

    async def decode(self, file: File) -> list[Part]:
        """Raises `BadInputError`."""
        self._files += 1
        if self._files > limits.CHAT_FILES:
            raise BadInputError(f"The chat has more files than the limit of {limits.CHAT_FILES}.")
        try:
            async with asyncio.timeout_at(self._deadline):
                parts = await self._parts(file)
        except TimeoutError:
            raise BadInputError(f"The chat's files took over {limits.CHAT_DECODING_S:g} s to decode.") from None
        self._samples += sum(len(part) for part in parts if isinstance(part, np.ndarray))
        self._picture_bytes += sum(len(part.data) for part in parts if isinstance(part, Picture))
        if self._samples > limits.MEDIA_SECONDS * INPUT_RATE:
            raise BadInputError(f"The chat's sound is over the limit of {limits.MEDIA_SECONDS} s in all.")
        if self._picture_bytes > limits.CHAT_PICTURE_BYTES:
            raise BadInputError(f"The chat's pictures are over the limit of {limits.CHAT_PICTURE_BYTES} bytes.")
        return parts

    async def _parts(self, file: File) -> list[Part]:
        if file.kind == "video":
            return await self._run(partial(read_video, file.data, limits.MEDIA_SECONDS), bounds())
        if file.kind == "audio":
            return [await self._run(partial(read_audio, file.data, max_seconds=limits.MEDIA_SECONDS), bounds())]
        return [Picture(await self._run(partial(read_picture, file.data), bounds()), file.max_slices)]
