"""Carries a native event of any size over a data channel, whose messages may be limited to 64 KiB."""

from duplex_server import limits
from duplex_server.errors import Cause, EndOfCallError

_MORE, _LAST = "+", "="  # no JSON starts with either
_CHARACTERS = 16_000  # of up to four bytes each


def split(text: str) -> list[str]:
    if len(text) <= _CHARACTERS:
        return [text]
    *first, last = (text[start : start + _CHARACTERS] for start in range(0, len(text), _CHARACTERS))
    return [*(_MORE + piece for piece in first), _LAST + last]


class Joiner:
    def __init__(self) -> None:
        self._joined = bytearray()

    def add(self, message: str) -> str | None:
        """Returns an event once it is whole. Raises `EndOfCallError`."""
        if not message.startswith((_MORE, _LAST)):
            return message
        self._joined += message[1:].encode()
        if len(self._joined) > limits.WEBRTC_EVENT_BYTES:
            self._joined.clear()
            problem = f"An event is over WebRTC's limit of {limits.WEBRTC_EVENT_BYTES} bytes. Use the WebSocket."
            raise EndOfCallError(Cause.TOO_LARGE, problem)
        if message.startswith(_MORE):
            return None
        whole, self._joined = self._joined, bytearray()
        return whole.decode()
