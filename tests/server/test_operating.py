"""What an operator relies on, from outside, on the fake engine: keys, logs, restarts and stopping."""

import asyncio
import json
import os
import re
import signal
import socket
import sys
from functools import partial

import httpx
import openai
import pytest
from openbmb_realtime import RealtimeClient, SessionState

from duplex_model.errors import StartupError
from duplex_model.minicpmo.options import ModelOptions
from duplex_server import server as server_module
from duplex_server.auth.access import Access
from duplex_server.engine import client
from duplex_server.engine.selection import EngineChoice, EngineName
from duplex_server.frontend.front_end import FrontEndConfig
from duplex_server.options import ServerOptions
from tests.server import fakes
from tests.server.client import append, dial, second
from tests.server.fakes import PROGRAM
from tests.serving import ROOT, readings, serve, until

pytestmark = pytest.mark.timeout(120)

ANN, BOB = "ann-0123456789abcdef", "bob-0123456789abcdef"


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


async def test_keys_guard_every_route_part_owners_and_stay_out_of_the_log(tmp_path, monkeypatch):
    (keys := tmp_path / "keys.toml").write_text(f'[ann]\nkey = "{ANN}"\n[bob]\nkey = "{BOB}"\n')
    flags = "--api-keys", keys, "--log-format", "json", "--max-calls", 1, "--allow-origin", "https://app.test"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serve(*flags, program=PROGRAM) as server:
        async with httpx.AsyncClient(base_url=server.url, trust_env=False, timeout=60) as http:
            for path in ("/metrics", "/v1/models", "/v1/voices", "/v1/realtime/client_secrets", "/v1/other"):
                assert (await http.get(path, headers=bearer(ANN[:-1]))).status_code == 401
            assert (await http.get("/readyz")).json().keys() == {"ready", "needs_key", "end_of_turn", "engine"}
            asking = {"Origin": "https://app.test", "Access-Control-Request-Method": "POST"}
            assert (await http.options("/v1/voices", headers=asking)).status_code == 200

            clip = (ROOT / "assets/default_voice.wav").read_bytes()
            assert (await http.post("/v1/voices?name=mine", content=clip, headers=bearer(ANN))).status_code == 201
            assert (await http.get("/v1/voices", headers=bearer(BOB))).json()["data"] == []
            assert (await http.delete("/v1/voices/mine", headers=bearer(BOB))).status_code == 404
        async with dial(server, additional_headers=bearer(BOB)) as caller:
            await caller.send('{"type": "session.init", "payload": {"voice": "mine"}}')
            assert "no voice called" in (await caller.goodbye())[0]["message"]

        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=ANN) as sdk:
            token = (await sdk.realtime.client_secrets.create()).value
        async with dial(server, subprotocols=["map.realtime", f"bearer.{token}"]) as caller:
            await caller.start(voice="mine", system_prompt="A private prompt.", config={"private_name": 1})
            queued = asyncio.create_task(RealtimeClient(api_key=BOB, base_url=server.url).audio.connect(model="m"))
            await until(lambda: readings(server, BOB)["duplex_queue"] == 1)
        async with await queued as call:
            assert call.state == SessionState.READY
        log = server.log()
    assert not re.search(f"{ANN}|{BOB}|{token}|rivate|mine", log)
    lines = [line for line in map(json.loads, log.splitlines()) if line.get("call") == caller.created["session_id"]]
    assert [(line["message"], line["key"], line.get("cause")) for line in lines] == [
        ("Call started", "ann", None),
        ("Call ended", "ann", "disconnected"),
    ]


async def test_a_killed_engine_is_reported_to_everyone_and_started_again_and_sigterm_lets_a_call_finish():
    with serve("--max-calls", 2, "--drain-seconds", 600, program=PROGRAM) as server:
        async with dial(server) as talking, dial(server) as unstarted, dial(server) as waiting:
            await talking.start()
            assert (await waiting.event())["type"] == "session.queued"
            os.kill(talking.created["engine"]["details"]["pid"], signal.SIGKILL)
            for caller in (talking, unstarted, waiting):
                error, _, code = await caller.goodbye()
                assert (error["code"], error["retry_after_s"], code) == ("engine_restarting", 5, 1012)
        await until(lambda: (now := readings(server))["duplex_ready"] and now["duplex_engine_restarts_total"] == 1)

        async with dial(server) as caller:
            await caller.start()
            server.process.terminate()
            assert (await caller.event())["code"] == "server_stopping"
            ready = await asyncio.to_thread(httpx.get, f"{server.url}/readyz", trust_env=False)
            assert (ready.status_code, ready.json()["reason"]) == (503, "The server is stopping.")
            await caller.send(append(second(0.5)))
            assert (await caller.unit())[0]["text"] == " unit 0"
        assert server.process.wait() == 0
        assert "Traceback" not in server.log()


async def test_a_hung_engine_is_replaced_and_one_that_cannot_start_again_ends_the_server(monkeypatch):
    monkeypatch.setattr(server_module, "_RESTART_DELAYS_S", (0, 0))
    monkeypatch.setattr(sys, "path", [str(ROOT), *sys.path])
    models = iter(["", "refused", "", "crashing", "endless"])
    choice = EngineChoice(EngineName.AUTO, "", ModelOptions(), None)
    options = ServerOptions(no_recogniser=True)
    config = FrontEndConfig(options, Access(options), None)
    running = server_module.Server(config, choice, lambda _: partial(fakes.load, next(models)))
    admission = running.coordinator.admission
    with socket.create_server(("127.0.0.1", 0)) as listener:
        try:
            await running.start(listener)
            keeping, hung = asyncio.create_task(running.keep_running()), running.engine
            os.kill(hung.info.details["pid"], signal.SIGSTOP)
            hung._silent_s = client._SILENT_S
            await until(lambda: admission.engine is None)
            assert "has hung" in await hung.lost()
            await until(lambda: admission.engine)
            with pytest.raises(ProcessLookupError):
                os.kill(hung.info.details["pid"], 0)

            running._reload_s = 1
            os.kill(admission.engine.details["pid"], signal.SIGKILL)
            with pytest.raises(StartupError, match="did not load within 1 s"):
                await keeping
        finally:
            await running.close()
