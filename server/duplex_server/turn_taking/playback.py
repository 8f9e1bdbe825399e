"""Where the caller's player is, and what its loudspeaker gives out, as far as the server can tell.

Times and positions count samples at `INPUT_RATE`. A position is in the *stream*: all the call's speech, end to end.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from duplex_model.engine import INPUT_RATE, OUTPUT_RATE, Samples

DUCKED_GAIN = 0.2
_FADE = INPUT_RATE // 50
_GAIN_STEP = 16
_LATE = 3 * INPUT_RATE  # audio that is no later than this was held up on its way; after more, some is missing
_BURST_S = 0.25  # after such a gap, in which a client sends what it had kept
_MOST_DRIFT = INPUT_RATE * 3 // 10  # a report this far from the schedule replaces it
_KEPT = 5 * INPUT_RATE  # of what has been played, for its echo and for a player that turns out to be behind
_MOST_AUDIO = 30 * INPUT_RATE
_PADDING = np.zeros(OUTPUT_RATE // 20, np.float32)  # brings a reply's last samples out of the resampler


@dataclass
class _Span:
    """A part of the stream that plays without a break."""

    at: int
    start: int
    end: int

    @property
    def ends_at(self) -> int:
        return self.at + self.end - self.start


class Playback:
    """Its time is the clock's, moved on whenever the microphone's audio runs ahead of that."""

    def __init__(self, buffer_ms: int, clock: Callable[[], float], *, keep_audio: bool) -> None:
        self.reply = 0  # the latest
        self.in_outage = False  # the microphone's audio is late, and none of it is missing
        self.lead_ms = buffer_ms  # for which the player holds the next reply's first audio
        self._clock, self._skipped = clock, 0
        self._input_until = -_LATE
        self._burst_ends_s = 0.0
        self._open = False
        self._finished_reply = 0
        self._starts: deque[tuple[int, int]] = deque(maxlen=8)  # of the latest replies: number and position
        self._output_samples = 0
        self._spans: deque[_Span] = deque(maxlen=64)
        self._behind = 0  # the player against the spans, by its latest report
        self._held_at: int | None = None
        self._gains: deque[tuple[int, float]] = deque(maxlen=32)
        self._resampler = None
        if keep_audio:
            import soxr

            self._resampler = soxr.ResampleStream(OUTPUT_RATE, INPUT_RATE, 1, quality="MQ")
        self._audio, self._audio_start = np.zeros(0, np.float32), 0
        self._unresampled: Samples | None = None  # the latest speech, which need not wait for that on its way out

    @property
    def under_way(self) -> bool:
        """Whether more of the latest reply will come or be played."""
        if self.reply == self._finished_reply:
            return False
        return self._open or max(self._position(), self._starts[-1][1]) < self._sent

    @property
    def playing(self) -> bool:
        """Whether a reply that is under way has begun to play."""
        unfinished = (start for reply, start in self._starts if reply > self._finished_reply)
        position = self._position()
        return self.under_way and position > next(unfinished) and position != self._starts[-1][1]

    @property
    def played_s(self) -> float:
        """Of the latest reply."""
        return max(0, self._position() - self._starts[-1][1]) / INPUT_RATE

    @property
    def input_lag_s(self) -> float:
        """How long ago the microphone captured its latest audio, as far as that is known."""
        return min(max(0, self._now() - self._input_until), _LATE) / INPUT_RATE

    @property
    def sent_s(self) -> float:
        """Of the latest reply."""
        return (self._sent - self._starts[-1][1]) / INPUT_RATE

    @property
    def queued_ms(self) -> int:
        """How much of the finished replies the player has yet to play."""
        queued_s = (self._sent - self._position()) / INPUT_RATE - len(_PADDING) / OUTPUT_RATE
        return max(0, round(1000 * queued_s)) if self.under_way else 0

    def add(self, reply: int, samples: Samples | None, *, last: bool) -> None:
        """Takes speech at `OUTPUT_RATE` as it leaves for the caller."""
        if reply > self.reply:
            self.reply = reply
            self._starts.append((reply, self._sent))
        self._open = not last
        if samples is not None and len(samples):
            start = self._sent
            self._extend(samples)
            lead = self.lead_ms * INPUT_RATE // 1000 if start == self._starts[-1][1] else 0
            self._schedule(start, self._now() + lead)
        if last and self._sent > self._starts[-1][1]:
            start = self._sent
            self._extend(_PADDING)
            self._schedule(start, self._now())

    def report(self, reply: int, played_s: float) -> None:
        """A player that has yet to start, or has nothing left to play, says nothing about its pace."""
        start = dict(self._starts).get(reply)
        if start is None or reply <= self._finished_reply or self._held_at is not None or self.in_outage:
            return
        if _MOST_DRIFT < self._now() - self._input_until < _LATE:
            return  # it may have been held up just as the audio is
        position = start + round(played_s * INPUT_RATE)
        if reply == self.reply and not self._open and position >= self._sent - len(_PADDING):
            self._finished_reply = reply  # it was heard out
        if not start < position < self._sent - len(_PADDING):
            return
        due = [span.at + position - span.start for span in self._spans if span.start <= position < span.end]
        if due and abs(behind := self._now() - due[-1]) < _MOST_DRIFT:
            self._behind = behind
        else:
            self._seek(position)

    def flush(self) -> None:
        """The player drops all that it has, and whatever else comes of the latest reply."""
        self._stop()
        self._finished_reply = self.reply
        if self._held_at is not None:
            self._held_at = self._sent
        self._extend(_PADDING)

    def duck(self, ducked: bool) -> None:
        at = max(self._now(), self._gains[-1][0] + 1 if self._gains else 0)
        before, after = (1.0, DUCKED_GAIN) if ducked else (DUCKED_GAIN, 1.0)
        self._gains += [(at, before), (at + _FADE, after)]

    def hold(self, held: bool) -> None:
        if held and self._held_at is None:
            self._held_at = self._position() if self.under_way else self._sent
            self._stop()
        elif not held and self._held_at is not None:
            position, self._held_at = self._held_at, None
            self._seek(position)

    def repeat(self, seconds: float) -> None:
        """The last `seconds` of speech never arrived, and are being sent again."""
        if seconds and self._held_at is None and self.reply > self._finished_reply:
            self._seek(max(self._starts[-1][1], self._sent - round(seconds * INPUT_RATE)))

    def place_input(self, samples: int, echo_samples: int) -> int | None:
        """Places the microphone's next `samples` in time. Gives their start, unless nothing played so shortly before.

        While anything plays, the microphone's pieces follow each other exactly, however unevenly they arrive.
        """
        now = self._now()
        silent = not self._spans or self._spans[-1].ends_at < self._input_until - echo_samples
        if self.in_outage:
            self._input_until = now if silent else min(now, self._input_until + samples)
            return None if silent else self._input_until - samples
        if self._input_until + samples < now - _LATE:
            self._burst_ends_s = self._clock() + _BURST_S
        if silent or self._clock() < self._burst_ends_s:
            self._input_until = now - samples
        self._input_until += samples
        self._skipped += max(0, self._input_until - now)
        return None if silent else self._input_until - samples

    def loudspeaker(self, begin: int, end: int) -> Samples:
        self._resample()
        audio = np.zeros(end - begin, np.float32)
        for span in reversed(self._spans):
            if span.ends_at <= begin:
                break
            shift = span.start - span.at - self._audio_start  # from a time to its place in `_audio`
            first, stop = max(begin, span.at, -shift), min(end, span.ends_at, len(self._audio) - shift)
            if first < stop:
                audio[first - begin : stop - begin] = self._audio[first + shift : stop + shift]
        if self._gains and (self._gains[-1][0] > begin or self._gains[-1][1] != 1):
            times, gains = zip(*self._gains, strict=True)
            coarse = np.interp(np.arange(begin, end, _GAIN_STEP), times, gains).astype(np.float32)
            audio *= coarse.repeat(_GAIN_STEP)[: len(audio)]
        return audio

    @property
    def _sent(self) -> int:
        return self._output_samples * INPUT_RATE // OUTPUT_RATE

    def _now(self) -> int:
        return int(self._clock() * INPUT_RATE) + self._skipped

    def _position(self) -> int:
        if self._held_at is not None:
            return self._held_at
        now = self._now() - self._behind
        for span in reversed(self._spans):
            if span.at <= now:
                return min(span.end, span.start + now - span.at)
        return self._spans[0].start if self._spans else 0

    def _extend(self, samples: Samples) -> None:
        self._resample()
        self._output_samples, self._unresampled = self._output_samples + len(samples), samples

    def _resample(self) -> None:
        samples, self._unresampled = self._unresampled, None
        if self._resampler and samples is not None:
            dropped = max(self._position() - _KEPT, self._sent - _MOST_AUDIO) - self._audio_start
            dropped = min(max(0, dropped), len(self._audio))
            self._audio = np.concatenate([self._audio[dropped:], self._resampler.resample_chunk(samples)])
            self._audio_start += dropped

    def _schedule(self, start: int, earliest: int) -> None:
        if self._held_at is not None:
            return
        last = self._spans[-1] if self._spans else None
        if last and last.end == start and last.ends_at + max(0, self._behind) >= earliest:
            last.end = self._sent
        else:
            self._spans.append(_Span(max(earliest, last.ends_at if last else earliest), start, self._sent))

    def _stop(self) -> None:
        now = self._now()
        while self._spans and self._spans[-1].at > now:
            self._spans.pop()
        if self._spans:
            last = self._spans[-1]
            last.end = min(last.end, last.start + now - last.at)
        self._behind = 0

    def _seek(self, position: int) -> None:
        self._stop()
        if position < self._sent:
            self._spans.append(_Span(self._now(), position, self._sent))
