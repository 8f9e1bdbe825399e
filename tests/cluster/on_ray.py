"""One cluster on a real Ray, from its start to SIGTERM. test_ray.py runs these, in order, in a network namespace."""

import asyncio
import fcntl
import ipaddress
import signal
import socket
import struct

import httpx
import psutil
import pytest
import yaml

from tests.cluster.callers import answer, call, hang_up, next_event, resumed
from tests.cluster.program import PROGRAM
from tests.serving import ROOT, readings, serve, until

_SIOCSIFFLAGS, _UP = 0x8914, 1


@pytest.fixture(scope="module", autouse=True)
def only_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray is only ever run with loopback alone"
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _UP))


@pytest.fixture(scope="module")
def cluster():
    two_gpus = {"RAY_OVERRIDE_RESOURCES": '{"GPU": 2}', "CUDA_VISIBLE_DEVICES": "0,1"}  # as far as Ray knows
    with serve("--max-calls", 2, "--drain-seconds", 100, env=two_gpus, program=PROGRAM) as served:
        yield served


def ready(cluster):
    facts = httpx.get(f"{cluster.url}/readyz", trust_env=False).json()
    return facts["engine"]["max_calls"] if facts["ready"] else 0


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_two_replicas_share_one_port_and_a_resume_finds_its_call(cluster):
    async with call(cluster) as first, call(cluster) as second:
        engines = [psutil.Process(each.engine_pid) for each in (first, second)]
        assert {engine.environ()["CUDA_VISIBLE_DEVICES"] for engine in engines} == {"0", "1"}
        assert [await answer(each) for each in (first, second, second)] == [0, 0, 1]
        for dropped, unit in ((first, 1), (second, 2)):
            dropped.socket.transport.abort()
            async with resumed(cluster, dropped) as back:
                assert (await next_event(back))["type"] == "session.resumed"
                assert await answer(back) == unit
                await hang_up(back)
    assert [value for name, value in readings(cluster).items() if name.startswith("duplex_slots")] == [2, 2]


def test_every_port_is_on_loopback(cluster):
    ports = [each for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN]
    assert len(ports) > 6
    for port in ports:
        address = ipaddress.ip_address(port.laddr.ip)
        assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, psutil.Process(port.pid).cmdline()


async def test_a_killed_replica_harms_only_its_own_calls_and_is_replaced(cluster):
    async with call(cluster) as victim, call(cluster) as other:
        engine = psutil.Process(victim.engine_pid)
        assert engine.nice() == psutil.Process().nice()
        engine.parent().kill()
        error, _, close_code = await victim.goodbye()
        assert (error["code"], close_code) == ("engine_restarting", 1012)
        assert await answer(other) == 0
        await until(lambda: is_gone(engine))
        await until(lambda: ready(cluster) == 4)
        async with call(cluster) as fresh:
            assert fresh.engine_pid not in (victim.engine_pid, other.engine_pid)
            assert [await answer(fresh), await answer(other)] == [0, 1]
            await hang_up(fresh)
        await hang_up(other)


async def test_an_update_lets_live_calls_finish(cluster):
    async def outlast(client):
        engine = psutil.Process(client.engine_pid)
        assert (await next_event(client))["code"] == "server_stopping"
        async with call(cluster) as newer:
            assert newer.engine_pid != client.engine_pid
            await hang_up(newer)
        await asyncio.sleep(1)
        assert await answer(client) == 0
        assert (await hang_up(client))[1]["reason"] == "user_stop"
        await until(lambda: is_gone(engine))

    async with call(cluster) as first, call(cluster) as second:
        cluster.process.send_signal(signal.SIGHUP)
        await asyncio.gather(outlast(first), outlast(second))


async def test_sigterm_drains_a_second_signal_ends_calls_and_no_process_is_left(cluster):
    family = psutil.Process(cluster.process.pid).children(recursive=True)
    async with call(cluster) as client:
        cluster.process.terminate()
        assert (await next_event(client))["code"] == "server_stopping"
        assert not ready(cluster)
        assert await answer(client) == 0
        cluster.process.terminate()
        _, closed, close_code = await client.goodbye()
        assert (closed["reason"], closed["session_id"]) == ("server_shutdown", client.created["session_id"])
        assert close_code == 1001
    assert cluster.process.wait() == 0
    await until(lambda: all(map(is_gone, family)))
    assert "Traceback" not in cluster.log()


def test_the_kuberay_example_has_a_valid_serve_config():
    from ray._common.utils import import_attr
    from ray.serve.schema import ServeDeploySchema

    [service] = [each for each in manifests() if each["kind"] == "RayService"]
    config = yaml.safe_load(service["spec"]["serveConfigV2"])
    schema = ServeDeploySchema.model_validate(config)
    assert schema.model_dump(mode="json", exclude_unset=True) == config  # Ray ignores a field that it does not know
    [app] = schema.applications
    built = import_attr(app.import_path)(app.args)._bound_deployment
    assert [each.name for each in app.deployments] == [built.name]
    assert built.ray_actor_options["num_gpus"] == 1
    assert str(built.init_args[0].drain_file) == app.args["drain_file"]
    [workers] = service["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    assert app.deployments[0].num_replicas == workers["replicas"]


def manifests():
    return list(yaml.safe_load_all((ROOT / "deploy/kuberay.yaml").read_text()))
