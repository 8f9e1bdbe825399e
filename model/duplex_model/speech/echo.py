"""Removes the assistant's own voice from the microphone's audio, with WebRTC's echo canceller (AEC3).

AEC3 is made to run on the client. It handles half a second of delay at most, and leaks echo for a second or two when
the delay changes. Over a network the delay is longer, and differs with each reply. So this module estimates the delay,
gives AEC3 an aligned reference signal, and mutes audio that is no louder than the expected echo.
AEC3 also mutes a caller who talks during its first seconds, so its output is used only if an echo is suspected, and
no caller is. While a caller talks, the prediction of an `EchoFilter` is subtracted instead.
AEC3 and the search for the delay are most of a call's CPU time, so each runs only while it can change the result.
"""

import math
from collections import deque

import numpy as np

from duplex_model.engine import INPUT_RATE, Samples
from duplex_model.speech.echo_filter import BLOCK, EchoFilter
from duplex_model.speech.echo_gate import ABOVE_ECHO, AUDIBLE_POWER, QUIET_POWER, EchoGate
from duplex_model.speech.offset import HARMLESS_OFFSET, ac_power

_MS = INPUT_RATE // 1000
_WINDOW = 192 * _MS  # of microphone audio, to correlate with the loudspeaker's
_LONG_WINDOW = 640 * _MS  # over which a first match must hold
_LONGEST_DELAY = 1200 * _MS
BEFORE_SAMPLES = _LONGEST_DELAY + _LONG_WINDOW
AFTER_SAMPLES = 300 * _MS  # a player may be ahead of its estimated position

_LAG = 8 * _MS  # of AEC3's output
_HEADROOM = 12 * _MS  # it needs the reference signal ahead of its echo
_STEP = 32 * _MS  # the minimum between two updates of the delay and the levels
_LEVEL = 40 * _MS
_INAUDIBLE_ECHO = 10 ** (-25 / 10)
_LOUDEST_NOISE = 10 ** (-35 / 10)
_ABOVE_NOISE = 10 ** (1.5 / 10)
_NOISE_DOUBLING = 6000 * _MS  # the time in which the estimate of the room's noise may double
_ECHO_TAIL = 500 * _MS
_MATCH_HOLD = 80 * _MS
_PAUSE = 300 * _MS  # between two sounds
_OFFSET_MEMORY = 200 * _MS
_SYLLABLE_STEPS, _MIN_INAUDIBLE, _HISTORY_STEPS = 13, 13, 128  # in steps

_DOWNSAMPLING = 4  # the search runs at a quarter of the rate
_ONES = np.ones(_DOWNSAMPLING, np.float32)
_SEARCH_FFT = 2880  # a quick size that holds the window and a third of the delays
_MATCH = 0.5  # of a correlation
_LONG_MATCH = 0.4
_MISSING = 10 ** (-15 / 10)  # of the power that an echo would have
_MOST_MISSING = 0.03  # of what was played
_LOCKED = 0.8  # such a match at the known delay needs no search
_CERTAIN = 0.9  # of evidence, which takes two close matches or five fair ones
_MEMORY = 200 * _MS  # of the evidence for each delay
_MOST_FAILURES = 64  # searches in a row without a match
_STEADY = 0.85  # a correlation that is this share of another is about as good
_SLOW_SEARCH = _WINDOW - _STEP  # between two searches that keep failing or agreeing, so they still hear all the audio

_MOST_MISMATCH = 0.35  # between the predicted echo's amplitude and the real one's
_HARMFUL = 2  # a residual over this share comes from a wrong prediction
_LEARNT = 320 * _MS  # by a new filter at once. It is then kept as long again, which bounds that cost


class EchoCanceller:
    """One call's echo canceller. It delays the audio by about 18 ms."""

    def __init__(self, offset: float) -> None:
        """`offset` is the microphone's DC offset so far. The output keeps it, since a step in it would be a click."""
        import pywebrtc_audio

        self._canceller = pywebrtc_audio.EchoCanceller(INPUT_RATE)
        self._delay, self._detector, self._gate = _DelayEstimator(), _EchoDetector(), EchoGate()
        self._captured, self._played = _SlidingWindow(_LONG_WINDOW), _SlidingWindow(BEFORE_SAMPLES)
        self._recent: Samples = np.zeros(_LONG_WINDOW, np.float32)
        self._filter: EchoFilter | None = None
        self._filtered: Samples = np.zeros((2, _WINDOW), np.float32)  # the latest audio, and its predicted echo
        self._filter_delay = self._filter_age = self._since_update = self._since_played = 0
        self._noise = _LOUDEST_NOISE
        self._found_gain = 0.0  # in power, of the first match
        self._offset = offset
        self._lagging: Samples = np.full(_LAG, offset, np.float32)
        self._unblocked: Samples = np.zeros((2, 0), np.float32)  # microphone and loudspeaker
        self._ready: Samples = np.full(BLOCK, offset, np.float32)

    @property
    def ruled_out(self) -> bool:
        """Whether there is clearly no echo. Pieces in which the microphone is quiet may then be skipped."""
        return self._detector.ruled_out

    def skip(self, pieces: int) -> None:
        self._detector.add_inaudible(pieces)

    def process(self, microphone: Samples, played: Samples) -> Samples:
        """`played` is the loudspeaker's audio up to `AFTER_SAMPLES` after these samples.

        It starts where the last `microphone` ended, or `BEFORE_SAMPLES` before this one.
        """
        count = len(microphone)
        loudspeaker = self._played.extend(played, provisional=AFTER_SAMPLES)[
            -(BEFORE_SAMPLES + count + AFTER_SAMPLES) :
        ]
        self._offset += (float(np.add.reduce(microphone)) - count * self._offset) / max(count, _OFFSET_MEMORY)
        offset = self._offset if abs(self._offset) > HARMLESS_OFFSET else 0.0
        self._recent = self._captured.extend(microphone - offset)[-_LONG_WINDOW:]
        self._since_update += count
        is_due, matches = self._since_update >= _STEP, False
        if is_due:
            matches = self._update_delay(loudspeaker[count:])
        start = BEFORE_SAMPLES - _reference_delay(self._delay.samples)
        both = np.concatenate([self._unblocked, [microphone, loudspeaker[start : start + count]]], axis=1)
        whole = both.shape[1] - both.shape[1] % BLOCK
        (near, far), self._unblocked = both[:, :whole], both[:, whole:]
        self._since_played = 0 if far.any() else self._since_played + whole
        cancels = not self._detector.ruled_out and self._since_played < _ECHO_TAIL
        centred, predicts = near - offset, whole and cancels and self._detector.has_matched
        echo = self._predict(centred, loudspeaker) if predicts else np.zeros(whole, np.float32)
        self._filtered = np.concatenate([self._filtered, [centred, echo]], axis=1)[:, -_WINDOW:]
        if predicts and _power(centred - echo) > _HARMFUL * _power(centred):
            echo[:] = 0
        if is_due:
            self._update_gate(loudspeaker[count:], matches=matches)
        output = np.concatenate([self._lagging, near - echo])
        output, self._lagging = output[:whole], output[whole:]
        if whole and cancels:
            clean = np.asarray(self._canceller.process(near, far), np.float32)  # it filters the offset out
            if self._detector.suspected:
                output = output if self._gate.has_caller else clean * np.float32(self._gate.open) + offset
                output = output.clip(-1, 1)
        self._ready = np.concatenate([self._ready, output])
        done, self._ready = self._ready[:count], self._ready[count:]
        return done

    def _predict(self, near: Samples, loudspeaker: Samples) -> Samples:
        """A new filter first learns from what came just before `near`."""
        waiting, learnt = self._unblocked.shape[1], near[:0]
        if self._filter is None:
            self._filter, self._filter_delay, self._filter_age = EchoFilter(), self._delay.samples, 0
            learnt = self._recent[: -len(near) - waiting][-_LEARNT:]
            learnt = learnt[len(learnt) % BLOCK :]
        self._filter_age += len(near)
        far = loudspeaker[: len(loudspeaker) - AFTER_SAMPLES - _reference_delay(self._filter_delay) - waiting]
        return self._filter.predict(np.concatenate([learnt, near]), far[-len(learnt) - len(near) :])[len(learnt) :]

    def _update_delay(self, loudspeaker: Samples) -> bool:
        """Returns whether the latest audio is mostly echo."""
        elapsed, before = self._since_update, self._delay.samples
        length = min(max(elapsed, _LEVEL), _WINDOW)
        captured = ac_power(self._recent[-length:])
        risen = self._noise * 2 ** (elapsed / _NOISE_DOUBLING)
        self._noise = max(min(captured, risen, _LOUDEST_NOISE), QUIET_POWER / _ABOVE_NOISE)
        floor = _ABOVE_NOISE * self._noise  # what is below this has no echo in it that anyone would hear
        searched = loudspeaker[_LONG_WINDOW - _WINDOW :]
        matches = self._delay.update(self._recent[-_WINDOW:], searched, elapsed, floor, self._detector)
        played = loudspeaker[_LONGEST_DELAY - self._delay.samples :][:_LONG_WINDOW]
        if matches and (self._detector.ruled_out or not self._detector.found):
            self._found_gain = _energies(self._recent[-_WINDOW:]).sum() / (_energies(played[-_WINDOW:]).sum() + 1e-12)
            matches = _has_lasted(self._recent, played, self._found_gain, certain=self._delay.certain)
        elif self._detector.is_tentative and not matches and _has_holes(self._recent, played, self._found_gain):
            self._detector.retract()
            self._gate = EchoGate()
        if self._delay.samples != before:
            self._gate.reset_if_early()
        power = _power(self._played_lately(loudspeaker, length))
        self._detector.step(captured, power, floor, elapsed, matches=matches, certain=matches and self._delay.certain)
        if captured > max(AUDIBLE_POWER, floor) and not searched.dot(searched):
            self._detector.forget_caller()
        return matches

    def _update_gate(self, loudspeaker: Samples, *, matches: bool) -> None:
        elapsed, self._since_update = self._since_update, 0
        length = min(max(elapsed, _LEVEL), _WINDOW)
        near, echo = self._filtered
        residual, end = near - echo, BEFORE_SAMPLES - self._delay.samples - self._unblocked.shape[1]
        holds = abs(residual @ echo) < _MOST_MISMATCH * (echo @ echo)  # with or without a caller on top of it
        if self._filter_delay != self._delay.samples and matches and not holds and self._filter_age >= _LEARNT:
            self._filter = None  # one that holds has followed a drift by itself
            self._gate.forget_residual()
        is_left = matches and (not holds or _similarity(residual, loudspeaker[end - _WINDOW : end]) >= _MATCH)
        captured, played = self._recent[-length:], self._played_lately(loudspeaker, length)
        self._gate.step(captured, residual[-length:] if holds else None, played, elapsed, is_left=is_left)

    def _played_lately(self, loudspeaker: Samples, length: int) -> Samples:
        end = BEFORE_SAMPLES - self._delay.samples
        return loudspeaker[end - length : end + _HEADROOM]


class _SlidingWindow:
    """The latest samples of a stream. They are moved only about once a second."""

    def __init__(self, length: int) -> None:
        self._length = self._end = length
        self._buffer: Samples = np.zeros(length, np.float32)

    def extend(self, samples: Samples, provisional: int = 0) -> Samples:
        """Returns a view of at least `length` samples and then these. The next replace the last `provisional` ones."""
        if self._end + len(samples) > len(self._buffer):
            room = np.zeros(len(samples) + INPUT_RATE, np.float32)
            self._buffer, self._end = np.concatenate([self._buffer[: self._end][-self._length :], room]), self._length
        end = self._end + len(samples)
        self._buffer[self._end : end], self._end = samples, end - provisional
        return self._buffer[:end]


class _EchoDetector:
    """Detects whether there is any echo."""

    def __init__(self) -> None:
        self._inaudible: deque[bool] = deque(maxlen=_HISTORY_STEPS)  # for each step of playback: no echo was audible
        self._only_noise: deque[bool] = deque(maxlen=_HISTORY_STEPS)  # likewise: the room was no louder than before
        self._certain_steps = 0
        self._since_match = _MATCH_HOLD
        self._quiet = self._sound_steps = 0  # the latter are those of the history since the room was last quiet

    @property
    def found(self) -> bool:
        return self._certain_steps > 0

    @property
    def is_tentative(self) -> bool:
        """Whether the echo has matched for no longer than a caller's syllable could."""
        return 0 < self._certain_steps < _SYLLABLE_STEPS

    def retract(self) -> None:
        self._certain_steps = 0

    @property
    def ruled_out(self) -> bool:
        """No caller talks over half of the playback, so that much signal means an echo too distorted to match."""
        if not self.found and sum(self._only_noise) >= max(_MIN_INAUDIBLE, 7 * len(self._only_noise) / 8):
            return True
        return sum(self._inaudible) >= (
            _MIN_INAUDIBLE if len(self._inaudible) < _HISTORY_STEPS else _HISTORY_STEPS // 2
        )

    @property
    def has_matched(self) -> bool:
        """Whether its delay is known, without which it cannot be predicted."""
        return self.found or self._since_match < _MATCH_HOLD

    @property
    def suspected(self) -> bool:
        return self.has_matched or len(self._inaudible) == _HISTORY_STEPS

    def add_inaudible(self, steps: int) -> None:
        self._inaudible.extend([True] * min(steps, _HISTORY_STEPS))
        self._sound_steps *= not steps

    def forget_caller(self) -> None:
        """The sound has outlasted any echo. It was a caller, who may talk over most of several replies in a row."""
        for _ in range(0 if self.found else min(self._sound_steps, len(self._inaudible))):
            self._inaudible.pop()
        self._sound_steps = 0

    def step(self, captured: float, played: float, floor: float, elapsed: int, *, matches: bool, certain: bool) -> None:
        self._since_match = 0 if matches else self._since_match + elapsed
        if certain:
            self._certain_steps += 1
            self._inaudible.clear()
        elif played > AUDIBLE_POWER:
            self._inaudible.append(captured < _INAUDIBLE_ECHO * played)
            self._only_noise.append(captured < floor)
            self._sound_steps += 1
        self._quiet = self._quiet + elapsed if captured < max(AUDIBLE_POWER, floor) else 0
        if self._quiet >= _PAUSE:
            self._sound_steps = 0


class _DelayEstimator:
    """Estimates by how many samples the microphone lags behind the loudspeaker."""

    def __init__(self) -> None:
        self.samples = 0
        self.certain = False
        self._failures = self._since_search = 0
        self._steady = math.inf  # the latest search's correlation at this delay, unless another was clearly better
        self._evidence: Samples = np.zeros((_LONGEST_DELAY + AFTER_SAMPLES) // _DOWNSAMPLING + 1, np.float32)

    def update(self, recent: Samples, loudspeaker: Samples, elapsed: int, floor: float, echo: _EchoDetector) -> bool:
        """Returns whether `recent` is mostly echo. A vowel matches others of its pitch, so evidence accumulates."""
        self._since_search += elapsed
        may_skip = self._since_search < _SLOW_SEARCH
        if may_skip and self._failures >= _MOST_FAILURES and not (echo.found or echo.ruled_out):
            return False
        audible, played = ac_power(recent) >= floor, loudspeaker[_LONGEST_DELAY - self.samples :][:_WINDOW]
        if audible and may_skip and self._steady < math.inf and echo.found and not echo.is_tentative:
            similarity = _similarity(recent, played)
            if similarity >= _STEADY * self._steady:
                return similarity >= _MATCH
        if audible and self.certain and _matches(recent, played):
            return True
        self._evidence *= math.exp(-elapsed / _MEMORY)
        self._since_search, self._steady = 0, math.inf
        correlation = (
            _correlation(_downsample(recent), _downsample(loudspeaker))
            if audible and loudspeaker.dot(loudspeaker)
            else None
        )
        if correlation is not None:
            self._evidence += correlation**2
        place, best = (_LONGEST_DELAY - self.samples) // _DOWNSAMPLING, int(self._evidence.argmax())
        self.certain = bool(self._evidence[best] > _CERTAIN)
        if correlation is None:
            return False
        near = slice(max(0, place - 1), place + 3)
        highest, here = float(correlation.max()), float(correlation[near].max())
        self._failures = 0 if highest >= _MATCH else self._failures + 1
        if correlation[best] < _MATCH or self._evidence[best] < 1.3 * self._evidence[near].max():
            self._steady = here if here >= _STEADY * highest else math.inf
            return here >= _MATCH
        starts = range(
            max(0, (best - 1) * _DOWNSAMPLING), min((best + 1) * _DOWNSAMPLING, len(loudspeaker) - _WINDOW) + 1
        )
        self.samples = _LONGEST_DELAY - max(starts, key=lambda start: abs(recent @ loudspeaker[start:][:_WINDOW]))
        return True


def _reference_delay(echo_delay: int) -> int:
    return max(echo_delay - _HEADROOM, -AFTER_SAMPLES)


def _power(samples: Samples) -> float:
    return float(samples.dot(samples)) / len(samples)


def _matches(first: Samples, second: Samples) -> bool:
    first, second = _downsample(first), _downsample(second)
    return float(first.dot(second)) ** 2 > _LOCKED**2 * float(first.dot(first)) * float(second.dot(second))


def _similarity(captured: Samples, played: Samples) -> float:
    """Their best correlation within a quarter of a millisecond, since a loudspeaker shifts the phase."""
    part, whole = _downsample(captured)[1:-1], _downsample(played)
    stretches = whole[:-2], whole[1:-1], whole[2:]
    best = max(abs(float(part.dot(each))) / math.sqrt(float(each.dot(each)) + 1e-12) for each in stretches)
    return best / math.sqrt(float(part.dot(part)) + 1e-12)


def _has_lasted(captured: Samples, played: Samples, gain: float, *, certain: bool) -> bool:
    """A caller's first syllable can match, more so in a similar voice. But what was played before it left no echo.

    At a `certain` delay, what is too loud for an echo is turned down, or a noise that has just ended would hide one.
    """
    louder = _energies(captured) / (ABOVE_ECHO * gain * _energies(played) + 1e-12)
    levelled = captured / np.sqrt(louder.clip(1)).repeat(_LEVEL) if certain else captured
    return _similarity(levelled, played) >= _LONG_MATCH and not _has_holes(captured, played, gain)


def _has_holes(captured: Samples, played: Samples, gain: float) -> bool:
    """Whether the microphone was quiet at moments at which an echo with this gain would have been loud."""
    got, gave = _energies(captured), _energies(played)
    gain = min(gain, got.sum() / (gave.sum() + 1e-12))  # a noise raises either, and must not make the rest seem quiet
    return bool(gave[got < _MISSING * gain * gave].sum() > _MOST_MISSING * gave.sum())


def _energies(samples: Samples) -> Samples:
    """Of each `_LEVEL`, as the search hears it."""
    samples = _downsample(samples)
    return np.add.reduceat(samples**2, range(0, len(samples), _LEVEL // _DOWNSAMPLING))


def _downsample(samples: Samples) -> Samples:
    sums: Samples = samples[: len(samples) // _DOWNSAMPLING * _DOWNSAMPLING].reshape(-1, _DOWNSAMPLING).dot(_ONES)
    return sums[1:] - sums[:-1]


def _correlation(part: Samples, whole: Samples) -> Samples:
    """The correlation of `part` with each stretch of `whole`, without its sign."""
    places, hop = len(whole) - len(part) + 1, _SEARCH_FFT - len(part) + 1
    rows = np.zeros((4, _SEARCH_FFT), np.float32)  # numpy transforms four rows at once, with vector instructions
    for row, samples in zip(rows, (whole, whole[hop:], whole[2 * hop :], part), strict=True):
        row[: len(samples)] = samples[:_SEARCH_FFT]
    spectra = np.fft.rfft(rows, norm="ortho")  # without a norm, it would compute in float64
    products = np.fft.irfft(spectra * spectra[3].conj())[:3, :hop].ravel()[:places]
    running = np.zeros(len(whole) + 1)
    np.add.accumulate(np.square(whole, dtype=np.float64), out=running[1:])
    energies = (running[len(part) :] - running[:places]).astype(np.float32)
    scale = np.sqrt(energies + (1e-4 * float(energies.max()) + 1e-12))
    correlation: Samples = np.abs(products) * (_SEARCH_FFT / math.sqrt(float(part.dot(part)) + 1e-12)) / scale
    return correlation
