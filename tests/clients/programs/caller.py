"""What the Python programs share. Each is run with the server's address, a question's file and a file for the answer.

Both files are 16-bit mono PCM at 24 kHz. A program prints its client's transcripts, and fails on its client's errors.
"""

import asyncio
import sys
from pathlib import Path

RATE, PROMPT = 24_000, "Answer in one short sentence."
_FRAME_BYTES = 2 * RATE // 50
_, ADDRESS, _QUESTION, _ANSWER = sys.argv[:4]
SOCKETS = ADDRESS.replace("http", "ws", 1)


class Caller:
    def __init__(self):
        self._sound, self._heard_at = b"", None

    async def microphone(self):
        """The question, and then silence until the answer has been followed by three quiet seconds."""
        question, clock = Path(_QUESTION).read_bytes(), asyncio.get_running_loop().time  # noqa: ASYNC240
        while self._heard_at is None or clock() < self._heard_at + 3:
            yield question[:_FRAME_BYTES].ljust(_FRAME_BYTES, b"\0")
            question = question[_FRAME_BYTES:]
            await asyncio.sleep(0.02)

    def hear(self, data):
        if any(data):
            self._sound, self._heard_at = self._sound + data, asyncio.get_running_loop().time()
            Path(_ANSWER).write_bytes(self._sound)
