"""The KubeRay example, as far as it runs without Kubernetes or Ray. tests/cluster/on_ray.py checks its Serve config."""

import asyncio
import socket
import sys

import pytest
import yaml

from duplex_model.cascade.options import CascadeOptions
from duplex_model.errors import StartupError
from duplex_model.minicpmo.options import ModelOptions
from duplex_server.cluster.replica import Replica
from duplex_server.cluster.reports import ReplicaConfig, address_of
from duplex_server.engine.selection import EngineChoice, EngineName
from duplex_server.options import ServerOptions
from tests.cluster.program import factory_of
from tests.server.coordinator.test_admission import dial, error, warnings
from tests.serving import ROOT, until

SERVICE, GATEWAY, *_ = yaml.safe_load_all((ROOT / "deploy/kuberay.yaml").read_text())
CLUSTER = SERVICE["spec"]["rayClusterConfig"]
HEAD, WORKER = (group["template"]["spec"] for group in (CLUSTER["headGroupSpec"], *CLUSTER["workerGroupSpecs"]))
ARGS = yaml.safe_load(SERVICE["spec"]["serveConfigV2"])["applications"][0]["args"]


def variable(pod, name):
    return next(float(each["value"]) for each in pod["containers"][0]["env"] if each["name"] == name)


def test_ray_has_a_token_and_kuberay_has_no_probe_to_fill_in():
    assert CLUSTER["authOptions"] == {"mode": "token"}
    for pod in (HEAD, WORKER):
        assert all("httpGet" in pod["containers"][0][probe] for probe in ("readinessProbe", "livenessProbe"))


def test_every_pod_outlasts_the_drain():
    drain_s, gateway = ARGS["flags"][ARGS["flags"].index("--drain-seconds") + 1], GATEWAY["spec"]["template"]["spec"]
    assert variable(gateway, "DUPLEX_DRAIN_SECONDS") == drain_s
    grace_s = [pod["terminationGracePeriodSeconds"] for pod in (WORKER, gateway)]
    assert drain_s + 20 <= min(grace_s) <= variable(WORKER, "RAY_gcs_rpc_server_reconnect_timeout_s")


@pytest.fixture
async def new_replica(monkeypatch, tmp_path):
    def new(drain_file):
        options = ServerOptions(data_dir=tmp_path, no_recogniser=True, drain_seconds=1000)
        choice = EngineChoice(EngineName.CASCADE, "", ModelOptions(), CascadeOptions())
        config = ReplicaConfig(address_of(no_gateway), options, choice, factory_of, drain_file)
        replicas.append(Replica(config, "a-long-enough-secret", "127.0.0.1"))
        return replicas[-1]

    replicas = []
    monkeypatch.setattr(sys, "path", [str(ROOT), *sys.path])
    with socket.socket() as no_gateway:
        no_gateway.bind(("127.0.0.1", 0))
        yield new
        for replica in replicas:
            await replica.stop()


@pytest.mark.timeout(120)
async def test_the_prestop_hook_drains_a_replica_and_returns_after_its_last_call(new_replica, tmp_path):
    replica = new_replica(drain_file := tmp_path / "drain")
    await replica.start()
    phone = await dial(replica._server)
    await until(lambda: phone.of("session.created"))
    command = WORKER["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    hook = await asyncio.create_subprocess_exec(
        *(part.replace(ARGS["drain_file"], str(drain_file)) for part in command)
    )
    await until(lambda: "server_stopping" in warnings(phone))
    assert error(await dial(replica._server))["code"] == "not_ready"
    phone.type("Still there?")
    await until(lambda: phone.replies == ["Still there?"])
    assert hook.returncode is None
    await phone.hang_up()
    assert (await hook.wait(), error(phone)) == (0, {})
    replica.check()  # or Serve would start another in the pod that is stopping


async def test_a_drain_file_that_cannot_work_stops_the_start(new_replica, tmp_path):
    with pytest.raises(StartupError, match="cannot be written"):
        await new_replica(tmp_path / "missing" / "drain").start()
