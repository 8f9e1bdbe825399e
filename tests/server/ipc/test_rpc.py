import asyncio
import socket
from contextlib import asynccontextmanager

import pytest

from duplex_model.errors import EngineFaultError
from duplex_model.fairness import CALLER, Caller
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.ipc.rpc import Peer
from tests.serving import until

pytestmark = pytest.mark.timeout(30)


class Served:
    held = running = 0

    def refuse(self):
        raise EndOfCallError(Cause.FULL, "No room.", 3)

    def caller(self):
        return CALLER.get()

    def fail(self):
        raise KeyError("a secret")

    async def hang(self):
        self.running += 1
        try:
            await asyncio.Event().wait()
        finally:
            self.running -= 1

    @asynccontextmanager
    async def slot(self, name, on_progress):
        on_progress(name)
        self.held += 1
        try:
            yield
        finally:
            self.held -= 1


@pytest.fixture
async def peers():
    client, server = Peer(), Peer(Served())
    for peer, end in zip((client, server), socket.socketpair(), strict=True):
        await peer.channel.connect(end)
    yield client, server
    client.channel.close()
    server.channel.close()


async def test_our_errors_cross_whole_and_others_only_by_their_kind(peers):
    with pytest.raises(EndOfCallError, match="No room") as raised:
        await peers[0].call("refuse")
    assert (raised.value.cause, raised.value.retry_after_s) == (Cause.FULL, 3)
    with pytest.raises(EngineFaultError, match=r"^A worker failed with KeyError\.$"):
        await peers[0].call("fail")


async def test_a_method_works_for_whoever_its_caller_does(peers):
    for caller in (Caller("ann", "1"), Caller("bob", live=False)):
        CALLER.set(caller)
        assert await peers[0].call("caller") == caller


async def test_cancelling_a_call_cancels_its_method(peers):
    client, server = peers
    calling = asyncio.create_task(client.call("hang"))
    await until(lambda: server.served.running)
    calling.cancel()
    await until(lambda: not server.served.running)
    assert (client._pending, server._serving) == ({}, {})


async def test_a_context_is_released_before_its_exit_returns_and_when_its_holder_dies(peers):
    (client, server), progress = peers, []
    async with client.enter("slot", "first", on_progress=progress.append):
        assert (server.served.held, progress) == (1, ["first"])
    assert server.served.held == 0
    async with client.enter("slot", "second", on_progress=progress.append):
        server.disconnect("It died.")
        await until(lambda: not server.served.held)
    client.disconnect("It died.")
    with pytest.raises(EngineFaultError, match="It died"):
        await client.call("hang")
