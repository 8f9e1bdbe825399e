"""Detects when the caller starts to speak, finishes or interrupts. It reads no clock and does no I/O."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from duplex_model.engine import Samples
from duplex_model.speech.partial_transcript import PartialTranscript
from duplex_model.speech.turns import (
    FRAME_MS,
    LONG_FRAMES,
    LONGEST_FRAMES,
    MARGIN_FRAMES,
    Cue,
    EndOfTurnPolicy,
    TurnDetector,
)
from duplex_server.events import Speech
from duplex_server.turn_taking.interruption import InterruptionPolicy

_OVERLAP_END_MS = 320  # of silence
_SILENT_PROBABILITY = 0.2
_FIRST_WORD_MS = 256  # of speech, before it is worth asking for its words
_NEXT_WORD_MS = 96
_CLICK_MS = 128  # speech that ends sooner has no word in it
_PARTIAL_TIMEOUT_MS = 1000  # of silence, while the recogniser has yet to answer
_OVERLAP_MARGIN_FRAMES = 256 // FRAME_MS  # kept from before the onset, since the detector is late
_OVERLAP_FRAMES = 3000 // FRAME_MS


class Overlap(Enum):
    """Speech over a reply is `STARTED`, and then one of the other three."""

    STARTED = auto()
    INTERRUPTION = auto()
    BACKCHANNEL = auto()  # the reply goes on, and the speech gets no answer
    REPLY_ENDED = auto()  # so the speech is an ordinary turn


@dataclass
class _OverlapState:
    speech_ms: int
    began_earlier: bool  # the caller was speaking before the reply played
    silence_ms: int = 0
    awaits_partial: bool = False
    requested_ms: int = 0
    judged_ms: int = 0  # this much speech was recognised to its end, and was no interruption


@dataclass(frozen=True)
class PartialRequest:
    """Asks for a partial transcript of an overlap. The answer goes to `TurnTracker.on_partial`."""

    samples: Samples
    finished: bool
    overlap: _OverlapState
    speech_ms: int


@dataclass(frozen=True)
class Utterance:
    """A turn's audio, to be transcribed. A long turn comes in several, of which the `last` may be empty."""

    frames: list[Samples]
    ended_s: float
    last: bool


Decision = Speech | Overlap | Utterance


class TurnTracker:
    def __init__(self, end_of_turn: EndOfTurnPolicy, interruption: InterruptionPolicy, *, has_recogniser: bool) -> None:
        """Without `has_recogniser` there is no recogniser, and an overlap is judged by its length."""
        self.detector = TurnDetector(end_of_turn)
        self.ends_turns = True  # otherwise only `commit` does
        self.emits_speech_events = False  # whether to yield `Speech`
        self.emits_utterances = False  # whether to yield each `Utterance`
        self.interrupting = False  # from an interruption until the caller stops
        self._interruption, self._has_recogniser = interruption, has_recogniser
        self._now_s = self._began_s = self._spoken_until_s = 0.0
        self._start_emitted = False
        self._silent_ms = 0
        self._overlap: _OverlapState | None = None
        self._overlap_frames: deque[Samples] = deque(maxlen=_OVERLAP_FRAMES)
        self._utterance_frames: deque[Samples] = deque()
        self._has_speech = False  # in those frames
        self._continues = False  # an utterance of this turn has been yielded

    @property
    def in_overlap(self) -> bool:
        return self._overlap is not None

    @property
    def silent(self) -> bool:
        """Whether nothing has lately come near to speech."""
        return self._silent_ms >= _OVERLAP_END_MS and not self._overlap

    @property
    def awaits_audio(self) -> bool:
        """Whether something has begun that only more audio can end."""
        return self.in_overlap or self._start_emitted or self._has_speech or self._continues

    def on_frame(self, frame: Samples, probability: float, now_s: float, *, over_reply: bool) -> list[Decision]:
        """`now_s` is a position in the caller's audio. `over_reply` means that a reply plays and may be cut."""
        detector, self._now_s = self.detector, now_s
        if not detector.in_turn:
            self._began_s = max(0, now_s - MARGIN_FRAMES * FRAME_MS / 1000)
        before_ms, cue = detector.speech_ms, detector.step(probability)
        new_ms = max(0, detector.speech_ms - before_ms)
        self._silent_ms = self._silent_ms + FRAME_MS if probability < _SILENT_PROBABILITY else 0
        decisions = [*self._collect(frame, cue, new_ms), *self._judge(frame, new_ms, over_reply)]
        if not detector.in_turn and self._start_emitted:
            self._start_emitted = False
            decisions += [Speech(False, now_s)] * self.ends_turns
        elif detector.in_turn and not (self._overlap or over_reply):  # a client stops its player at this event
            decisions += self._speech_started()
        return decisions

    def partial_request(self) -> PartialRequest | None:
        """One is open at a time, until `on_partial`."""
        overlap, speaking = self._overlap, self.detector.speaking
        if not overlap or not self._has_recogniser or overlap.awaits_partial:
            return None
        if speaking:
            due = overlap.speech_ms >= max(_FIRST_WORD_MS, overlap.requested_ms + _NEXT_WORD_MS)
        else:
            due = self._needs_partial(overlap)
        if not due:
            return None
        overlap.awaits_partial, overlap.requested_ms = True, overlap.speech_ms
        return PartialRequest(np.concatenate(self._overlap_frames), not speaking, overlap, overlap.speech_ms)

    def on_partial(self, request: PartialRequest, partial: PartialTranscript | None) -> list[Decision]:
        """`partial` is None if the recogniser had no time for it."""
        overlap = request.overlap
        overlap.awaits_partial = False
        if overlap is not self._overlap or partial is None:
            return []
        if self._interruption.interrupts_by_words(partial, finished=request.finished):
            return list(self._end_overlap(overlap, Overlap.INTERRUPTION))
        if request.finished:
            overlap.judged_ms = request.speech_ms
        return []

    def commit(self) -> list[Decision]:
        """The caller says that their turn is over."""
        self.detector.end_turn()
        self._start_emitted = False
        return list(self._end_utterance())

    def discard(self) -> list[Decision]:
        """The caller withdraws what they have just said."""
        self._has_speech = False
        return self.commit()

    def flush(self) -> list[Decision]:
        """Ends whatever has begun, because no frames will come for a while."""
        self._overlap, self.interrupting = None, False
        self._overlap_frames.clear()
        return self.commit()

    def _speech_started(self) -> Iterator[Decision]:
        if self.emits_speech_events and self.ends_turns and not self._start_emitted:
            self._start_emitted = True
            yield Speech(True, self._began_s)

    def _collect(self, frame: Samples, cue: Cue | None, new_ms: int) -> Iterator[Decision]:
        if not self.emits_utterances:
            return
        if new_ms:
            self._has_speech, self._spoken_until_s = True, self._now_s
        self._utterance_frames.append(frame)
        length = len(self._utterance_frames)
        if cue is Cue.END and self.ends_turns:
            yield from self._end_utterance()
        elif not self._has_speech:
            if length > MARGIN_FRAMES:
                self._utterance_frames.popleft()
        elif (cue is Cue.PAUSE and length >= LONG_FRAMES) or length >= LONGEST_FRAMES:
            yield from self._end_utterance(last=False)

    def _end_utterance(self, *, last: bool = True) -> Iterator[Decision]:
        if self._has_speech or self._continues:
            yield Utterance([*self._utterance_frames] * self._has_speech, self._spoken_until_s, last)
        self._has_speech, self._continues = False, not last
        self._utterance_frames.clear()

    def _judge(self, frame: Samples, new_ms: int, over_reply: bool) -> Iterator[Decision]:
        stopped = self.detector.silence_ms >= _OVERLAP_END_MS
        self.interrupting &= not stopped
        self._overlap_frames.append(frame)
        if not (overlap := self._overlap):
            while len(self._overlap_frames) > _OVERLAP_MARGIN_FRAMES:
                self._overlap_frames.popleft()
            if new_ms and over_reply and not self.interrupting:
                self._overlap = _OverlapState(new_ms, began_earlier=self.detector.speech_ms > _CLICK_MS)
                yield Overlap.STARTED
            return
        overlap.speech_ms += new_ms
        overlap.silence_ms = 0 if new_ms else overlap.silence_ms + FRAME_MS
        if not over_reply:
            yield from self._end_overlap(overlap, Overlap.REPLY_ENDED)
        elif self._interruption.interrupts_by_length(overlap.speech_ms):
            yield from self._end_overlap(overlap, Overlap.INTERRUPTION)
        elif stopped and (not self._needs_partial(overlap) or overlap.silence_ms >= _PARTIAL_TIMEOUT_MS):
            yield from self._end_overlap(overlap, Overlap.BACKCHANNEL)

    def _needs_partial(self, overlap: _OverlapState) -> bool:
        return self._has_recogniser and overlap.speech_ms >= _CLICK_MS and overlap.judged_ms < overlap.speech_ms

    def _end_overlap(self, overlap: _OverlapState, outcome: Overlap) -> Iterator[Decision]:
        self._overlap = None
        self.interrupting = outcome is Overlap.INTERRUPTION and self.detector.silence_ms < _OVERLAP_END_MS
        if outcome is Overlap.INTERRUPTION:
            yield from self._speech_started()
        elif outcome is Overlap.BACKCHANNEL:
            self._has_speech &= overlap.began_earlier  # the end of a longer turn is still transcribed
            yield from self._end_utterance()
            if not self._start_emitted:
                self.detector.end_turn()
        yield outcome
