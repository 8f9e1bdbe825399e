"""Checks audio samples and voice clips, and cuts long audio into pieces."""

from collections.abc import Iterator

import numpy as np

from duplex_model.engine import INPUT_RATE, Notice, Samples
from duplex_model.errors import BadInputError

MAX_VOICE_SECONDS = 10
VOICE_CUT = Notice("voice_cut", f"Only the first {MAX_VOICE_SECONDS} s of the voice clip are used.")
_SILENT_PEAK = 1e-3
_PIECE_SAMPLES = 25 * INPUT_RATE  # Whisper takes 30 s
_GAP_SAMPLES = INPUT_RATE // 10


def checked_samples(samples: Samples, what: str) -> Samples:
    samples = np.asarray(samples)
    if samples.ndim != 1 or samples.dtype.kind != "f":
        raise BadInputError(f"{what} must be mono floats, not {samples.dtype} of shape {samples.shape}.")
    if not np.isfinite(samples).all():
        raise BadInputError(f"{what} has samples that are NaN or infinite.")
    return samples.clip(-1, 1).astype(np.float32)


def checked_voice(clip: Samples) -> Samples:
    clip = checked_samples(clip, "The voice clip")[: MAX_VOICE_SECONDS * INPUT_RATE]
    if len(clip) < INPUT_RATE:
        raise BadInputError(f"The voice clip lasts {len(clip) * 100 // INPUT_RATE / 100:.2f} s; it needs at least 1 s.")
    if np.abs(clip).max() < _SILENT_PEAK:
        raise BadInputError("The voice clip is silent.")
    return clip


def is_cut(clip: object) -> bool:
    return isinstance(clip, np.ndarray) and len(clip) > MAX_VOICE_SECONDS * INPUT_RATE


def cut_at_gaps(audio: Samples) -> Iterator[Samples]:
    """Splits long audio, each time at the quietest point in the last fifth of the longest piece."""
    while len(audio) > _PIECE_SAMPLES:
        start = _PIECE_SAMPLES * 4 // 5
        powers = audio[start:_PIECE_SAMPLES].reshape(-1, _GAP_SAMPLES).var(axis=1)
        piece, audio = np.split(audio, [start + int(powers.argmin()) * _GAP_SAMPLES + _GAP_SAMPLES // 2])
        yield piece
    if len(audio):
        yield audio
