"""The requests that the server makes for an agent."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from openai import OpenAI

from duplex_server import limits
from duplex_server.agents.signed_http import RequestFailedError, SignedClient, signing_key
from duplex_server.agents.webhooks import RETRY_DELAYS_S, Webhooks
from tests.clock import simulated


@asynccontextmanager
async def backend(answer):
    async def handle(reader, writer):
        lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().splitlines()
        requests.append(head := dict(line.split(": ", 1) for line in lines[1:]))
        head["body"] = await reader.readexactly(int(head["Content-Length"]))
        writer.write(answer)
        await reader.read()
        writer.close()

    requests = []
    async with await asyncio.start_server(handle, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/hook?key=private", requests


@pytest.mark.parametrize("secret", ["plain secret", "whsec_c2VjcmV0IGJ5dGVz"])
async def test_openais_sdk_verifies_the_signature_and_an_endless_answer_is_cut(secret, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    client = SignedClient(signing_key(secret))
    async with backend(b"HTTP/1.1 200 OK\r\n\r\n" + b"x" * 100) as (url, requests):
        assert await client.post(url, "evt_1", b'{"a": 1}', 60, 10) == b"x" * 10
    (head,) = requests
    OpenAI(api_key="unused").webhooks.verify_signature(head.pop("body"), head, secret=secret)
    await client.close()


@pytest.mark.parametrize(
    ("answer", "timeout_s", "words"),
    [
        (b"HTTP/1.1 307 Moved\r\nLocation: /elsewhere\r\n\r\n", 60, "HTTP 307"),
        (b"nonsense\r\n\r\n", 60, "could not be reached"),
        (b"", 0.05, "within 0.05 s"),
    ],
)
async def test_a_failure_names_no_address_and_no_redirect_is_followed(answer, timeout_s, words):
    client = SignedClient(b"key")
    async with backend(answer) as (url, requests):
        with pytest.raises(RequestFailedError, match=words) as failure:
            await client.post(url, "evt_1", b"{}", timeout_s)
    assert "private" not in str(failure.value)
    assert len(requests) <= 1
    await client.close()


class Receiver:
    def __init__(self, failures):
        self.failures, self.attempts = failures, []

    async def post(self, url, message_id, body, timeout_s):
        self.attempts.append((url, message_id, json.loads(body)))
        if url != "up" and len(self.attempts) <= self.failures:
            raise RequestFailedError("It answered with HTTP 503.")

    async def close(self):
        pass


@pytest.mark.parametrize(("failures", "attempts"), [(0, 1), (3, 4), (99, len(RETRY_DELAYS_S) + 1)])
@simulated
async def test_a_webhook_is_tried_until_it_is_taken_or_given_up(failures, attempts, caplog):
    Webhooks(receiver := Receiver(failures)).send("down", "c1", b'{"items": []}')
    await asyncio.sleep(2 * sum(RETRY_DELAYS_S))
    assert receiver.attempts == receiver.attempts[:1] * attempts
    _, message_id, event = receiver.attempts[0]
    assert (message_id, event["id"], event["type"], event["data"]) == ("evt_c1", "evt_c1", "call.ended", {"items": []})
    assert ("given up" in caplog.text) == (failures == 99)


@simulated
async def test_waiting_webhooks_are_bounded_and_get_a_last_attempt_when_the_server_stops(monkeypatch, caplog):
    monkeypatch.setattr(limits, "WEBHOOK_BYTES", 50_000)
    webhooks = Webhooks(receiver := Receiver(999))
    for url, call_id in [("other", "first"), *(("down", str(number)) for number in range(20))]:
        webhooks.send(url, call_id, b"{}")
    await asyncio.sleep(100)
    receiver.failures, receiver.attempts = 0, []
    await webhooks.close()
    assert {each[1] for each in receiver.attempts} == {"evt_first", *(f"evt_{number}" for number in range(15, 20))}
    assert caplog.text.count("Too many are waiting") == 15
