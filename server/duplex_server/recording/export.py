"""Exports a recording as a stereo wav file, a transcript and image files."""

import heapq
import os
import wave
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from duplex_model.engine import INPUT_RATE, OUTPUT_RATE, Samples
from duplex_model.history import call_item, reply_item
from duplex_server.media.audio_codecs import encode_pcm16
from duplex_server.recording.layout import Entry
from duplex_server.recording.reader import Recording

_GAP_S = 0.25  # a lasting delay above this is a gap in the audio, and a shorter one is network jitter


class Piece(NamedTuple):
    """One message of the caller's audio."""

    arrived_s: float
    samples: Samples


class Line(NamedTuple):
    at_s: float
    text: str
    item: str = ""  # its id in the call's history


@dataclass
class Reply:
    at_s: float
    text: str = ""
    finished: bool = False
    heard: Entry | None = None  # if it was cut off


def pieces_of(recording: Recording, entry: Entry) -> list[Piece]:
    times, counts = zip(*entry["pieces"], strict=True)
    return list(map(Piece, times, np.split(recording.samples(entry), np.cumsum(counts)[:-1])))


def replies_of(entries: list[Entry]) -> dict[int, Reply]:
    replies: dict[int, Reply] = {}
    for entry in entries:
        if entry["type"] == "answer" and entry["reply"] is not None and not entry["status_only"]:
            reply = replies.setdefault(entry["reply"], Reply(entry["t"]))
            reply.text += entry["text"]
            reply.finished |= entry["end_of_turn"]
        elif entry["type"] == "heard" and entry["reply"] in replies:
            replies[entry["reply"]].heard = entry
    return replies


def printable(text: str) -> str:
    """The text on one line, without control characters."""
    return "".join(character if character.isprintable() else " " for character in text).strip()


def clock(at_s: float) -> str:
    minutes, tenths = divmod(round(at_s * 10), 600)
    return f"{minutes:02}:{tenths / 10:04.1f}"


class Timeline:
    """Places both sides in time, as a player that follows the server's playback events would have played them."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self.replies = replies_of(recording.entries)
        self._caller = [piece for entry in recording.of("audio") for piece in pieces_of(recording, entry)]
        self._ends_s = np.cumsum([len(piece.samples) for piece in self._caller]) / INPUT_RATE
        self._delays_s = list(self._find_delays())
        self._speech = list(self._place_speech())

    def stereo(self) -> np.ndarray:
        """PCM16 at `OUTPUT_RATE`, with the caller on the left."""
        import soxr

        placed = zip(self._caller, self._ends_s, self._delays_s, strict=True)
        heard = [(round((end + late) * INPUT_RATE) - len(each.samples), each.samples) for each, end, late in placed]
        sides = soxr.resample(mixed_track(heard), INPUT_RATE, OUTPUT_RATE), mixed_track(self._speech)
        stereo = np.zeros((max(map(len, sides)), 2), "<i2")
        for channel, side in enumerate(sides):
            stereo[: len(side), channel] = np.frombuffer(encode_pcm16(side), "<i2")
        return stereo

    def transcript(self) -> str:
        recording, header = self._recording, self._recording.header
        about = [f"Call {header['call']}, {header['began']}, engine {header['engine']['name']}"] if header else []
        warnings = (Line(entry["t"], f"Warning: {entry['message']}") for entry in recording.of("warning"))
        in_order = heapq.merge(_in_history_order(self._items(), recording), warnings, key=lambda line: line.at_s)
        last_s = self._call_time(self._ends_s.max(initial=0))
        end = (Line(max(entry["t"], last_s), f"End: {entry['cause']}") for entry in recording.of("end"))
        lines = [f"[{clock(line.at_s)}] {line.text}" for line in (*in_order, *end)]
        return "".join(f"{printable(line)}\n" for line in (*about, *recording.problems, *lines))

    def _find_delays(self) -> Iterator[float]:
        """The total length of the gaps before each piece. A delay that was caught up later is not a gap."""
        late_s = np.array([piece.arrived_s for piece in self._caller]) - self._ends_s
        delay_s = 0.0
        for lasting_s in np.minimum.accumulate(late_s[::-1])[::-1]:
            delay_s = round(lasting_s, 3) if lasting_s > delay_s + _GAP_S else delay_s
            yield delay_s

    def _call_time(self, heard_s: float) -> float:
        """The call time of a position in the caller's audio."""
        index = min(bisect_left(self._ends_s, heard_s), len(self._delays_s) - 1)
        return heard_s + self._delays_s[index] if self._delays_s else 0

    def _place_speech(self) -> list[tuple[int, Samples]]:
        """Also sets each reply's `at_s` to when it starts to play."""
        buffer_s = self._recording.header.get("engine", {}).get("playback_buffer_ms", 0) / 1000
        speech: list[tuple[int, Samples]] = []
        played: dict[int, int] = {}
        free_at = 0
        for entry in self._recording.entries:
            if entry["type"] == "lead":
                buffer_s = entry["lead_ms"] / 1000
            if entry["type"] == "interrupt":  # the client has flushed its player
                free_at = min(free_at, round(entry["t"] * OUTPUT_RATE))
                while speech and speech[-1][0] >= free_at:
                    speech.pop()
                speech[-1:] = [(at, samples[: free_at - at]) for at, samples in speech[-1:]]
            if entry["type"] != "answer" or entry["status_only"] or (number := entry["reply"]) is None:
                continue
            reply, first = self.replies[number], number not in played
            due_s = max(entry["t"], self._call_time(entry["heard_s"])) + buffer_s * (not played.get(number))
            at, samples = max(free_at, round(due_s * OUTPUT_RATE)), self._recording.samples(entry)
            if first:
                reply.at_s, played[number] = at / OUTPUT_RATE, 0
            if reply.heard:
                samples = samples[: max(0, round(reply.heard["played_s"] * OUTPUT_RATE) - played[number])]
            if len(samples):
                speech.append((at, samples))
                free_at, played[number] = at + len(samples), played[number] + len(samples)
        return speech

    def _items(self) -> Iterator[Line]:
        for entry in {entry["turn"]: entry for entry in self._recording.of("transcript")}.values():
            if entry["text"]:
                at_s = self._call_time(entry["heard_s"]) if entry["heard_s"] else entry["t"]
                yield Line(at_s, f"Caller: {entry['text']}", entry.get("item") or f"turn-{entry['turn']}")
        for entry in self._recording.entries:
            match entry:
                case {"type": "text"} | {"type": "note", "role": "user"}:
                    yield Line(entry["t"], f"Caller, typed: {entry['text']}", entry.get("item", ""))
                case {"type": "note", "role": "assistant", "call": {"name": name, "arguments": arguments}}:
                    yield Line(entry["t"], f"Tool call: {name} {arguments}", entry["item"])
                case {"type": "note"}:
                    yield Line(entry["t"], f"Application, as {entry['role']}: {entry['text']}", entry.get("item", ""))
                case {"type": "tool_calls"}:
                    for call in entry["calls"]:
                        yield Line(entry["t"], f"Tool call: {call['name']} {call['arguments']}", call_item(call["id"]))
        for number, reply in self.replies.items():
            cut = f' [cut off after "{reply.heard["text"].strip()}"]' if reply.heard else ""
            yield Line(reply.at_s, f"Assistant: {reply.text.strip()}{cut}", reply_item(number))


def _in_history_order(lines: Iterable[Line], recording: Recording) -> Iterator[Line]:
    """Repeats the history's edits. Lines that it never placed, such as all those of format 1, go by their time."""
    order: list[str] = []
    removed: set[str] = set()
    for entry in recording.entries:
        if entry["type"] == "place":
            order.insert(order.index(entry["after"]) + 1 if entry["after"] in order else 0, entry["item"])
        elif entry["type"] == "remove" and not entry["forgotten"]:
            removed.add(entry["item"])
    places = {item: place for place, item in enumerate(order)}
    kept = [line for line in lines if line.item not in removed]
    placed = sorted((line for line in kept if line.item in places), key=lambda line: (places[line.item], line.at_s))
    unplaced = sorted((line for line in kept if line.item not in places), key=lambda line: line.at_s)
    return heapq.merge(placed, unplaced, key=lambda line: line.at_s)


def export(recording: Recording, out: Path) -> list[Path]:
    """Writes into the folder `out`, under the recording's name. Raises `OSError`."""
    timeline, name = Timeline(recording), recording.folder.resolve().name
    paths = [out / f"{name}.wav", out / f"{name}.txt"]
    out.mkdir(mode=0o700, parents=True, exist_ok=True)
    with _open_private(paths[0]) as file, wave.open(file, "wb") as wav:
        wav.setparams((2, 2, OUTPUT_RATE, 0, "NONE", ""))
        wav.writeframes(timeline.stereo().tobytes())
    with _open_private(paths[1]) as file:
        file.write(timeline.transcript().encode())
    frames = [(entry["t"], span) for entry in recording.of("frames") for span in entry["images"]]
    if frames:
        paths.append(out / f"{name}-frames")
        paths[-1].mkdir(mode=0o700, exist_ok=True)
    for number, (at_s, span) in enumerate(frames, 1):
        if image := recording.attachment(span):
            suffix = "png" if image.startswith(b"\x89PNG") else "jpg"
            with _open_private(paths[-1] / f"{number:06}-{at_s:.1f}s.{suffix}") as file:
                file.write(image)
    return paths


def _open_private(path: Path) -> BinaryIO:
    return os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb")


def mixed_track(placed: list[tuple[int, Samples]]) -> Samples:
    track = np.zeros(max((at + len(samples) for at, samples in placed), default=0), np.float32)
    for at, samples in placed:
        track[at : at + len(samples)] = samples
    return track
