"""The events of OpenAI's protocols, as this suite's WebSocket calls send and receive them."""

from typing import Any

import orjson
from websockets.asyncio.client import ClientConnection

from duplex_bench.errors import BenchError


async def send(socket: ClientConnection, kind: str, **fields: object) -> None:
    await socket.send(orjson.dumps({"type": kind, **fields}), text=True)


async def receive(socket: ClientConnection) -> dict[str, Any]:
    event: dict[str, Any] = orjson.loads(await socket.recv())
    if event["type"] == "error":
        raise BenchError(f"The server refused the call: {event['error']['message']}")
    return event
