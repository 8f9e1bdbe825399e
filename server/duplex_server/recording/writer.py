"""Writes one call's recording. Everything here may block, and runs on the writer thread."""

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
from duplex_server.media.audio_codecs import encode_pcm16
from duplex_server.recording import layout
from duplex_server.recording.layout import ASSISTANT, ATTACHMENTS, CALLER, EVENTS, RATES, Entry


@dataclass(frozen=True)
class Stopped:
    """Marks the end of a recording that stopped before its call did."""

    reason: str


# A line's type, and then its fields. They are listed here so that a new field of a class does not change the format.
_SIMPLE_ENTRIES: Mapping[type, tuple[str, ...]] = {
    engine.Text: ("text", "text", "label", "item"),
    engine.Note: ("note", "role", "text", "call", "item"),
    engine.Place: ("place", "item", "after"),
    engine.Remove: ("remove", "item", "forgotten"),
    engine.Interrupt: ("interrupt", "reply", "played_s"),
    engine.Backchannel: ("aside",),
    engine.Respond: ("respond", "instructions", "tools", "must_call"),
    engine.EndOfTurn: ("end_of_turn",),
    engine.TurnRules: ("turn_rules", "detects", "answers", "interrupts", "end_ms"),
    engine.Instruct: ("instruct", "system_prompt", "tools", "must_call"),
    engine.Transcript: ("transcript", "text", "turn", "heard_s", "last", "item"),
    engine.Heard: ("heard", "reply", "text", "played_s"),
    engine.Calls: ("tool_calls", "calls"),
    engine.Notice: ("warning", "code", "message"),
    events.Played: ("played", "reply", "played_s"),
    events.Cancel: ("cancel", "reply", "played_s"),
    engine.Truncate: ("truncate", "reply", "played_s"),
    events.Pause: ("pause", "paused"),
    events.Lead: ("lead", "reply", "lead_ms"),
    events.Duck: ("duck", "reply", "ducked"),
    events.Flush: ("flush", "reply"),
    Stopped: ("stopped", "reason"),
}
RECORDED_TYPES = frozenset((Start, Audio, Frames, Answer, Ended, *_SIMPLE_ENTRIES))
"""Anything else, such as a resume token, is never written."""

_SECRET = re.compile(r"key|secret|auth|passw|credential|token(?!s)", re.IGNORECASE)  # a URL's query becomes settings

TimedItem = tuple[float, object]


class Writer:
    """Files are append-only, and a line is written after the bytes that it refers to. Raises `OSError`."""

    def __init__(self, folder: Path, header: Entry) -> None:
        self._folder = folder
        self._files: dict[str, int] = {}
        self._buffers = {name: bytearray() for name in (*layout.MEDIA, EVENTS)}
        self._written = dict.fromkeys(self._buffers, 0)
        self._first_line = {"type": layout.KIND, "format": layout.FORMAT, **header}
        self._turn_based = False  # a reply's chunk has come outside a unit

    def write(self, items: Iterable[TimedItem]) -> int:
        """Returns the number of bytes."""
        before = sum(self._written.values())
        if not self._files:
            self._begin()
        for is_audio, run in groupby(items, lambda timed: isinstance(timed[1], Audio)):
            group = list(run)
            entries = [self._audio(group)] if is_audio else [self._entry(*timed) for timed in group]
            self._buffers[EVENTS] += b"".join(map(layout.encode_line, entries))
        for name in self._buffers:
            self._flush(name)
        return sum(self._written.values()) - before

    def close(self) -> None:
        """Never raises. A recording without a first line is deleted."""
        for name, file in reversed(self._files.items()):  # the locked file is closed last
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
        self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # it may have been deleted
        self._folder.mkdir(mode=0o700)
        fcntl.flock(self._file(EVENTS), fcntl.LOCK_EX)  # marks it as in progress, for every server's retention
        self._buffers[EVENTS] += layout.encode_line(self._first_line)
        self._flush(EVENTS)
        for name, rate in RATES.items():
            self._buffers[name] += layout.wav_header(rate)

    def _file(self, name: str) -> int:
        if name not in self._files:
            self._files[name] = os.open(self._folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        return self._files[name]

    def _flush(self, name: str) -> None:
        while data := self._buffers[name]:
            count = os.write(self._file(name), data)
            self._written[name] += count
            del data[:count]

    def _append(self, name: str, data: bytes) -> list[int]:
        span = [self._written[name] + len(self._buffers[name]), len(data), zlib.crc32(data)]
        self._buffers[name] += data
        return span

    def _audio(self, run: list[TimedItem]) -> Entry:
        packets = [(at_s, item.samples) for at_s, item in run if isinstance(item, Audio)]
        data = encode_pcm16(np.frombuffer(b"".join(samples.tobytes() for _, samples in packets), np.float32))
        pieces = [(round(at_s, 3), len(samples)) for at_s, samples in packets]
        return {"type": "audio", "t": pieces[0][0], "pieces": pieces, "sound": self._append(CALLER, data)}

    def _entry(self, at_s: float, item: object) -> Entry:
        fields: Entry
        match item:
            case Answer():
                kind, fields = "answer", self._answer(item)
            case Frames(images, max_slices):
                spans = [self._append(ATTACHMENTS, image) for image in images]
                kind, fields = "frames", {"images": spans, "max_slices": max_slices}
            case Start():
                kind, fields = "start", self._start(item)
            case Ended():
                kind, fields = "end", {"cause": item.cause.name.lower(), "message": item.message, "usage": item.usage}
            case _:
                kind, *names = _SIMPLE_ENTRIES[type(item)]
                fields = {name: getattr(item, name) for name in names}
                if isinstance(item, engine.TurnRules) and item.eagerness:
                    fields["eagerness"] = item.eagerness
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
            "sound": self._append(ASSISTANT, encode_pcm16(chunk.audio)) if chunk and chunk.audio is not None else None,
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
        return self._append(ATTACHMENTS, clip.astype("<f4").tobytes()) if isinstance(clip, np.ndarray) else clip
