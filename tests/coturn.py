"""Runs the real coturn on loopback for a test."""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager

import psutil
import pytest

SECRET = "a secret of the TURN server"
RELAY_IP = "127.0.0.2"  # so that a relayed address can be told from any other


@contextmanager
def coturn(*flags):
    """Yields its HOST:PORT, for both UDP and TCP. It relays only to loopback."""
    if not shutil.which("turnserver"):
        pytest.skip("needs coturn")
    with tempfile.TemporaryDirectory() as folder:
        port = free_port()
        command = ["turnserver", "-n", "--listening-ip=127.0.0.1", f"--listening-port={port}", f"--relay-ip={RELAY_IP}"]
        command += ["--use-auth-secret", f"--static-auth-secret={SECRET}", "--realm=test", "--relay-threads=1"]
        command += ["--no-cli", "--no-tls", "--no-dtls", "--no-tcp-relay", "--allow-loopback-peers"]
        command += ["--denied-peer-ip=0.0.0.0-126.255.255.255", "--denied-peer-ip=128.0.0.0-255.255.255.255"]
        command += [f"--db={folder}/db", f"--pidfile={folder}/pid", "--log-file=stdout", *flags]
        with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
            try:
                while len({each.type for each in process.net_connections() if each.laddr.port == port}) < 2:
                    assert process.poll() is None, "coturn did not start"
                    time.sleep(0.05)
                yield f"127.0.0.1:{port}"
            finally:
                process.kill()


def free_port():
    """Below the system's own range, so that nothing takes it by chance before coturn does."""
    taken = {each.laddr.port for each in psutil.net_connections()}
    return next(port for port in range(10_000 + os.getpid() % 1000 * 8, 20_000, 2) if port not in taken)
