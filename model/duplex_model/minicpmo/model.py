"""The loaded model, which all calls share."""

from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import torch

from duplex_model.engine import Frames, Samples, WhisperInfo
from duplex_model.errors import BadInputError, StartupError
from duplex_model.hub import local_folder, naming_download
from duplex_model.isolation import isolated
from duplex_model.minicpmo.config import ModelConfig
from duplex_model.minicpmo.files import FULL_SIZE, OWN_VOICE, RESTORE_FILES, fetch
from duplex_model.minicpmo.loading.devices import open_device
from duplex_model.minicpmo.loading.loader import Loader
from duplex_model.minicpmo.loading.random_weights import stand_in_files
from duplex_model.minicpmo.nn.sampling import CodeParams
from duplex_model.minicpmo.options import RELEASED_MODEL, ModelOptions
from duplex_model.minicpmo.processing.images import FRAME_BOUNDS, Frame, cut_frame
from duplex_model.minicpmo.processing.prompt import frame_tokens
from duplex_model.minicpmo.processing.tokenizer import Vocabulary
from duplex_model.minicpmo.runtime.memory import CACHED_VOICES
from duplex_model.minicpmo.runtime.speech_stream import SpeechStream, VoiceCache
from duplex_model.minicpmo.runtime.stages import Job, Runtime
from duplex_model.resources import ASSETS
from duplex_model.speech.clips import checked_voice
from duplex_model.speech.media import read_audio


@dataclass(frozen=True)
class MiniCPMO:
    options: ModelOptions
    config: ModelConfig
    vocabulary: Vocabulary
    runtime: Runtime
    default_voice: Samples
    voices: VoiceCache | None
    max_calls: int
    details: dict[str, str | int | float | bool]
    whisper: WhisperInfo | None

    @classmethod
    def load(cls, options: ModelOptions | None = None) -> "MiniCPMO":
        """Blocks until the model is ready. Raises `StartupError` with the cause and the fix."""
        options = options or ModelOptions()
        with naming_download(options.model):
            return cls._load(options)

    @classmethod
    def _load(cls, options: ModelOptions) -> "MiniCPMO":
        device = open_device(options.device)
        if not local_folder(options.model):
            if options.random_weights and options.model == RELEASED_MODEL:
                loader = Loader(options, FULL_SIZE, device, weights=False)
                return cls._start(loader, options, FULL_SIZE, Vocabulary(*stand_in_files().values()), device)
            # The small files show a model that is unsupported or does not fit, before a download of many gigabytes.
            small_files = fetch(options.model, weights=False, speech=options.speech)
            Loader(replace(options, recognises=False), small_files, device, weights=False)
        folder = fetch(options.model, weights=not options.random_weights, speech=options.speech)
        loader = Loader(options, folder, device, weights=not options.random_weights)
        return cls._start(loader, options, folder, Vocabulary.read(folder), device)

    @classmethod
    def _start(
        cls, loader: Loader, options: ModelOptions, folder: Path, vocabulary: Vocabulary, device: torch.device
    ) -> "MiniCPMO":
        default_voice = read_default_voice(folder)
        try:
            runtime = loader.load(vocabulary)
        except torch.OutOfMemoryError:
            raise StartupError(
                "The GPU had too little memory to load the model, though enough was free at the start.",
                "Stop other programs that use it, or pass a lower --max-calls.",
            ) from None
        voices = None
        if runtime.speech and loader.frontend:
            voices = VoiceCache(loader.frontend, runtime.speech.token2wav, min(loader.plan.calls, CACHED_VOICES))
        details: dict[str, str | int | float | bool] = {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
            "torch": str(torch.__version__),
            "weights": "random" if options.random_weights or loader.config.random_weights else "checkpoint",
            "llm_layers": loader.config.llm.layers,
            "llm_width": loader.config.llm.width,
            "precision": str(loader.dtype).removeprefix("torch."),
            "kv_cache": str(loader.cache_dtype).removeprefix("torch."),
            "window_tokens": options.window_tokens,
        }
        if loader.quantisation != "none":
            details["quantize"] = loader.quantisation
        details |= {f"{option}_reason": reason for option, reason in loader.reasons.items()}
        if device.type == "cuda":
            details |= {"cuda": str(torch.version.cuda), "triton": version("triton")}
        if voices:
            details["token2wav_precision"] = str(loader.token2wav_dtype).removeprefix("torch.")
            details["flow_steps"] = options.flow_steps
        if loader.predictor:
            details["flow_predictor"] = loader.predictor.header.method
            details["flow_evaluations"] = loader.predictor.header.evaluations
        if whisper := loader.whisper.info if loader.whisper else None:
            details["recogniser_device"] = device.type
        calls = loader.plan.calls
        return cls(options, loader.config, vocabulary, runtime, default_voice, voices, calls, details, whisper)

    def choose_voices(
        self, voice: Samples | Literal["default"] | None, speech_voice: Samples | None
    ) -> tuple[Samples | None, Samples]:
        """Returns the clip for the prompt, if any, and the clip whose voice the speech copies."""
        if isinstance(voice, str) and voice != "default":
            raise BadInputError("A voice is a clip's samples, 'default' or None. `read_audio` reads a file.")
        clip = None if voice is None else self.default_voice if isinstance(voice, str) else checked_voice(voice)
        if speech_voice is None:
            speech_voice = self.default_voice if clip is None else clip
        return clip, checked_voice(speech_voice)

    async def open_speech(self, job: Job, clip: Samples, params: CodeParams) -> SpeechStream:
        """The caller owns the result and must clear it."""
        stages = self.runtime.speech
        assert stages
        assert self.voices
        return SpeechStream(stages, params, await self.voices.open(job, clip), stages.tts.pool.new())

    async def frame(self, image: bytes, max_slices: int = 1) -> Frame:
        """Decodes and slices a JPEG or PNG file for `DuplexCapability.prefill`."""
        return await isolated(partial(cut_frame, image, max_slices, self.config.vision), FRAME_BOUNDS)

    async def frames(self, given: Frames, max_slices: int) -> list[Frame]:
        """Decodes the frames of one message, which must fit in a unit."""
        limits = max_slices if given.max_slices is None else given.max_slices
        limits = (limits,) * len(given.images) if isinstance(limits, int) else limits
        if len(limits) != len(given.images):
            raise BadInputError(f"There are {len(given.images)} frames and {len(limits)} slice limits.")
        frames = []
        for image, limit in zip(given.images, limits, strict=True):
            frames.append(await self.frame(image, limit))
            frame_tokens(frames, self.config.vision.queries, self.vocabulary)
        return frames


def read_default_voice(folder: Path) -> Samples:
    path = folder / OWN_VOICE if (folder / OWN_VOICE).is_file() else ASSETS / "default_voice.wav"
    try:
        return checked_voice(read_audio(path))
    except BadInputError as error:
        raise StartupError(f"The default voice {path} is unusable. {error}", RESTORE_FILES) from None
