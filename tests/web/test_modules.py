"""Runs the tests of the page's pure modules, which are written for Node."""

import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("*.test.js")), ids=lambda path: path.name)
def test_module(path):
    run = subprocess.run(["node", path], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
