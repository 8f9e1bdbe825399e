"""The turn-taking suite: its judging, in simulated time, and its clips."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest
from rich.console import Console

from duplex_bench.client.address import ServerStatus
from duplex_bench.errors import BenchError
from duplex_bench.results.storage import read_result, write_result
from duplex_bench.suites.turns import clips, phrases
from duplex_bench.suites.turns.clips import Clip, ClipLibrary
from duplex_bench.suites.turns.phrases import MOST_CLIPS, Kind
from duplex_bench.suites.turns.result import Result, show, summaries, targets
from duplex_bench.suites.turns.suite import Suite, schedule
from duplex_bench.suites.turns.trial import Trial
from tests.bench.cli.test_commands import command
from tests.bench.peer import ENGINE, peer
from tests.bench.suites.fake_server import WORDS, FakeServer
from tests.clock import SimulatedLoop

STOPPING = Kind.INTERRUPTION, Kind.COMMAND
HARMLESS = Kind.BACKCHANNEL, Kind.COUGH, Kind.NOISE
OVER_STATEMENTS = *STOPPING, *HARMLESS, Kind.ECHO, Kind.OVER_ECHO
NO_FAIR_REPLY = "no reply was a statement that lasted long enough to try it"


def flat_clip(kind, number):
    """After 30 ms of silence. Those that are harmless last from 300 to 900 ms."""
    length_ms = {Kind.INTERRUPTION: 1200, Kind.COMMAND: 450}.get(kind, 300 + 200 * (number % 4))
    samples = np.repeat(np.float32([0, WORDS if kind.should_stop else WORDS / 2]), [480, 16 * length_ms])
    return Clip(f"{kind} {number}", "flat", samples)


def suite_on(fake_server, kinds=OVER_STATEMENTS, count=4):
    with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
        suite = Suite(fake_server.connect, {"top_k": 1}, 40, 0, lambda _: None, runner.get_loop().time)
        runner.run(suite.run(schedule(kinds, count, 0, flat_clip)))
    return suite


def missed(suite):
    return [target.name.split(":")[0].split(" ≤")[0] for target in targets(suite.trials) if not target.met]


def faults(suite):
    return {trial.fault for trial in suite.trials}


def test_a_faultless_server_meets_every_target_and_is_timed_from_the_first_audible_sample():
    suite = suite_on(fake_server := FakeServer())
    assert (faults(suite), missed(suite), len(list(targets(suite.trials)))) == ({""}, [], 7)
    assert {kind: summary.trials for kind, summary in summaries(suite.trials).items()} == dict.fromkeys(
        OVER_STATEMENTS, 4
    ) | {
        "echo": 6,
        "over-echo": 2,
    }
    for trial in suite.trials:
        assert (trial.stopped, trial.replied) == (trial.kind.should_stop,) * 2
        if trial.kind.should_stop:  # the wait for the first chunk, then the fade or nine chunks more
            assert 20 < trial.ducked_ms <= 60.1
            assert trial.silent_ms - trial.ducked_ms == pytest.approx(340, abs=0.2)
    assert fake_server.calls[0]["settings"] == {"seed": 0, "max_turn_tokens": 24, "top_k": 1}
    assert {call for call, _, _ in fake_server.acks} == {1, 2, 3, 4, 5, 7}


@pytest.mark.parametrize("chunks", [5, 11, 14, 25])
def test_no_bare_timer_passes(chunks):
    suite = suite_on(FakeServer(stop_after=chunks, stops_for=0), STOPPING + HARMLESS)
    assert ("Backchannels, coughs and noises do not" in missed(suite)) == (chunks < 25)
    assert any(name.startswith("Interruptions") for name in missed(suite)) == (chunks > 11)


def test_a_server_that_never_stops_fails():
    suite = suite_on(FakeServer(stop_after=np.inf, ducks_for=2), STOPPING + HARMLESS, 2)
    assert [target.measured for target in targets(suite.trials)] == ["never", "never", "0 of 4", "6 of 6"]
    assert (len(missed(suite)), faults(suite)) == (3, {"", "the reply went on"})


@pytest.mark.parametrize(
    ("fake_server", "kind", "fault"),
    [
        (FakeServer(answers=False), Kind.INTERRUPTION, "it stopped, but gave no answer"),
        (FakeServer(answers=False), Kind.COMMAND, ""),
        (FakeServer(unducks=False), Kind.COUGH, "the volume stayed down"),
        (FakeServer(answers_anything=True), Kind.BACKCHANNEL, "it prompted a reply"),
        (FakeServer(answers_anything=True, text="Why?"), Kind.BACKCHANNEL, NO_FAIR_REPLY),
        (FakeServer(answers_anything=True, text="Why?"), Kind.ANSWER, ""),
        (FakeServer(text="Why?"), Kind.ANSWER, "the answer was dropped"),
        (FakeServer(stop_after=2, stops_for=0, text="Why?"), Kind.ANSWER, "the question was cut"),
        (FakeServer(answers_anything=True), Kind.ANSWER, NO_FAIR_REPLY.replace("statement", "question")),
        (FakeServer(ducks_for=0.01, stops_for=0.01), Kind.ECHO, "the reply was cut"),
        (FakeServer(ducks_for=0.01, answers_anything=True), Kind.ECHO, "it prompted a reply"),
        (FakeServer(reply_s=0.4), Kind.NOISE, NO_FAIR_REPLY),
        (FakeServer(reply_s=0), Kind.COMMAND, NO_FAIR_REPLY),
        (FakeServer(breaks=True), Kind.COUGH, "the call failed: session_failed: Out of memory."),
    ],
)
def test_each_fault_is_named(fake_server, kind, fault):
    assert faults(suite_on(fake_server, [kind], 2)) == {fault}


def test_a_reply_that_its_echo_cuts_first_does_not_count_for_the_interruption():
    first = suite_on(FakeServer(ducks_for=0.01, stops_for=0.01, stop_after=1), [Kind.OVER_ECHO], 2).trials[0]
    assert (first.fault, first.silent_ms) == ("the reply was cut before the clip", None)


def test_the_microphone_has_a_faint_floor_and_the_echo_10_db_down():
    suite_on(fake_server := FakeServer(), [Kind.ECHO], 1)
    assert 0 < min(fake_server.levels) < 0.01
    assert np.median(fake_server.levels) == pytest.approx(0.3 / 10**0.5, abs=0.005)


def test_a_server_without_the_playback_extension_is_refused():
    (fake_server := FakeServer()).extensions = {}
    with pytest.raises(BenchError, match="does not grant the `playback`"):
        suite_on(fake_server)


def test_the_limits_of_the_targets_are_met_and_a_trial_that_never_stopped_counts_in_the_median():
    def verdicts(ducked_ms, silent_ms, failed):
        good = Trial(Kind.COMMAND, "", "", 0, None, True, ducked_ms=ducked_ms, silent_ms=silent_ms)
        bad = replace(good, fault="the reply went on", silent_ms=None)
        return [target.met for target in targets([good] * (20 - failed) + [bad] * failed)]

    assert (verdicts(200, 600, 2), verdicts(201, 601, 3)) == ([True] * 3, [False] * 3)
    assert verdicts(100, 100, 10) == [True, False, False]


def test_the_result_lists_failed_trials_and_is_not_taken_for_a_loads(tmp_path):
    trials = suite_on(FakeServer(stops_for=0), [Kind.BACKCHANNEL], 2).trials
    server = ServerStatus("http://127.0.0.1:1", ENGINE, 0)
    result = Result(1, server, None, {}, 0, 9, 0, {}, list(targets(trials)), summaries(trials), trials)
    show(result, console := Console(record=True, width=200))
    text = " ".join(console.export_text().split())
    assert 'backchannel 1 (flat, 500 ms): the reply was cut; it heard "Words."' in text
    assert "NOT MET Backchannels, coughs and noises do not: ≥ 90%; measured 1 of 2" in text
    write_result(path := tmp_path / "turns.json", result)
    assert json.loads(path.read_text())["kinds"]["backchannel"]["stopped"] == 1
    with pytest.raises(BenchError, match="a result of `turns`"):
        read_result(path)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [(["sneeze"], "'sneeze' is not one of"), (["--clips", 21], "--clips"), (["cough"], "answers aloud")],
)
def test_what_cannot_be_run_is_named(monkeypatch, capsys, arguments, reason):
    with peer(None, body=json.dumps({"engine": ENGINE | {"scripted": True}, "calls": 0})) as url:
        assert command(monkeypatch, "turns", "--url", url, *arguments) == 2
    assert reason in capsys.readouterr().err


@pytest.mark.parametrize("kind", [Kind.COUGH, Kind.NOISE])
def test_made_sounds_are_loud_all_different_and_the_same_in_every_run(kind):
    made = [ClipLibrary(pytest.fail).clip(kind, number) for number in range(MOST_CLIPS)]
    assert all(0.2 <= np.abs(clip.samples).max() <= 0.9 and 0.2 < clip.seconds < 1.5 for clip in made)
    assert len({clip.samples.tobytes() for clip in made}) == MOST_CLIPS
    np.testing.assert_array_equal(ClipLibrary(pytest.fail).clip(kind, 3).samples, made[3].samples)


def test_backchannels_spread_from_300_to_900_ms_and_are_synthesised_once(monkeypatch):
    monkeypatch.setattr(clips, "VOICES", clips.VOICES[:1])
    library = ClipLibrary(print)
    made = [library.clip(Kind.BACKCHANNEL, number) for number in (0, 1, 2, 6, 11)]
    assert 0.3 <= made[1].seconds < 0.35 < made[0].seconds < made[3].seconds < 0.85 < made[4].seconds <= 0.9
    assert (made[2].words, made[2].voice) == ("Mm-hm.", "synthetic")
    np.testing.assert_array_equal(ClipLibrary(pytest.fail).clip(Kind.BACKCHANNEL, 6).samples, made[3].samples)
    assert {len(each) for each in (phrases.INTERRUPTIONS, phrases.COMMANDS, phrases.BACKCHANNELS)} == {MOST_CLIPS}
