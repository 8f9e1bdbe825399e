import io
import json
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from duplex_model.errors import BadInputError
from duplex_model.minicpmo.config import ModelConfig
from duplex_model.minicpmo.loading.random_weights import stand_in_files
from duplex_model.minicpmo.nn.audio import StreamMel
from duplex_model.minicpmo.processing.images import MAX_ASPECT, cut_frame, geometry, most_patches
from duplex_model.minicpmo.processing.mel import SECOND_SAMPLES, MelStream
from duplex_model.minicpmo.processing.tokenizer import Vocabulary
from duplex_model.minicpmo.runtime.audio_stream import clip_embeddings, encode_clips
from duplex_model.minicpmo.runtime.stages import Job
from duplex_model.minicpmo.runtime.vision import position_buckets
from duplex_model.speech.mel import log_energies, normalise
from tests.paths import TINY, VECTORS

TABLES = json.loads((VECTORS / "preprocessing.json").read_text())
VISION = ModelConfig.read(TINY).vision
VOCABULARY = Vocabulary.read(TINY)
ADDED = json.loads((TINY / "added_tokens.json").read_text()) | {"<unk>": 900}


def image_file(size, kind="PNG", mode="RGB", **options):
    file = io.BytesIO()
    Image.linear_gradient("L").resize(size).convert(mode).save(file, kind, **options)
    return file.getvalue()


def test_slice_geometry_matches():
    for row in TABLES["image_geometry"]:
        plan = geometry(tuple(row["size"]), row["max_slice_nums"], VISION)
        pieces = [list(plan.overview), *([list(plan.slice)] if plan.grid else [])]
        assert (plan.grid and list(plan.grid), pieces) == (row["grid"], row["pieces"]), row


def test_position_buckets_match():
    for n in range(1, 1025):
        expected = 70 * np.arange(n) // n
        expected[TABLES["position_bucket_minus_one"].get(str(n), [])] -= 1
        assert np.array_equal(position_buckets(n, 70), expected), n


@pytest.mark.parametrize(("samples", "embeddings"), TABLES["audio_tokens"].items())
async def test_audio_token_counts_match(cpu_model, samples, embeddings):
    clip = np.random.default_rng(0).uniform(-0.1, 0.1, int(samples)).astype(np.float32)
    (heard,) = await encode_clips(Job(cpu_model.runtime), [clip], cpu_model.config.audio)
    assert sum(map(len, heard)) == clip_embeddings(len(clip), cpu_model.config.audio) == embeddings


@pytest.mark.parametrize("sample", TABLES["tokenizer"], ids=lambda sample: ascii(sample["text"]))
def test_tokenizer_samples_match(sample):
    parts = re.split(f"({'|'.join(map(re.escape, ADDED))})", sample["text"])
    tokens = [token for part in parts for token in ([ADDED[part]] if part in ADDED else VOCABULARY.encode(part))]
    assert tokens == sample["ids"]
    assert VOCABULARY.decode(tokens) == sample["decoded_skipping_special"]


@pytest.mark.parametrize("vocabulary", [VOCABULARY, Vocabulary(*stand_in_files().values())], ids=["tiny", "stand-in"])
@given(st.lists(st.sampled_from([*ADDED, " ", "\n", "a", "你", "🙂"]), max_size=8).map("".join))
def test_text_never_becomes_a_control_token(vocabulary, text):
    tokens = vocabulary.encode(text)
    assert vocabulary.decode(tokens) == text
    assert not any(vocabulary.name(token) in ADDED for token in tokens)


def test_the_streaming_mel_equals_that_of_the_whole_buffer():
    """Clicks at the buffer's two ends set the floor through the frames that touch reflect padding."""
    stream = np.random.default_rng(1).normal(0, 1e-5, 52 * 16000).astype(np.float32)
    stream[:560] = 0
    for at, level in [(160_000 + 30, 0.9), (320_000 - 60, 0.8), (44 * 16000 + 470, 0.5)]:
        stream[at : at + 8] = level
    ours, start = MelStream(80), 0
    for k in range(51):
        second = ours.take(samples := stream[560 + 16000 * k :][:16000])
        ours, block = ours.advance(samples)
        padded = torch.tensor(np.pad(second.padded, (0, 400))[None, :SECOND_SAMPLES])
        earlier = torch.tensor([np.nan if second.earlier_peak is None else second.earlier_peak])
        (batched,), (peak,) = StreamMel(80, torch.device("cpu"))(padded, torch.tensor([len(second)]), earlier)
        np.testing.assert_allclose(batched, np.pad(block, ((0, 104 - len(block)), (0, 0))), atol=1e-6, err_msg=str(k))
        np.testing.assert_allclose(second.stream_after(float(peak)).peaks, ours.peaks, atol=1e-6)
        end = 16480 + 16000 * k
        start += 160_000 * (end - start >= 480_000)
        logs = log_energies(np.pad(stream[start:end], 200, mode="reflect"), 80)[:-1]
        whole = normalise(logs, logs.max() if end - start >= 80_000 else -np.inf)
        np.testing.assert_allclose(block, whole[max(0, 100 * k - 2) - start // 160 : -1], atol=1e-6, err_msg=str(k))


@given(st.integers(1, 5000), st.floats(1 / MAX_ASPECT, MAX_ASPECT), st.integers(1, 9))
def test_every_piece_fits_the_vision_graphs(height, aspect, max_slices):
    width = min(max(round(height * aspect), -(-height // MAX_ASPECT)), height * MAX_ASPECT)
    plan = geometry((width, height), max_slices, VISION)
    assert max(np.prod(plan.overview), np.prod(plan.slice)) / 14**2 <= most_patches(VISION)


def test_a_photo_is_turned_as_its_exif_says():
    exif = Image.Exif()
    exif[0x0112] = 6
    (piece,) = cut_frame(image_file((640, 480), "JPEG", exif=exif), 1, VISION).pieces
    assert piece.shape == (518, 392, 3)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a JPEG or PNG"),
        (image_file((8, 8), "GIF"), "not a JPEG or PNG"),
        (image_file((640, 480), "JPEG")[:900], "damaged"),
        (image_file((1700, 100)), "1700x100"),
        (image_file((6000, 6000), mode="1"), "6000x6000"),
    ],
    ids=["empty", "gif", "cut", "thin", "huge"],
)
def test_a_bad_frame_is_refused_with_its_cause(data, cause):
    with pytest.raises(BadInputError, match=cause):
        cut_frame(data, 1, VISION)
