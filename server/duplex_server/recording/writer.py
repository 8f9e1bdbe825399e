"""Puts one call on the disk. Everything here may block, and runs on the store's thread."""

import fcntl
import os
import re
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np

from duplex_model import engine
from duplex_model.engine import Audio, Frames, Samples
from duplex_server import events
from duplex_server.events import Answer, Ended, Start
from duplex_server.media.codecs import encode_pcm16
from duplex_server.recording import layout
from duplex_server.recording.layout import ASSISTANT, ATTACHMENTS, CALLER, EVENTS, RATES, Entry


@dataclass(frozen=True)
class Stopped:
    """The recording ends here, and the call goes on."""

    reason: str


# A line's type, then its fields. They are named here so that the format stays as it is when a class gains one.
_PLAIN: Mapping[type, tuple[str, ...]] = {
    engine.Text: ("text", "text", "label"),
    engine.Note: ("note", "role", "text", "call"),
    engine.Interrupt: ("interrupt", "reply", "played_s"),
    engine.Backchannel: ("aside",),
    engine.Respond: ("respond", "instructions"),
    engine.EndOfTurn: ("end_of_turn",),
    engine.TurnRules: ("turn_rules", "detects", "answers", "interrupts", "end_ms"),
    engine.Instruct: ("instruct", "system_prompt", "tools"),
    engine.Transcript: ("transcript", "text", "turn", "heard_s", "last"),
    engine.Heard: ("heard", "reply", "text", "played_s"),
    engine.Calls: ("tool_calls", "calls"),
    engine.Notice: ("warning", "code", "message"),
    events.Played: ("played", "reply", "played_s"),
    events.Cancel: ("cancel", "reply", "played_s"),
    events.Truncate: ("truncate", "reply", "played_s"),
    events.Pause: ("pause", "paused"),
    events.Duck: ("duck", "reply", "ducked"),
    events.Flush: ("flush", "reply"),
    Stopped: ("stopped", "reason"),
}
KEPT = frozenset((Start, Audio, Frames, Answer, Ended, *_PLAIN))
"""What is not named here, such as a token for resuming, never reaches the disk."""

_SECRET = re.compile(r"key|secret|auth|passw|credential|token(?!s)", re.IGNORECASE)  # a URL's query becomes settings

Timed = tuple[float, object]


class Writer:
    """Files are only ever added to, and a line is written after the bytes that it points at. Raises `OSError`."""

    def __init__(self, folder: Path, header: Entry) -> None:
        self._folder = folder
        self._files: dict[str, int] = {}
        self._unwritten = {name: bytearray() for name in (*layout.MEDIA, EVENTS)}
        self._written = dict.fromkeys(self._unwritten, 0)
        self._first_line = {"type": layout.KIND, "format": layout.FORMAT, **header}
        self._turn_based = False  # a reply's chunk has come outside a unit

    def write(self, items: Iterable[Timed]) -> int:
        """Returns the number of bytes."""
        before = sum(self._written.values())
        if not self._files:
            self._begin()
        for is_sound, run in groupby(items, lambda timed: isinstance(timed[1], Audio)):
            alike = list(run)
            entries = [self._sound(alike)] if is_sound else [self._entry(*timed) for timed in alike]
            self._unwritten[EVENTS] += b"".join(map(layout.sealed, entries))
        for name in self._unwritten:
            self._flush(name)
        return sum(self._written.values()) - before

    def close(self) -> None:
        """Never raises. A recording that did not get its first line leaves nothing behind."""
        for name, file in reversed(self._files.items()):  # the lock goes last
            with suppress(OSError):
                if name in RATES and self._written[name] >= len(layout.wav_header(0)):
                    os.pwrite(file, layout.wav_header(RATES[name], self._written[name]), 0)
            with suppress(OSError):
                os.close(file)
        if not self._written[EVENTS]:
            with suppress(OSError):
                (self._folder / EVENTS).unlink(missing_ok=True)
                self._folder.rmdir()
        self._files.clear()

    def _begin(self) -> None:
        self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # it may have been cleared away
        self._folder.mkdir(mode=0o700)
        fcntl.flock(self._file(EVENTS), fcntl.LOCK_EX)  # tells every server's retention that this is in progress
        self._unwritten[EVENTS] += layout.sealed(self._first_line)
        self._flush(EVENTS)
        for name, rate in RATES.items():
            self._unwritten[name] += layout.wav_header(rate)

    def _file(self, name: str) -> int:
        if name not in self._files:
            self._files[name] = os.open(self._folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        return self._files[name]

    def _flush(self, name: str) -> None:
        while data := self._unwritten[name]:
            count = os.write(self._file(name), data)
            self._written[name] += count
            del data[:count]

    def _put(self, name: str, data: bytes) -> list[int]:
        span = [self._written[name] + len(self._unwritten[name]), len(data), zlib.crc32(data)]
        self._unwritten[name] += data
        return span

    def _sound(self, run: list[Timed]) -> Entry:
        sounds = [(at_s, item.samples) for at_s, item in run if isinstance(item, Audio)]
        data = encode_pcm16(np.frombuffer(b"".join(samples.tobytes() for _, samples in sounds), np.float32))
        pieces = [(round(at_s, 3), len(samples)) for at_s, samples in sounds]
        return {"type": "audio", "t": pieces[0][0], "pieces": pieces, "sound": self._put(CALLER, data)}

    def _entry(self, at_s: float, item: object) -> Entry:
        fields: Entry
        match item:
            case Answer():
                kind, fields = "answer", self._answer(item)
            case Frames(images, max_slices):
                spans = [self._put(ATTACHMENTS, image) for image in images]
                kind, fields = "frames", {"images": spans, "max_slices": max_slices}
            case Start():
                kind, fields = "start", self._start(item)
            case Ended():
                kind, fields = "end", {"cause": item.cause.name.lower(), "message": item.message, "usage": item.usage}
            case _:
                kind, *names = _PLAIN[type(item)]
                fields = {name: getattr(item, name) for name in names}
        return {"type": kind, "t": round(at_s, 3), **fields}

    def _answer(self, answer: Answer) -> Entry:
        output, unit, chunk = answer.output, answer.unit, answer.chunk
        self._turn_based |= unit is None
        return {
            "reply": answer.reply,
            "status_only": self._turn_based and chunk is None,
            "index": unit.index if unit else None,
            "listening": unit.listening if unit else bool(chunk and chunk.interrupted),
            "text": chunk.text if chunk else "",
            "end_of_turn": bool(chunk and chunk.last),
            "usage": output.usage,
            "timings_ms": {stage: round(float(ms), 2) for stage, ms in output.timings_ms.items()},
            "context_tokens": output.context_tokens,
            "input_id": unit.input_id if unit else None,
            "heard_s": output.heard_s,
            "sound": self._put(ASSISTANT, encode_pcm16(chunk.audio)) if chunk and chunk.audio is not None else None,
        }

    def _start(self, start: Start) -> Entry:
        options = start.options
        return {
            "mode": "half_duplex" if options.half_duplex else "video" if start.video else "audio",
            "system_prompt": options.system_prompt,
            "settings": {name: value for name, value in options.settings.items() if not _SECRET.search(name)},
            "tools": options.tools,
            "voice_name": start.voice_name,
            "voice": self._clip(options.voice),
            "speech_voice": self._clip(options.speech_voice),
            "transcripts": start.transcripts,
            "playback": start.flushes,
        }

    def _clip(self, clip: Samples | str | None) -> object:
        return self._put(ATTACHMENTS, clip.astype("<f4").tobytes()) if isinstance(clip, np.ndarray) else clip
