from functools import cache

import pytest

from duplex_model.minicpmo import MiniCPMO, ModelOptions
from tests.model.minicpmo.folders import write_small_checkpoint


@pytest.fixture(scope="session")
def small_folder(tmp_path_factory):
    return write_small_checkpoint(tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="session")
def load_small(small_folder):
    @cache
    def load(device, precision="fp32"):
        options = ModelOptions(
            str(small_folder),
            device,
            max_calls=13,
            precision=precision,
            token2wav_precision=precision,
            trace=True,
        )
        return MiniCPMO.load(options)

    return load


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def model(request, load_small):
    """The tiny checkpoint in fp32, with speech. A test must return every page that it takes."""
    model = load_small(request.param)
    yield model
    assert {name: model.runtime.pools[name].pages_in_use for name in ("llm", "audio", "tts")} == {
        "llm": 0,
        "audio": 0,
        "tts": 0,
    }


@pytest.fixture
def cpu_model(load_small):
    return load_small("cpu")
