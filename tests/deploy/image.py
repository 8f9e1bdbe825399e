"""Reads the Dockerfile and the Compose file, and plays the image's steps in a folder, without Docker."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from fnmatch import fnmatch

import pytest

from tests.serving import ROOT, environment

_IMAGES_FOLDERS = re.compile(r"(?<![\w/])/(opt/duplex-server|models|data|home/duplex)\b")


def tool(name):
    found = shutil.which(name, path=os.pathsep.join([str(ROOT / ".tools/bin"), os.environ["PATH"]]))
    if not found:
        pytest.skip(f"needs {name}; .ci/run shows where to get it")
    return found


def compose(*arguments, **variables):
    command = [tool("docker-compose"), "--env-file", os.devnull, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment(variables), capture_output=True, text=True)


def services(profile, **variables):
    done = compose("--profile", profile, "config", "--format", "json", **variables)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def instructions(kind=None):
    text = re.sub(r"(?m)^#.*\n", "", (ROOT / "Dockerfile").read_text()).replace("\\\n", " ")
    found = [line.split(maxsplit=1) for line in text.splitlines() if line]
    return [rest for word, rest in found if word == kind] if kind else found


def is_in_the_context(name):
    included = True
    for pattern in (ROOT / ".dockerignore").read_text().splitlines():
        if fnmatch(name, pattern.removeprefix("!")):
            included = pattern.startswith("!")
    return included


def build(root, reuse_dependencies):
    """Plays every step after the first WORKDIR with `root` as `/`, and returns the folder and variables to run with.

    Those before it need root: they install a compiler and add the user.
    """
    steps = instructions()
    variables = {name: value for name, value in environment().items() if not name.startswith(("HF_HOME", "PYTHONPATH"))}
    if reuse_dependencies:
        variables["PYTHONPATH"] = sysconfig.get_path("purelib")
    for made in ("models", "data", "home/duplex"):
        (root / made).mkdir(parents=True)
    folder = None
    for word, rest in steps:
        rest = _IMAGES_FOLDERS.sub(lambda found: f"{root}{found[0]}", rest)
        if word == "WORKDIR":
            (folder := root / rest).mkdir(parents=True, exist_ok=True)
        elif word in ("ENV", "ARG"):
            pairs = (pair.split("=", 1) for pair in shlex.split(rest))
            variables |= {name: value.replace("$PATH", variables["PATH"]) for name, value in pairs}
        elif word == "COPY":
            *sources, target = rest.split()
            for source in sources:
                assert is_in_the_context(source), source
                if (ROOT / source).is_dir():
                    shutil.copytree(ROOT / source, folder / target, ignore=shutil.ignore_patterns("__pycache__"))
                else:
                    shutil.copy(ROOT / source, folder / target)
        elif word == "RUN" and folder:
            subprocess.run(["sh", "-c", rest], cwd=folder, env=variables, check=True)
    return folder, variables
