"""Takes the assistant's own voice out of the microphone's sound, with WebRTC's canceller (AEC3).

That canceller expects to sit beside the loudspeaker: it looks back half a second at most, and takes about a second to
follow a change of delay. Across a network the delay is longer, and differs with each reply. So the delay is found here,
by correlation, and the canceller is given the loudspeaker's sound already in step.
"""

import numpy as np

from duplex_model.engine import INPUT_RATE, Samples

_WINDOW = INPUT_RATE * 192 // 1000  # of the microphone, which is looked for in the loudspeaker's sound
_LONGEST_DELAY = INPUT_RATE * 6 // 5
BEFORE_SAMPLES = _LONGEST_DELAY + _WINDOW
AFTER_SAMPLES = INPUT_RATE * 3 // 10  # a player may be ahead of where it is thought to be

_BLOCK = INPUT_RATE // 100  # the canceller's
_HEADROOM = INPUT_RATE * 24 // 1000  # it needs each sound before that sound's echo
_COARSE = 4  # the search runs at a quarter of the rate
_QUIET_POWER = 10 ** (-60 / 10)
_MATCH = 0.6  # of a correlation; other speech seldom comes as high
_ONLY_ECHO = 0.9
_REMNANT = 10 ** (-18 / 10)  # of the microphone's power; what the canceller leaves under this is echo too


class EchoCanceller:
    """One call's. The sound comes out about 18 ms late."""

    def __init__(self) -> None:
        import pywebrtc_audio

        self._canceller = pywebrtc_audio.EchoCanceller(INPUT_RATE)
        self._delay = 0
        self._recent: Samples = np.zeros(_WINDOW, np.float32)
        self._unblocked: Samples = np.zeros((2, 0), np.float32)  # microphone and loudspeaker
        self._ready: Samples = np.zeros(_BLOCK, np.float32)

    def process(self, microphone: Samples, loudspeaker: Samples) -> Samples:
        """`loudspeaker` is what was played from `BEFORE_SAMPLES` before these samples to `AFTER_SAMPLES` after them."""
        count = len(microphone)
        self._recent = np.concatenate([self._recent, microphone])[-_WINDOW:]
        match = self._follow(loudspeaker[count:])
        start = BEFORE_SAMPLES - max(self._delay - _HEADROOM, -AFTER_SAMPLES)
        both = np.concatenate([self._unblocked, [microphone, loudspeaker[start : start + count]]], axis=1)
        whole = both.shape[1] - both.shape[1] % _BLOCK
        (near, far), self._unblocked = both[:, :whole], both[:, whole:]
        if whole:
            clean = np.asarray(self._canceller.process(near, far), np.float32)
            if match > _ONLY_ECHO or _power(clean) < _REMNANT * _power(self._recent[-whole - _BLOCK :]):
                clean = np.zeros_like(clean)
            self._ready = np.concatenate([self._ready, clean.clip(-1, 1)])
        done, self._ready = self._ready[:count], self._ready[count:]
        return done

    def _follow(self, loudspeaker: Samples) -> float:
        """Moves the delay to where the recent sound matches clearly better, and says how well it then does."""
        if _power(self._recent) < _QUIET_POWER:
            return 0
        sharp = np.diff(self._recent)  # without this, any two vowels of one pitch would match

        def match(delay: int) -> float:
            start = _LONGEST_DELAY - delay
            played = np.diff(loudspeaker[start : start + _WINDOW])
            return abs(float(sharp @ played)) / float(np.sqrt(sharp @ sharp * (played @ played)) + 1e-9)

        if (present := match(self._delay)) > _ONLY_ECHO:
            return present
        place, likeness = _search(_coarse(self._recent), _coarse(loudspeaker))
        if likeness < _MATCH:
            return present
        near = _LONGEST_DELAY - place * _COARSE
        delays = range(max(near - _COARSE, -AFTER_SAMPLES), min(near + _COARSE, _LONGEST_DELAY) + 1)
        best, delay = max((match(delay), delay) for delay in delays)
        if best > max(_MATCH, present + 0.1):
            self._delay, present = delay, best
        return present


def _power(samples: Samples) -> float:
    return float(samples @ samples) / len(samples)


def _coarse(samples: Samples) -> Samples:
    return np.diff(samples[: len(samples) // _COARSE * _COARSE].reshape(-1, _COARSE) @ np.ones(_COARSE, np.float32))


def _search(part: Samples, whole: Samples) -> tuple[int, float]:
    """Where in `whole` the `part` fits best, and their correlation there."""
    size, places = 1 << (len(whole) - 1).bit_length(), len(whole) - len(part) + 1
    products = np.fft.irfft(np.fft.rfft(whole, size) * np.fft.rfft(part, size).conj(), size)[:places]
    running = np.concatenate([[0], np.cumsum(whole * whole, dtype=np.float64)])
    energies = running[len(part) :] - running[:places]
    likeness = np.abs(products) / np.sqrt((energies + 1e-4 * energies.max() + 1e-12) * (part @ part + 1e-12))
    place = int(likeness.argmax())
    return place, float(likeness[place])
