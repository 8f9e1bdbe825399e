"""Turns a voice clip into Token2Wav's prompt: speech codes, a mel and a speaker vector (SPEC 8.2)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from duplex_model.engine import INPUT_RATE, OUTPUT_RATE, Samples
from duplex_model.errors import StartupError
from duplex_model.speech.mel import Spectrogram, hann, log_mel, mel_filters

TOKENIZER_FILE = "speech_tokenizer_v2_25hz.onnx"
SPEAKER_FILE = "campplus.onnx"

CODES_PER_SECOND = 25
TOKENIZER_BINS = 128
SPEAKER_BINS = 80
PROMPT_BINS = 80
PROMPT_WINDOW_SAMPLES = 1920
PROMPT_HOP_SAMPLES = 480
PROMPT_FRAMES_PER_CODE = 2

_FIX = "Download that file again from the checkpoint's assets/token2wav folder, or start with --no-speech."

_Signature = tuple[str, tuple[int | None, ...]]
"""An ONNX element type and a shape, with None for the length that follows the clip."""


@dataclass(frozen=True)
class VoicePrompt:
    codes: NDArray[np.int64]  # 25 a second
    mel: NDArray[np.float32]  # [2 * len(codes), 80]
    speaker: NDArray[np.float32]  # [speaker size]


Frontend = Callable[[Samples], VoicePrompt]
"""Takes a clip of 1 to 10 s at `INPUT_RATE`. Safe to call from several threads."""


def tokenizer_features(samples: Samples) -> Spectrogram:
    """Whisper's log-mel with 128 filters, [bins, frames]."""
    return np.ascontiguousarray(log_mel(samples, TOKENIZER_BINS).T)


def speaker_features(samples: Samples) -> Spectrogram:
    """Kaldi's filter bank less its mean over time, [frames, bins]. Samples are not scaled to 16 bits."""
    import kaldi_native_fbank

    options = kaldi_native_fbank.FbankOptions()
    options.frame_opts.samp_freq = INPUT_RATE
    options.frame_opts.dither = 0.0
    options.mel_opts.num_bins = SPEAKER_BINS
    bank = kaldi_native_fbank.OnlineFbank(options)
    bank.accept_waveform(INPUT_RATE, samples.tolist())
    bank.input_finished()
    logs = np.stack([bank.get_frame(index) for index in range(bank.num_frames_ready)])
    centred: Spectrogram = (logs - logs.mean(axis=0, dtype=np.float64)).astype(np.float32)
    return centred


def prompt_mel(samples: Samples, codes: int) -> Spectrogram:
    """The mel that the flow model continues, at `OUTPUT_RATE`, cut or edge-padded to [2 * codes, bins]."""
    margin = (PROMPT_WINDOW_SAMPLES - PROMPT_HOP_SAMPLES) // 2
    padded = np.pad(soxr.resample(samples, INPUT_RATE, OUTPUT_RATE), margin, mode="reflect")
    windows = sliding_window_view(padded, PROMPT_WINDOW_SAMPLES)[::PROMPT_HOP_SAMPLES]
    spectrum = np.fft.rfft(windows * hann(PROMPT_WINDOW_SAMPLES))
    magnitude = np.sqrt(spectrum.real**2 + spectrum.imag**2 + 1e-9)
    energies = magnitude @ mel_filters(OUTPUT_RATE, PROMPT_WINDOW_SAMPLES, PROMPT_BINS).T
    rows = np.minimum(np.arange(PROMPT_FRAMES_PER_CODE * codes), len(energies) - 1)
    logs: Spectrogram = np.log(np.maximum(energies[rows], 1e-5)).astype(np.float32)
    return logs


class VoiceFrontend:
    """The checkpoint's speech tokenizer and speaker encoder, on the CPU. A `Frontend`."""

    def __init__(self, folder: Path, speaker_size: int = 192) -> None:
        self._tokenizer = _Graph(folder / TOKENIZER_FILE, [("float", (1, TOKENIZER_BINS, None)), ("int32", (1,))])
        self._speaker_encoder = _Graph(folder / SPEAKER_FILE, [("float", (1, None, SPEAKER_BINS))])
        # Exporters leave output sizes symbolic, so only a run shows them. It also warms both graphs up.
        second = np.random.default_rng(0).uniform(-0.1, 0.1, INPUT_RATE).astype(np.float32)
        self._tokenizer.check_output(_tokenizer_inputs(second), np.integer, CODES_PER_SECOND)
        self._speaker_encoder.check_output(_speaker_inputs(second), np.floating, speaker_size)

    def __call__(self, samples: Samples) -> VoicePrompt:
        codes = self._tokenizer(_tokenizer_inputs(samples)).reshape(-1).astype(np.int64)
        speaker = self._speaker_encoder(_speaker_inputs(samples)).reshape(-1).astype(np.float32)
        return VoicePrompt(codes, prompt_mel(samples, len(codes)), speaker)


def _tokenizer_inputs(samples: Samples) -> list[NDArray[Any]]:
    features = tokenizer_features(samples)
    return [features[None], np.array([features.shape[1]], dtype=np.int32)]


def _speaker_inputs(samples: Samples) -> list[NDArray[Any]]:
    return [speaker_features(samples)[None]]


class _Graph:
    """An ONNX file that is fed by position, since input names differ between exports."""

    def __init__(self, path: Path, signatures: Sequence[_Signature]) -> None:
        import onnxruntime

        if not path.is_file():
            raise StartupError(f"{path} is missing.", _FIX)
        options = onnxruntime.SessionOptions()
        # A new voice is rare, and must leave the cores to the calls that are live.
        options.intra_op_num_threads = 2
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise StartupError(f"{path} cannot be read as an ONNX model ({error}).", _FIX) from error
        self._path = path
        inputs = self._session.get_inputs()
        self._names = [node.name for node in inputs]
        if len(inputs) != len(signatures) or not all(map(_accepts, inputs, signatures)):
            found = ", ".join(f"{node.type} {node.shape}" for node in inputs)
            wanted = ", ".join(f"tensor({kind}) {[size or 'T' for size in shape]}" for kind, shape in signatures)
            raise StartupError(f"{path} takes {found}, but should take {wanted}.", _FIX)

    def __call__(self, inputs: Sequence[NDArray[Any]]) -> NDArray[Any]:
        return np.asarray(self._session.run(None, dict(zip(self._names, inputs, strict=True)))[0])

    def check_output(self, inputs: Sequence[NDArray[Any]], kind: type, size: int) -> None:
        try:
            output = self(inputs)
        except Exception as error:
            raise StartupError(f"{self._path} fails on one second of sound ({error}).", _FIX) from error
        if output.size != size or not np.issubdtype(output.dtype, kind):
            raise StartupError(
                f"{self._path} gives {output.dtype} {list(output.shape)} for one second of sound, "
                f"but should give {size} {kind.__name__} values.",
                _FIX,
            )


def _accepts(node: Any, signature: _Signature) -> bool:
    """A symbolic size in the file takes any size; a fixed one must be the one that we will feed."""
    kind, shape = signature
    return (
        node.type == f"tensor({kind})"
        and len(node.shape) == len(shape)
        and all(not isinstance(has, int) or has == fed for has, fed in zip(node.shape, shape, strict=True))
    )
