"""A replica's reports and its leaving, and an update that fails, without Ray."""

import asyncio
import os
import signal
import socket
import sys
from types import SimpleNamespace

import pytest

from duplex_model.cascade.options import CascadeOptions
from duplex_model.errors import StartupError
from duplex_model.minicpmo.options import ModelOptions
from duplex_server.cluster.ray_driver import _follow_rollout
from duplex_server.cluster.replica import Replica, _TicketCoordinator, _TicketOwner
from duplex_server.cluster.reports import ReplicaConfig, address_of
from duplex_server.engine import client
from duplex_server.engine.selection import EngineChoice, EngineName
from duplex_server.options import ServerOptions
from tests.cluster.program import factory_of
from tests.server.coordinator.test_admission import dial, error, warnings
from tests.server.fakes import FakeEngine
from tests.serving import ROOT, until


async def test_a_free_slot_is_reported_before_its_call_is_closed():
    async def report():
        await tickets.changed.wait()
        reported.append((dict(tickets.held), tickets.ended))

    tickets, reported = _TicketCoordinator(), []
    tickets.open(FakeEngine().info)
    async with tickets.slot(_TicketOwner(ticket="first"), "a call"):
        tickets.changed.clear()
        reporting = asyncio.create_task(report())
        await asyncio.sleep(0)
    assert reported == [({}, ["first"])]
    await reporting


@pytest.mark.timeout(120)
async def test_a_draining_replica_ends_its_calls_if_its_engine_hangs(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [str(ROOT), *sys.path])
    options = ServerOptions(data_dir=tmp_path, no_recogniser=True, drain_seconds=1000)
    choice = EngineChoice(EngineName.CASCADE, "", ModelOptions(), CascadeOptions())
    with socket.socket() as no_gateway:
        no_gateway.bind(("127.0.0.1", 0))
        replica = Replica(
            ReplicaConfig(address_of(no_gateway), options, choice, factory_of), "a-long-enough-secret", "127.0.0.1"
        )
        await replica.start()
        server = replica._server
        phone = await dial(server)
        await until(lambda: phone.of("session.created"))
        stopping = asyncio.create_task(replica.stop())
        await until(lambda: "server_stopping" in warnings(phone))
        os.kill(server.engine.info.details["pid"], signal.SIGSTOP)
        server.engine._silent_s = client._SILENT_S
        await stopping
    assert error(phone)["code"] == "engine_restarting"


def follow(states, warn):
    """Each state is Ray's word for the application, and its count of replicas."""
    statuses = (
        SimpleNamespace(
            status=word, deployments={"replica": SimpleNamespace(replica_states={"RUNNING": n} if n else {})}
        )
        for word, n in states
    )
    _follow_rollout(statuses.__next__, lambda: False, warn)


def test_a_failed_update_is_reported_once_and_ends_the_cluster_with_its_last_replica():
    said = []
    follow([("DEPLOYING", 0), ("RUNNING", 2)], said.append)
    assert not said
    with pytest.raises(StartupError, match="did not start"):
        follow([("DEPLOYING", 2), ("DEPLOY_FAILED", 2), ("DEPLOY_FAILED", 1), ("DEPLOY_FAILED", 0)], said.append)
    assert ["SIGHUP" in words for words in said] == [True]


def test_a_failed_first_start_ends_the_cluster_at_once():
    with pytest.raises(StartupError, match="did not start"):
        follow([("DEPLOY_FAILED", 1)], None)
