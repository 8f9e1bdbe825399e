"""One file, so that one test process imports transformers."""

import io
import json
import shutil
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
import soundfile
import soxr
import torch
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import WhisperModel
from typer.testing import CliRunner

from duplex_bench.results import cut_offs
from duplex_bench.results.cut_offs import Silence
from duplex_model.errors import BadInputError, StartupError
from duplex_model.minicpmo.processing.tokenizer import Vocabulary
from duplex_model.speech import mel, turn_predictor
from duplex_model.speech.activity import VoiceActivity
from duplex_model.speech.media import read_audio
from duplex_model.speech.turn_model import load_turn_model
from duplex_model.speech.turn_predictor import SERVED_FILE, WEIGHTS_FILE
from duplex_server.recording.reader import Recording
from duplex_train.cli import app
from duplex_train.turns import cache, calls, labels, report, run, stored, training
from duplex_train.turns.backbone import WHOLE
from duplex_train.turns.cache import Cache, DamagedCacheError
from duplex_train.turns.calls import Stream
from duplex_train.turns.predictor import Window, export, turn_over
from duplex_train.turns.training import Trainer, logits_of
from tests.paths import DATA, SMART_TURN, TINY, VECTORS
from tests.train.turns.made import (
    RATE,
    cached,
    conversation,
    noise,
    perturbed,
    predictor_on,
    tiny_minicpmo,
    tiny_whisper,
    write_audio,
    write_video,
)


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return tiny_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def minicpmo(tmp_path_factory):
    return tiny_minicpmo(tmp_path_factory.mktemp("minicpmo"))


@pytest.fixture(params=["whisper", "minicpmo"])
def model(request):
    return request.getfixturevalue(request.param)


def quietly(share):
    pass


def picture(shade):
    file = io.BytesIO()
    Image.new("RGB", (32, 32), (shade, 128, 255 - shade)).save(file, "JPEG")
    return file.getvalue()


# Calls and their labels


def test_a_pause_and_an_end_are_found_200_ms_into_their_silences_at_any_rate(tmp_path):
    stereo, found = conversation(0), []
    for name, rate in (("plain.wav", RATE), ("a call.flac", 44_100)):
        call = calls.read(write_audio(tmp_path / name, soxr.resample(stereo, RATE, rate), rate), video=True)
        found.append(labels.label(call, VoiceActivity.load()))
    for each in found:
        pause, end = each.decisions
        assert (pause.pause_ms, end.pause_ms) == (pytest.approx(600, abs=130), None)
        assert [pause.end / RATE, end.end / RATE] == pytest.approx([span[1] + 0.192 for span in each.caller])
        assert pause.start == end.start < RATE / 2
        assert np.ravel(each.other) == pytest.approx([3.63, 5.12], abs=0.13)


@pytest.mark.parametrize(
    ("other", "resumed_s", "pause_ms"),
    [
        ([], 4.5, [2500]),
        ([], 5.5, [None]),
        ([(2.8, 4.0)], 3.6, [1600]),  # the assistant cut in, and the caller went on
        ([(2.8, 4.0)], 4.2, [None]),
        ([(0.5, 6.0)], 7.0, []),  # a backchannel
        ([(0.5, 2.1), (2.25, 6.0)], 7.0, []),  # and one during which the reply takes a breath
        ([(0.1, 0.9), (1.3, 2.1), (2.9, 6.0)], 7.0, []),
        ([(0.1, 0.9), (2.3, 6.0)], 7.0, [None]),  # a quick answer to a question
        ([(0.5, 1.5), (2.6, 6.0)], 7.0, [None]),  # an interruption, which is answered
    ],
)
def test_a_silence_is_an_end_only_if_the_caller_does_not_go_on(other, resumed_s, pause_ms):
    found = labels.from_activity(8, [(1, 2), (resumed_s, 7.5)], other, {0: (0, 1), 1: (2, 3)})
    assert [each.pause_ms for each in found.decisions] == pause_ms  # the call ends too soon to judge the last


@given(st.lists(st.integers(1, 4000), max_size=12), st.lists(st.integers(1, 4000), max_size=12), st.floats(0, 30))
def test_targets_are_the_activity_at_each_horizon_and_unknown_after_the_call(caller_ms, other_ms, now_s):
    edges = [np.cumsum(each) / 1000 for each in (caller_ms, other_ms)]
    caller, other = (list(zip(each[::2], each[1::2], strict=False)) for each in edges)
    seconds = max([0, *edges[0], *edges[1]]) + 0.5
    (targets,) = labels.from_activity(seconds, caller, other, {}).targets(np.array([now_s]))
    for horizon, (speaks, answers, over) in enumerate(targets.T, 1):
        if (at_s := now_s + 0.2 * horizon) >= seconds:
            assert np.isnan([speaks, answers, over]).all()
        else:
            assert [speaks, answers] == [any(a <= at_s < b for a, b in side) for side in (caller, other)]
            assert not (speaks and over)


def test_echo_of_the_other_side_is_not_the_caller_speaking(tmp_path):
    stereo = conversation(0, turns=3)
    stereo[:, 0] += 0.3 * np.roll(stereo[:, 1], RATE // 8)
    found = labels.label(calls.read(write_audio(tmp_path / "call.wav", stereo), video=False), VoiceActivity.load())
    assert [each.pause_ms is None for each in found.decisions] == [False, True] * 3
    assert len(found.caller) == 6


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_a_recording_of_either_format_gives_the_callers_own_samples_and_frames(name, monkeypatch):
    monkeypatch.setattr(calls, "_without_echo", lambda caller, other: caller)
    recording = Recording(path := DATA / "recordings" / name)
    call, heard = calls.read(path, video=True), recording.samples(recording.of("audio")[0])
    assert np.array_equal(call.caller.samples[: len(heard) // 2], heard[: len(heard) // 2])
    assert call.caller.piece(0).frame == recording.attachment(recording.of("frames")[0]["images"][0])
    assert call.other.any()
    assert calls.find([path / "caller.wav", path.parent], DATA / "out").count(path) == 1


# The cache


def test_nothing_after_a_step_changes_its_cached_input_or_its_prediction(model, tmp_path):
    predictor, stereo = perturbed(predictor_on(model)), conversation(0)[RATE * 2 : RATE * 5]
    stereo[:, 0] += 0.3 * np.roll(stereo[:, 1], RATE // 20) + noise(3) / 10
    shades = np.arange(30) * 4

    def steps(stereo, shades):
        call = calls.read(write_video(tmp_path / "call.mkv", stereo, shades), video=True)
        examples = cached(tmp_path / "cache", predictor, call.caller).steps()
        return [x.clone() for each in examples for x in each.window().phases], logits_of(predictor, examples)

    inputs, predictions = steps(stereo, shades)
    for kept in range(8, 13):  # each phase
        later_audio, later_video = stereo.copy(), shades.copy()
        later_audio[kept * RATE // 5 :] = 9 * noise(6 - kept * 2 / 5, kept).reshape(-1, 2)
        later_video[kept * 2 :] = 255
        for change in [(later_audio, shades), (stereo, later_video)][: 1 + predictor.backbone.sees_video]:
            new_inputs, new_predictions = steps(*change)
            assert all(map(torch.equal, inputs[:kept], new_inputs[:kept]))
            assert torch.equal(predictions[:kept], new_predictions[:kept])
            assert not torch.equal(inputs[kept], new_inputs[kept])
            assert not torch.equal(predictions[kept], new_predictions[kept])


def test_the_cache_agrees_with_kv_replay_batched_and_alone(model, tmp_path):
    predictor = perturbed(predictor_on(model))
    stream = Stream(noise(34), [picture(90), None, *[None] * 30, picture(9), picture(200)])
    written = cached(tmp_path / "cache", predictor, stream)
    assert Cache.open(written.folder, predictor.backbone) is None
    cache.verify(written, predictor, stream, quietly)
    opened = Cache.open(written.folder, predictor.backbone)
    assert opened.manifest.cosine >= 0.999

    windows = [opened.window(0, index) for index in (0, 6, 33)]
    assert [len(window.history) for window in windows] == [0, 6, 7]
    with torch.no_grad():
        replayed = torch.stack([predictor.replayed(each.history, x) for each in windows for x in each.phases])
        alone = torch.cat([predictor.states([Window(each.history, [x])]) for each in windows for x in each.phases])
        for states in (predictor.states(windows), alone):
            torch.testing.assert_close(states, replayed, atol=1e-3, rtol=1e-3)


def test_verification_catches_phases_that_were_sliced_from_the_finished_block(model, tmp_path, monkeypatch):
    predictor, stream = predictor_on(model), Stream(np.concatenate([noise(0.2) / 50, noise(0.8) * 5]))
    encode = predictor.backbone.encode
    with monkeypatch.context() as patch:

        def sliced(stream):
            return ({phase: block[WHOLE][: len(x)].clone() for phase, x in block.items()} for block in encode(stream))

        patch.setattr(predictor.backbone, "encode", sliced)
        written = cached(tmp_path / "cache", predictor, stream)
    with pytest.raises(StartupError, match=r"000000.safetensors and streaming agree at a cosine of 0\.\d+, which"):
        cache.verify(written, predictor, stream, quietly)
    assert Cache.open(written.folder, predictor.backbone) is None


def test_a_damaged_block_is_caught_and_another_model_or_format_is_not_read(whisper, tmp_path):
    predictor, stream = predictor_on(whisper), Stream(noise(3))
    cache.verify(written := cached(tmp_path / "cache", predictor, stream), predictor, stream, quietly)
    assert Cache.open(written.folder, predictor_on(tiny_whisper(tmp_path / "other", seed=1)).backbone) is None
    path = written.folder / "000001.safetensors"
    path.write_bytes((data := path.read_bytes())[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
    for use in (lambda: Cache.open(written.folder, predictor.backbone), written.steps()[2].window):
        with pytest.raises(DamagedCacheError, match=r"000001\.safetensors is damaged"):
            use()
    manifest = written.folder / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))
    assert Cache.open(written.folder, predictor.backbone) is None


def test_minicpmos_blocks_and_language_model_are_those_of_the_reference():
    backbone, speech = predictor_on(TINY).backbone, read_audio(VECTORS / "inputs/speech.wav")
    long, omni = (load_file(VECTORS / f"duplex_{name}.safetensors") for name in ("long", "omni"))
    for index, block in enumerate(backbone.encode(Stream(speech[: 34 * RATE]), lambda step: step % 5 == 1)):
        torch.testing.assert_close(block[WHOLE][1:], long[f"u{index:03}.audio_embeds"], atol=1e-3, rtol=1e-3)

    frames = [None] * WHOLE + [(VECTORS / "inputs/square.png").read_bytes()]
    (block,) = backbone.encode(Stream(speech[:RATE], frames))
    weights = {name: x.float() for path in TINY.glob("*.safetensors") for name, x in load_file(path).items()}
    fed = torch.tensor(json.loads((VECTORS / "duplex_omni.json").read_text())["prepare"]["fed"])
    prompt = weights["llm.model.embed_tokens.weight"][fed]
    prompt[fed < 0] = omni["prepare.audio_embeds"]
    with torch.no_grad():
        logits = weights["llm.lm_head.weight"] @ backbone.replay([prompt, block[WHOLE]])[-1]
    torch.testing.assert_close(logits, omni["u000.prefill_logits"], atol=2e-3, rtol=1e-3)
    words = Vocabulary.read(TINY)
    closing = weights["llm.model.embed_tokens.weight"][[words.listen, words.unit_end]]
    assert torch.equal(backbone.context([block[WHOLE]])[-1], closing)


def test_whispers_tower_is_the_librarys_encoder(whisper):
    encoder = WhisperModel.from_pretrained(whisper).encoder
    encoder.config.max_source_positions = 50
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(encoder.embed_positions.weight[:50])
    features = torch.from_numpy(turn_predictor.block_features(noise(1)))[None]
    np.testing.assert_allclose(features[0].T, mel.log_mel(noise(1), 80), atol=1e-5)
    theirs = encoder(features, output_hidden_states=True).hidden_states[2].view(10, 5, -1).mean(1)
    (block,) = predictor_on(whisper).backbone.encode(Stream(noise(1)))
    torch.testing.assert_close(block[WHOLE], theirs, atol=1e-4, rtol=1e-4)


# Training


def test_gradients_reach_the_adapters_through_every_history_block(model, tmp_path):
    predictor, adapted = perturbed(predictor_on(model)), []
    window = cached(tmp_path / "cache", predictor, Stream(noise(9))).window(0, 8)
    name, first = next(
        (name, each) for name, each in predictor.named_modules() if name.endswith("v_proj.lora_B.default")
    )
    first.register_forward_hook(lambda module, inputs, output: adapted.append(output) or output.retain_grad())
    predictor([window])[-1].sum().backward()
    lengths = list(map(len, predictor.backbone.context(window.history)))
    assert len(lengths) >= 7
    assert all(part.any() for part in adapted[0].grad[0, : sum(lengths)].split(lengths)), name
    assert all(each.grad.any() for each in predictor.trainable().values())
    assert all("lora_" in name for name, each in predictor.backbone.named_parameters() if each.grad is not None)


@pytest.mark.parametrize(("kind", "cue"), [("whisper", "audio"), ("minicpmo", "audio"), ("minicpmo", "video")])
def test_it_learns_a_planted_cue_and_nothing_from_shuffled_targets(kind, cue, request, tmp_path):
    """Each call is a second of speech and noise. A tone or a colour tells whether its silence is an end."""
    predictor, rng = predictor_on(request.getfixturevalue(kind)), np.random.default_rng(0)
    speech, untrained = read_audio(VECTORS / "inputs/speech.wav"), predictor.trained()
    examples, is_end = [], np.arange(96) % 2 == 0
    for index, ends in enumerate(is_end):
        samples = speech[index * RATE // 2 :][:RATE] / 4 + noise(1, index) / 10
        if cue == "audio" and ends:
            samples[RATE // 2 :] += 0.2 * np.sin(np.arange(RATE // 2) * rng.uniform(0.5, 0.52), dtype=np.float32)
        frames = [None] * WHOLE + [picture(int(rng.integers(80)) + 170 * int(ends))] if cue == "video" else []
        found = labels.from_activity(4, [(0, 0.8), *[(1.6, 4)] * (not ends)], [], {0: (0, RATE)})
        folder = tmp_path / str(index)
        examples += cache.write(folder, predictor.backbone, Stream(samples, frames), found, quietly).decisions()

    def learned_bits(targets):
        """Of the one bit in a held-out call. An AUC would be 0 or 1 for the faintest weight on so clean a cue."""
        predictor.restore(untrained)
        taught = [each._replace(targets=examples[at].targets) for each, at in zip(examples, targets, strict=False)]
        Trainer(predictor, taught, [], epochs=20 if kind == "whisper" else 5).fit(quietly)
        logits, truth = turn_over(logits_of(predictor, examples[48:])), torch.tensor(is_end[48:]).float()
        return 1 - float(torch.nn.functional.binary_cross_entropy_with_logits(logits, truth)) / np.log(2)

    assert learned_bits(np.arange(48)) > 0.25
    # Half of each kind get the other's targets. A plain shuffle of so few would agree a little with the cue by chance.
    is_swapped = rng.permutation(24).repeat(2) < 12
    assert learned_bits(np.arange(48) ^ is_swapped) < 0.025


def test_calibration_moves_the_threshold_to_one_half_and_never_reverses_the_order():
    rng = np.random.default_rng(0)
    truth = rng.normal(0, 2, 3000)
    is_end = (rng.random(3000) < 1 / (1 + np.exp(-truth))).tolist()
    logits = torch.tensor(2 * truth - 3)[:, None, None].expand(-1, 3, 10)
    assert training.calibration(logits, is_end).tolist() == pytest.approx([0.5, 1.5], abs=0.12)
    assert training.calibration(-logits, is_end)[0] > 0


# The report


def scored(count, separation, seed):
    rng = np.random.default_rng(seed)
    return [
        Silence(None if i % 2 else 700, 1 / (1 + np.exp(rng.normal() - separation * (i % 2)))) for i in range(count)
    ]


@pytest.mark.parametrize(
    ("count", "ours", "theirs", "verdict", "words"),
    [
        (58, 5, 0, "too_little_data", "too little data"),
        (200, 1, 2, "no_better", "no better than Smart Turn"),
        (200, 1.1, 1, "no_better", "no better than Smart Turn"),
        (200, 3, 1, "better", "is better than Smart Turn"),
        (200, 3, None, "not_compared", "was not measured"),
        (200, -0.1, None, "no_better_than_chance", "no better than chance"),
    ],
)
def test_the_verdict_claims_only_what_the_data_shows(count, ours, theirs, verdict, words):
    comparison = report.compare(scored(count, ours, 0), None if theirs is None else scored(count, theirs, 1))
    assert comparison.verdict == verdict
    assert words in comparison.summary


@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from([0, 1, np.nan])), min_size=1, max_size=20))
def test_the_auc_of_steps_is_the_benchs(pairs):
    logits, targets = (np.tile(np.float32(each)[:, None, None], (1, 3, 10)) for each in zip(*pairs, strict=True))
    expected = cut_offs.auc([Silence(None if kind else 1, score) for score, kind in pairs if kind in (0, 1)])
    assert report.step_auc(logits, targets)["turn_over"][3] == pytest.approx(expected)


# The commands


def invoke(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments), "--device", "cpu"], catch_exceptions=False)


def train(folder, out, model, *flags):
    return invoke("turns", folder, "--out", out, "--model", model, "--epochs", 2, "--smart-turn", "none", *flags)


@pytest.fixture(scope="module")
def trained(whisper, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calls")
    for seed in range(4):
        write_audio(folder / f"{seed}.wav", conversation(seed, turns=1 + seed % 2))
    shutil.copy(folder / "0.wav", folder / "copy.wav")
    write_audio(folder / "copy.flac", soundfile.read(folder / "1.wav", dtype="int16")[0])
    stereo = conversation(0)
    write_audio(folder / "mono.wav", stereo[:, 0])
    write_audio(folder / "twice.wav", stereo[:, [0, 0]])
    write_audio(folder / "alone.wav", stereo * [1, 0])
    (folder / "empty.wav").touch()
    (folder / "<b>notes.txt").write_text("Not a call.")
    (folder / ".DS_Store").touch()
    result = train(folder, folder / "out", whisper, "--smart-turn", SMART_TURN)
    assert result.exit_code == 0
    return folder, folder / "out", result.output


def test_the_report_holds_out_whole_calls_and_names_each_unusable_file(trained):
    folder, out, printed = trained
    saved, page = json.loads((out / "report.json").read_text()), (out / "report.html").read_text()
    causes = {
        "<b>notes.txt": "cannot be read as audio or video",
        "alone.wav": "has no speech from the other side",
        "copy.flac": "is a copy of",
        "copy.wav": "is a copy of",
        "empty.wav": "is empty",
        "mono.wav": "is mono",
        "twice.wav": "has the same audio on both channels",
    }
    for reason, (name, cause) in zip(saved["unused"], causes.items(), strict=True):
        assert f"{name}' {cause}" in reason
        assert reason in printed
    assert [len(each["calls"]) for each in saved["splits"].values()] == [2, 1, 1]
    assert sorted(x for each in saved["splits"].values() for x in each["calls"]) == [
        f"{folder}/{i}.wav" for i in range(4)
    ]
    assert (saved["format"], saved["verdict"]) == (1, "too_little_data")
    assert saved["ends"] == saved["pauses"] == saved["splits"]["held_out"]["decisions"] / 2
    assert list(saved["curves"]) == ["Timer", "Smart Turn", "Trained"]
    assert sum(saved["layer_weights"].values()) == pytest.approx(1)
    assert saved["summary"] in page
    assert saved["summary"] in printed
    assert "&lt;b&gt;notes.txt" in page


def test_the_served_model_gives_the_offline_scores_without_torch(trained, tmp_path):
    folder, out = trained[0], tmp_path
    predictor = perturbed(stored.load(trained[1], None, "cpu"))  # so brief a training gives nearly equal scores
    stored.save(predictor, out)
    export(predictor, predictor.backbone, out / SERVED_FILE)
    lines = [json.loads(line) for line in invoke("turns-predict", out, folder / "1.wav").stdout.splitlines()]
    call = calls.read(folder / "1.wav", video=False)
    steps, scores = [each for each in lines if each["type"] == "step"], [x["score"] for x in lines if "score" in x]
    assert [each["t"] for each in steps] == pytest.approx(0.2 * np.arange(1, len(call.other) * 5 // RATE + 1))
    assert [len(steps[0][name]) for name in labels.TARGETS] == [10] * 3
    clips = [call.caller.samples[each.start : each.end] for each in labels.label(call, VoiceActivity.load()).decisions]
    np.savez(tmp_path / "clips.npz", *clips)
    script = """
import sys, numpy
from duplex_model.speech.turn_model import load_turn_model
model = load_turn_model(sys.argv[1])
print([model.probability(clip) for clip in numpy.load(sys.argv[2]).values()])
assert not {"torch", "transformers", "peft", "duplex_train"} & set(sys.modules)
"""
    served = json.loads(subprocess.check_output([sys.executable, "-c", script, out, tmp_path / "clips.npz"]))
    assert served == pytest.approx(scores, abs=1e-5)
    assert np.ptp(scores) > 1e-3


def test_an_interrupted_run_resumes_to_the_same_predictor(trained, whisper, tmp_path, monkeypatch):
    folder, out, _ = trained
    shutil.copytree(out / "cache", tmp_path / "cache", ignore=shutil.ignore_patterns("checkpoint.*"))
    first, second, *_ = sorted(tmp_path.glob("cache/*/manifest.json"))
    first.unlink()
    second.with_name("000002.safetensors").write_bytes(b"")
    some = [folder / f"{index}.wav" for index in (3, 2, 1)]
    step = Trainer.step

    def interrupted(self, batch):
        if self.done == 1:
            raise KeyboardInterrupt
        step(self, batch)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", interrupted)
        patch.setattr(training, "_SAVE_EVERY_S", -1)
        stopped = train(folder / "0.wav", tmp_path, whisper, *some)
    assert stopped.exit_code == 130
    assert stopped.output.count("already cached") == 2
    assert "000002.safetensors is damaged" in stopped.output
    assert "Resuming at step 1 of" in train(folder / "0.wav", tmp_path, whisper, *some).output
    torch.testing.assert_close(load_file(tmp_path / WEIGHTS_FILE), load_file(out / WEIGHTS_FILE), atol=0, rtol=0)


@pytest.mark.parametrize(
    "change", [(calls, "_without_echo", lambda caller, other: caller / 2), (labels, "_ABANDONED_S", 0.5)]
)
def test_a_new_echo_canceller_or_new_labels_reuse_no_cache_and_no_training(
    trained, whisper, tmp_path, monkeypatch, change
):
    train(trained[0] / "0.wav", tmp_path, whisper)
    monkeypatch.setattr(*change)
    printed = train(trained[0] / "0.wav", tmp_path, whisper).output
    assert "already cached" not in printed
    assert "Training from the start" in printed
    assert json.loads((tmp_path / "report.json").read_text())["served_difference"] < 1e-4


def test_the_held_out_calls_do_not_change_the_predictor(trained, whisper, tmp_path, monkeypatch):
    folder, out, _ = trained
    shutil.copytree(out / "cache", tmp_path / "cache", ignore=shutil.ignore_patterns("checkpoint.*"))
    split = run.split
    monkeypatch.setattr(run, "split", lambda usable: split(usable) | {"held_out": []})
    train(folder / "0.wav", tmp_path, whisper, *(folder / f"{index}.wav" for index in (1, 2, 3)))
    torch.testing.assert_close(load_file(tmp_path / WEIGHTS_FILE), load_file(out / WEIGHTS_FILE), atol=0, rtol=0)


def test_calls_that_expire_during_a_run_are_still_reported(trained, whisper, tmp_path, monkeypatch):
    folder, out, _ = trained
    shutil.copytree(out / "cache", tmp_path / "cache")
    some, read = [shutil.copy(folder / f"{index}.wav", tmp_path) for index in range(4)], calls.read
    monkeypatch.setattr(calls, "read", lambda path, video: (read(path, video=video), path.unlink())[0])
    train(some[0], tmp_path, whisper, *some[1:], "--smart-turn", SMART_TURN)
    ours, first = (json.loads((each / "report.json").read_text()) for each in (tmp_path, out))
    assert [ours[key] for key in ("curves", "served_difference")] == [first["curves"], first["served_difference"]]


def test_a_run_that_fails_or_is_refused_leaves_the_last_result(trained, whisper, minicpmo, tmp_path, monkeypatch):
    def results():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}

    shutil.copytree(trained[1], tmp_path, dirs_exist_ok=True)
    before = results()
    with pytest.raises(StartupError, match="holds a predictor for serving"):
        train(trained[0] / "0.wav", tmp_path, minicpmo, "--backbone", "minicpmo")
    monkeypatch.setattr(report, "html", Mock(side_effect=OSError(28, "No space left on device")))
    with pytest.raises(StartupError, match="No space left"):
        train(trained[0] / "0.wav", tmp_path, whisper)
    assert results() == before


def test_a_run_removes_the_caches_of_other_calls_and_nothing_else(trained, whisper, tmp_path):
    shutil.copytree(trained[1] / "cache", tmp_path / "cache")
    foreign = [tmp_path / "cache" / (32 * digit) / name for digit, name in (("a", "mine.txt"), ("b", "manifest.json"))]
    for path in foreign:
        path.parent.mkdir()
        path.touch()
    train(trained[0] / "0.wav", tmp_path, whisper)
    assert [path.parent.stat().st_mode & 0o777 for path in tmp_path.glob("cache/*/000000.safetensors")] == [0o700]
    assert all(path.exists() for path in foreign)


def test_a_backbones_fingerprint_is_the_same_in_a_full_clone(model, tmp_path):
    shutil.copytree(model, tmp_path, dirs_exist_ok=True)
    for name in ("modeling_minicpmo.py", "generation_config.json"):
        (tmp_path / name).write_text("{}")
    assert predictor_on(tmp_path).backbone.fingerprint == predictor_on(model).backbone.fingerprint


def test_minicpmo_trains_on_a_video_that_changes_between_runs_and_predicts_offline(minicpmo, tmp_path):
    path, out = tmp_path / "call.mkv", tmp_path / "out"
    for shade in (0, 200):
        write_video(path, conversation(0), [shade] * 10)
        result = train(path, out, minicpmo, "--backbone", "minicpmo", "--epochs", 1)
        assert "Training from the start" in result.output
        assert "already cached" not in result.output
    assert len(list(out.glob("cache/*/manifest.json"))) == 1
    assert json.loads((out / "report.json").read_text())["auc"] is None
    lines = invoke("turns-predict", out, path).stdout.splitlines()
    assert [json.loads(line)["type"] for line in lines] == ["step"] * 28 + ["silence"] * 2
    with pytest.raises(StartupError, match="Only a predictor trained on Whisper can be served"):
        load_turn_model(str(out))
    with pytest.raises(StartupError, match="trained on other weights"):
        stored.load(out, str(TINY), "cpu")


def test_a_newer_format_is_refused(trained, tmp_path):
    graph = onnx.load(trained[1] / SERVED_FILE)
    onnx.helper.set_model_props(graph, {turn_predictor.FORMAT_KEY: "2"})
    onnx.save(graph, tmp_path / SERVED_FILE)
    save_file(load_file(trained[1] / WEIGHTS_FILE), tmp_path / WEIGHTS_FILE, {turn_predictor.FORMAT_KEY: "2"})
    for load in (lambda: load_turn_model(str(tmp_path)), lambda: stored.load(tmp_path, None, "cpu")):
        with pytest.raises(StartupError, match="has format 2, and this version reads format 1"):
            load()


def test_a_run_that_cannot_start_says_why(trained, whisper, tmp_path):
    folder = trained[0]
    for given_calls, out, model, cause in [
        (folder / "absent.wav", tmp_path, whisper, "There is no file or folder"),
        (folder / "mono.wav", tmp_path, whisper, "None of these is a call"),
        (folder, folder, whisper, "give --out another folder"),
        (folder, tmp_path, TINY, "is not a Whisper model"),
        (folder, folder / "0.wav", whisper, "0.wav/cache cannot be used"),
    ]:
        with pytest.raises((BadInputError, StartupError), match=cause):
            train(given_calls, out, model)
    with pytest.raises(StartupError, match="is not Smart Turn"):
        train(folder, tmp_path, whisper, "--smart-turn", trained[1])
    with FileLock(tmp_path / "cache/lock"), pytest.raises(StartupError, match="Another run"):
        train(folder, tmp_path, whisper)


def test_the_report_does_without_a_smart_turn_that_cannot_be_had(trained, minicpmo, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "DEFAULT_TURN_MODEL", str(tmp_path / "absent.onnx"))
    some = [trained[0] / "0.wav", trained[0] / "2.wav"]
    invoke("turns", *some, "--out", tmp_path, "--backbone", "minicpmo", "--model", minicpmo, "--epochs", 1)
    saved = json.loads((tmp_path / "report.json").read_text())
    assert (list(saved["curves"]), saved["smart_turn_auc"]) == (["Timer", "Trained"], None)
    assert "Smart Turn is left out" in (tmp_path / "report.html").read_text()


def test_the_speed_command_measures_audio_and_video(minicpmo):
    lines = invoke("turns-speed", "--model", minicpmo, "--seconds", 1, "--steps", 1).stdout.splitlines()
    audio, video = map(json.loads, lines)
    assert (audio["video"], video["video"]) == (False, True)
    assert video["cache_mib_per_minute"] > 5 * audio["cache_mib_per_minute"] > 0
    assert min(audio["cosine"], video["cosine"]) >= 0.999
