from functools import cache

import pytest

from duplex_model.minicpmo import ModelOptions
from duplex_train.flow.synthesis import Checkpoint
from tests.model.minicpmo.folders import write_small_checkpoint


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_small_checkpoint(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="session")
def open_checkpoint(folder):
    @cache
    def opened(device="cpu"):
        return Checkpoint(ModelOptions(str(folder), device, max_calls=1, flow_steps=4))

    return opened
