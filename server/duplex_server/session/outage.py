"""A lost connection, and the audio that the client kept meanwhile and sends when it is back.

An outage lasts until that backlog has been read. The reply is held for all that time, so the words on both sides of the
cut get one answer.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from duplex_model.engine import INPUT_RATE, Audio, AudioStalled, Backchannel, Note, Samples
from duplex_model.speech.activity import Detector, whole_frames
from duplex_server import limits
from duplex_server.events import Answer, AudioLost, Event, Request

AUDIO_STOPPED_S = 1.5  # without audio for this long, a client has stopped sending, as with push-to-talk
_STALL_S = 0.4  # a gap in the audio that is too short to be noticed before it ends, and too long for jitter
_CAUGHT_UP_S = 0.2  # audio that is no further behind the clock is live
_AHEAD_S = 1.0  # audio that is further ahead of it is a recording
_BACKLOG_SPEED = 2  # a backlog comes at least this many times faster than it was spoken
_DRAINED_S = 0.01  # a wait this long shows that nothing was left in the socket
_PATIENCE_S = 0.5  # for audio at that speed, from a client that may have kept none
_UNIT_S = 1.0  # an engine with less audio than this unanswered is waiting for more
_KEPT_BEFORE_S, _KEPT_AFTER_S = 0.4, 1.0  # of the silence around speech
_MOST_PIECES = 64
_FRAGMENT_END_S = 0.6
_SPEECH_PROBABILITY = 0.2  # low, since what is skipped is never heard
_QUIET_LEVEL = 10 ** (-55 / 20)
_LONGEST_PIECE = 2 * INPUT_RATE  # a longer message would keep the detector on the event loop for too long
_FRAGMENT = Note("system", "The connection lost part of what the user just said. Ask them to say it again.")


class Outage:
    """An `Observer`, and a filter for the client's requests. It does no I/O."""

    def __init__(self, clock: Callable[[], float], new_detector: Callable[[], Detector] | None) -> None:
        self.full_duplex = False  # the engine works as long on silence as on speech, and cannot forget
        self.active = False
        self._clock, self._new_detector = clock, new_detector
        self._unreachable = self._skips = False
        self._reply, self._reply_at = 0, 0.0
        self._piece_s = 0.0
        self._back_at = 0.0
        self._audio_until = clock()  # when the latest sample would have come, had nothing held it up
        self._slack_s = 0.0  # the time spent waiting, beyond what a backlog would take
        self._engine_behind_s = self._sent_s = 0.0
        self._silence = _Silence(None)
        self._margin: deque[Audio] = deque()
        self._muted_until = self._microphone_at = 0.0

    def update(self, *, unreachable: bool, waiting_s: float) -> None:
        """`waiting_s` is for how long the next message has been awaited."""
        now = self._clock()
        if unreachable or self._unreachable:
            if self.full_duplex and not self._skips:
                self._skips, self._silence = True, _Silence(self._new_detector)
            self.active, self._unreachable, self._back_at, self._slack_s = True, unreachable, now, 0
        elif self.active:
            behind_s = now - self._audio_until
            received = self._slack_s + waiting_s > (_DRAINED_S if behind_s < _CAUGHT_UP_S else _PATIENCE_S)
            heard = not self._skips or self._engine_behind_s < _UNIT_S
            gives_up = behind_s < -_AHEAD_S or now - self._back_at > limits.RESUME_TIMEOUT_S
            self.active = not ((received and heard) or gives_up)
            self._skips &= self.active

    def on_message(self, waited_s: float) -> None:
        """A stall counts as an outage if a reply began during it, since the caller has heard nothing of that yet."""
        now = self._clock()
        was_streaming = self._piece_s > 0 and now - waited_s - self._audio_until < _CAUGHT_UP_S
        if self.active:
            self._slack_s += min(waited_s, now - self._back_at)
        elif was_streaming and waited_s - self._piece_s > _STALL_S and self._reply_at > now - waited_s:
            self.active, self._back_at, self._slack_s = True, now, 0

    def filter(self, request: Request) -> Iterator[Request]:
        """Yields what the call gets in place of the request."""
        if isinstance(request, Audio | AudioLost | AudioStalled):
            if not self.active and self._clock() - self._microphone_at > AUDIO_STOPPED_S:
                self._muted_until = 0
            self._microphone_at = self._clock()
        if isinstance(request, AudioLost):
            self._silence, self._muted_until = _Silence(self._new_detector), self._clock() + limits.RESUME_TIMEOUT_S
            self._margin.clear()
            if not self.full_duplex:  # first, since the pause could be all that the turn lacks to end
                yield Backchannel()
            yield Audio(np.zeros(round(request.PAUSE_S * INPUT_RATE), np.float32))
            yield _FRAGMENT if self.full_duplex else Backchannel()
        elif isinstance(request, Audio):
            yield from self._filter_audio(request)
        else:
            yield request

    def on_request(self, request: Request) -> None:
        if isinstance(request, Audio):
            self._sent_s += _seconds(request)
            self._engine_behind_s += _seconds(request)

    def on_event(self, event: Event) -> None:
        if isinstance(event, Answer):
            self._engine_behind_s = self._sent_s - event.output.heard_s
            if event.reply and event.reply > self._reply:
                self._reply, self._reply_at = event.reply, self._clock()

    def _filter_audio(self, audio: Audio) -> Iterator[Audio]:
        now, self._piece_s = self._clock(), _seconds(audio)
        self._audio_until = self._audio_until + self._piece_s if self.active else now
        self._slack_s = max(0, self._slack_s - _seconds(audio) / _BACKLOG_SPEED)
        muted, skips = now < self._muted_until, self._skips
        silent_s = self._silence.add(audio.samples) if muted or skips else 0
        if muted:  # the rest of a sentence whose middle was lost
            audio = replace(audio, samples=np.zeros_like(audio.samples))
            if silent_s >= _FRAGMENT_END_S or len(audio.samples) > _LONGEST_PIECE:
                self._muted_until = 0
        if skips and silent_s - _seconds(audio) >= _KEPT_AFTER_S:  # or the call might never catch up
            self._margin.append(audio)
            while len(self._margin) > 1 + _KEPT_BEFORE_S / _seconds(audio) or len(self._margin) > _MOST_PIECES:
                self._margin.popleft()
        else:
            while self._margin:
                yield self._margin.popleft()
            yield audio


class _Silence:
    """Measures the time since the latest speech, by its level if there is no detector."""

    def __init__(self, new_detector: Callable[[], Detector] | None) -> None:
        self._detector = new_detector() if new_detector else lambda frame: float(frame.std() > _QUIET_LEVEL)
        self._unframed: Samples = np.zeros(0, np.float32)
        self._samples = 0

    def add(self, samples: Samples) -> float:
        if len(samples) > _LONGEST_PIECE:
            self._samples = 0
            return 0
        frames, self._unframed = whole_frames(self._unframed, samples)
        for frame in frames:
            self._samples = 0 if self._detector(frame) > _SPEECH_PROBABILITY else self._samples + len(frame)
        return self._samples / INPUT_RATE


def _seconds(audio: Audio) -> float:
    return len(audio.samples) / INPUT_RATE
