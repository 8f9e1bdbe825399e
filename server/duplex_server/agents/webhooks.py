"""Delivers the transcripts of agents' calls, and retries. They wait in memory alone."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from contextlib import suppress

import orjson

from duplex_server import limits
from duplex_server.agents.signed_http import RequestFailedError, SignedClient
from duplex_server.telemetry import logs

log = logging.getLogger(__name__)

RETRY_DELAYS_S = (1, 5, 30, 120, 600, 1800, 3600)
_AT_ONCE = 16  # for one address
_TASK_BYTES = 2**13
_CLOSE_TIMEOUT_S = 5.0


class Webhooks:
    def __init__(self, client: SignedClient) -> None:
        self._client = client
        self._waiting: dict[asyncio.Task[None], tuple[str, int]] = {}  # oldest first, with the address and the size
        self._bytes = Counter[str]()
        self._places: defaultdict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_AT_ONCE))
        self._closing = asyncio.Event()

    def send(self, url: str, call_id: str, transcript: bytes) -> None:
        event = {"id": f"evt_{call_id}", "object": "event", "type": "call.ended", "created_at": int(time.time())}
        body = orjson.dumps(event | {"data": orjson.Fragment(transcript)})
        task = asyncio.create_task(self._deliver(url, call_id, body), name=call_id)
        task.add_done_callback(self._forget)
        self._waiting[task] = url, len(body) + _TASK_BYTES
        self._bytes[url] += len(body) + _TASK_BYTES
        while self._bytes.total() > limits.WEBHOOK_BYTES:
            ((fullest, _),) = self._bytes.most_common(1)
            self._drop(next(task for task, (to, _) in self._waiting.items() if to == fullest), "Too many are waiting.")

    async def close(self) -> None:
        """Each gets one last attempt."""
        self._closing.set()
        if tasks := list(self._waiting):
            await asyncio.wait(tasks, timeout=_CLOSE_TIMEOUT_S)
        for task in list(self._waiting):
            self._drop(task, "The server is stopping.")
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._client.close()

    async def _deliver(self, url: str, call_id: str, body: bytes) -> None:
        for delay_s in (*RETRY_DELAYS_S, None):
            is_last = delay_s is None or self._closing.is_set()
            try:
                async with self._places[url]:
                    await self._client.post(url, f"evt_{call_id}", body, limits.WEBHOOK_TIMEOUT_S)
                return
            except RequestFailedError as error:
                if is_last:
                    _log_loss(call_id, str(error))
                    return
                log.warning("A webhook failed, and is tried again. %s", error, extra=logs.fields(call=call_id))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), delay_s)

    def _drop(self, task: asyncio.Task[None], reason: str) -> None:
        self._forget(task)
        if task.cancel():
            _log_loss(task.get_name(), reason)

    def _forget(self, task: asyncio.Task[None]) -> None:
        if held := self._waiting.pop(task, None):
            self._bytes[held[0]] -= held[1]


def _log_loss(call_id: str, reason: str) -> None:
    log.error("A webhook was not delivered, and is given up. %s", reason, extra=logs.fields(call=call_id))
