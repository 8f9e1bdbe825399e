"""Tokens, sidebands, agents and the audio routes on the real program: with several front ends, and behind a gateway."""

import asyncio
import base64
import json
import socket
import subprocess
import threading
from contextlib import AsyncExitStack, ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import Queue

import httpx
import openai
import pytest
from openai.types.realtime import ClientSecretCreateResponse
from websockets.asyncio.client import connect

from tests.cluster import program as cluster
from tests.server import fakes
from tests.server.backend.calls import SECRET
from tests.server.client import Client, append, second
from tests.server.clips import tone
from tests.server.protocols.live.record import LiveRecord
from tests.server.protocols.openai.record import Record, b64, message, pcm
from tests.server.protocols.telephone.line import AUTH_TOKEN, TwilioLine, ring, stream_url
from tests.server.transports.webrtc.caller import caller_with, post_offer
from tests.serving import ROOT, environment, serve

KEYS = {name: f"{name}-key-0123456789abcdef" for name in ("ours", "theirs")}
ENV = {"DUPLEX_CLUSTER_KEY": "the-clusters-own-secret", "DUPLEX_WEBHOOK_SECRET": "signing secret"}
ENV["DUPLEX_TWILIO_AUTH_TOKEN"] = AUTH_TOKEN


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="module", params=["front ends", "cluster"])
def server(request, tmp_path_factory):
    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            webhooks.put((self.rfile.read(int(self.headers["Content-Length"])), dict(self.headers)))
            self.send_response(204)
            self.end_headers()

    folder, webhooks = tmp_path_factory.mktemp("site"), Queue()
    with ExitStack() as stack:
        receiver = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Receiver))
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        stack.callback(receiver.shutdown)
        hook = f"http://127.0.0.1:{receiver.server_port}/calls"
        (folder / "agents.toml").write_text(f'[booking]\ninstructions = "{SECRET}"\nwebhook = "{hook}"\n')
        (folder / "keys.toml").write_text("".join(f'[{name}]\nkey = "{key}"\n' for name, key in KEYS.items()))
        flags = ["--api-keys", folder / "keys.toml", "--agents", folder / "agents.toml"]
        if request.param == "cluster":
            with socket.create_server(("127.0.0.1", 0)) as free:
                reports = f"127.0.0.1:{free.getsockname()[1]}"
            for _ in range(2):
                command = [*cluster.REPLICA, reports, folder, folder / "agents.toml"]
                replica = stack.enter_context(subprocess.Popen(command, cwd=ROOT, env=environment(ENV)))
                stack.callback(replica.kill)
            served = serve(*flags, "--replicas", 0, "--reports", reports, env=ENV, program=cluster.PROGRAM)
        else:
            served = serve(*flags, "--front-ends", 2, env=ENV, program=fakes.PROGRAM)
        yield (running := stack.enter_context(served)), webhooks
        assert "Traceback" not in running.log()


def sdk_of(server, key):
    sockets = f"{server.url.replace('http', 'ws', 1)}/v1"
    return openai.AsyncOpenAI(api_key=key, base_url=f"{server.url}/v1", websocket_base_url=sockets, max_retries=0)


async def get(server, path, key=KEYS["ours"]):
    async with httpx.AsyncClient(timeout=60) as http:
        return await http.get(f"{server.url}/v1/{path}", headers={"Authorization": f"Bearer {key}"})


async def until(record, connection, kind):
    async with asyncio.timeout(60):
        while (event := record.add(await connection.recv_bytes()))["type"] != kind:
            assert event["type"] != "error", event
    return event


async def test_a_backend_mints_a_token_for_an_agent_follows_the_call_and_gets_its_transcript(server):
    server, webhooks = server
    async with AsyncExitStack() as stack:
        ours, theirs = [await stack.enter_async_context(sdk_of(server, key)) for key in KEYS.values()]
        session = {"type": "realtime", "model": "booking", "instructions": "It is Ana."}
        minted = await ours.realtime.client_secrets.create(session=session, extra_body={"metadata": {"user": "7"}})
        ClientSecretCreateResponse.model_validate(minted.to_dict(), strict=True)
        assert b"Ana" not in base64.urlsafe_b64decode(minted.value[3:] + "==")
        offered = ["map.realtime", f"bearer.{minted.value}"]
        caller = await Client(
            await stack.enter_async_context(connect(server.realtime_url(), subprotocols=offered))
        ).start()
        call_id = caller.created["session_id"]
        assert [(call["id"], call["agent"]) for call in (await get(server, "realtime/calls")).json()["data"]] == [
            (call_id, "booking")
        ]
        assert (await get(server, "realtime/calls", KEYS["theirs"])).json()["data"] == []
        assert (await get(server, "realtime/calls", minted.value)).status_code == 401
        assert [agent["id"] for agent in (await get(server, "agents")).json()["data"]] == ["booking"]

        sidebands = [
            (Record(), await stack.enter_async_context(ours.realtime.connect(call_id=call_id))) for _ in range(3)
        ]
        for record, connection in sidebands:  # one of them has reached another front end
            assert (await until(record, connection, "session.created"))["session"][
                "instructions"
            ] == f"{SECRET}\n\nIt is Ana."
        for stranger, code in ((theirs, "call_not_found"), (sdk_of(server, minted.value), "invalid_api_key")):
            async with stranger.realtime.connect(call_id=call_id) as connection:
                assert (await connection.recv()).error.code == code
        await sidebands[0][1].conversation.item.create(item=message("A note.", "system"))
        await until(*sidebands[0], "conversation.item.done")
        await caller.send(append(second(0.5)))
        for record, connection in sidebands:
            assert (await until(record, connection, "response.output_audio_transcript.delta"))["delta"] == " unit 0"
        live = (await get(server, f"realtime/calls/{call_id}/transcript")).json()
        assert [item["text"] for item in live["items"]] == ["A note.", "unit 0"]

        with pytest.raises(openai.NotFoundError):
            await theirs.realtime.calls.hangup(call_id)
        await ours.realtime.calls.hangup(call_id)
        error, closed, code = await caller.goodbye()
        assert (error, closed["reason"], code) == (None, "server_hangup", 1000)
        body, headers = await asyncio.to_thread(webhooks.get, timeout=60)
        ours.webhooks.verify_signature(body, headers, secret=ENV["DUPLEX_WEBHOOK_SECRET"])
        ended = (await get(server, f"realtime/calls/{call_id}/transcript")).json()
        assert (json.loads(body)["data"], ended["metadata"]) == (ended, {"user": "7"})
        assert (await get(server, f"realtime/calls/{call_id}/transcript", KEYS["theirs"])).status_code == 404


@pytest.mark.parametrize("body", [{"locked": True}, {"agnet": "booking"}, {"metadata": {"a": "b"}, "freeze": True}])
async def test_a_misspelt_field_gives_no_open_token(server, body):
    async with sdk_of(server[0], KEYS["ours"]) as sdk:
        with pytest.raises(openai.BadRequestError, match=f"{list(body)[-1]}.* is not a field of a token"):
            await sdk.realtime.client_secrets.create(extra_body=body)


async def test_a_telephone_call_needs_a_signature_has_one_stream_and_tells_its_numbers(server):
    server, webhooks = server
    assert (await ring(server.url, "booking", secret="another account's")).status_code == 403
    assert (await ring(server.url, "booking", sent={"From": "+15550000000"})).status_code == 403
    assert (await ring(server.url, "nobody")).status_code == 400
    url = stream_url(await ring(server.url, "booking", call="CA1"))
    assert stream_url(await ring(server.url, "booking", call="CA1", algorithm="HMAC_SHA256")) == url
    async with connect(url) as stream:
        line = TwilioLine(stream.send)
        await line.start()
        await line.say(tone(1.2, 8000))
        assert json.loads(await stream.recv())["event"] == "media"
        for refused in (url, f"{url}x"):
            async with connect(refused) as second_stream:
                await second_stream.wait_closed()
            assert second_stream.close_code == 1008
        await line.send("stop")
        async for text in stream:
            line.receive(text)
    assert (await ring(server.url, "booking", call="CA1")).status_code == 403
    body, _ = await asyncio.to_thread(webhooks.get, timeout=60)
    numbers = {"provider": "twilio", "provider_call_id": "CA1", "from": "+14155550123", "to": "+14155550199"}
    assert json.loads(body)["data"]["metadata"] == numbers


async def test_a_webrtc_call_with_a_token_is_its_keys(server):
    server, _ = server
    async with sdk_of(server, KEYS["ours"]) as sdk, caller_with(Record()) as caller:
        session = {"type": "realtime", "audio": {"input": {"format": {"type": "audio/pcmu"}}}}
        token = (await sdk.realtime.client_secrets.create(session=session)).value
        answer = (await post_offer(server, await caller.offer(), token)).raise_for_status()
        await caller.accept(answer.text)
        assert (await caller.until("session.updated"))["session"]["audio"]["input"]["format"]["type"] == "audio/pcm"
        caller.microphone.add(tone(3, 24_000))
        await caller.until("output_audio_buffer.started")
        call_id = answer.headers["Location"].rpartition("/")[2]
        assert (await get(server, f"realtime/calls/{call_id}/transcript")).json()["key"] == "ours"
        await sdk.realtime.calls.hangup(call_id)


async def test_live_has_a_sideband_and_a_hangup_and_refuses_forks(server):
    server, _ = server
    async with sdk_of(server, KEYS["ours"]) as sdk, sdk.live.connect() as connection:
        caller, backend = LiveRecord(), LiveRecord()
        await connection.session.start(session={"model": "gpt-live-1"})
        call_id = (await until(caller, connection, "session.started"))["session"]["id"]
        async with sdk.live.sideband.connect(session_id=call_id) as sideband:
            await until(backend, sideband, "session.started")
            await connection.session.input_audio.append(audio=b64(pcm([0.5] * 25_000)))
            await until(backend, sideband, "session.output_transcript.delta")
            async with sdk.live.forks.connect(session_id=call_id) as fork:
                assert "Forks are not supported" in (await fork.recv()).error.message
            await sdk.live.sessions.hangup(call_id)
            for record, each in ((backend, sideband), (caller, connection)):
                assert (await until(record, each, "session.closed"))["reason"] == "close_requested"
        assert caller.sound.max() > 0.4


async def test_the_audio_routes_reach_the_engine(server):
    server, _ = server
    async with sdk_of(server, KEYS["ours"]) as sdk:
        speech = await sdk.audio.speech.create(model="any", voice="alloy", input="one two three", response_format="pcm")
        assert (len(speech.content), speech.response.headers["content-type"]) == (3 * 4800, "audio/pcm")
        with pytest.raises(openai.BadRequestError, match="no recogniser"):
            await sdk.audio.transcriptions.create(model="any", file=speech.content)


async def test_a_server_without_keys_keeps_its_tokens_over_a_restart_and_refuses_anothers(tmp_path):
    async def first_event(server, token):
        async with connect(
            server.realtime_url("model=any"), additional_headers={"Authorization": f"Bearer {token}"}
        ) as socket:
            return json.loads(await socket.recv())

    session = {"type": "realtime", "tools": [{"type": "function", "name": "look"}]}
    with serve("--data-dir", tmp_path, program=fakes.PROGRAM) as server:
        async with sdk_of(server, "unused") as sdk:
            token = (await sdk.realtime.client_secrets.create(session=session)).value
    with serve("--data-dir", tmp_path, "--no-auth", program=fakes.PROGRAM) as server:
        assert (await first_event(server, token))["session"]["tools"][0]["name"] == "look"
        assert (await first_event(server, token[:-8]))["error"]["code"] == "invalid_api_key"
        assert (await get(server, "realtime/calls")).status_code == 403
