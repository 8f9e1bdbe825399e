"""Runs on_ray.py where Ray can reach nothing, and watches what it tries to reach."""

import ipaddress
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.serving import ROOT, environment

_ADDRESS = re.compile(r'port=htons\((\d+)\).*?inet_(?:addr|pton)\((?:AF_INET6, )?"(?:::ffff:)?([^"]+)"')


@pytest.mark.skipif(not all(map(shutil.which, ["unshare", "strace"])), reason="needs unshare and strace")
def test_a_cluster_on_ray_serves_and_reaches_for_nothing_beyond_loopback(tmp_path):
    home, trace = tmp_path / "home", tmp_path / "trace"
    home.mkdir()
    with tempfile.TemporaryDirectory() as temporary:  # a short path, for Ray's sockets
        command = [
            *("unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"),
            *("strace", "--follow-forks", "--seccomp-bpf", "-qq", "--trace=connect", "--signal=none", "-o", trace),
            *(sys.executable, "-m", "pytest", "--noconftest", "-x", "--timeout=300", "--tb=short"),
            *("--disable-warnings", "-p", "no:cacheprovider", "tests/cluster/on_ray.py"),
        ]
        variables = environment({"HOME": str(home), "TMPDIR": temporary, "PYTHONDONTWRITEBYTECODE": ""})
        assert subprocess.run(command, cwd=ROOT, env=variables, timeout=550).returncode == 0
        assert not list(Path(temporary).glob("ray*"))
    assert not list(home.iterdir())
    tried = set(_ADDRESS.findall(trace.read_text()))
    assert len(tried) > 6
    assert not [(host, port) for port, host in tried if port == "53" or not ipaddress.ip_address(host).is_loopback]
