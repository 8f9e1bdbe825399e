import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from duplex_model import hub
from duplex_model.cascade.llm.embedded.model import EmbeddedChatModel
from duplex_model.cascade.options import DEFAULT_LLM
from duplex_model.errors import StartupError
from duplex_model.minicpmo import MiniCPMO, ModelOptions
from duplex_model.minicpmo.options import RELEASED_MODEL
from duplex_model.speech.recognition import Recogniser

COMMIT = "a" * 40
FILES = {"config.json": b"{}", "a.bin": b"first " * 100, "b.bin": b"second " * 100, "unwanted.txt": b"large"}
WHOLE = FILES["a.bin"] + FILES["b.bin"]

# The hub's client reads its settings when it is imported, so every start is a process.
PROGRAM = """
import os, sys
from duplex_model import hub

def convert(source, target):
    print("converting", flush=True)
    assert not list(target.iterdir())
    (target / "joined").write_bytes(b"".join(file.read_bytes() for file in sorted(source.glob("*.bin"))))
    if sys.stdin.readline() == "die":
        os._exit(9)

if "announce" in sys.argv:
    import filelock
    acquire = filelock.FileLock.acquire
    filelock.FileLock.acquire = lambda *args, **options: print("locking", flush=True) or acquire(*args, **options)
print(hub.converted("owner/model", ["*.json", "*.bin"], "joined-1", convert))
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        name = path.rpartition("/")[2]
        self.server.requests.append(path)
        if "/tree/" in path:
            listing = [{"type": "file", "path": n, "size": len(b), "oid": digest(b)} for n, b in FILES.items()]
            body = json.dumps(listing).encode()
        elif path.startswith("/api/"):
            siblings = [{"rfilename": n} for n in FILES]  # older clients read these, and not the tree
            body = json.dumps({"id": "owner/model", "sha": COMMIT, "siblings": siblings}).encode()
        else:
            body = FILES[name]
        self.send_response(403 if self.command == "GET" and name in self.server.failing else 200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", digest(body))
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


def digest(body):
    return hashlib.sha1(body).hexdigest()


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.failing = [], set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DUPLEX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def start(server, tmp_path):
    def start(*arguments, **settings):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_HOME": str(tmp_path / "hf"), "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1", **settings}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen([sys.executable, "-c", PROGRAM, *arguments], env=environment, text=True, **pipes)

    return start


def succeeds(process):
    """Returns whether the process converted."""
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    assert (Path(output.splitlines()[-1]) / "joined").read_bytes() == WHOLE
    return "converting" in output


def test_an_interrupted_download_never_passes_for_a_whole_one(server, start):
    server.failing = {"b.bin"}
    assert "Could not download owner/model" in start().communicate()[1]
    assert "Could not download owner/model" in start(HF_HUB_OFFLINE="1").communicate()[1]
    server.failing = set()
    assert succeeds(start())


def test_a_killed_conversion_is_done_again_even_offline(start):
    killed = start()
    killed.communicate("die")
    assert killed.returncode == 9
    assert succeeds(start(HF_HUB_OFFLINE="1"))


def test_two_processes_convert_once_and_a_later_one_makes_no_request(server, start):
    first = start()
    assert first.stdout.readline() == "converting\n"
    second = start("announce")
    assert second.stdout.readline() == "locking\n"
    succeeds(first)
    assert not succeeds(second)
    assert not any("unwanted" in path for path in server.requests)
    server.requests.clear()
    assert not succeeds(start())
    assert server.requests == []


def test_a_folder_is_converted_again_when_its_files_or_the_recipe_change(tmp_path):
    def converted(recipe):
        return hub.converted(str(tmp_path), ["*.bin"], recipe, lambda source, target: runs.append(recipe))

    runs = []
    (tmp_path / "a.bin").write_text("one")
    (tmp_path / "gone.bin").symlink_to(tmp_path / "nowhere")
    assert converted("first") == converted("first") != converted("second")
    (tmp_path / "a.bin").write_text("tuned")
    converted("first")
    assert runs == ["first", "second", "first"]


def test_a_full_disk_is_reported_and_the_space_returned(tmp_path, cache):
    def convert(source, target):
        (target / "half").write_text("half")
        raise OSError(28, "No space left on device")

    with pytest.raises(StartupError, match=r"No space left.*DUPLEX_CACHE"):
        hub.converted(str(tmp_path), ["*.bin"], "recipe", convert)
    assert not list(cache.rglob("half"))


@pytest.mark.parametrize("name", ["./missing", "/no/such/folder", "word", "a/b/c"])
def test_a_missing_folder_is_not_looked_for_on_the_hub(name):
    with pytest.raises(StartupError, match="There is no folder"):
        hub.download(name, ["*"])


@pytest.mark.parametrize(
    ("model", "load"),
    [
        ("openai/whisper-base", lambda model: Recogniser.load(model, "en", 1)),
        (DEFAULT_LLM, lambda model: EmbeddedChatModel.load(model, 600, 1, None, [])),
        (RELEASED_MODEL, lambda model: MiniCPMO.load(ModelOptions(model, "cpu"))),
    ],
)
def test_a_damaged_download_names_its_folder(tmp_path, monkeypatch, model, load):
    folder = tmp_path / f"models--{model.replace('/', '--')}"
    (snapshot := folder / "snapshots" / COMMIT).mkdir(parents=True)
    (snapshot / "config.json").write_text('{"half')
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: snapshot)
    with pytest.raises(StartupError, match=f"delete {folder}\\.$"):
        load(model)
    with pytest.raises(StartupError) as refusal:
        load(str(snapshot))
    assert "delete" not in refusal.value.fix  # a folder of the user's own


@pytest.mark.parametrize(
    "load", [lambda: Recogniser.load("a/b", "en", 1), lambda: EmbeddedChatModel.load("a/b", 600, 1, None, [])]
)
def test_a_converted_folder_that_has_lost_its_files_is_named(tmp_path, monkeypatch, load):
    monkeypatch.setattr(hub, "converted", lambda *_: tmp_path)
    with pytest.raises(StartupError, match=f"[Dd]elete {tmp_path}"):
        load()
