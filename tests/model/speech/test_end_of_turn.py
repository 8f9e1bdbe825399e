import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper
from pipecat.audio.turn.smart_turn.local_smart_turn_v3 import LocalSmartTurnAnalyzerV3

from duplex_model.engine import Recognised
from duplex_model.errors import StartupError
from duplex_model.resources import ASSETS
from duplex_model.speech.end_of_turn import ASK_MS, WAITS, CandidateEnd, ModelledEnd, is_unfinished
from duplex_model.speech.media import read_audio
from duplex_model.speech.mel import log_mel
from duplex_model.speech.turn_model import HEARD_SAMPLES, features, load_turn_model
from duplex_model.speech.turns import FRAME_MS, Cue, TurnDetector
from tests.paths import SMART_TURN

UNFINISHED = """
    I'd like a table with a.| Send it to the| Book it for Friday and.| I was thinking, um.| I live at.| It comes with?
    | Um.| Well...| First the milk,| I want to| My number is 415.| My number is 415-268.| Call me on (415) 268-9.
    | 415 268| My number is four one five, two six eight.| Four one five.| My card is 4111 1111 1111.| 我想要，
"""  # noqa: RUF001
FINISHED = """
    Yes| no| Turn it on.| I think so.| I don't want to.| What is it for?| Who am I speaking with?| Go with plan A.
    | My number is 415-268-9372| Call me on +1 415 268 9372.| What is 12 times 125?| It happened in 1969.| Seven.| 42.
    | A table for 2.| My card is 4111 1111 1111 1111.| I'll take that one.| Is it a banana?| Seat 9a.
    | It's a drive-in| 今天天气怎么样|
"""


@pytest.mark.parametrize(("texts", "expected"), [(UNFINISHED, True), (FINISHED, False)], ids=["open", "whole"])
def test_words_that_stop_in_mid_sentence_or_mid_number_are_unfinished(texts, expected):
    assert [text for text in texts.split("|") if is_unfinished(text) != expected] == []


@given(
    st.lists(st.tuples(st.integers(3, 300), st.integers(1, 170), st.sampled_from([None, 0.1, 0.9])), max_size=6),
    st.sampled_from(list(WAITS.values())),
    st.sampled_from(["", "With a", "Yes."]),
)
def test_each_pause_is_judged_once_on_its_own_turns_audio_and_ends_the_turn_if_it_is_long_enough(pauses, waits, words):
    policy = ModelledEnd(waits)
    detector, spoken_before = TurnDetector(policy), 0
    for speech, silence, probability in pauses:
        candidates, ended_ms = [], None
        for frame in range(-speech, silence):
            cue = detector.step(float(frame < 0))
            policy.add(np.full(512, frame < 0, np.float32), detector)
            if candidate := policy.new_candidate(detector):
                candidate.probability, candidate.words = probability, Recognised(words)
                candidates.append(candidate.samples)
            ended_ms = (frame + 1) * FRAME_MS if cue is Cue.END else ended_ms
        wait_ms = -(-waits.choose(probability, is_unfinished(words)) // FRAME_MS) * FRAME_MS
        assert ended_ms == (wait_ms if silence * FRAME_MS >= wait_ms else None)
        assert len(candidates) == (silence * FRAME_MS >= ASK_MS)
        for samples in candidates:
            assert len(samples) <= HEARD_SAMPLES
            assert len(samples) - np.flatnonzero(samples)[-1] - 1 == 16 * ASK_MS
            assert min(512 * speech, HEARD_SAMPLES - 16 * ASK_MS) <= samples.sum() <= 512 * (spoken_before + speech)
        spoken_before = 0 if ended_ms and (silence * FRAME_MS - ended_ms) > 320 else spoken_before + speech


@pytest.mark.parametrize(
    ("words", "expected_ms"),
    [
        *[(Recognised(text), 1216) for text in ("What?", " why", "How.", "Well.", "So!")],
        (Recognised("Can I get it?", doubtful_end=True), 1216),
        *[
            (Recognised(text), 352)
            for text in ("Yes.", "Stop!", "Whatever.", "Why not?", "Say what?", "I think so.", "")
        ],
    ],
    ids=str,
)
def test_a_lone_opening_word_or_a_doubted_last_word_overrules_the_turn_model(words, expected_ms):
    policy = ModelledEnd(WAITS["medium"])
    policy.candidate = CandidateEnd(np.zeros(512, np.float32), 0.97, words)
    assert next(ms for ms in range(0, 5000, FRAME_MS) if policy.is_over(ms)) == expected_ms


def test_smart_turn_gives_the_probabilities_of_its_makers_code():
    ours, theirs = load_turn_model(str(SMART_TURN.parent)), LocalSmartTurnAnalyzerV3()
    unsaturated = onnxruntime.SessionOptions()  # or theirs is wrong on a CPU without VNNI
    unsaturated.add_session_config_entry("session.x64quantprecision", "1")
    theirs._session = onnxruntime.InferenceSession(SMART_TURN, unsaturated)
    voice, question = (read_audio(ASSETS / name) for name in ("default_voice.wav", "check_question.wav"))
    clips = [question, question[:20_000], voice[:30_000], np.tile(voice, 2)[:150_000]]
    expected = [theirs._predict_endpoint(clip)["probability"] for clip in clips]
    assert [ours.probability(clip) for clip in clips] == pytest.approx(expected, abs=0.01)
    assert min(expected) < 0.5 < max(expected)


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-x86_64")
def test_smart_turn_hears_half_a_question_as_unfinished_on_a_cpu_without_vnni(tmp_path):
    np.save(clip := tmp_path / "half.npy", read_audio(ASSETS / "check_question.wav")[:20_000])
    program = (
        "import sys, numpy; from duplex_model.speech.turn_model import load_turn_model;"
        "print(load_turn_model(sys.argv[1]).probability(numpy.load(sys.argv[2])))"
    )
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", program, SMART_TURN, clip]
    assert float(subprocess.check_output(command)) < 0.05  # it is 0.012, and saturated products give 0.36


def test_a_file_that_is_no_turn_model_is_named(tmp_path):
    def refusal(path):
        with pytest.raises(StartupError) as error:
            load_turn_model(str(path))
        return str(error.value)

    assert f"There is no file {tmp_path}/a.onnx" in refusal(tmp_path / "a.onnx")
    assert "has 0 .onnx files" in refusal(tmp_path)
    (tmp_path / "a.onnx").write_bytes(SMART_TURN.read_bytes()[:1000])
    assert "a.onnx does not work as a turn model" in refusal(tmp_path)
    ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("input_features", "sum")]
    graph = helper.make_graph([helper.make_node("ReduceSum", ["input_features"], ["sum"])], "", ends[:1], ends[1:])
    graph.name = "sum"
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), tmp_path / "b.onnx")
    assert "which is no probability" in refusal(tmp_path / "b.onnx")
    assert "has 2 .onnx files" in refusal(tmp_path)


@pytest.mark.parametrize("length", [1, 16_037, 127_441, 127_900, 128_000])
def test_the_features_of_a_short_turn_are_those_of_the_whole_padded_clip(length):
    samples = np.random.default_rng(0).normal(0, 0.01, length).astype(np.float32)
    padded = np.pad(samples, (128_000 - length, 0))
    whole = log_mel((padded - padded.mean()) / np.sqrt(padded.var() + 1e-7), 80).T[None]
    np.testing.assert_allclose(features(samples), whole, atol=1e-6)
