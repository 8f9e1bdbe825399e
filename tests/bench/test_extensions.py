"""The client's example and the load with every extension, on a real server that speaks by its script."""

import re
import subprocess
import sys

import numpy as np
import pytest

from duplex_bench.plan import Plan
from duplex_bench.polite import PoliteTape
from duplex_bench.soak.checkpoint import write_checkpoint
from duplex_server.media.codecs import OpusDecoder
from tests.bench.peer import samples_of
from tests.bench.test_command import bench
from tests.paths import TINY
from tests.serving import ROOT, serve


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("checkpoint"), TINY, speech_positions=4096)
    flags = "--model", folder, "--device", "cpu", "--flow-steps", 1
    with serve(*flags, env={"OMP_NUM_THREADS": "1"}) as served:  # on busy cores, threads wait for each other
        yield served


def test_the_example_of_the_docs_runs(server):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "python-client.md").read_text(), re.DOTALL)[1]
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
    assert (run["extensions"]["echo_calls"], run["playback"]["replies"] >= 2) == (1, True)
    assert 0 < run["wire"]["up_bytes_per_s"] < 10_000
    assert "and up to 5 ms of jitter" in done.stdout
    assert "1 call with an echo Wire" in done.stdout


def test_a_polite_caller_asks_between_the_scripts_replies_and_only_murmurs_during_one():
    tape, decoder = PoliteTape(), OpusDecoder()
    sound = np.concatenate([decoder.decode(tape.message(chunk)) for chunk in range(250)])
    loud_s = np.flatnonzero(np.abs(sound) > 0.01) / 16_000
    murmur_s, question_s = loud_s[loud_s < 6.6], loud_s[loud_s >= 6.6]
    assert 2 < murmur_s[0] < murmur_s[0] + 0.3 < murmur_s[-1] < murmur_s[0] + 0.6
    assert 7.3 < question_s[0] < question_s[0] + 2 < question_s[-1] < 10
    assert not samples_of(tape.first_second).any()


def test_the_tape_follows_the_script_and_a_quarter_of_the_calls_in_every_process_have_an_echo():
    plan = Plan(64, 1, 0, 40, start="full", extensions=True)
    for call, config in enumerate(map(plan.call_config, range(64))):
        assert (config["seed"] + config["force_listen_count"]) % 10 == plan.script_place(call)
    delays_ms = [[plan.echo_delay_ms(call) for call in range(first, 64, 4)] for first in range(4)]
    assert [sum(50 <= delay <= 400 for delay in share if delay) for share in delays_ms] == [4] * 4


def test_chats_of_the_size_asked_run_beside_a_call(server, tmp_path):
    done, result = bench(tmp_path, "--url", server.url, "--chat-tokens", 700, "--warmup", 0, "--seconds", 1)
    chats = result["runs"][0]["chats"]
    assert (done.returncode, chats["failed"]) == (0, 0)
    assert 700 <= chats["prompt_tokens"]["min"] <= chats["prompt_tokens"]["max"] <= 701
    assert "prompt tokens; first token p50" in done.stdout
