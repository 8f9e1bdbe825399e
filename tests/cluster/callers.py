"""Callers of a cluster on the fake engine, which names its process."""

import json
from contextlib import asynccontextmanager

from tests.server.client import append, dial, second


@asynccontextmanager
async def call(server, **options):
    """A call that has started, and can be resumed."""
    async with dial(server, max_queue=None, **options) as client:  # acknowledgements pile up while a test waits
        await client.start(extensions={"resume": True})
        client.engine_pid = client.created["engine"]["details"]["pid"]
        yield client


async def next_event(client):
    while (event := await client.event())["type"] == "session.ack":
        pass
    return event


async def answer(client):
    """Sends a second of sound, and returns the number of the unit that answers it."""
    await client.send(append(second(0.5)))
    index = None
    while True:
        event = await next_event(client)
        assert event["type"] in ("response.output.delta", "session.warning"), event
        index = event.get("chunk_index", index)
        if event.get("unit_done"):
            return index


@asynccontextmanager
async def resumed(server, dropped, **options):
    """The first event after the request is left to be read."""
    ticket = {name: dropped.created[name] for name in ("session_id", "resume_token")}
    async with dial(server, "mode=audio&resume=1", **options) as client:
        await client.send(json.dumps({"type": "session.resume", **ticket, "last_seq": 10**6}))
        yield client


async def hang_up(client):
    await client.send(json.dumps({"type": "session.close"}))
    return await client.goodbye()
