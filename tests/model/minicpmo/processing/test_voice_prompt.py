from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
import soundfile
import soxr
from onnx import TensorProto
from transformers import audio_utils
from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

from duplex_model.errors import StartupError
from duplex_model.minicpmo.loading.random_weights import random_frontend
from duplex_model.minicpmo.processing.voice_prompt import (
    SPEAKER_FILE,
    TOKENIZER_FILE,
    VoiceFrontend,
    prompt_mel,
    speaker_features,
    tokenizer_features,
)
from duplex_model.resources import ASSETS
from tests.model.minicpmo.onnx_stand_ins import speaker_encoder, speech_tokenizer, write_onnx_stand_ins

VOICE, _ = soundfile.read(ASSETS / "default_voice.wav", dtype="float32")
CALL, _ = soundfile.read(ASSETS / "sample_call.wav", dtype="float32")
CLIPS = {
    "default voice": VOICE,
    "one second": VOICE[16_000:32_000],
    "odd length": VOICE[5000:42_777],
    "ten seconds with digital silence": CALL[:160_000],
}
each_clip = pytest.mark.parametrize("clip", CLIPS.values(), ids=CLIPS)


@pytest.fixture
def folder(tmp_path):
    write_onnx_stand_ins(tmp_path)
    return tmp_path


@pytest.fixture(params=["onnx", "random"])
def frontend(request, folder):
    return VoiceFrontend(folder) if request.param == "onnx" else random_frontend(6561, 192)


def assert_same_prompt(a, b):
    for name in ("codes", "mel", "speaker"):
        np.testing.assert_array_equal(getattr(a, name), getattr(b, name))


@each_clip
def test_tokenizer_features_agree_with_transformers(clip):
    filters = mel_filter_bank(201, 128, 0, 8000, 16_000, "slaney", "slaney")
    window = window_function(400)
    logs = spectrogram(clip, window, 400, 160, power=2, mel_filters=filters, log_mel="log10", dtype=np.float64)[:, :-1]
    expected = (np.maximum(logs, logs.max() - 8) + 4) / 4
    np.testing.assert_allclose(tokenizer_features(clip), expected, atol=1e-5, rtol=0)


@each_clip
def test_speaker_features_agree_with_transformers(clip):
    filters = audio_utils.mel_filter_bank(257, 80, 20, 8000, 16_000, mel_scale="kaldi", triangularize_in_mel_space=True)
    logs = audio_utils.spectrogram(
        clip,
        audio_utils.window_function(400, "povey", periodic=False),
        frame_length=400,
        hop_length=160,
        fft_length=512,
        power=2.0,
        center=False,
        preemphasis=0.97,
        remove_dc_offset=True,
        mel_filters=filters,
        mel_floor=float(np.finfo(np.float32).eps),
        log_mel="log",
    ).T
    # Kaldi's transform is in float32, which shows in the logarithm of a bin far below the frame's peak.
    np.testing.assert_allclose(speaker_features(clip), logs - logs.mean(axis=0), atol=2e-3, rtol=0)


@each_clip
@pytest.mark.parametrize("spare_codes", [-3, 2], ids=["cut", "padded"])
def test_prompt_mel_agrees_with_transformers(clip, spare_codes):
    resampled = soxr.resample(clip, 16_000, 24_000)
    resampled = np.pad(resampled, (0, -(-len(clip) * 3 // 2) - len(resampled)))
    padded = np.pad(resampled, 720, mode="reflect")
    power = spectrogram(padded, window_function(1920), 1920, 480, power=2, center=False, dtype=np.float64)
    filters = mel_filter_bank(961, 80, 0, 8000, 24_000, "slaney", "slaney").T
    logs = np.log(np.maximum(filters @ np.sqrt(power + 1e-9), 1e-5))
    codes = len(clip) // 640 + spare_codes
    expected = np.pad(logs, ((0, 0), (0, 2 * codes)), mode="edge")[:, : 2 * codes].T
    np.testing.assert_allclose(prompt_mel(clip, codes), expected, atol=1e-5, rtol=0)


def test_each_graph_gets_its_own_features(folder):
    def run(name, **inputs):
        return onnxruntime.InferenceSession(folder / name).run(None, inputs)[0][0]

    prompt = VoiceFrontend(folder)(VOICE)
    length = np.array([len(VOICE) // 160], np.int32)
    codes = run(TOKENIZER_FILE, feats=tokenizer_features(VOICE)[None], feats_length=length)
    np.testing.assert_array_equal(prompt.codes, codes)
    np.testing.assert_allclose(prompt.speaker, run(SPEAKER_FILE, input=speaker_features(VOICE)[None]), atol=1e-5)


@pytest.mark.parametrize(("samples", "codes"), [(16_000, 25), (16_159, 25), (16_160, 26), (160_000, 250)])
def test_a_prompt_has_25_codes_a_second_and_two_mel_frames_a_code(frontend, samples, codes):
    clip = CALL[:samples]
    prompt = frontend(clip)
    assert (prompt.codes.dtype, prompt.codes.shape) == (np.int64, (codes,))
    assert (prompt.mel.dtype, prompt.mel.shape) == (np.float32, (2 * codes, 80))
    assert (prompt.speaker.dtype, prompt.speaker.shape) == (np.float32, (192,))
    assert 0 <= prompt.codes.min() < prompt.codes.max() < 6561
    np.testing.assert_array_equal(prompt.mel, prompt_mel(clip, codes))


def test_a_silent_clip_gives_finite_values(frontend):
    prompt = frontend(np.zeros(16_000, np.float32))
    assert np.isfinite(prompt.mel).all()
    assert np.isfinite(prompt.speaker).all()


def test_a_prompt_depends_on_its_clip_alone_even_across_threads(frontend):
    clips = [VOICE[start : start + 32_000] for start in range(0, 64_000, 8000)]
    alone = [frontend(clip) for clip in clips]
    with ThreadPoolExecutor(4) as pool:
        for expected, prompt in zip(alone, pool.map(frontend, clips), strict=True):
            assert_same_prompt(prompt, expected)
    assert len({prompt.codes.tobytes() for prompt in alone}) == len(clips)
    assert len({prompt.speaker.tobytes() for prompt in alone}) == len(clips)


def test_input_names_come_from_the_files(folder):
    expected = VoiceFrontend(folder)(VOICE)
    for name in (TOKENIZER_FILE, SPEAKER_FILE):
        onnx.save(onnx.compose.add_prefix(onnx.load(folder / name), "renamed_"), folder / name)
    assert_same_prompt(VoiceFrontend(folder)(VOICE), expected)


@pytest.mark.parametrize("name", [TOKENIZER_FILE, SPEAKER_FILE])
def test_a_truncated_or_missing_file_is_named(folder, name):
    path = folder / name
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(StartupError, match=f"{name} cannot be read"):
        VoiceFrontend(folder)
    path.unlink()
    with pytest.raises(StartupError, match=f"{name} is missing"):
        VoiceFrontend(folder)


@pytest.mark.parametrize(
    ("name", "model", "complaint"),
    [
        (
            TOKENIZER_FILE,
            speech_tokenizer(bins=80),
            r"takes .*\[1, 80, 'T'\].* should take .*\[1, 128, 'T'\]",
        ),
        (TOKENIZER_FILE, speech_tokenizer(frames=100), r"takes .*\[1, 128, 100\]"),
        (TOKENIZER_FILE, speech_tokenizer(length_type=TensorProto.INT64), r"takes .*int64.* should .*int32"),
        (TOKENIZER_FILE, speech_tokenizer(stride=2), r"gives int32 \[1, 50\].* should give 25"),
        (TOKENIZER_FILE, speaker_encoder(), "takes .* should take"),
        (SPEAKER_FILE, speaker_encoder(bins=40), r"takes .*40\].* should take .*80\]"),
        (SPEAKER_FILE, speaker_encoder(speaker_size=512), r"gives float32 \[1, 512\].* should give 192"),
    ],
    ids=["bins", "fixed length", "length type", "50 Hz", "swapped", "speaker bins", "speaker size"],
)
def test_a_misshapen_file_is_named(folder, name, model, complaint):
    onnx.save(model, folder / name)
    with pytest.raises(StartupError, match=f"{name} {complaint}"):
        VoiceFrontend(folder)


def test_other_sizes_are_followed(tmp_path):
    write_onnx_stand_ins(tmp_path, vocab_size=11, speaker_size=16)
    for frontend in (VoiceFrontend(tmp_path, speaker_size=16), random_frontend(11, 16)):
        prompt = frontend(VOICE)
        assert (prompt.codes.max(), prompt.speaker.shape) == (10, (16,))


@pytest.mark.parametrize(("name", "seconds"), [("default_voice.wav", 6), ("sample_call.wav", 60)])
def test_shipped_sounds_need_no_conversion(name, seconds):
    info = soundfile.info(ASSETS / name)
    assert (info.samplerate, info.channels, info.subtype, round(info.duration)) == (
        16_000,
        1,
        "PCM_16",
        seconds,
    )
