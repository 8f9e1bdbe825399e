from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from duplex_model.errors import BadInputError
from duplex_model.minicpmo.files import TOKEN2WAV
from duplex_model.minicpmo.loading.reference import Reference, ReferenceTurn
from duplex_model.minicpmo.runtime import token2wav
from duplex_train.flow.capture import Capture, Recorder
from duplex_train.flow.evaluation import time_stage
from duplex_train.flow.synthesis import Synthesiser, Turn
from tests.model.minicpmo.token2wav.harness import DEVICES, error, random_voice

KEY_STEP, LAYERS = 1, (0, 1)
TURN = Turn(random_voice(25), np.random.default_rng(0).integers(6561, size=110), seed=3)  # its cache is cut


@pytest.fixture(scope="module")
def recorder(open_checkpoint):
    return Recorder(open_checkpoint(), KEY_STEP, LAYERS)


@pytest.fixture(scope="module")
def capture(recorder):
    return recorder.capture(TURN)


@given(st.integers(1, 200), st.integers(0, 2**32))
def test_a_turns_chunks_speak_each_code_once_at_lengths_that_the_stage_takes(count, seed):
    *opening, (rest, final) = Turn(TURN.voice, np.arange(count), seed).chunks()
    assert [code for codes, _ in opening for code in codes[:-3]] + rest == [4218] * 3 + list(range(count))
    assert all(8 <= len(codes) <= 28 and not final for codes, final in opening)
    assert final
    assert 1 <= len(rest) <= 28


@pytest.mark.parametrize("device", DEVICES)
def test_capture_leaves_the_output_bit_identical_and_its_file_replays(open_checkpoint, device, tmp_path, monkeypatch):
    plain = Synthesiser(open_checkpoint(device), None, speakers=1, trace=False)
    # cuDNN times its algorithms anew for each thread, and may pick ones that round differently.
    monkeypatch.setattr(token2wav, "StageThread", lambda *_, **__: plain.stage.thread)
    plain.draw_noise(TURN.seed)
    expected = list(plain.speak(TURN))
    recorder, heard = Recorder(open_checkpoint(device), KEY_STEP, LAYERS), []
    speak = recorder.synthesiser.speak
    recorder.synthesiser.speak = lambda turn: (heard.append(speech) or speech for speech in speak(turn))
    recorder.capture(TURN).write(path := tmp_path / "turn.safetensors")

    assert not any(speech.trace for speech in expected)
    for ours, theirs in zip(heard, expected, strict=True):
        np.testing.assert_array_equal(ours.samples, theirs.samples)
    assert path.stat().st_size == pytest.approx(recorder.size_bytes(TURN), rel=0.15)
    recorder.capture(replace(TURN, codes=TURN.codes[:5], seed=4))  # other noise and other keys in between
    assert recorder.replay_error(Capture.read(path)) == 0


def test_a_replay_notices_a_capture_with_other_noise(recorder):
    short = recorder.capture(replace(TURN, codes=TURN.codes[:4]))
    assert recorder.replay_error(Capture(short.header.model_copy(update={"seed": 4}), short.tensors)) > 0.1


def test_each_chunk_has_the_references_velocities_hidden_states_and_context_keys(folder, recorder, capture):
    recorder.synthesiser.draw_noise(TURN.seed)
    reference = Reference(folder / TOKEN2WAV, 4, recorder.synthesiser.models[0].noise.T)
    turn, estimator, seen = ReferenceTurn(reference, TURN.voice), reference.flow.decoder.estimator, []
    estimator.final_layer.linear.register_forward_hook(lambda _, inputs, output: seen.append((inputs[0], output)))
    for index, call in enumerate(TURN.chunks()):
        seen.clear()
        chunk = capture.chunk(index)
        assert error(chunk.mel.numpy(), turn.speak(*call)["mel"]) < 2e-4
        hidden, velocities = (torch.stack(part).transpose(1, 2).numpy() for part in zip(*seen, strict=True))
        assert error(chunk.hidden.numpy(), hidden) < 2e-4
        assert error(chunk.velocities.numpy(), velocities) < 2e-4

        # The reference's cache is [steps, blocks, branch, head, keys, key then value], with the new keys first.
        cache = reference.flow.decoder.att_cache_buffer[KEY_STEP, list(LAYERS), :, :, : chunk.keys.shape[1]]
        keys = cache.flatten(1, 2).unflatten(3, (2, -1)).permute(0, 2, 3, 1, 4).roll(-len(chunk.mel), 1)
        assert error(chunk.keys.numpy(), keys.numpy()) < 2e-4
    assert capture.header.chunk_keys[-1] < len(TURN.voice.mel) + len(capture.tensors["mel"])


def test_each_sample_follows_from_the_one_before_by_its_velocity(capture):
    samples, velocities = capture.tensors["samples"], capture.tensors["velocities"]
    intervals = torch.tensor(capture.header.times).diff()[:, None, None]
    after = samples + intervals * (1.6 * velocities[:, :, 0] - 0.6 * velocities[:, :, 1])
    assert error(after.numpy(), torch.cat([samples[1:], capture.tensors["mel"][None]]).numpy()) < 1e-5


@pytest.mark.parametrize("name", ["samples", "hidden", "velocities", "conditions", "mel", "keys", "context"])
def test_an_incomplete_capture_is_refused(capture, tmp_path, name):
    Capture(capture.header, capture.tensors | {name: capture.tensors[name][:-1]}).write(path := tmp_path / "turn")
    with pytest.raises(BadInputError, match=f"incomplete: its {name}"):
        Capture.read(path)


def test_a_turn_that_is_not_finite_is_not_captured(recorder):
    with pytest.raises(BadInputError, match="not finite"):
        recorder.capture(replace(TURN, voice=replace(TURN.voice, mel=TURN.voice.mel * np.nan)))
    assert not any(pool.pages_in_use for pool in recorder.synthesiser.stage.pools.values())


def test_timing_fills_the_batches_and_the_caches_without_offloading(open_checkpoint, monkeypatch):
    monkeypatch.setattr("duplex_train.flow.evaluation._ROUNDS", {"cpu": (6, 21)})
    synthesiser, batches = Synthesiser(open_checkpoint(), None, speakers=64, trace=False), []
    synthesiser.stage._run = lambda rows, _: batches.append([len(row.slots["estimator"]) for row in rows]) or []
    time_stage(synthesiser, replace(TURN, voice=random_voice(250)), 64, synthesiser)
    assert batches[-42:] == [[450] * 32] * 42
    assert not any(pool.pages_moved or pool.pages_in_use for pool in synthesiser.stage.pools.values())


@pytest.mark.parametrize("slow_from", range(0, 56, 5))
def test_a_methods_share_of_the_time_holds_when_the_host_slows_down(open_checkpoint, monkeypatch, slow_from):
    seconds = []
    monkeypatch.setattr("duplex_train.flow.evaluation._ROUNDS", {"cpu": (6, 21)})
    monkeypatch.setattr("duplex_train.flow.evaluation.perf_counter", lambda: sum(seconds))

    def taking(round_s):
        synthesiser = Synthesiser(open_checkpoint(), None, speakers=1, trace=False)
        synthesiser.stage._run = lambda *_: seconds.append(round_s * (2.4 if len(seconds) >= slow_from else 1)) or []
        return synthesiser

    timing = time_stage(taking(0.03), TURN, 1, full=taking(0.05))
    assert timing.share == pytest.approx(0.6)
    assert round(timing.ms) in (30, 72)
