"""Hums, coughs and household noises, made by formula from a seeded generator. They imitate recordings, and are none."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from duplex_model.engine import INPUT_RATE, Samples

_RING_HZ = 659, 784, 988

Wave = NDArray[np.float64]


def _times(seconds: float) -> Wave:
    return np.arange(int(seconds * INPUT_RATE), dtype=np.float64) / INPUT_RATE


def _curve(seconds: float, *corners: tuple[float, float]) -> Wave:
    """Each corner is a share of the length, and the value there."""
    shares, values = np.array(corners).T
    return np.asarray(np.interp(_times(seconds) / seconds, shares, values))


def _resonate(wave: Wave, peaks: Iterable[tuple[float, float, float]]) -> Wave:
    """Through resonances of (hertz, bandwidth, gain), to an RMS of 1."""
    size = len(wave) + INPUT_RATE // 10  # room to ring, so that the end does not wrap round
    hertz = np.fft.rfftfreq(size, 1 / INPUT_RATE)
    response = sum(gain * at * width / (at**2 - hertz**2 + 1j * hertz * width) for at, width, gain in peaks)
    shaped = np.fft.irfft(np.fft.rfft(wave, size) * response, size)[: len(wave)]
    return np.asarray((shaped - shaped.mean()) / shaped.std())


def _hiss(rng: Generator, seconds: float, *peaks: tuple[float, float, float]) -> Wave:
    return _resonate(rng.normal(size=len(_times(seconds))), peaks)


def _buzz(rng: Generator, hertz: Wave, roughness: float, slope: float) -> Wave:
    """The vocal folds: harmonics that fall off by `slope`, on a pitch that wavers."""
    waver = np.interp(np.arange(len(hertz)) / 160, np.arange(len(hertz)), rng.normal(0, roughness, len(hertz)))
    phase = 2 * np.pi * np.cumsum(hertz * (1 + waver)) / INPUT_RATE
    orders = np.arange(1, int(7000 / hertz.max()))[:, None]
    return np.asarray((np.sin(orders * phase) / orders**slope).sum(axis=0))


def _strike(rng: Generator, modes_hz: Sequence[float], decay_s: float, click: float) -> Wave:
    times = _times(5 * decay_s)
    ring = sum(
        np.sin(2 * np.pi * at * times) * np.exp(-times * n**0.5 / decay_s) / n for n, at in enumerate(modes_hz, 1)
    )
    return np.asarray(ring + click * rng.normal(size=len(times)) * np.exp(-times / 0.004))


def _series(rng: Generator, count: int, gaps_s: tuple[float, float], make: Callable[[], Wave]) -> Wave:
    """Several of a sound, each at a strength of its own, with a gap from one start to the next."""
    mixed, start = np.zeros(0), 0
    for index in range(count):
        part = make() * (rng.uniform(0.5, 1) if index else 1)
        mixed = np.pad(mixed, (0, max(0, start + len(part) - len(mixed))))
        mixed[start : start + len(part)] += part
        start += int(rng.uniform(*gaps_s) * INPUT_RATE)
    return mixed


def in_a_room(rng: Generator, wave: Wave, rate: int = INPUT_RATE) -> Wave:
    times = np.arange(rate // 4) / rate
    response = 0.012 * rng.normal(size=len(times)) * np.exp(-times / rng.uniform(0.03, 0.06))
    response[0] = 1
    size = len(wave) + len(times)
    return np.fft.irfft(np.fft.rfft(wave, size) * np.fft.rfft(response, size), size)


def through_a_small_speaker(rng: Generator, speech: Samples, rate: int) -> Samples:
    """As loud as before, and in a room. It loses 12 dB an octave below a resonance between 500 and 1,000 Hz."""
    size = 1 << len(speech).bit_length()
    ratio = 1j * np.fft.rfftfreq(size, 1 / rate) / rng.uniform(500, 1000)
    thin = np.fft.irfft(np.fft.rfft(speech, size) * ratio**2 / (ratio**2 + ratio + 1), size)[: len(speech)]
    wave = in_a_room(rng, thin, rate)
    return np.asarray(wave * np.linalg.norm(speech) / np.linalg.norm(wave), np.float32)


def hum(rng: Generator, syllables: int) -> Wave:
    """Closed lips. Two syllables have a breath between them, and the second rises."""
    seconds = rng.uniform(0.5, 0.65)
    if syllables == 2:
        pitch = _curve(seconds, (0, 1.03), (0.35, 0.95), (0.55, 1.1), (1, 1.45))
        voice = _curve(seconds, (0, 0), (0.05, 0.8), (0.3, 0.8), (0.4, 0.1), (0.5, 0.1), (0.6, 1), (0.85, 0.9), (1, 0))
        breath = _curve(seconds, (0.3, 0), (0.45, 1), (0.6, 0))
    else:
        pitch = _curve(seconds, (0, 1.2), (0.3, 1.25), (1, 0.9))
        voice = _curve(seconds, (0.05, 0), (0.2, 1), (0.7, 0.8), (1, 0))
        breath = _curve(seconds, (0, 0), (0.08, 1), (0.25, 0))
    nose = (260, 90, 1), (1050, 200, 0.05), (2200, 250, 0.05)
    voiced = _resonate(_buzz(rng, rng.uniform(105, 210) * pitch, 0.006, 1), nose)
    return voice * voiced + 0.05 * breath * _hiss(rng, seconds, (300, 200, 1), (1100, 500, 1), (2400, 700, 0.6))


def cough(rng: Generator, count: int) -> Wave:
    """Each has a burst as the glottis opens, a rush of air, and a rough voiced close."""
    size, pitch = rng.uniform(0.85, 1.25), rng.uniform(130, 330)
    throat = [(size * at, width, gain) for at, width, gain in ((520, 220, 1), (1450, 320, 0.7), (2500, 450, 0.4))]

    def one() -> Wave:
        seconds = rng.uniform(0.24, 0.38)
        burst = _hiss(rng, seconds, *throat, (4000, 3000, 0.4))
        burst *= _curve(seconds, (0, 0), (0.02, 1), (0.1, 0.7), (0.22, 0))
        air = _hiss(rng, seconds, *throat, (3600, 1200, 0.25))
        air *= _curve(seconds, (0, 0), (0.1, 0.5), (0.55, 0.2), (1, 0))
        folds = _resonate(_buzz(rng, pitch * _curve(seconds, (0, 1.3), (1, 0.7)), 0.07, 0.6), throat)
        close = rng.uniform(0.15, 0.6)
        return burst + air + folds * _curve(seconds, (0, 0), (0.04, 0.5), (0.2, 0), (0.55, 0), (0.7, close), (1, 0))

    return _series(rng, count, (0.26, 0.38), one)


def _knocks(rng: Generator) -> Wave:
    modes = rng.uniform(0.8, 1.3) * np.array([140, 260, 430, 790, 1300])
    return _series(rng, 3, (0.16, 0.22), lambda: _strike(rng, list(modes), 0.03, 0.4))


def _door(rng: Generator) -> Wave:
    thud = _strike(rng, sorted(rng.uniform(55, 420, 7)), 0.1, 1)
    rattle = _hiss(rng, 0.6, (300, 400, 1), (2500, 2000, 0.3))[: len(thud)]
    return thud + 0.4 * rattle * np.exp(-np.arange(len(thud)) / 900)


def _typing(rng: Generator) -> Wave:
    return _series(rng, 9, (0.06, 0.18), lambda: _strike(rng, list(rng.uniform(400, 4500, 4)), 0.006, 1))


def _dishes(rng: Generator) -> Wave:
    return _series(rng, 4, (0.05, 0.25), lambda: _strike(rng, sorted(rng.uniform(1800, 7000, 5)), 0.07, 0.5))


def _claps(rng: Generator) -> Wave:
    return _series(rng, 3, (0.2, 0.3), lambda: _hiss(rng, 0.06, (1300, 900, 1)) * np.exp(-_times(0.06) / 0.009))


def _ringtone(rng: Generator) -> Wave:
    return _series(rng, 4, (0.15, 0.151), lambda: _strike(rng, list(rng.choice(_RING_HZ) * np.array([1, 4])), 0.09, 0))


def _chair(rng: Generator) -> Wave:
    seconds = rng.uniform(0.5, 0.8)
    judder = _buzz(rng, _curve(seconds, (0, 60), (0.5, rng.uniform(100, 160)), (1, 70)), 0.15, 0.2)
    scrape = _resonate(judder, [(at, 90, 1) for at in rng.uniform(300, 2800, 5)])
    scrape += 0.3 * _hiss(rng, seconds, (2500, 3000, 1))
    return scrape * _curve(seconds, (0, 0), (0.08, 1), (0.8, 0.8), (1, 0))


def _paper(rng: Generator) -> Wave:
    def crackle() -> Wave:
        return np.diff(rng.normal(size=321)) * np.exp(-_times(0.02) / rng.uniform(0.001, 0.006))

    return _series(rng, 60, (0.003, 0.03), crackle)


def _dog(rng: Generator) -> Wave:
    pitch, mouth = rng.uniform(280, 480), [(rng.uniform(650, 900), 200, 1), (1600, 300, 0.6), (2900, 500, 0.2)]

    def bark() -> Wave:
        voiced = _resonate(_buzz(rng, pitch * _curve(0.18, (0, 0.8), (0.3, 1.2), (1, 0.6)), 0.05, 0.7), mouth)
        return (voiced + 0.5 * _hiss(rng, 0.18, *mouth)) * _curve(0.18, (0, 0), (0.12, 1), (0.5, 0.7), (1, 0))

    return _series(rng, 2, (0.3, 0.4), bark)


def _car(rng: Generator) -> Wave:
    engine = _resonate(_buzz(rng, _curve(1.2, (0.3, 95), (0.7, 78)), 0.02, 1), [(180, 200, 1)])
    return (0.6 * engine + _hiss(rng, 1.2, (900, 1200, 1))) * _curve(1.2, (0, 0.05), (0.5, 1), (1, 0))


NOISES: dict[str, Callable[[Generator], Wave]] = {
    "knocking": _knocks,
    "a dog": _dog,
    "typing": _typing,
    "dishes": _dishes,
    "a chair scraping": _chair,
    "a door slamming": _door,
    "a ringtone": _ringtone,
    "clapping": _claps,
    "paper": _paper,
    "a passing car": _car,
}
