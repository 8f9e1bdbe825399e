import pytest
import yaml

from tests.deploy.image import compose, instructions, is_in_the_context, services
from tests.serving import ROOT


def test_compose_needs_a_key():
    refused = compose("--profile", "cpu", "config")
    assert refused.returncode
    assert "DUPLEX_API_KEY" in refused.stderr


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_a_profile_has_one_server_that_only_caddy_and_webrtc_reach(profile):
    found = services(profile, DUPLEX_API_KEY="a-key")
    assert found.keys() == {profile, "caddy"}
    server = found[profile]
    first, last = map(int, server["environment"]["DUPLEX_WEBRTC_PORTS"].split("-"))
    published = [(each["protocol"], each["target"], int(each["published"])) for each in server["ports"]]
    assert published == [("udp", port, port) for port in range(first, last + 1)]
    [name] = server["networks"]["default"]["aliases"]
    assert f":{name}:{instructions('EXPOSE')[0]}}}" in (ROOT / "deploy/Caddyfile").read_text()
    assert server["environment"]["DUPLEX_API_KEY"] == "a-key"
    assert [volume["target"] for volume in server["volumes"]] == yaml.safe_load(instructions("VOLUME")[0])
    assert ("deploy" in server) == (profile == "gpu")
    minutes, seconds = server["stop_grace_period"].removesuffix("s").split("m")
    assert 60 * int(minutes) + int(seconds) >= int(server["environment"]["DUPLEX_DRAIN_SECONDS"]) + 20


def test_the_image_is_not_root_and_is_sent_no_secrets():
    assert instructions("USER")[-1].split(":")[0] not in ("0", "root")
    assert not any(map(is_in_the_context, [".env", "server.env", "keys.toml", ".git", ".venv"]))
