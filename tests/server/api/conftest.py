import pytest
import pytest_asyncio

from duplex_server.media.voices import Voices
from tests.server.api.api import listening
from tests.server.fakes import FakeEngine
from tests.server.in_process import InProcess


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def running(tmp_path_factory):
    """A module's tests share the server, and so its media worker."""
    async with listening(InProcess(data_dir=tmp_path_factory.mktemp("data"), max_queue=0)) as api:
        yield api


@pytest.fixture
def api(running, tmp_path):
    running.server.use_engine(FakeEngine(max_calls=1))
    running.server.context.voices = Voices(tmp_path / "data")
    return running
