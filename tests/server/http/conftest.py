import pytest
import pytest_asyncio

from duplex_server.options import ServerOptions
from duplex_server.switchboard import Switchboard
from duplex_server.voices import Voices
from tests.server.fakes import FakeEngine
from tests.server.http.api import listening


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def running(tmp_path_factory):
    """A module's tests share the server, and so its media worker."""
    async with listening(Switchboard(ServerOptions(data_dir=tmp_path_factory.mktemp("data"), max_queue=0))) as api:
        yield api


@pytest.fixture
def api(running, tmp_path):
    running.switchboard.admission.engine = FakeEngine(max_calls=1)
    running.switchboard.voices = Voices(tmp_path / "data")
    return running
