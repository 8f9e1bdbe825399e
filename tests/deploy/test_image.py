"""The image's install steps in a clean folder, and the server that they install behind the real Caddy.

pip finds the dependencies in this environment. With FULL_INSTALL=1 it installs them all, as a build does.
"""

import json
import os
import socket
import ssl
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import httpx
import pytest

from tests.deploy.image import build, instructions, services, tool
from tests.server.client import append, dial, second
from tests.serving import ROOT, TINY_FLAGS, Served

KEY = "a-key-0123456789abcdef"
WITH_KEY = {"Authorization": f"Bearer {KEY}"}


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def running(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def container(tmp_path_factory):
    """The installed server, on the tiny checkpoint and on loopback, and its health check."""
    root = tmp_path_factory.mktemp("image")
    folder, variables = build(root, reuse_dependencies=not os.environ.get("FULL_INSTALL"))
    [port] = free_ports(1)
    variables |= services("cpu", DUPLEX_API_KEY=KEY)["cpu"]["environment"]
    variables |= {"HOME": str(folder), "DUPLEX_HOST": "127.0.0.1", "DUPLEX_PORT": str(port)}
    [check], [command] = instructions("HEALTHCHECK"), instructions("CMD")

    def is_healthy():
        probe = json.loads(check.partition(" CMD ")[2])
        return subprocess.run(probe, cwd=folder, env=variables, capture_output=True).returncode == 0

    where = ["python", "-c", "import duplex_server; print(duplex_server.__file__)"]
    assert subprocess.check_output(where, cwd=folder, env=variables, text=True).startswith(str(root))
    assert not is_healthy()
    command = [*json.loads(command), *TINY_FLAGS, "--no-recogniser"]
    with running(command, cwd=folder, env=variables, stdout=subprocess.PIPE, text=True) as process:
        assert "is ready" in process.stdout.readline()
        yield Served(f"http://127.0.0.1:{port}", process, None), is_healthy


@pytest.fixture(scope="module")
def caddy(container, tmp_path_factory):
    """Our Caddyfile, moved to free ports on loopback. An IP address gets its certificate from Caddy's own authority."""
    folder, (https, http) = tmp_path_factory.mktemp("caddy"), free_ports(2)
    moved = f"\n{{\n\tdefault_bind 127.0.0.1\n\thttps_port {https}\n\thttp_port {http}\n"
    (folder / "Caddyfile").write_text(text := (ROOT / "deploy/Caddyfile").read_text().replace("\n{\n", moved, 1))
    assert moved in text
    variables = {"HOME": str(folder), "DUPLEX_DOMAIN": "127.0.0.1"}
    variables["DUPLEX_UPSTREAM"] = container[0].url.removeprefix("http://")
    served = replace(container[0], url=f"https://127.0.0.1:{https}")
    with running([tool("caddy"), "run"], cwd=folder, env=variables) as process:
        while process.poll() is None:
            with suppress(OSError, httpx.TransportError):
                trust = ssl.create_default_context(cafile=folder / ".local/share/caddy/pki/authorities/local/root.crt")
                httpx.get(f"{served.url}/healthz", verify=trust, trust_env=False)
                break
            time.sleep(0.1)
        yield served, trust


def test_the_page_is_open_and_the_rest_needs_the_key(caddy):
    served, trust = caddy
    with httpx.Client(base_url=served.url, verify=trust, trust_env=False) as http:
        assert [http.get(path).status_code for path in ("/", "/status/", "/readyz")] == [200, 200, 200]
        for path in ("/metrics", "/v1/models"):
            assert [http.get(path, headers=headers).status_code for headers in ({}, WITH_KEY)] == [401, 200]


async def test_a_call_goes_through_caddy_and_outlasts_sigterm(caddy, container):
    (served, trust), (_, is_healthy) = caddy, container
    assert is_healthy()
    async with dial(served, ssl=trust) as stranger:
        assert (await stranger.goodbye())[0]["code"] == "unauthorized"
    async with dial(served, ssl=trust, origin=served.url, subprotocols=["map.realtime", f"bearer.{KEY}"]) as client:
        await client.start()
        served.process.terminate()
        assert (await client.event())["code"] == "server_stopping"
        assert not is_healthy()
        await client.send(append(second(0.1)))
        assert (await client.unit())[0]["chunk_index"] == 0
    assert served.process.wait(30) == 0
