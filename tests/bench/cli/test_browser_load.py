"""The client's example and the load with every extension, on a real server that speaks by its script."""

import re
import subprocess
import sys

import pytest

from duplex_bench.suites.soak import write_checkpoint
from tests.bench.cli.test_commands import bench
from tests.paths import TINY
from tests.serving import ROOT, serve


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("checkpoint"), TINY, speech_positions=4096)
    flags = "--model", folder, "--device", "cpu", "--flow-steps", 1
    with serve(*flags, env={"OMP_NUM_THREADS": "1"}) as served:  # on busy cores, threads wait for each other
        yield served


def test_the_example_of_the_docs_runs(server):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/guide/connecting.md").read_text(), re.DOTALL)[1]
    example = example.replace("http://127.0.0.1:8000", server.url).replace("sleep(0.04)", "sleep(0.004)")
    done = subprocess.run([sys.executable, "-c", example], cwd=ROOT, capture_output=True, text=True)
    assert done.stderr == ""
    assert re.fullmatch(r"( bla)+\n(?!0\.0)\d\.\d s of speech\n", done.stdout)


def test_a_load_with_every_extension(server, tmp_path):
    load = (
        "--extensions",
        "--calls",
        2,
        "--config",
        "force_listen_count=0",
        "--warmup",
        0,
        "--seconds",
        2,
        "--jitter",
        5,
    )
    done, result = bench(tmp_path, "--url", server.url, *load)
    (run,) = result["runs"]
    assert (done.returncode, run["warnings"], run["speak"]["units"]) == (0, {}, 4)
    assert "barge_in" not in run["plan"]["config"]
    assert (run["extensions"]["echo_calls"], run["playback"]["replies"] >= 2) == (2, True)
    assert 0 < run["wire"]["up_bytes_per_s"] < 10_000
    assert "and up to 5 ms of jitter" in done.stdout
    assert "2 calls with an echo Wire" in done.stdout


def test_a_load_over_webrtc(server, tmp_path):
    load = "--webrtc", "--calls", 2, "--config", "force_listen_count=0", "--warmup", 0, "--seconds", 2
    done, result = bench(tmp_path, "--url", server.url, *load)
    (run,) = result["runs"]
    assert (done.returncode, run["warnings"], run["speak"]["units"]) == (0, {}, 4)
    assert (run["plan"]["chunk_ms"], run["playback"]["replies"] >= 2, run["speech_s"] > 1) == (20, True, True)
    assert 1000 < run["wire"]["up_bytes_per_s"] < 20_000
    assert "with every extension, over WebRTC" in done.stdout


def test_chats_of_the_size_asked_run_beside_a_call(server, tmp_path):
    done, result = bench(tmp_path, "--url", server.url, "--chat-tokens", 700, "--warmup", 0, "--seconds", 1)
    chats = result["runs"][0]["chats"]
    assert (done.returncode, chats["failed"]) == (0, 0)
    assert 700 <= chats["prompt_tokens"]["min"] <= chats["prompt_tokens"]["max"] <= 701
    assert "prompt tokens; first token p50" in done.stdout
