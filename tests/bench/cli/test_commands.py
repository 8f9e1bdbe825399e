"""`duplex-bench` as a user runs it."""

import itertools
import json
import shutil
import signal
import subprocess
import sys
import time
from base64 import b64encode
from urllib.request import ProxyHandler, build_opener

import numpy as np
import psutil
import pytest
import soundfile

from duplex_bench.cli.commands import main
from duplex_bench.load.launch import tree_rss_bytes, without_secrets
from duplex_bench.results.report import SCRIPTED_NOTE
from duplex_model.resources import ASSETS
from duplex_model.synthetic.script import NONSTOP_PROMPT
from tests.bench.peer import ENGINE, await_init, peer, samples_of, send
from tests.model.minicpmo.token2wav.small import FLOW_YAML
from tests.paths import DATA, TINY
from tests.server.clips import grey, tone, write_clip
from tests.serving import TINY_FLAGS, environment, serve

PROGRAM = (sys.executable, "-m", "duplex_bench")
KEY = "a-key-that-must-stay-hidden"


@pytest.fixture(scope="module")
def running():
    """The arguments that name a server with a key and three slots."""
    with serve(*TINY_FLAGS, "--max-calls", 3, "--max-queue", 2, "--window-tokens", 600, "--api-key", KEY) as server:
        yield "--url", server.url, "--key", KEY


def bench(tmp_path, *arguments):
    """Returns the finished process, with its table on one line, and the JSON result if there is one."""
    result = tmp_path / "result.json"
    command = [*PROGRAM, "--json", result, *map(str, arguments)]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert KEY not in done.stdout + done.stderr + (result.read_text() if result.exists() else "")
    done.stdout = " ".join(done.stdout.split())
    return done, json.loads(result.read_text()) if result.exists() else None


def command(monkeypatch, *arguments):
    """Runs in this process, and returns the exit status."""
    monkeypatch.setattr(sys, "argv", ["duplex-bench", *map(str, arguments)])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with pytest.raises(SystemExit) as stop:
        main()
    return stop.value.code


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_scripted_run_on_a_server_that_it_starts(tmp_path):
    load = "--calls", 2, "--warmup", 1, "--seconds", 4, "--random-weights"
    done, result = bench(tmp_path, *load, "--", *TINY_FLAGS, "--api-key", KEY)
    assert done.returncode == 0
    (run,) = result["runs"]
    assert (result["scripted"], result["launch"]["flags"]) == (
        True,
        [*TINY_FLAGS, "--api-key", "***", "--random-weights"],
    )
    assert result["launch"]["ready_s"] > 0
    assert "calls admitted" in done.stderr
    assert "INFO Call" not in done.stderr
    assert result["launch"]["peak_rss_bytes"] > 100e6  # the engine's process holds PyTorch
    assert run["response"] is None
    assert SCRIPTED_NOTE in result["notes"]
    assert SCRIPTED_NOTE in done.stdout
    assert (run["all"]["units"], run["misses"]["unanswered"]) == (8, 0)
    turns = [[unit["speaks"] for unit in call["units"]] for call in run["calls"]]
    assert turns[0] != turns[1]
    assert all(call[:2] == [False, False] and any(call) for call in turns)  # units 1 and 2 must listen
    assert run["speaking_share"] == sum(map(sum, turns)) / 8
    assert {"audio", "prefill", "decode", "total"} <= run["speak"]["stages_ms"].keys()
    assert run["outcomes"] == {"completed": 2, "refused": 0, "failed": 0}
    with pytest.raises(OSError, match="refused"):
        build_opener(ProxyHandler({})).open(f"{result['server']['url']}/healthz")


def test_video_and_audio_calls_with_one_too_many_for_a_running_server(tmp_path, running):
    pictures = [grey(30 * index) for index in range(8)]
    video = write_clip(tmp_path / "a.mp4", "mp4", codec="aac", samples=tone(2, 48_000), pictures=pictures)
    load = ("--calls", 4, "--processes", 2, "--warmup", 0, "--seconds", 3, "--chunk-ms", 64)
    done, result = bench(tmp_path, *running, *load, video, ASSETS / "sample_call.wav")
    assert done.returncode == 1
    (run,) = result["runs"]
    assert run["outcomes"] == {"completed": 3, "refused": 1, "failed": 0}
    assert (run["misses"]["due"], run["misses"]["unanswered"]) == (12, 3)
    assert "1 x refused: the server is full, and put the call in its queue" in done.stdout
    assert (result["scripted"], run["warnings"]) == (False, {})
    assert "random" not in done.stdout
    for call in run["calls"]:
        saw = [unit["stages_ms"].get("vision", 0) > 0 for unit in call["units"]]
        assert saw == [call["call"] % 2 == 0] * (3 if call["outcome"] == "completed" else 0)
    assert 0 < run["context_tokens"]["min"] < run["context_tokens"]["max"]


def test_an_overload_counts_who_got_in_and_finds_the_excess_in_the_metrics(tmp_path, running):
    load = "--overload", "--conversation", "--calls", 6, "--warmup", 0, "--seconds", 6
    done, result = bench(tmp_path, *running, *load)
    (run,) = result["runs"]
    overload = run["overload"]
    assert [overload[name] for name in ("admitted", "queued", "refused", "failed")] == [3, 2, 1, 0]
    assert overload["metrics"]["duplex_queue"] == 2
    assert overload["metrics"]['duplex_calls_ended_total{cause="full"}'] == overload["refusals"] > 0
    assert run["misses"]["due"] == run["all"]["units"] == sum(len(call["units"]) for call in run["calls"])
    assert done.returncode == bool(run["misses"]["total"])
    assert "3 admitted, 2 queued and 1 refused at the end" in done.stdout


def test_callers_wait_for_a_slow_admission_and_no_context_is_filled_before_all_are_open(tmp_path):
    events, attempts = [], itertools.count()

    def script(socket):
        if (attempt := next(attempts)) == 1:
            return send(socket, "error", error={"code": "queue_full", "retry_after_s": 1})
        if attempt:
            send(socket, "session.queued", position=1, queue_length=1)
        await_init(socket)
        events.append("open")
        send(socket, "session.created")
        for unit, _ in enumerate(iter(lambda: json.loads(socket.recv())["type"], "session.close")):
            events.append("unit")
            send(socket, "response.output.delta", kind="listen", chunk_index=unit, unit_done=True)
        return None

    engine = ENGINE | {"name": "minicpmo", "details": {"window_tokens": 500}}
    load = "--calls", 2, "--processes", 2, "--warmup", 0, "--seconds", 1, "--chunk-ms", 1000, "--start", "midcall"
    with peer(script, body=json.dumps({"engine": engine, "calls": 0})) as url:
        done, result = bench(tmp_path, "--url", url, *load)
    assert (done.returncode, result["runs"][0]["outcomes"]["completed"]) == (0, 2)
    assert events[:3] == ["open", "open", "unit"]


def test_a_missing_or_wrong_key_is_named(running, monkeypatch, capsys):
    monkeypatch.delenv("DUPLEX_API_KEY", raising=False)
    assert command(monkeypatch, *running[:2]) == 2
    assert "needs a key" in capsys.readouterr().err
    monkeypatch.setenv("DUPLEX_API_KEY", "another")
    assert command(monkeypatch, *running[:2]) == 2
    assert "refused the key" in capsys.readouterr().err


def test_secrets_are_left_out_of_a_servers_flags():
    flags = ["--api-key=k", "--llm-api-key", "k", "--llm-url", "http://u:k@host/v1?key=k", "--api-keys", "keys.toml"]
    assert " ".join(without_secrets(flags)) == (
        "--api-key=*** --llm-api-key *** --llm-url http://***@host/v1?*** --api-keys keys.toml"
    )


def test_churn_ends_calls_in_both_ways_and_finds_the_server_idle_again(tmp_path, running, monkeypatch, capsys):
    assert command(monkeypatch, "churn", *running, "--calls", 3) == 2
    assert "needs --max-calls 4, not 3" in capsys.readouterr().err
    status = command(monkeypatch, "churn", *running, "--calls", 2, "--seconds", 2, "--plain", "--json", tmp_path / "a")
    result = json.loads((tmp_path / "a").read_text())
    assert status == (not all(check["met"] for check in result["checks"]))
    assert min(result["counts"]["goodbye"], result["counts"]["aborted"]) >= 1
    assert (result["troubles"], result["misses"]["unanswered"], result["checks"][-1]["met"]) == ({}, 0, True)
    assert result["idle_after"]["llm_pool_share"] == 0 < result["idle_after"]["recognisers_used_bytes"]
    assert KEY not in str(result)


def test_a_call_that_breaks_is_shown_and_the_others_go_on(tmp_path):
    configs = []

    def script(socket):
        configs.append(config := await_init(socket))
        send(socket, "session.created")
        for unit in range(2):
            assert len(samples_of(socket.recv())) == 16_000
            if (config["seed"], unit) == (1, 1):
                return send(socket, "error", error={"code": "session_failed", "message": "Out of memory."})
            send(socket, "response.output.delta", kind="listen", chunk_index=unit, unit_done=True)
        return socket.recv()

    load = ("--calls", 3, "--processes", 2, "--warmup", 0, "--seconds", 2, "--chunk-ms", 1000)
    with peer(script) as url:
        done, result = bench(tmp_path, "--url", url, *load, "--config", "top_k=3", "--config", "mode=a=b")
    assert done.returncode == 1
    (run,) = result["runs"]
    assert [call["outcome"] for call in run["calls"]] == ["completed", "failed", "completed"]
    assert (run["listen"]["units"], run["misses"]["unanswered"]) == (5, 1)
    assert "1 x failed: session_failed: Out of memory." in done.stdout
    assert sorted(configs, key=str) == [{"seed": seed, "top_k": 3, "mode": "a=b"} for seed in range(3)]


@pytest.mark.parametrize(
    ("engine", "flags", "buffer_ms"),
    [({"playback_buffer_ms": 60}, (), 60), ({"playback_buffer_ms": 60}, ("--player-buffer-ms", 0), 0), ({}, (), 250)],
)
def test_the_player_holds_a_reply_as_long_as_the_server_or_the_user_says(tmp_path, engine, flags, buffer_ms):
    def script(socket):
        await_init(socket)
        send(socket, "session.created")
        socket.recv()
        sound = np.repeat(np.float32([0, 0.5]), 2400)
        send(socket, "response.output.delta", kind="audio", audio=b64encode(sound).decode())
        send(socket, "response.output.delta", kind="listen", text="")
        send(socket, "response.output.delta", kind="listen", chunk_index=0, unit_done=True)
        socket.recv()

    with peer(script, body=json.dumps({"engine": ENGINE | engine, "calls": 0})) as url:
        _, result = bench(tmp_path, "--url", url, "--warmup", 0, "--seconds", 1, "--chunk-ms", 1000, *flags)
    (reply,) = result["runs"][0]["calls"][0]["replies"]
    assert reply["audible_s"] - reply["arrived_s"] == pytest.approx(buffer_ms / 1000 + 0.1)


def test_a_scripted_server_is_not_interrupted_unless_the_user_says_so(tmp_path):
    configs = []

    def script(socket):
        configs.append(await_init(socket))
        send(socket, "error", error={"code": "queue_full"})

    with peer(script, body=json.dumps({"engine": ENGINE | {"scripted": True}, "calls": 0})) as url:
        _, result = bench(tmp_path, "--url", url, "--variant", "barge_in=true")
    assert [config["barge_in"] for config in configs] == [False, True]
    assert [run["plan"]["config"] for run in result["runs"]] == [{"barge_in": False}, {"barge_in": True}]


def test_each_variant_repeats_the_load_with_its_setting(tmp_path):
    configs = []

    def script(socket):
        configs.append(config := await_init(socket))
        if "top_q" in config:
            return send(socket, "error", error={"code": "invalid_request", "message": "top_q"})
        send(socket, "session.created")
        for unit in range(4):
            socket.recv()
            if unit == 0 and config["speculate"]:
                send(socket, "response.output.delta", kind="audio", audio=b64encode(np.ones(240, "<f4")).decode())
            send(socket, "response.output.delta", kind="listen", chunk_index=unit, unit_done=True)
        return socket.recv()

    soundfile.write(question := tmp_path / "a.wav", np.repeat([0.5, 0], [8000, 56_000]), 16_000)
    load = ("--warmup", 0, "--seconds", 4, "--chunk-ms", 1000, "--config", "speculate=true", question)
    with peer(script) as url:
        done, result = bench(tmp_path, "--url", url, *load, "--variant", "speculate=false", "--variant", "top_q=1")
    assert (done.returncode, result["launch"]) == (1, None)
    base = {"seed": 0, "speculate": True}
    assert configs == [base, base | {"speculate": False}, base | {"top_q": 1}]
    answered = [(run["label"], run["response"]["answered"]) for run in result["runs"]]
    assert answered == [("main", 1), ("speculate=false", 0), ("top_q=1", 0)]
    assert "not answered 0 1 1" in done.stdout


def test_a_half_duplex_caller_times_the_first_audio_and_then_stops_the_reply(tmp_path):
    seen, delta = [], "response.output.delta"

    def script(socket):
        seen.extend([socket.request.path, await_init(socket)["barge_in"]])
        send(socket, "session.created")
        units = 0
        while (kind := json.loads(socket.recv())["type"]) != "session.close":
            if kind != "input.append":
                seen.append(kind)
                continue
            if units == 1:  # which has the end of the word's silence
                send(socket, delta, kind="text", text="Yes.", metrics={"after_turn_ms": 0.01})
                for _ in range(2):
                    send(socket, delta, kind="audio", audio="AAAAAA==")
            send(socket, delta, kind="listen", chunk_index=units, unit_done=True)
            units += 1

    soundfile.write(tmp_path / "a.wav", np.pad(soundfile.read(ASSETS / "backchannel.wav")[0], (0, 64_000)), 16_000)
    with peer(script) as url:
        load = "--half-duplex", "--warmup", 0, "--seconds", 4, "--chunk-ms", 1000
        done, result = bench(tmp_path, "--url", url, *load, "a.wav")
    assert seen == ["/v1/realtime?mode=half_duplex", False, "response.cancel"]
    (turn,), call = result["runs"][0]["first_audio"]["turns"], result["runs"][0]["calls"][0]
    assert (turn["committed_s"], turn["engine_ms"]) == (call["units"][1]["sent_s"], 0.01)
    assert 0 < turn["client_ms"] <= call["units"][1]["lag_ms"]
    assert "1 of 1 turn answered; first audio" in done.stdout


def test_memory_is_summed_over_a_process_and_its_descendants():
    holder = "held = b'x' * 80_000_000; print(flush=True); input()"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {holder!r}])"
    with subprocess.Popen([sys.executable, "-c", parent], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        root = psutil.Process(process.pid)
        assert tree_rss_bytes(root) - root.memory_info().rss > 80e6
        process.communicate(b"\n")
    assert tree_rss_bytes(root) == 0


def test_a_server_that_cannot_start_gives_its_own_reason(tmp_path):
    done, result = bench(tmp_path, "--", "--no-such-flag")
    assert (done.returncode, result) == (2, None)
    assert "--no-such-flag" in done.stderr
    assert "The server exited with status 2 before it was ready" in done.stderr


def test_a_run_that_is_stopped_leaves_no_process():
    with subprocess.Popen([*PROGRAM, "--", *TINY_FLAGS], env=environment(), stderr=subprocess.PIPE) as process:
        try:
            assert any(b"calls are open" in line for line in process.stderr)
            started = psutil.Process(process.pid).children(recursive=True)
            assert len(started) >= 3  # the server, its engine and a worker
        finally:
            process.terminate()
        process.communicate()
    assert process.returncode == 128 + signal.SIGTERM
    deadline = time.monotonic() + 10  # a signal is not delivered at once
    while any(map(alive, started)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert list(filter(alive, started)) == []


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--calls", "0"], "--calls"),
        (["--chunk-ms", "1001"], "--chunk-ms"),
        (["--config", "greedy"], "KEY=VALUE, not 'greedy'"),
        (["--variant", "slow"], "--variant takes KEY=VALUE, not 'slow'"),
        (["--player-buffer-ms", "-1"], "--player-buffer-ms"),
        (["absent.wav"], "'absent.wav' cannot be read"),
        (["--json", "absent/result.json"], "no folder 'absent'"),
        (["--json", "."], "it is a folder"),
        (["--", "--api-key", KEY], "cannot take --api-key ***."),
        (["--random-weights"], "already running, so it cannot take --random-weights"),
        (["http://127.0.0.1:8000"], "address goes after --url"),
        (["--sweep", "--variant", "a=1"], "do not combine"),
        (["--conversation", "--camera"], "--camera needs"),
        (["--browser", "a.wav"], "have their own audio"),
        (["--extensions", "--chunk-ms", "20"], "packets of 40 ms"),
        (["--webrtc", "--camera"], "--webrtc takes no --camera"),
        (["--webrtc", "a.wav"], "have their own audio"),
        (["--speech", "absent"], "Cannot read the folder 'absent'"),
        (["--speech", "."], "has no audio file"),
        (["--overload", "--sweep"], "--overload needs"),
        (["--half-duplex", "--start", "full"], "--half-duplex does not combine"),
        (["--url", "8000"], "'8000' is not a server's address"),
    ],
)
def test_bad_arguments_are_named_before_the_server_is_asked(tmp_path, monkeypatch, capsys, arguments, reason):
    monkeypatch.chdir(tmp_path)
    with peer(None, status=503) as url:
        assert command(monkeypatch, "--url", url, *arguments) == 2
    assert reason in capsys.readouterr().err


def test_full_contexts_a_camera_and_visitors(tmp_path):
    load = "--calls", 2, "--warmup", 0, "--seconds", 4, "--start", "full", "--camera", "--visitors", 1, "--own-voices"
    server = *TINY_FLAGS, "--random-weights", "--window-tokens", 1500
    done, result = bench(tmp_path, *load, "--prompt", NONSTOP_PROMPT, "--", *server)
    assert done.returncode == 0
    (run,) = result["runs"]
    assert (run["speaking_share"], run["speak"]["stages_ms"]["vision"]["count"]) == (1, 8)
    assert 1500 * 0.8 < run["context_tokens"]["min"] < run["context_tokens"]["max"] < 1600
    assert run["evictions"] >= 2
    assert (run["visits"]["count"], run["visits"]["failed"], run["warnings"]) == (1, 0, {})
    assert run["readings"][-1]["vitals"]["llm_pool_share"] > 0
    assert run["loop_lag_ms"]["engine"]["count"] > 0


def test_a_sweep_ends_at_the_servers_limit_and_writes_its_page(tmp_path, running):
    load = "--sweep", "--lag-limit-ms", 60_000, "--warmup", 0, "--seconds", 1
    done, result = bench(tmp_path, *load, *running)
    assert (done.returncode, [run["label"] for run in result["runs"]]) == (0, ["1 call", "2 calls", "3 calls"])
    assert "3 calls stay within 60000 ms" in done.stdout
    assert "Lag against calls" in (tmp_path / "sweep.html").read_text()


def test_a_sweep_of_the_cpu_engine_is_refused(tmp_path):
    with peer(None, body=json.dumps({"engine": ENGINE | {"name": "cascade"}, "calls": 0})) as url:
        done, result = bench(tmp_path, "--url", url, "--sweep")
    assert (done.returncode, result) == (2, None)
    assert "read the response time" in done.stderr


def test_the_table_loads_a_written_checkpoint_and_survives_a_server_that_fails(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("duplex_bench.suites.table._FIRST_CALL_SECONDS", 2)
    sizes = shutil.copytree(TINY, tmp_path / "sizes")
    (sizes / "assets" / "token2wav").mkdir(parents=True)
    (sizes / "assets" / "token2wav" / "flow.yaml").write_text(FLOW_YAML)
    arguments = (
        "start",
        "cap",
        "--seconds",
        1,
        "--sizes",
        sizes,
        "--out",
        tmp_path,
        "--",
        "--device",
        "cpu",
        "--no-speech",
    )
    assert command(monkeypatch, "table", *arguments) == 1
    table = (tmp_path / "table.md").read_text()
    assert table == capsys.readouterr().out
    assert [line.split("|")[1].strip() for line in table.splitlines()[2:]] == ["`start`", "`cap`"]
    assert "| no run | **no** |" in table
    result = json.loads((tmp_path / "start.json").read_text())
    assert (result["scripted"], "--random-weights" in result["launch"]["flags"]) == (True, False)
    assert result["runs"][0]["all"]["units"] == 2


def test_compare_exits_with_1_for_a_regression(tmp_path, monkeypatch, capsys):
    before = DATA / "results" / "format-1.json"
    result = json.loads(before.read_text())
    result["runs"][0]["speak"]["lag_ms"]["p50"] *= 2
    (after := tmp_path / "after.json").write_text(json.dumps(result))
    assert [command(monkeypatch, "compare", *pair) for pair in [(after, before), (before, after)]] == [0, 1]
    assert "Regressions: 1." in capsys.readouterr().out
