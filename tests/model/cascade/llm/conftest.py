import asyncio

import pytest

from duplex_model.cascade.llm.remote import RemoteChatModel, completion
from tests.model.cascade.llm.mock_server import KEY, Server


@pytest.fixture
async def server(monkeypatch):
    monkeypatch.setattr(completion, "RETRY_DELAYS_S", (0, 0))
    server = Server()
    async with await asyncio.start_server(server.handle, "127.0.0.1", 0) as server.listener:
        server.url = f"http://127.0.0.1:{server.listener.sockets[0].getsockname()[1]}"
        yield server


@pytest.fixture
async def connect(server):
    """Connects to `server`, which then forgets the requests of startup."""
    models = []

    async def connect(**options):
        server.key = KEY
        models.append(await RemoteChatModel.connect(server.url, None, KEY, 4000, **options))
        server.requests.clear()
        return models[-1]

    yield connect
    for model in models:
        await model.close()
