"""One recording, as people really have it."""

import io

import numpy as np
import soundfile
import soxr

from tests.server.clips import write_clip

WAVS = [(8_000, "PCM_U8", 1), (22_050, "PCM_16", 2), (48_000, "PCM_24", 2), (44_100, "PCM_32", 1), (96_000, "FLOAT", 2)]
CODECS = [("mp3", "libmp3lame"), ("ipod", "aac"), ("ogg", "libopus"), ("webm", "libopus"), ("flac", "flac")]


def wav(samples, rate=16_000, subtype="PCM_16"):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format="WAV")
    return file.getvalue()


def recordings(samples, folder):
    """Files of these samples at 16 kHz. Each is named `.wav`, and `ipod` is an m4a."""
    for rate, subtype, channels in WAVS:
        path = folder / f"{rate}-{subtype}.wav"
        path.write_bytes(wav(np.tile(soxr.resample(samples, 16_000, rate)[:, None], channels), rate, subtype))
        yield path
    for container, codec in CODECS:
        resampled = soxr.resample(samples, 16_000, 48_000)
        yield write_clip(folder / f"{container}.wav", container, codec=codec, samples=resampled)
