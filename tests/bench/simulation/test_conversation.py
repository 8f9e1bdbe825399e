"""What callers say, and how cuts and transcripts are counted."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import soundfile

from duplex_bench.client.opus import MicrophoneEncoder
from duplex_bench.errors import BenchError
from duplex_bench.results.replies import turn_taking
from duplex_bench.simulation.call_log import CallLog, Unit
from duplex_bench.simulation.conversation import Conversation, Utterance, read_speech
from duplex_bench.simulation.plan import Plan
from duplex_server.media.opus import OpusDecoder
from tests.server.clips import tone

PLAN = Plan(128, 60, 3, 40, start="full", extensions=True, conversation=True)


def dbfs(samples):
    return 10 * np.log10(np.square(samples).mean())


def conversation(call, plan=PLAN):
    return Conversation(read_speech(None), plan, call, plan.units)


def test_callers_ask_in_every_pause_and_interrupt_one_reply_in_ten():
    counts = Counter()
    for call in range(PLAN.calls):
        config = PLAN.call_config(call)
        phase = config["seed"] + config["force_listen_count"]  # of the script, at the run's first unit
        for each in conversation(call).utterances:
            start_s = (phase + each.start / 16_000) % 10
            end_s = start_s + (each.end - each.start) / 16_000
            low, high = {"question": (7.5, 10.7), "interruption": (3, 6.4), "backchannel": (3, 4)}[each.kind]
            assert low < start_s < end_s < high
            counts[each.kind] += 1
        assert 50 <= PLAN.echo_delay_ms(call) <= 400
    replies = PLAN.calls * 6.5
    assert counts["interruption"] == pytest.approx(replies / 10, abs=1)
    assert counts["question"] == pytest.approx(PLAN.calls * 6.3, abs=3)
    assert 0.35 < counts["backchannel"] / replies < 0.5


def test_the_microphone_has_each_utterance_whole_over_noise_that_outlasts_opus():
    caller = conversation(0)
    audio = np.concatenate([caller.read(first, 640) for first in range(0, 20 * 16_000, 640)])
    question = next(each for each in caller.utterances if each.kind == "question")
    assert dbfs(audio[question.start : question.end]) == pytest.approx(-18, abs=0.3)
    assert dbfs(audio[:48_000]) == pytest.approx(-45, abs=0.2)
    decoder = OpusDecoder()
    decoded = [decoder.decode(packet) for packet in MicrophoneEncoder(complexity=1).encode(audio[:48_000])]
    assert min(map(dbfs, decoded[2:])) > -52


def test_a_folder_gives_the_utterances_that_fit_the_pause(tmp_path):
    for name, seconds in {"a.wav": 0.5, "b.flac": 1.2, "c.wav": 2, "d.wav": 4}.items():
        soundfile.write(tmp_path / name, np.pad(tone(seconds, 16_000), 16_000), 16_000)
    (tmp_path / "index.jsonl").write_text("{}")
    speech = read_speech(str(tmp_path))
    assert [round(len(each) / 16_000, 1) for each in speech.questions + speech.interruptions] == [1.2, 2, 2]


def test_a_file_that_is_not_audio_is_named(tmp_path):
    (tmp_path / "a.opus").write_text("words")
    with pytest.raises(BenchError, match=r"a\.opus"):
        read_speech(str(tmp_path))


def log_of(**fields):
    said = [("question", 0, 2), ("interruption", 5, 7), ("question", 9, 11), ("backchannel", 15, 15.5)]
    said += [("question", 19, 21), ("interruption", 25, 27), ("question", 60, 62)]
    utterances = [Utterance(kind, int(16_000 * start), int(16_000 * end)) for kind, start, end in said]
    return CallLog(0, said=utterances, admitted_s=0, **fields)


def test_cuts_and_transcripts_are_matched_with_what_was_said():
    found = turn_taking(PLAN, [log_of(flushes_s=[1, 6.2, 15.4], transcripts_s=[3, 8, 8.5, 22, 62.9])])
    assert (found.questions, found.backchannels) == (2, 1)
    assert (found.cuts_attempted, found.cuts_achieved, found.cuts_unwanted) == (2, 1, 1)
    assert (found.transcribed, found.transcript_ms.max) == (2, 1000)


def test_a_plain_calls_cuts_are_the_turns_that_end_early():
    plan = replace(PLAN, extensions=False, config={"seed": 8})  # so turns take units 2 to 6, 12 to 16 and so on
    silenced = 6, 15, 16
    units = [Unit(i, i + 1, 50, speaks=(i + 8) % 10 < 5 and i not in silenced) for i in range(40)]
    found = turn_taking(plan, [log_of(units=units)])
    assert (found.cuts_achieved, found.cuts_unwanted, found.transcribed) == (1, 1, None)
