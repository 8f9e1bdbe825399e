"""Keys, slots, and clients that are slow, misbehave or disconnect."""

import asyncio
import itertools
from unittest.mock import AsyncMock

import numpy as np
import pytest
from starlette.requests import Request

from duplex_model.errors import EngineFaultError
from duplex_model.messages import Piece
from duplex_server import limits
from duplex_server.api.endpoint import BodyBudget, RequestContext
from duplex_server.api.errors import ApiError
from tests.server.api.api import body, listening, refusal, spoken, until
from tests.server.fakes import FakeEngine
from tests.server.in_process import InProcess

pytestmark = pytest.mark.asyncio(loop_scope="module")

CHAT = "/v1/chat/completions"


async def test_every_route_needs_the_key(tmp_path):
    server = InProcess(data_dir=tmp_path, max_queue=0)
    server.use_engine(FakeEngine())
    async with listening(server, "secret") as api:
        routes = [("POST", CHAT), ("GET", "/v1/models"), ("GET", "/v1/models/a"), ("DELETE", "/v1/voices/a")]
        for method, path in [*routes, ("GET", "/v1/voices"), ("POST", "/v1/voices")]:
            for headers in ({}, {"Authorization": "Bearer wrong"}):
                assert refusal(await api.http.request(method, path, headers=headers), 401)["code"] == "invalid_api_key"
        api.sdk.api_key = "secret"
        assert (await api.create()).choices[0].message.content == "one two"


@pytest.mark.parametrize("begun", [False, True])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_request_holds_a_slot_until_its_client_leaves(api, stream, begun):
    api.engine.script = [*[Piece("Hi", None)] * begun, asyncio.Event()]
    async with api.raw(body("a", stream=stream)) as reader:
        await until(lambda: api.engine.open_chats)
        if stream and begun:
            await reader.readuntil(b"Hi")
        assert "limit of calls (1)" in refusal(response := await api.post(), 429)["message"]
        assert response.headers["retry-after"] == "15"
    await until(lambda: not api.server.admission.calls)
    assert api.engine.open_chats == 0


async def test_a_client_that_stops_reading_loses_its_slot(api, monkeypatch):
    monkeypatch.setattr(limits, "SEND_TIMEOUT_S", 0.05)
    api.engine.script = itertools.repeat(Piece("", np.zeros(24_000, np.float32)))
    async with api.raw(body("a", stream=True, **spoken())) as reader:
        await reader.readuntil(b"data:")
        await until(lambda: not api.server.admission.calls)
        assert api.engine.open_chats == 0


async def test_a_server_that_is_loading_or_stopping_says_so(api, monkeypatch):
    engine = api.engine
    engine.script = [stopping := asyncio.Event(), EngineFaultError("The engine process exited with code 0.")]
    asking = asyncio.create_task(api.post())
    await until(lambda: engine.open_chats)
    api.server.admission.engine = None
    monkeypatch.setattr(api.server.context, "stopping", True)
    stopping.set()
    assert refusal(await asking, 503)["code"] == "shutting_down"
    for response in (await api.post(), await api.http.get("/v1/models")):
        assert (refusal(response, 503)["code"], response.headers["retry-after"]) == ("not_ready", "5")


async def test_a_slow_body_holds_no_slot_and_has_a_deadline(api, monkeypatch):
    async with api.raw(b"{", length=100):
        assert (await api.post()).status_code == 200
    monkeypatch.setattr(limits, "BODY_TIMEOUT_S", 0.05)
    async with api.raw(b"{", length=100) as reader:
        assert (await reader.read()).startswith(b"HTTP/1.1 408")


async def test_bodies_are_bounded_alone_and_together(api, monkeypatch):
    async def endless():
        for _ in range(limits.MESSAGE_BYTES // 2**20 + 1):
            yield bytes(2**20)

    async with api.raw(b"", length=limits.MESSAGE_BYTES + 1) as reader:
        assert b"413" in await reader.readline()
    assert str(limits.MESSAGE_BYTES) in refusal(await api.http.post(CHAT, content=endless()), 413)["message"]
    monkeypatch.setattr(limits, "SMALL_BODY_BYTES", 10)
    monkeypatch.setattr(limits, "MESSAGE_BYTES", 1000)
    monkeypatch.setattr(limits, "ALL_BODIES_BYTES", 2000)  # of which one owner has half
    api.engine.script = [asyncio.Event()]
    async with api.raw(body("a" * 800)):
        await until(lambda: api.engine.open_chats)
        assert "too many uploads" in refusal(await api.post("a" * 800), 429)["message"]
    await until(lambda: not api.server.admission.calls)
    api.engine.script = None
    assert (await api.post("a" * 800)).status_code == 200


@pytest.mark.parametrize("front_ends", [16, 17, 21, 64])
async def test_a_key_can_send_one_largest_body_however_many_front_ends_share_the_budget(front_ends):
    budget = BodyBudget(front_ends)

    async def read(size):
        receive = AsyncMock(return_value={"type": "http.request", "body": bytes(size)})
        return await RequestContext(Request({"type": "http", "headers": []}, receive), AsyncMock(), budget).read_body()

    assert len(await read(limits.MESSAGE_BYTES)) == limits.MESSAGE_BYTES
    with pytest.raises(ApiError, match="too many uploads"):
        await read(limits.SMALL_BODY_BYTES + 1)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not JSON"),
        (b"[]", "JSON object"),
        (b"\xff\xfe{\0", "UTF-8"),
        (b"[" * 1000, "nested"),
        (b"[" + b"[]," * 10**6, "limit of 10000"),  # large enough for the worker
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_bad_json_is_refused(api, data, cause):
    assert cause in refusal(await api.http.post(CHAT, content=data), 400)["message"]


async def test_a_large_body_means_the_same(api):
    response = await api.post(word := "a" * 2**20, max_tokens=10**6)
    assert response.json()["choices"][0]["message"]["content"] == word
    assert response.json()["warnings"][0]["code"] == "max_tokens_lowered"


async def test_a_chat_waits_in_the_queue_and_one_that_leaves_gives_up_its_place(tmp_path):
    server = InProcess(data_dir=tmp_path, max_queue=1)
    admission = server.admission
    server.use_engine(FakeEngine(1))
    async with listening(server) as api:
        async with admission.slot():
            async with api.raw({"messages": [{"role": "user", "content": "Hi."}]}):
                await until(lambda: admission.waiting)
            await until(lambda: not admission.waiting)
            asking = asyncio.create_task(api.post())
            await until(lambda: admission.waiting)
            refusal(await api.post(), 429)
        assert (await asking).status_code == 200
