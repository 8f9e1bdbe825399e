from functools import cache

import numpy as np
import pytest
import soxr

from duplex_model.cascade.tts.synthesis import Synthesiser
from duplex_model.engine import INPUT_RATE, OUTPUT_RATE


@pytest.fixture(scope="session")
def say():
    synthesiser = Synthesiser.load("en_US-ljspeech-medium", threads=1)
    return cache(lambda text: soxr.resample(synthesiser.speak(text), OUTPUT_RATE, INPUT_RATE))


@pytest.fixture(params=["silence", "hiss", "white", "brown", "hum", "clicks"])
def noise(request):
    ticks = np.arange(2 * INPUT_RATE)
    white = np.random.default_rng(0).normal(size=len(ticks))
    brown = white.cumsum() - white.cumsum().mean()
    return {
        "silence": 0 * white,
        "hiss": 0.003 * white,
        "white": 0.1 * white,
        "brown": 0.3 * brown / np.abs(brown).max(),
        "hum": 0.1 * np.sin(2 * np.pi * 60 * ticks / INPUT_RATE),
        "clicks": 0.8 * (ticks % 4000 == 0),
    }[request.param].astype(np.float32)
