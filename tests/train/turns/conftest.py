import pytest

from tests.train.turns.made import tiny_minicpmo, tiny_whisper


@pytest.fixture(scope="session")
def whisper(tmp_path_factory):
    return tiny_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="session")
def minicpmo(tmp_path_factory):
    return tiny_minicpmo(tmp_path_factory.mktemp("minicpmo"))


@pytest.fixture(params=["whisper", "minicpmo"])
def model(request):
    return request.getfixturevalue(request.param)
