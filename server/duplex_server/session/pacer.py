"""Plays a call's replies on the server, for a client that plays whatever it gets and cannot be told to stop."""

import asyncio
import math
import re
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import numpy as np

from duplex_model.engine import OUTPUT_RATE, Heard, Samples
from duplex_server.events import Answer, Duck, Event, Flush, Lead, PacedAudio, Request
from duplex_server.turn_taking.playback import DUCKED_GAIN

_FRAME = OUTPUT_RATE // 25
_FRAME_S = _FRAME / OUTPUT_RATE
_LEAD_S = 0.06  # that the client has in hand against jitter, and still plays after an interruption
_REPORT_FRAMES = 6
_MOST_SAMPLES = 30 * OUTPUT_RATE
_LETTER_SAMPLES = OUTPUT_RATE // 15  # about the pace of speech, since a text comes before its audio's length is known
_WORD = re.compile(r"\s*(?:[\u3040-\u9fff]|[^\s\u3040-\u9fff]+)|\s+")


@dataclass
class _Reply:
    number: int
    starts_at: int = 0  # in the stream, unless the reply before it is still playing
    sent_text: str = ""
    added: int = 0  # samples
    played: int = 0
    ended: bool = False


class Pacer:
    """An `Observer`. Its stream has no gaps: between replies it is silent."""

    def __init__(self, buffer_ms: int) -> None:
        self._buffer = buffer_ms * OUTPUT_RATE // 1000
        self._replies: deque[_Reply] = deque()
        self._audio: deque[Samples] = deque()
        self._words: deque[tuple[_Reply, int, str]] = deque()  # each with its estimated end in its reply
        self._cut = _Reply(0)
        self._text = ""
        self._position = 0  # of the next frame in the stream
        self._gain = self._wanted_gain = 1.0
        self._room = asyncio.Event()

    def on_request(self, request: Request) -> None:
        pass

    def on_event(self, event: Event) -> None:
        match event:
            case Answer(chunk=chunk) if chunk and chunk.reply > self._cut.number:
                if not self._replies or self._replies[-1].number != chunk.reply:
                    self._replies.append(_Reply(chunk.reply, self._position + self._buffer))
                self._add(self._replies[-1], chunk.text, chunk.audio)
                self._replies[-1].ended = chunk.last
            case Lead(lead_ms=lead_ms):  # in whole frames, since a frame's last sample leaves with its first
                self._buffer = math.ceil(lead_ms * OUTPUT_RATE / 1000 / _FRAME) * _FRAME
            case Duck(ducked=ducked):
                self._wanted_gain = DUCKED_GAIN if ducked else 1
            case Flush(reply):
                self._cut = next((each for each in self._replies if each.number == reply), _Reply(reply, ended=True))
                self._wanted_gain = 1
                for waiting in (self._replies, self._audio, self._words):
                    waiting.clear()
            case Heard(reply, text) if reply == self._cut.number and text.startswith(self._cut.sent_text):
                self._text += text.removeprefix(self._cut.sent_text) if self._cut.played else ""

    async def wait_for_room(self) -> None:
        while sum(reply.added - reply.played for reply in self._replies) > _MOST_SAMPLES:
            self._room.clear()
            await self._room.wait()

    async def run(self, send: Callable[[PacedAudio], Awaitable[None]], report: Callable[[int, float], None]) -> None:
        """`report` is given a reply's id, and how much of it has left, which the client will play whatever follows."""
        clock, frames = asyncio.get_running_loop().time, 0
        due_at = clock() - _LEAD_S
        while True:
            samples, text, self._text = self._next_frame(), self._text, ""
            await send(PacedAudio(samples, text, frames * _FRAME_S))
            self._room.set()
            frames, due_at = frames + 1, due_at + _FRAME_S
            if not self._replies:  # catching up with silence would only delay all later speech
                due_at = max(due_at, clock() - _LEAD_S)
            elif frames % _REPORT_FRAMES == 0:
                report(self._replies[0].number, self._replies[0].played / OUTPUT_RATE)
            await asyncio.sleep(due_at - clock())

    def _add(self, reply: _Reply, text: str, audio: Samples | None) -> None:
        at = reply.added
        if text:  # the earlier text's audio ends here
            self._words = deque((of, min(place, at) if of is reply else place, word) for of, place, word in self._words)
        for word in _WORD.findall(text):
            at += len(word.encode()) * _LETTER_SAMPLES * (audio is not None)
            self._words.append((reply, at, word))
        if audio is not None and len(audio):
            self._audio.append(audio)
            reply.added += len(audio)

    def _next_frame(self) -> Samples:
        frame, filled, position = np.zeros(_FRAME, np.float32), 0, self._position
        self._position += _FRAME
        while self._replies and (filled := max(filled, self._replies[0].starts_at - position)) < _FRAME:
            reply = self._replies[0]
            while reply.played < reply.added and filled < _FRAME:
                piece, rest = np.split(self._audio.popleft(), [_FRAME - filled])
                self._audio.extendleft([rest] * bool(len(rest)))
                frame[filled : filled + len(piece)] = piece
                filled, reply.played = filled + len(piece), reply.played + len(piece)
            is_over = reply.played == reply.added and (reply.ended or len(self._replies) > 1)
            while self._words and self._words[0][0] is reply and (is_over or self._words[0][1] <= reply.played):
                word = self._words.popleft()[2]
                self._text += word if reply.sent_text or reply.number == 1 else f" {word.lstrip()}"
                reply.sent_text += word
            if not is_over:
                break
            self._replies.popleft()
        if self._gain != 1 or self._wanted_gain != 1:
            frame *= np.linspace(self._gain, self._wanted_gain, _FRAME, dtype=np.float32)
            self._gain = self._wanted_gain
        return frame
