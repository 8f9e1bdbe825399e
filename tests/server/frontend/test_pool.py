"""The real program on the fake engine, with three front ends behind TLS. It behaves as one process does."""

import json
import os
import signal
import ssl
from contextlib import AsyncExitStack
from dataclasses import replace

import httpx
import psutil
import pytest

from duplex_model.engine import EngineInfo
from duplex_server.auth.tls import self_signed
from duplex_server.frontend import pool
from tests.cluster.callers import answer, call, hang_up, next_event, resumed
from tests.server.client import dial
from tests.server.fakes import PROGRAM
from tests.serving import serve, until

pytestmark = pytest.mark.timeout(180)

KEYS = '[open]\nkey = "open-key-0123456789"\n[single]\nkey = "single-key-0123456789"\nmax_calls = 1\n'


class Site:
    def __init__(self, served, trust):
        self.served, self._trust = served, trust
        self.open, self.single = (
            {"ssl": trust, "additional_headers": {"Authorization": f"Bearer {name}-key-0123456789"}}
            for name in ("open", "single")
        )

    def http(self, method, path, **options):
        headers = self.open["additional_headers"]
        url = self.served.url + path
        return httpx.request(method, url, headers=headers, verify=self._trust, trust_env=False, timeout=60, **options)

    def metric(self, name):
        lines = self.http("GET", "/metrics").text.splitlines()
        return next(float(line.rpartition(" ")[2]) for line in lines if line.startswith(f"duplex_{name} "))

    def front_ends(self):
        children = psutil.Process(self.served.process.pid).children()
        return [each for each in children if each.status() != "zombie" and "frontend" in " ".join(each.cmdline())]

    def front_end_of(self, client):
        port = client.socket.local_address[1]
        (found,) = (p for p in self.front_ends() if any(c.raddr and c.raddr.port == port for c in p.net_connections()))
        return found


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("front-ends")
    (folder / "keys.toml").write_text(KEYS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DUPLEX_CACHE", str(folder))
        certificate = self_signed([]).chain
    flags = "--front-ends", 3, "--max-calls", 6, "--max-queue", 1, "--drain-seconds", 600
    with serve(*flags, "--tls-cert", certificate, "--api-keys", folder / "keys.toml", program=PROGRAM) as served:
        yield Site(served, ssl.create_default_context(cafile=certificate))


@pytest.fixture
async def site(running):
    await until(lambda: running.metric("ready") and not running.metric("calls"))
    return running


async def on_each_front_end(site, stack):
    """One call on each."""
    callers = {}
    while len(callers) < 3:
        caller = await stack.enter_async_context(call(site.served, **site.open))
        if callers.setdefault(site.front_end_of(caller), caller) is not caller:
            await hang_up(caller)
    return list(callers.values())


async def test_slots_the_queue_key_limits_and_metrics_are_shared(site):
    units = site.metric('calls_ended_total{cause="hung_up"}')
    async with AsyncExitStack() as stack:
        callers = [await stack.enter_async_context(call(site.served, **site.single))]
        for _ in range(3):
            async with dial(site.served, **site.single) as refused:
                assert (await refused.goodbye())[0]["code"] == "key_limit"
        callers += [await stack.enter_async_context(call(site.served, **site.open)) for _ in range(5)]
        assert len({site.front_end_of(caller) for caller in callers}) == 3
        waiting = await stack.enter_async_context(dial(site.served, **site.open))
        assert (await waiting.event())["position"] == 1
        async with dial(site.served, **site.open) as refused:
            assert (await refused.goodbye())[0]["code"] == "queue_full"
        assert [(site.metric("calls"), site.metric("queue")) for _ in range(3)] == [(6, 1)] * 3
        assert [await answer(caller) for caller in callers] == [0] * 6
        for caller in callers:
            await hang_up(caller)
        while (await waiting.event())["type"] != "session.queue_done":
            pass
    await until(lambda: site.metric('calls_ended_total{cause="hung_up"}') == units + 6)


async def test_chats_and_uploads_work_from_a_front_end(site):
    chat = site.http("POST", "/v1/chat/completions", json={"messages": [{"role": "user", "content": "one two"}]})
    assert chat.json()["choices"][0]["message"]["content"] == "one two"
    refusal = site.http("POST", "/v1/voices?name=bad", content=b"not audio")
    assert (refusal.status_code, "audio" in refusal.json()["error"]["message"]) == (400, True)


async def test_a_call_resumes_through_any_front_end_but_only_with_its_key_and_token(site):
    async with AsyncExitStack() as stack:
        caller = await stack.enter_async_context(call(site.served, **site.open))
        home, ticket, reached, units = site.front_end_of(caller), caller.created, set(), 0
        async with resumed(site.served, caller, **site.single) as stranger:
            assert (await stranger.goodbye())[0]["code"] == "resume_failed"
        while len(reached - {home}) < 2:
            caller.socket.transport.abort()
            async with resumed(site.served, caller, **site.open) as unheard:
                assert (await next_event(unheard))["type"] == "session.resumed"
            used, caller = caller, await stack.enter_async_context(resumed(site.served, caller, **site.open))
            caller.created = ticket | await next_event(caller)
            await caller.send('{"type": "session.ack", "seq": 0}')
            assert (caller.created["type"], await answer(caller)) == ("session.resumed", units)
            reached, units = reached | {site.front_end_of(caller)}, units + 1
        for dropped in (used, type("Unknown", (), {"created": ticket | {"session_id": "é" * 1000}})):
            async with resumed(site.served, dropped, **site.open) as late:
                assert (await late.goodbye())[0]["code"] == "resume_failed"
        error, closed, code = await hang_up(caller)
        assert (error, closed["session_id"], code) == (None, ticket["session_id"], 1000)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_front_end_that_dies_or_hangs_takes_only_its_own_calls_and_is_replaced(site, fault):
    restarts, faults = site.metric("front_end_restarts_total"), site.metric('calls_ended_total{cause="fault"}')
    async with AsyncExitStack() as stack:
        lost, *others = await on_each_front_end(site, stack)
        site.front_end_of(lost).send_signal(fault)
        assert [await answer(caller) for caller in others] == [0, 0]
        await lost.socket.wait_closed()
        await until(lambda: site.metric("front_end_restarts_total") == restarts + 1)
        assert (site.metric("calls"), site.metric('calls_ended_total{cause="fault"}')) == (2, faults + 1)
        await until(lambda: site.http("GET", "/readyz").json()["vitals"]["free_calls"] == 4)
        async with resumed(site.served, lost, **site.open) as late:
            assert (await late.goodbye())[0]["code"] == "resume_failed"
        await until(lambda: site.served.log().count("is ready again") > restarts)
        newcomers = await on_each_front_end(site, stack)
        assert [await answer(caller) for caller in (*others, *newcomers)] == [1, 1, 0, 0, 0]
        for caller in (*others, *newcomers):
            await hang_up(caller)


async def test_every_front_end_hears_of_a_dead_engine_and_reaches_the_next(site):
    async with AsyncExitStack() as stack:
        callers = await on_each_front_end(site, stack)
        os.kill(callers[0].engine_pid, signal.SIGKILL)
        assert [(await caller.goodbye())[0]["code"] for caller in callers] == ["engine_restarting"] * 3
        await until(lambda: site.metric("ready"))
        for caller in await on_each_front_end(site, stack):
            assert await answer(caller) == 0
            await hang_up(caller)


async def test_sigterm_drains_every_front_end_and_a_second_signal_closes_their_calls(site):
    async with AsyncExitStack() as stack:
        callers, processes = await on_each_front_end(site, stack), site.front_ends()
        home = site.front_end_of(callers[0])
        while site.front_end_of(callers[0]) == home:  # so that one call is relayed
            relayed = await stack.enter_async_context(resumed(site.served, callers[0], **site.open))
            relayed.created, callers[0] = callers[0].created | await next_event(relayed), relayed
        site.served.process.terminate()
        assert [(await next_event(caller))["code"] for caller in callers] == ["server_stopping"] * 3
        assert [await answer(caller) for caller in callers] == [0] * 3
        assert json.loads(site.http("GET", "/readyz").text)["reason"] == "The server is stopping."
        site.served.process.terminate()
        assert [(await caller.goodbye())[1]["reason"] for caller in callers] == ["server_shutdown"] * 3
    assert site.served.process.wait() == 0
    assert not any(process.is_running() for process in processes)
    assert "Traceback" not in site.served.log()


@pytest.mark.parametrize(("cores", "calls", "count"), [(2, 256, 1), (16, 8, 1), (16, 65, 9), (16, 256, 12), (1, 1, 1)])
def test_the_cores_and_the_call_limit_decide_the_count(cores, calls, count, monkeypatch):
    monkeypatch.setattr(pool, "usable_cores", lambda: cores)
    engine = EngineInfo("any", 1, vision=False, speech=True, voice_cloning=False)
    assert pool.front_end_count(replace(engine, max_calls=calls)) == count
