"""The protocol's three audio formats."""

from collections.abc import Callable
from typing import NamedTuple

from duplex_model.engine import Samples
from duplex_server.media.codecs import A_LAW, MU_LAW, decode_pcm16, encode_pcm16
from duplex_server.protocols.openai.wire import Fields, Json


class Format(NamedTuple):
    name: str
    rate: int
    sample_bytes: int
    decode: Callable[[bytes], Samples]
    encode: Callable[[Samples], bytes]

    @property
    def bytes_per_s(self) -> int:
        return self.rate * self.sample_bytes

    def describe(self) -> Json:
        return {"type": self.name, "rate": self.rate} if self is PCM else {"type": self.name}


PCM = Format("audio/pcm", 24_000, 2, decode_pcm16, encode_pcm16)
_PCMU = Format("audio/pcmu", 8000, 1, MU_LAW.decode, MU_LAW.encode)
_PCMA = Format("audio/pcma", 8000, 1, A_LAW.decode, A_LAW.encode)
_FORMATS = {each.name: each for each in (PCM, _PCMU, _PCMA)}


def read_format(owner: Fields) -> Format | None:
    fields = owner.child("format")
    if not fields.values:
        return None
    found = _FORMATS[fields.choice("type", _FORMATS)] if "type" in fields else PCM
    if fields.get("rate", int) not in (None, found.rate):
        raise fields.invalid("rate", f"must be {found.rate} for {found.name}")
    return found
