"""Which connections give way when there are too many."""

import asyncio
import socket
import ssl
from collections import Counter
from types import SimpleNamespace

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.responses import Response

from duplex_server import limits
from duplex_server.auth.keys import Key
from duplex_server.auth.tls import self_signed
from duplex_server.auth.tokens import issue_token
from duplex_server.transports.connections import ConnectionTable, Stage
from duplex_server.transports.http_server import HttpServer
from tests.clock import simulate, simulated
from tests.server.fakes import PROGRAM
from tests.server.troublemakers import FEW_FILES, WITH_FEW_FILES, crowding, dropped
from tests.serving import serve, until

KEY = "0123456789abcdef" * 2


@pytest.fixture(scope="module", autouse=True)
def small_limits():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"CONNECTIONS": 8, "ANONYMOUS_CONNECTIONS": 3, "ANONYMOUS_BYTES": 1000}.items():
            patch.setattr(limits, name, value)
        yield


class Table(ConnectionTable):
    def __init__(self):
        self.drops, self.closed, self.turns = Counter(), [], []
        super().__init__(lambda limit: self.drops.update([limit]))

    def accept(self, network="a", owner=None):
        if connection := self.open(network):
            connection.reader = SimpleNamespace(
                abort=lambda: self.closed.append(connection), parse_held=lambda: self.turns.append(connection)
            )
            if owner:
                connection.authenticate(owner)
        return connection


@simulated
async def test_the_oldest_anonymous_connection_of_the_busiest_address_gives_way(caplog):
    table = Table()
    table.accept("crowd", "ann")
    table.accept("caller")
    crowd = [table.accept("crowd") for _ in range(50)]
    assert (table.closed, table.drops) == (crowd[:-2], {"anonymous": 48})
    assert len(caplog.records) == 1


@simulated
async def test_one_keys_requests_leave_room_for_another_key_and_close_no_call():
    table = Table()
    table.accept(owner="ann").admit()
    table.accept(owner="bob")
    anns = [table.accept(owner="ann") for _ in range(50)]
    assert (table.closed, table.drops) == (anns[:-3], {"authenticated": 47})


@simulated
async def test_the_anonymous_connection_that_sent_most_gives_way():
    table = Table()
    connections = [table.accept() for _ in range(3)]
    for connection, size in zip(connections, (100, 800, 200), strict=True):
        table.on_anonymous_input(connection, size)
    assert table.closed == [connections[1]]


@simulated
async def test_anonymous_turns_keep_to_their_rate():
    table, turns = Table(), []
    connection = table.accept()
    connection.reader.parse_held = lambda: (turns.append(1), table.ask_for_turn(connection))
    table.ask_for_turn(connection)
    await asyncio.sleep(3)
    assert len(turns) == pytest.approx(limits.ANONYMOUS_TURN_BURST + 3 * limits.ANONYMOUS_TURNS_PER_S, abs=10)


STEPS = ["accept", "accept", "authenticate", "resume", "admit", "release", "input", "turn", "large", "remove"]


@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 11)), max_size=80))
def test_any_steps_keep_within_the_limits_close_no_call_and_leave_nothing(steps):
    async def run():
        table, made = Table(), []
        for step, number in steps:
            made, name = [each for each in made if each and each.table], str(number % 3)
            if step == "accept" or not made:
                made.append(table.accept(name))
                continue
            match step, (one := made[number % len(made)]).stage:
                case "authenticate" | "resume", Stage.ANONYMOUS:
                    one.authenticate(name, resuming=step == "resume")
                case "admit" | "release", _:
                    getattr(one, step)()
                case "input", Stage.ANONYMOUS:
                    table.on_anonymous_input(one, 100 * number)
                case "turn", Stage.ANONYMOUS:
                    table.ask_for_turn(one)
                case "large", Stage.IN_CALL:
                    table.may_read_large(one)
                case "remove", _:
                    table.remove(one)
            stages = Counter(each.stage for each in made if each.table)
            assert stages.total() == table.count <= 8
            assert (stages[Stage.ANONYMOUS] <= 3, stages[Stage.AUTHENTICATED] <= 4) == (True, True)
            assert sum(each.anonymous_bytes for each in made) == table._anonymous_bytes <= 1000
        for each in made:
            if each and each.table:
                table.remove(each)
        await asyncio.sleep(1)
        assert all(each.stage is not Stage.IN_CALL for each in table.closed)
        assert (table.count, table._anonymous_bytes, table._large, table.turns) == (0, 0, {}, [])

    simulate(run())


@pytest.mark.parametrize("sent", [b"", b"\x16"])
async def test_a_handshake_that_never_ends_is_closed_and_forgotten(sent, tmp_path, monkeypatch):
    monkeypatch.setenv("DUPLEX_CACHE", str(tmp_path))
    monkeypatch.setattr(limits, "REQUEST_TIMEOUT_S", 0.05)
    server = HttpServer(Response(), self_signed([]), pytest.fail)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with server.serving(listener):
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            writer.write(sent)
            await dropped(reader)
            writer.close()
            await until(lambda: not server.connections.count)


@pytest.mark.timeout(120)
@pytest.mark.parametrize("front_ends", [1, 2])
async def test_a_crowd_without_keys_at_the_tls_port_keeps_nobody_out(front_ends, tmp_path, monkeypatch):
    monkeypatch.setenv("DUPLEX_CACHE", str(tmp_path))
    trust = ssl.create_default_context(cafile=(chain := self_signed([]).chain))
    flags = "--tls-cert", chain, "--api-key", KEY, "--front-ends", front_ends
    with serve(*flags, program=(*WITH_FEW_FILES, *PROGRAM)) as server:
        await crowding(server, KEY, issue_token(Key(KEY), 1), ssl=trust)
        async with httpx.AsyncClient(verify=trust, trust_env=False, headers={"Authorization": f"Bearer {KEY}"}) as http:
            metrics = (await http.get(f"{server.url}/metrics")).text
    assert float(metrics.split('duplex_connections_dropped_total{limit="anonymous"} ')[1].split()[0]) > FEW_FILES
