"""Small calls and backbones."""

import io
import json
import shutil
from fractions import Fraction

import av
import numpy as np
import soundfile
import torch
from PIL import Image
from transformers import WhisperConfig, WhisperModel

from duplex_model.speech.media import read_audio
from duplex_train.turns import cache, labels
from duplex_train.turns.minicpmo import MiniCPMO
from duplex_train.turns.predictor import Predictor
from duplex_train.turns.whisper import Whisper
from tests.paths import DATA, TINY

RATE = 16_000
CPU = torch.device("cpu")
SHORT, LONG, REPLY = (read_audio(DATA / f"questions/{name}.flac") for name in ("pause-2", "pause-1", "italy"))


def tiny_whisper(folder, seed=0):
    torch.manual_seed(seed)
    sizes = {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 8}
    config = WhisperConfig(d_model=32, encoder_layers=4, decoder_layers=1, init_std=0.1, **sizes)
    WhisperModel(config).save_pretrained(folder)
    return folder


def tiny_minicpmo(folder):
    """The tiny checkpoint, set to scale a frame to 16 patches in place of 1,024."""
    shutil.copytree(TINY, folder, dirs_exist_ok=True)
    path = folder / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"scale_resolution": 56}))
    return folder


def predictor_on(folder):
    return Predictor((MiniCPMO if (folder / "tokenizer.json").exists() else Whisper)(str(folder), CPU))


def perturbed(predictor):
    """An untrained head and untrained adapters are zero, and would hide faults."""
    generator = torch.Generator().manual_seed(0)
    for parameter in predictor.trainable().values():
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
    return predictor


def quietly(share):
    pass


def cached(folder, predictor, stream):
    silent = labels.from_activity(len(stream.samples) / RATE, [], [], {})
    return cache.write(folder, predictor.backbone, stream, silent, quietly)


def noise(seconds, seed=0):
    return np.random.default_rng(seed).normal(0, 0.05, round(seconds * RATE)).astype(np.float32)


def picture(shade):
    file = io.BytesIO()
    Image.new("RGB", (32, 32), (shade, 128, 255 - shade)).save(file, "JPEG")
    return file.getvalue()


def conversation(seed, turns=1):
    """[samples, 2]. In each turn the caller speaks, pauses for 0.6 s and finishes, and the other side replies."""
    parts = [(0, np.zeros(RATE // 2 + 700 * seed))]
    for _ in range(turns):
        parts += [(0, LONG), (0, np.zeros(RATE * 6 // 10)), (0, SHORT), (0, np.zeros(RATE // 2)), (1, REPLY)]
        parts += [(0, np.zeros(RATE // 2))]
    stereo = np.concatenate([np.outer(samples, np.eye(2)[side]) for side, samples in parts])
    return (stereo + np.random.default_rng(seed).normal(0, 1e-4, stereo.shape)).astype(np.float32)


def write_audio(path, stereo, rate=RATE):
    soundfile.write(path, stereo, rate)
    return path


def write_video(path, stereo, shades):
    """Lossless, at ten frames a second."""
    with av.open(path, "w") as container:
        video = container.add_stream("ffv1", 10, width=32, height=32, pix_fmt="bgr0")
        audio = container.add_stream("pcm_f32le", RATE, layout="stereo")
        sound = av.AudioFrame.from_ndarray(np.ascontiguousarray(stereo).reshape(1, -1), "flt", "stereo")
        sound.sample_rate, sound.pts = RATE, 0
        container.mux(audio.encode(sound) + audio.encode())
        for index, shade in enumerate(shades):
            frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), shade, np.uint8), "rgb24")
            frame.pts, frame.time_base = index, Fraction(1, 10)
            container.mux(video.encode(frame))
        container.mux(video.encode())
    return path
