"""Validation of audio samples and voice clips."""

import numpy as np

from duplex_model.engine import INPUT_RATE, Notice, Samples
from duplex_model.errors import BadInputError

MAX_VOICE_SECONDS = 10
VOICE_CUT = Notice("voice_cut", f"Only the first {MAX_VOICE_SECONDS} s of the voice clip are used.")
_SILENT_PEAK = 1e-3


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
