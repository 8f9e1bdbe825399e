"""HTTPS, and a shared server's certificate, key and link."""

import json
import re
import socket
import ssl
import subprocess
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import httpx
import psutil
import pytest
from cryptography.hazmat.primitives import serialization
from openbmb_realtime import RealtimeClient, SessionState
from websockets.asyncio.client import connect

from duplex_model.errors import StartupError
from duplex_server.auth.tls import Certificate, self_signed
from duplex_server.transports.share import reachable_addresses
from tests.server.client import dial
from tests.server.fakes import PROGRAM
from tests.serving import ROOT, environment, serve, shared_link

pytestmark = pytest.mark.timeout(120)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DUPLEX_CACHE", str(tmp_path))
    return {"DUPLEX_CACHE": str(tmp_path)}


async def first_event(server, certificate, **options):
    trust = ssl.create_default_context(cafile=certificate.chain)
    async with connect(server.realtime_url(), ssl=trust, proxy=None, **options) as caller:
        return json.loads(await caller.recv())


async def test_an_operators_certificate_serves_the_page_and_calls(tmp_path):
    own = self_signed(["192.0.2.1"])
    key, chain = re.split(r"(?=-----BEGIN CERTIFICATE)", own.chain.read_text())
    (tmp_path / "key.pem").write_text(key)
    (tmp_path / "chain.pem").write_text(chain)
    with serve("--tls-cert", tmp_path / "chain.pem", "--tls-key", tmp_path / "key.pem", program=PROGRAM) as server:
        assert server.url.startswith("https://")
        trust = ssl.create_default_context(cafile=own.chain)
        async with httpx.AsyncClient(verify=trust, trust_env=False) as client:
            assert "Duplex Server" in (await client.get(server.url)).text
        assert (await first_event(server, own))["type"] == "session.queue_done"


async def test_a_shared_server_takes_calls_only_with_its_fresh_key(cache, monkeypatch):
    with serve("--share", program=PROGRAM, env=cache) as earlier:
        old_key = shared_link(earlier).partition("#key=")[2]
    certificate = self_signed([])  # the one that the earlier server made
    with serve("--share", program=PROGRAM, env=cache) as server:
        key = shared_link(server).partition("#key=")[2]
        for options in ({}, {"additional_headers": {"Authorization": f"Bearer {old_key}"}}):
            assert (await first_event(server, certificate, **options))["error"]["code"] == "unauthorized"
        offer = ["map.realtime", f"bearer.{key}"]
        assert (await first_event(server, certificate, subprotocols=offer))["type"] == "session.queue_done"

        monkeypatch.setenv("SSL_CERT_FILE", str(certificate.chain))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        async with await RealtimeClient(api_key=key, base_url=server.url).audio.connect(model="any") as call:
            assert call.state == SessionState.READY
        assert key not in server.log()


async def test_the_links_holder_may_use_the_owners_voices_and_not_change_them(cache):
    with serve("--share", program=PROGRAM, env=cache | {"DUPLEX_API_KEY": "the-owners-own-key"}) as server:
        trust, key = ssl.create_default_context(cafile=self_signed([]).chain), shared_link(server).partition("#key=")[2]
        owner, guest = ({"Authorization": f"Bearer {each}"} for each in ("the-owners-own-key", key))
        clip = (ROOT / "assets/default_voice.wav").read_bytes()
        async with httpx.AsyncClient(base_url=server.url, verify=trust, trust_env=False, timeout=60) as http:
            assert (await http.post("/v1/voices?name=mine", content=clip, headers=owner)).status_code == 201
            token = (await http.post("/v1/realtime/client_secrets", headers=guest)).json()["value"]
            for method, path in (("DELETE", "/v1/voices/mine"), ("POST", "/v1/voices?name=other")):
                refused = await http.request(method, path, content=clip, headers=guest)
                assert (refused.status_code, "--share" in refused.json()["error"]["message"]) == (403, True)
                assert (
                    await http.request(method, path, headers={"Authorization": f"Bearer {token}"})
                ).status_code == 401
            owners, guests = [(await http.get("/v1/voices", headers=each)).json() for each in (owner, guest)]
            assert ([voice["id"] for voice in owners["data"]], "read_only" in owners) == (["mine"], False)
            assert guests == owners | {"read_only": True}
        async with dial(server, ssl=trust, subprotocols=["map.realtime", f"bearer.{token}"]) as caller:
            await caller.start(voice="mine")


def test_a_certificate_is_private_and_kept_until_it_nears_its_end():
    first = self_signed(["192.0.2.1"])
    content = first.chain.read_bytes()
    assert first.chain.stat().st_mode & 0o077 == 0
    assert self_signed(["192.0.2.1"], datetime.now(UTC) + timedelta(days=300)).chain.read_bytes() == content
    assert self_signed(["192.0.2.2"]).chain.read_bytes() != content
    assert self_signed(["192.0.2.1"], datetime.now(UTC) + timedelta(days=340)).chain.read_bytes() != content
    first.chain.write_text("damaged")
    self_signed(["192.0.2.1"]).check()


def test_unusable_files_are_named(tmp_path):
    own, other = self_signed([]).chain, self_signed(["192.0.2.1"]).chain
    locked = serialization.load_pem_private_key(own.read_bytes(), None).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(b"word")
    )
    (tmp_path / "locked").write_bytes(locked)
    (tmp_path / "text").write_text("text")
    for certificate, cause in {
        Certificate(own, tmp_path / "absent"): "Cannot read .*absent: No such file",
        Certificate(tmp_path): "Is a directory",
        Certificate(tmp_path / "text", own): "text has no certificate",
        Certificate(own, tmp_path / "text"): "text has no private key",
        Certificate(own, other): "is not the key of",
        Certificate(own, tmp_path / "locked"): "locked is encrypted",
    }.items():
        with pytest.raises(StartupError, match=cause):
            certificate.check()


def test_a_key_without_a_certificate_is_refused():
    done = subprocess.run([*PROGRAM, "--tls-key", "a"], cwd=ROOT, env=environment(), capture_output=True, text=True)
    assert (done.returncode, "needs --tls-cert" in done.stderr) == (2, True)


def test_the_local_network_comes_before_bridges_and_public_addresses(monkeypatch):
    links = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth0": "8.8.8.8", "wlan0": "192.168.1.5"}
    links |= {"eth1": "169.254.3.3", "down": "10.0.0.2"}
    addresses = {name: [SimpleNamespace(family=socket.AF_INET, address=address)] for name, address in links.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: addresses)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: {name: SimpleNamespace(isup=name != "down") for name in links})
    assert reachable_addresses("0.0.0.0") == ["192.168.1.5", "8.8.8.8", "172.17.0.1"]
    assert reachable_addresses("10.1.1.1") == ["10.1.1.1"]
    with pytest.raises(StartupError, match="no network"):
        reachable_addresses("::")
