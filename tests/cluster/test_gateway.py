"""The door keeps a single server's promises. Two replicas of one slot each report to it, without Ray."""

import asyncio
import io
import json
import socket
import subprocess
import sys
import wave
from contextlib import ExitStack, contextmanager

import httpx
import numpy as np
import psutil
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from duplex_server import limits
from duplex_server.auth.keys import Key
from duplex_server.auth.tokens import issue_token
from tests.cluster.callers import answer, call, hang_up, next_event, resumed
from tests.cluster.program import PROGRAM, REPLICA
from tests.cluster.test_registry import report
from tests.server.client import append, dial, init, second
from tests.server.troublemakers import FEW_FILES, WITH_FEW_FILES, crowding
from tests.serving import ROOT, environment, readings, serve, until

SECRET = {"DUPLEX_CLUSTER_KEY": "the-clusters-own-secret"}
KEYS = '[open]\nkey = "open-key-0123456789"\n["één"]\nkey = "single-key-0123456789"\nmax_calls = 1\n'
OPEN, SINGLE = ({"Authorization": f"Bearer {name}-key-0123456789"} for name in ("open", "single"))
AS_OPEN, AS_SINGLE = {"additional_headers": OPEN}, {"additional_headers": SINGLE}
CHAT = {"model": "any", "messages": [{"role": "user", "content": "one two\u2028three"}]}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The data folder, and the address for reports."""
    folder = tmp_path_factory.mktemp("cluster")
    (folder / "keys.toml").write_text(KEYS)
    with socket.create_server(("127.0.0.1", 0)) as free:
        reports = f"127.0.0.1:{free.getsockname()[1]}"
    with ExitStack() as stack:
        for _ in range(2):
            replica = subprocess.Popen([*REPLICA, reports, folder], cwd=ROOT, env=environment(SECRET))
            stack.enter_context(replica)
            stack.callback(replica.kill)
        yield folder, reports


@contextmanager
def open_door(site, *more, program=PROGRAM):
    folder, reports = site
    flags = ("--replicas", 0, "--reports", reports, "--data-dir", folder, "--api-keys", folder / "keys.toml", *more)
    with serve(*flags, "--max-queue", 1, "--allow-origin", "https://app.example", env=SECRET, program=program) as door:
        yield door


def load(door):
    facts = httpx.get(f"{door.url}/readyz", headers=OPEN, trust_env=False).json()
    return facts["ready"] and (facts["calls"], facts["queue"], facts["engine"]["max_calls"])


def total(door, name):
    series = readings(door, "open-key-0123456789")
    return sum(value for full, value in series.items() if full.startswith(name))


async def refusal(door, query="mode=audio", **options):
    async with dial(door, query, **options) as client:
        return (await client.goodbye())[0]["code"]


class TestAnOpenDoor:
    @pytest.fixture(scope="class")
    @staticmethod
    def served(site):
        with open_door(site) as door:
            yield door

    @pytest.fixture
    async def door(self, served):
        await until(lambda: load(served) == (0, 0, 2))
        return served

    @pytest.fixture
    async def http(self, door):
        async with httpx.AsyncClient(base_url=door.url, headers=OPEN, trust_env=False, timeout=30) as client:
            yield client

    async def test_keys_tokens_and_origins_are_checked(self, door, http):
        assert await refusal(door) == "unauthorized"
        assert await refusal(door, origin="https://other.example", **AS_OPEN) == "forbidden"
        assert await refusal(door, "mode=smoke", **AS_OPEN) == "unsupported_mode"
        assert await refusal(door, "mode=audio&call_id=rtc_1", **AS_OPEN) == "invalid_request"
        for method, path in (("GET", "/metrics"), ("POST", "/v1/chat/completions")):
            assert (await http.request(method, path, headers={"Authorization": "Bearer no"})).status_code == 401
        token = (await http.post("/v1/realtime/client_secrets")).json()["value"]
        async with call(door, subprotocols=["map.realtime", f"bearer.{token}"]) as client:
            assert client.socket.subprotocol == "map.realtime"
            await hang_up(client)

    async def test_a_replica_knows_a_strict_client(self, door):
        async with dial(door, "model=any", user_agent_header="Agents/Python 0.30.0", **AS_OPEN) as client:
            await client.send(json.dumps({"type": "session.update", "session": {"audio": {"output": {"speed": 2}}}}))
            _, warning = await client.event(), await client.event()
            assert warning["duplex_event"]["code"] == "unknown_field"

    async def test_the_inner_ports_take_only_the_clusters_secret(self, door, site):
        with pytest.raises(InvalidStatus, match="403"):
            await connect(f"ws://{site[1]}/v1/reports", proxy=None, **AS_OPEN)
        replica = door.log().split('address="')[1].split('"')[0]
        async with httpx.AsyncClient(trust_env=False) as http:
            assert (await http.get(f"http://{replica}/v1/models", headers=OPEN)).status_code == 401

    async def test_one_queue_waits_for_any_replica(self, door):
        waits = total(door, "duplex_queue_wait_seconds_count")
        async with call(door, **AS_OPEN) as first, call(door, **AS_OPEN) as other:
            assert first.engine_pid != other.engine_pid
            async with dial(door, **AS_OPEN) as leaver:
                assert (await leaver.event())["position"] == 1
                assert await refusal(door, **AS_OPEN) == "queue_full"
            await until(lambda: load(door) == (2, 0, 2))
            async with dial(door, **AS_OPEN) as waiter:
                assert (await waiter.event())["type"] == "session.queued"
                await waiter.send(init())
                await hang_up(other)
                while (event := await waiter.event())["type"] != "session.created":
                    assert event["type"] in ("session.queue_update", "session.queue_done")
                assert event["engine"]["details"]["pid"] == other.engine_pid
            assert total(door, "duplex_queue_wait_seconds_count") == waits + 1
            await hang_up(first)

    async def test_a_keys_limit_spans_replicas_and_lasts_while_its_call_can_be_resumed(self, door, http):
        async with call(door, **AS_SINGLE) as dropped:
            assert await answer(dropped) == 0
            dropped.socket.transport.abort()
        assert await refusal(door, **AS_SINGLE) == "key_limit"
        assert (await http.post("/v1/chat/completions", json=CHAT, headers=SINGLE)).status_code == 429
        async with resumed(door, dropped, **AS_OPEN) as stranger:
            assert (await stranger.goodbye())[0]["code"] == "resume_failed"
        async with resumed(door, dropped, **AS_SINGLE) as unheard:
            assert (await next_event(unheard))["type"] == "session.resumed"
        async with resumed(door, dropped, **AS_SINGLE) as back:
            assert (await next_event(back))["type"] == "session.resumed"
            assert await answer(back) == 1
            await hang_up(back)
        async with call(door, **AS_SINGLE) as redialled:
            await hang_up(redialled)
        async with resumed(door, dropped, **AS_SINGLE) as late:
            assert (await late.goodbye())[0]["code"] == "resume_failed"

    async def test_openais_protocol_passes(self, door):
        async with dial(door, "model=any", **AS_OPEN) as client:
            assert (await client.event())["type"] == "session.created"
            await client.send(json.dumps({"type": "session.update", "session": {"instructions": "Be brief."}}))
            assert (await client.event())["session"]["instructions"] == "Be brief."

    async def test_chats_pass_whole_streamed_and_refused(self, http):
        whole = await http.post("/v1/chat/completions", json=CHAT)
        assert whole.json()["choices"][0]["message"]["content"] == "one two three"
        streamed = await http.post("/v1/chat/completions", json=CHAT | {"stream": True})
        *chunks, done, _ = (event.removeprefix("data: ") for event in streamed.text.split("\n\n"))
        words = [json.loads(chunk)["choices"][0]["delta"].get("content") or "" for chunk in chunks]
        assert ("".join(words), done) == ("one two three", "[DONE]")
        refused = await http.post("/v1/chat/completions", json={"model": "any"})
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "messages")

    async def test_a_stored_voice_is_on_every_replica_for_its_owner_alone(self, door, http):
        with wave.open(clip := io.BytesIO(), "wb") as file:
            file.setparams((1, 2, 16_000, 0, "NONE", ""))
            file.writeframes((8000 * np.sin(np.arange(32_000) / 9)).astype("<i2").tobytes())
        assert (await http.post("/v1/voices?name=mine", content=clip.getvalue(), headers=SINGLE)).status_code == 201
        spoken = CHAT | {"modalities": ["text", "audio"], "audio": {"voice": "mine", "format": "pcm16"}}
        async with call(door, **AS_OPEN) as first, call(door, **AS_OPEN) as other:
            await hang_up(other)
            assert (await http.post("/v1/chat/completions", json=spoken, headers=SINGLE)).status_code == 200
            async with call(door, **AS_OPEN) as other:
                await hang_up(first)
                assert (await http.post("/v1/chat/completions", json=spoken, headers=SINGLE)).status_code == 200
                assert (await http.post("/v1/chat/completions", json=spoken)).status_code == 400
                await hang_up(other)

    async def test_a_message_over_the_limit_gets_its_error(self, door):
        async with call(door, **AS_OPEN) as client:
            await client.send("x" * (limits.MESSAGE_BYTES + 1))
            error, _, close_code = await client.goodbye()
        assert (error["code"], close_code) == ("message_too_large", 1009)

    async def test_a_replica_that_reports_and_cannot_be_reached_is_given_no_calls(self, door, site):
        secret = {"Authorization": f"Bearer {SECRET['DUPLEX_CLUSTER_KEY']}"}
        with socket.socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            roomy = report(50).model_copy(update={"name": "deaf", "address": f"127.0.0.1:{deaf.getsockname()[1]}"})
            async with connect(f"ws://{site[1]}/v1/reports", proxy=None, additional_headers=secret) as reporting:
                await reporting.send(roomy.model_dump_json())
                await until(lambda: "Replica deaf cannot be reached" in door.log())
                assert load(door) == (0, 0, 2)
                async with call(door, **AS_OPEN) as client:
                    await hang_up(client)

    async def test_a_slow_reader_of_a_whole_chat_holds_no_slot(self, door, http):
        long = {"role": "user", "content": "a " * 4000}
        spoken = {"messages": [long], "modalities": ["text", "audio"], "audio": {"format": "pcm16"}}
        async with http.stream("POST", "/v1/chat/completions", json=CHAT | spoken) as unread:
            assert int(unread.headers["content-length"]) > 20 * 2**20  # more than the sockets hold
            assert load(door)[0] == 0

    async def test_metrics_have_every_replica_and_count_nothing_twice(self, door):
        async with call(door, **AS_OPEN) as client:
            assert [total(door, f"duplex_{name}{{") for name in ("calls", "slots", "ready", "replica_up")] == [
                1,
                2,
                2,
                2,
            ]
            await hang_up(client)


async def test_a_call_outlives_its_door_and_may_finish_when_the_next_one_stops(site):
    with open_door(site) as door:
        async with call(door, **AS_OPEN) as dropped:
            assert await answer(dropped) == 0
            door.process.kill()
    with open_door(site, "--drain-seconds", 100) as door:
        await until(lambda: total(door, "duplex_replica_up") == 2 and load(door) == (0, 0, 1))
        async with resumed(door, dropped, **AS_OPEN) as back:
            assert (await next_event(back))["type"] == "session.resumed"
            async with call(door, **AS_OPEN) as newer:
                assert newer.engine_pid != dropped.engine_pid
                await hang_up(newer)
            await until(lambda: load(door) == (0, 0, 1))
            door.process.terminate()
            await until(lambda: "Calls may go on" in door.log() or door.process.poll() is not None)
            assert await answer(back) == 1
            await hang_up(back)


async def test_a_crowd_without_keys_keeps_nobody_from_the_door(site):
    with open_door(site, program=(*WITH_FEW_FILES, *PROGRAM)) as door:
        await until(lambda: load(door) == (0, 0, 2))
        await crowding(door, "open-key-0123456789", issue_token(Key("open-key-0123456789"), 1))
        assert total(door, "duplex_connections_dropped_total") > FEW_FILES


async def test_a_caller_whom_the_engine_holds_back_is_held_back_at_the_door(site):
    with open_door(site) as door:
        memory = psutil.Process(door.process.pid).memory_info
        async with dial(door, compression=None, close_timeout=0, **AS_OPEN) as client:
            await client.start(config={"stuck": True})
            message, before = append(np.tile(second(0.5), 12)), memory().rss
            with pytest.raises(TimeoutError):  # noqa: PT012
                for _ in range(200):  # MB
                    await asyncio.wait_for(client.send(message), 1)
            assert memory().rss - before < 50 * 2**20
            client.socket.transport.abort()


@pytest.mark.parametrize(
    ("flags", "variables", "words"),
    [
        (["--replicas", "1"], {}, "pip install '.[cluster]'"),
        (["--replicas", "0"], {}, "DUPLEX_CLUSTER_KEY is not set"),
        (["--replicas", "0", "--reports", "8001"], SECRET, "HOST:PORT"),
    ],
)
def test_a_cluster_that_cannot_start_says_why(flags, variables, words):
    without_ray = "import sys; sys.modules['ray'] = None; import duplex_server.__main__"
    command = [sys.executable, "-c", without_ray, "cluster", "--host", "127.0.0.1", "--port", "0", *flags]
    ended = subprocess.run(command, env=environment(variables), capture_output=True, text=True, timeout=60)
    assert ended.returncode == 1
    assert words in ended.stderr
