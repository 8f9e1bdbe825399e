import asyncio
from contextlib import suppress
from urllib.parse import parse_qsl, urlsplit

import pytest
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed

from duplex_server.auth.keys import ANYONE
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.protocols.selection import select_protocol
from duplex_server.recording import recorder
from duplex_server.recording.reader import Recording
from tests.server.fakes import FakeEngine
from tests.server.in_process import InProcess
from tests.serving import until


class _Socket:
    def __init__(self, connection):
        self._connection, self.close = connection, connection.close

    async def receive(self):
        with suppress(ConnectionClosed):
            return await self._connection.recv()
        raise EndOfCallError(Cause.DISCONNECTED)

    async def send(self, message):
        with suppress(ConnectionClosed):
            await self._connection.send(message)


class RecordingServer:
    """Real calls on loopback in this process, and a real store."""

    def __init__(self, data_dir):
        self._data_dir, self.owner = data_dir, ANYONE

    async def open(self, engine=None, **options):
        self.engine = engine or FakeEngine()
        self.in_process = InProcess(self.engine, **{"data_dir": self._data_dir, "record": True} | options)
        self.store = self.in_process.context.recordings
        await self.store.start()
        self.listener = await serve(self._connect, "127.0.0.1", 0)
        self.url = f"ws://127.0.0.1:{self.listener.sockets[0].getsockname()[1]}"
        return self

    def realtime_url(self, query):
        return f"{self.url}/v1/realtime?{query}"

    async def _connect(self, connection):
        protocol = select_protocol(dict(parse_qsl(urlsplit(connection.request.path).query)), []).protocol
        protocol.check_url()
        await self.in_process.sessions.connect(_Socket(connection), protocol, self.owner)

    async def recordings(self):
        """Once every call has ended, oldest first."""
        await self.in_process.sessions.all_closed()
        await until(lambda: not self.store._recorders)
        return sorted(map(Recording, self.store.root.iterdir()), key=lambda each: each.header["began"])

    @property
    def failures(self):
        return self.in_process.coordinator.metrics._counters["recording_failures"]._value.get()


@pytest.fixture
async def server(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "WRITE_EVERY_S", 0.01)
    server = RecordingServer(tmp_path)
    yield server
    server.listener.close()
    await asyncio.gather(server.listener.wait_closed(), server.store.close())
