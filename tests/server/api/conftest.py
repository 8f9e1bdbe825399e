import pytest
import pytest_asyncio

from duplex_server.media.voices import Voices
from duplex_server.options import ServerOptions
from duplex_server.session.manager import SessionManager
from tests.server.api.api import listening
from tests.server.fakes import FakeEngine


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def running(tmp_path_factory):
    """A module's tests share the server, and so its media worker."""
    async with listening(SessionManager(ServerOptions(data_dir=tmp_path_factory.mktemp("data"), max_queue=0))) as api:
        yield api


@pytest.fixture
def api(running, tmp_path):
    running.sessions.admission.engine = FakeEngine(max_calls=1)
    running.sessions.voices = Voices(tmp_path / "data")
    return running
