"""Maps a telephone provider's stream to a session's requests and events."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Literal

import numpy as np
import orjson

from duplex_model.engine import INPUT_RATE, OUTPUT_RATE, Audio, CallOptions, Notice, Samples, Text
from duplex_model.history import History
from duplex_server import events, limits
from duplex_server.errors import Cause, EndOfCallError, MalformedError
from duplex_server.events import Message, Preset, Request
from duplex_server.media.audio_codecs import MU_LAW, Resampler
from duplex_server.protocols.close_codes import OPENBMB
from duplex_server.protocols.telephone import provider, twilio
from duplex_server.protocols.wire_json import Json, json_object
from duplex_server.telemetry import logs

log = logging.getLogger(__name__)

PROVIDERS: Mapping[str, provider.Provider] = {"twilio": twilio}

_RATE = 8000
_PIECE = OUTPUT_RATE // 4  # between two marks
_MOST_MARKS = 4096
_KEYS = frozenset("0123456789*#")
_MOST_KEYS = 32
_KEYS_END_BYTES = 2 * _RATE  # of audio without another key
_STOP_CHARACTERS = 1024


class TelephoneProtocol:
    name: Literal["telephone"] = "telephone"
    starts_promptly = True

    def __init__(self, provider_name: str) -> None:
        self._provider, self._stream_id = PROVIDERS[provider_name], ""
        self._inward, self._outward = Resampler(_RATE, INPUT_RATE), Resampler(OUTPUT_RATE, _RATE)
        self._marks: dict[str, events.Played] = {}  # that have yet to come back, oldest first
        self._sent = events.Played(0, 0)
        self._mark_count = 0
        self._keys, self._bytes_since_key = "", 0
        self._warned: set[str] = set()

    def attach(self, history: History, preset: Preset) -> None:
        pass

    def check_url(self) -> None:
        pass

    def close_code(self, cause: Cause) -> int:
        return OPENBMB[cause].close_code

    def hangs_up(self, message: str | bytes) -> bool:
        with suppress(MalformedError):
            is_short = len(message) < _STOP_CHARACTERS
            return is_short and self._provider.read(json_object(message)) == provider.StreamStopped()
        return False

    def start_now(self) -> list[Request]:
        return []

    def decode(self, message: str | bytes) -> Iterator[Request]:
        try:
            event = self._provider.read(json_object(message))
        except MalformedError as error:
            yield error.notice
            return
        match event:
            case provider.StreamStarted(stream_id) if not self._stream_id:
                if not 0 < len(stream_id) <= limits.NAME_CHARACTERS:
                    raise EndOfCallError(Cause.BAD_REQUEST, "The stream's id is empty or too long.")
                self._stream_id = stream_id
                yield events.Start(CallOptions(), transcripts=True, flushes=True, leads=True)
            case provider.Media(data):
                for start in range(0, len(data), _RATE):
                    yield Audio(self._inward.feed(MU_LAW.decode(data[start : start + _RATE])))
                self._bytes_since_key += len(data)
                if self._bytes_since_key >= _KEYS_END_BYTES:
                    yield from self._typed()
            case provider.KeyPressed(key) if key in _KEYS:
                self._keys, self._bytes_since_key = self._keys + key, 0
                if key == "#" or len(self._keys) == _MOST_KEYS:
                    yield from self._typed()
            case provider.MarkReached(name) if name in self._marks:
                yield self._marks.pop(name)
            case provider.StreamStopped():
                yield from self._typed()
                yield events.HangUp("")

    def encode(self, event: events.Event) -> list[Message]:
        match event:
            case events.Answer(chunk=chunk) if chunk and chunk.audio is not None:
                return list(self._speech(chunk.reply, chunk.audio))
            case events.Lead(_, lead_ms, queued_ms) if lead_ms > queued_ms:  # the line plays whatever it has
                silence = np.zeros((lead_ms - queued_ms) * _RATE // 1000, np.float32)
                return [_message(self._provider.media(self._stream_id, MU_LAW.encode(silence)))]
            case events.Flush():
                self._marks.clear()  # they come back at once, though their audio was not played
                return [_message(self._provider.clear(self._stream_id))]
            case Notice(code, message) if code not in self._warned:  # a caller cannot be shown one
                self._warned.add(code)
                log.warning("A telephone call has a warning.", extra=logs.fields(code=code, warning=message))
            case events.Ended(cause, message) if OPENBMB[cause].error_code:
                log.warning("A telephone call was cut off or refused.", extra=logs.fields(reason=message))
        return []

    def _typed(self) -> Iterator[Text]:
        if keys := self._keys:
            self._keys = ""
            yield Text(f"[Keys pressed: {keys}]")

    def _speech(self, reply: int, audio: Samples) -> Iterator[Message]:
        for start in range(0, len(audio), _PIECE):
            piece, before_s = audio[start : start + _PIECE], self._sent.played_s * (self._sent.reply == reply)
            seconds, self._mark_count = len(piece) / OUTPUT_RATE, self._mark_count + 1
            self._marks[name := str(self._mark_count)] = self._sent = events.Played(reply, before_s + seconds)
            self._marks.pop(str(self._mark_count - _MOST_MARKS), None)
            yield _message(self._provider.media(self._stream_id, MU_LAW.encode(self._outward.feed(piece))), seconds)
            yield _message(self._provider.mark(self._stream_id, name))


def _message(fields: Json, speech_s: float = 0) -> Message:
    return Message(orjson.dumps(fields).decode(), speech_s=speech_s)
