"""Loads a checkpoint into a runtime. Everything that can be checked is checked before the first tensor is loaded."""

import gc
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

import psutil
import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn
from torch import Tensor

from duplex_model.errors import StartupError
from duplex_model.minicpmo.config import ModelConfig
from duplex_model.minicpmo.files import FULL_SIZE, RESTORE_FILES, TOKEN2WAV, require, token2wav_folder
from duplex_model.minicpmo.kernels import kernels_for
from duplex_model.minicpmo.loading import quantisation, token2wav_check
from duplex_model.minicpmo.loading.allocation import allocate
from duplex_model.minicpmo.loading.checkpoint import Overlay, Shards, Tensors, TorchFile
from duplex_model.minicpmo.loading.flow_predictor import FlowPredictor
from duplex_model.minicpmo.loading.host import measure_host
from duplex_model.minicpmo.loading.random_weights import RandomTensors, random_frontend
from duplex_model.minicpmo.loading.whisper import WhisperFiles
from duplex_model.minicpmo.nn.networks import Networks
from duplex_model.minicpmo.nn.token2wav.config import SILENCE_CODE, Token2WavConfig
from duplex_model.minicpmo.nn.token2wav.model import Token2Wav
from duplex_model.minicpmo.nn.weights import Manifest, Shape, Source, Weights
from duplex_model.minicpmo.options import ModelOptions
from duplex_model.minicpmo.processing.tokenizer import Vocabulary
from duplex_model.minicpmo.processing.voice_prompt import Frontend, VoiceFrontend
from duplex_model.minicpmo.runtime.llm import MANY_CALLS
from duplex_model.minicpmo.runtime.memory import FEW_CALLS, GIB, Host, MemoryPlan, Planner, Pools
from duplex_model.minicpmo.runtime.stages import Runtime
from duplex_model.minicpmo.runtime.token2wav import Token2WavStage, token2wav_pool_bytes
from duplex_model.options import DEFAULT_RECOGNISER

logger = logging.getLogger(__name__)

_META = torch.device("meta")
_MOST_CALLS = {"cuda": 512, "cpu": 16}
_WHISPER_ABOVE_CALLS = {"cuda": 16, "cpu": math.inf}  # up to here one CPU recogniser is enough
_CONTEXT_BYTES = 600 << 20  # what CUDA has taken before anything is loaded
_UNCOUNTED_BYTES = 1280 << 20  # that, and the kernels and graphs that torch's allocator does not see
_TOKEN2WAV_BATCH = 32
_SOME_CALLS = 16  # up to here, the largest batches of the LLM and of speech are not captured


def _working_bytes(device: torch.device, calls: int) -> int:
    """The CUDA context, the graphs and their activations, at full size. More calls bring larger batches.

    These are an H100's figures with a margin. `allocate` deals with a GPU or a driver that needs more.
    """
    if device.type == "cpu":
        return GIB // 2
    return (
        2400 if calls <= FEW_CALLS else 3700 if calls <= _SOME_CALLS else 4200 if calls <= MANY_CALLS else 6200
    ) << 20


def open_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device(name)
    kind, _, number = name.partition(":")
    if kind != "cuda" or not (number or "0").isdecimal():
        raise StartupError(f"There is no device {name!r}.", "Pass --device cuda, cuda:N or cpu.")
    index, count = int(number or 0), torch.cuda.device_count() if torch.cuda.is_available() else 0
    if index >= count:
        cause = f"torch sees {count} CUDA GPUs" if torch.version.cuda else "this build of torch has no CUDA support"
        raise StartupError(
            f"There is no GPU {name}: {cause}.",
            "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES and install a CUDA build of torch, or pass --device cpu.",
        )
    if torch.cuda.get_device_capability(index) < (8, 0):
        raise StartupError(f"The {torch.cuda.get_device_name(index)} has no bf16.", "Use an Ampere or newer GPU.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def model_dtype(options: ModelOptions, device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" and options.precision == "auto" else torch.float32


def cache_dtype(options: ModelOptions, device: torch.device) -> torch.dtype:
    if options.kv_cache != "fp8":
        return model_dtype(options, device)
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        cause = f"The {torch.cuda.get_device_name(device)} has no fp8."
        raise StartupError(cause, "Leave out --kv-cache fp8, or use an Ada or newer GPU.")
    return torch.float8_e4m3fn


def token2wav_dtype(options: ModelOptions, device: torch.device) -> torch.dtype:
    if options.token2wav_precision == "auto":
        return torch.float16 if device.type == "cuda" else torch.float32
    return torch.float16 if options.token2wav_precision == "fp16" else torch.float32


def _check_triton(device: torch.device) -> None:
    try:
        kernels_for(device).rms_norm(torch.zeros(1, 2, device=device), torch.ones(2, device=device), 1.0)
    except Exception as error:  # it builds a helper with the system's compiler, which can fail in many ways
        raise StartupError(
            f"Triton cannot build GPU kernels here ({type(error).__name__}: {str(error)[:200]}).",
            "It needs a C compiler and Python's headers. On Debian or Ubuntu: apt install gcc python3-dev.",
        ) from error


@dataclass(frozen=True)
class Token2WavFiles:
    config: Token2WavConfig
    flow: Tensors
    hift: Tensors
    frontend: Frontend

    @classmethod
    def open(cls, folder: Path, random: RandomTensors | None) -> "Token2WavFiles":
        if random:
            own = folder / "flow.yaml"
            config = Token2WavConfig.read(own if own.is_file() else FULL_SIZE / "flow.yaml")
            return cls(config, random, random, random_frontend(config.vocab_size, config.speaker_size))
        flow, hift = TorchFile(folder / "flow.pt"), TorchFile(folder / "hift.pt")
        config = Token2WavConfig.read(require(folder / "flow.yaml"), hift.shapes)
        return cls(config, flow, hift, VoiceFrontend(folder, config.speaker_size))

    def check(self) -> int:
        """Checks the tensors' names and shapes, and returns the number of parameters."""
        flow, hift = Manifest(), Manifest()
        Token2Wav(Weights(flow, _META, torch.float32), Weights(hift, _META, torch.float32), self.config, steps=1)
        self.flow.check(flow)
        self.hift.check(hift)
        return flow.parameters + hift.parameters


class Loader:
    """Checks the files in `folder` and plans the memory. `load` then does the slow part."""

    def __init__(self, options: ModelOptions, folder: Path, device: torch.device, *, weights: bool = True) -> None:
        """Without `weights`, only the configuration is read, and the tensors are random."""
        self._options, self._device = options, device
        gpu = device.type == "cuda"
        self.dtype, self.cache_dtype = model_dtype(options, device), cache_dtype(options, device)
        self.token2wav_dtype = token2wav_dtype(options, device)
        self.reasons: dict[str, str] = {}  # by option: why auto did not take the usual value
        if options.gpu_memory and not gpu:
            raise StartupError("--gpu-memory is for a GPU, and the device is the CPU.", "Leave it out.")
        self.config = ModelConfig.read(folder, speech=options.speech)

        random = None if weights else RandomTensors(device)
        shards = None if random else Shards(folder)
        self._tensors: Tensors = shards or RandomTensors(device)
        self._shapes = shards.shapes if shards else {}
        if options.weights:
            self._tensors = Overlay(self._tensors, Path(options.weights).expanduser())
        network_bytes = self._select_form("none" if options.quantize == "auto" else options.quantize)

        self._files = None
        if options.speech:
            self._files = Token2WavFiles.open(folder / TOKEN2WAV if random else token2wav_folder(folder), random)
        self.predictor: FlowPredictor | None = None
        self._token2wav_values = 0
        if self._files:
            parameters = self._files.check()
            if options.flow_predictor:
                self.predictor = FlowPredictor.read(Path(options.flow_predictor).expanduser(), options.flow_steps)
                if weights or options.random_weights:  # otherwise the weights have yet to be downloaded
                    self.predictor.check(self._files.config, self._files.flow)
            self._token2wav_values = parameters + (self.predictor.parameters if self.predictor else 0)
        self.planner = self._planner(network_bytes + self._token2wav_weight_bytes)
        if gpu and options.quantize == "auto" and options.precision == "auto":
            self._round_until_a_call_fits()
        self.plan = self._plan(self.planner)
        self.whisper: WhisperFiles | None = None
        if options.recognises and self.plan.calls > _WHISPER_ABOVE_CALLS[device.type]:
            self._plan_whisper()
        if gpu:
            _check_triton(device)

    @property
    def frontend(self) -> Frontend | None:
        return self._files.frontend if self._files else None

    def load(self, vocabulary: Vocabulary) -> Runtime:
        options, device = self._options, self._device
        self._check_tokens(vocabulary)
        if reason := self.reasons.get("quantize"):
            logger.warning(
                "Using --quantize %s, which changes the output: `duplex-server check` shows how much. %s",
                self._form,
                reason,
            )
        logger.info("%s", self.plan)
        if options.gpu_memory:  # the plan keeps under the cap, and this limits temporary memory at start-up too
            share = (options.gpu_memory * GIB - _UNCOUNTED_BYTES) / torch.cuda.mem_get_info(device)[1]
            torch.cuda.set_per_process_memory_fraction(min(1.0, share), device)
        columns = "{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        with Progress(*columns, console=Console(stderr=True)) as progress:
            title = "Making random weights" if options.random_weights else "Loading weights"
            task = progress.add_task(
                title, total=self._parameters + len(self._token2wav_dtypes) * self._token2wav_values
            )
            counted = partial(_counted, partial(progress.advance, task))
            weights = Weights(counted(self._tensors), device, self.dtype)
            networks = self._networks(weights)
            vocoders = []
            if files := self._files:
                for dtype in self._token2wav_dtypes:
                    vocoders.append(self._token2wav(files, counted(files.flow), counted(files.hift), device, dtype))
            progress.update(task, total=progress.tasks[0].completed)  # a predictor's values are not counted

        if len(vocoders) > 1 and options.token2wav_precision == "auto":
            self._drop_untrusted(vocoders)
        if device.type == "cuda":
            torch.cuda.empty_cache()
            logger.info("Compiling kernels and capturing CUDA graphs.")
        plans = chain([self.plan], self.planner.fallbacks(self.plan))
        return allocate(plans, partial(self._runtime, networks, vocoders, vocabulary), device)

    def _select_form(self, form: str) -> int:
        """Sets how the LLM is loaded, checks the tensors against that, and returns the networks' size in bytes."""
        options, manifest = self._options, Manifest()
        self._form, fp8_cache = form, options.kv_cache == "fp8"
        self.quantisation, rounding = quantisation.choose(form, self._shapes, self.config, fp8_cache=fp8_cache)
        self._networks = partial(Networks, config=self.config, speech=options.speech, rounding=rounding)
        networks = self._networks(Weights(manifest, _META, self.dtype))
        self._tensors.check(manifest, networks.unused)
        self._parameters = manifest.parameters
        other_bytes = (manifest.parameters - quantisation.matrix_values(manifest)) * self.dtype.itemsize
        return networks.llm.matrix_bytes + other_bytes - (networks.host_bytes if self._device.type == "cuda" else 0)

    def _round_until_a_call_fits(self) -> None:
        """Only one call counts, so a GPU that holds the unrounded model keeps it whatever --max-calls asks."""
        forms = iter(quantisation.smaller_forms(self._shapes, self.config))
        while True:
            try:
                self.planner.plan(self._room_bytes, 1, 1, capped=self._room_bytes < self._free_bytes)
            except StartupError as error:
                self.reasons.setdefault("quantize", f"Without it, {error.cause[0].lower()}{error.cause[1:]}")
                if (form := next(forms, None)) is None:
                    raise StartupError(f"{error.cause} That is with --quantize {self._form}.", error.fix) from None
                self.planner = replace(
                    self.planner, weight_bytes=self._select_form(form) + self._token2wav_weight_bytes
                )
            else:
                return

    def _drop_untrusted(self, vocoders: list[Token2Wav]) -> None:
        """Leaves only the fp32 Token2Wav, and plans for that, if the fp16 one differs from it."""
        assert self._files
        agreement = token2wav_check.compare(vocoders[0], vocoders[1], self._files.frontend)
        if agreement.acceptable:
            logger.info("Token2Wav in fp16 agrees with fp32: %s.", agreement)
        else:
            self.reasons["token2wav_precision"] = reason = f"In fp16, {agreement}."
            logger.warning("Using --token2wav-precision fp32, which is slower and takes more memory. %s", reason)
            del vocoders[0]
            network_bytes = self.planner.weight_bytes - self._token2wav_weight_bytes
            self.token2wav_dtype = torch.float32
            self.planner = replace(self.planner, weight_bytes=network_bytes + self._token2wav_weight_bytes)
            self.plan = self._plan(self.planner)
            logger.info("%s", self.plan)
        gc.collect()  # the comparison's stages are cycles that hold pools

    @property
    def _token2wav_dtypes(self) -> list[torch.dtype]:
        """The one that serves, and then any that repeats a chunk that overflowed."""
        return list(dict.fromkeys([self.token2wav_dtype, torch.float32]))

    @property
    def _token2wav_weight_bytes(self) -> int:
        return self._token2wav_values * sum(dtype.itemsize for dtype in self._token2wav_dtypes)

    @cached_property
    def _free_bytes(self) -> int:
        """Before anything is loaded."""
        if self._device.type == "cuda":
            return torch.cuda.mem_get_info(self._device)[0] + _CONTEXT_BYTES
        return int(psutil.virtual_memory().available)

    @property
    def _room_bytes(self) -> int:
        cap = self._options.gpu_memory
        return min(self._free_bytes, int(cap * GIB)) if cap else self._free_bytes

    def _runtime(
        self, networks: Networks, vocoders: list[Token2Wav], vocabulary: Vocabulary, plan: MemoryPlan
    ) -> Runtime:
        options, token2wav = self._options, None
        if vocoders:
            token2wav = Token2WavStage(
                vocoders[0],
                vocoders[1] if len(vocoders) > 1 else None,
                speakers=plan.pools.speakers,
                voices=plan.pools.voices,
                max_batch=min(plan.calls, _TOKEN2WAV_BATCH),
            )
        return Runtime(
            networks,
            token2wav,
            vocabulary,
            plan,
            options.window_tokens,
            cache_dtype=self.cache_dtype,
            trace=options.trace,
            whisper=self.whisper.load() if self.whisper else None,
        )

    def _check_tokens(self, vocabulary: Vocabulary) -> None:
        """Checks each id against the table that it indexes. On a GPU, one out of range would end the process."""
        config, llm = self.config, "vocab_size in config.json"
        uses = [("The tokenizer has the id", vocabulary.last_token, llm, config.vocab_size)]
        uses += [("bad_token_ids has the id", token, llm, config.vocab_size) for token in vocabulary.forbidden]
        if self._files:
            codes = "vocab_size in flow.yaml", self._files.config.vocab_size
            uses += [
                ("The tokenizer has the id", vocabulary.last_token, "num_text_tokens", config.tts.text_tokens),
                ("num_audio_tokens allows the speech code", config.tts.audio_tokens - 2, *codes),
                ("Silence is the speech code", SILENCE_CODE, *codes),
            ]
        for use, token, table, rows in uses:
            if not 0 <= token < rows:
                raise StartupError(f"{use} {token}, but {table} is {rows}.", RESTORE_FILES)

    def _token2wav(
        self, files: Token2WavFiles, flow: Source, hift: Source, device: torch.device, dtype: torch.dtype
    ) -> Token2Wav:
        parts = Weights(flow, device, dtype), Weights(hift, device, dtype), files.config
        return self.predictor.token2wav(*parts) if self.predictor else Token2Wav(*parts, self._options.flow_steps)

    def _planner(self, weight_bytes: int) -> Planner:
        options, device, files = self._options, self._device, self._files

        def token2wav_bytes(pools: Pools) -> int:
            assert files
            return token2wav_pool_bytes(
                files.config,
                self.predictor.header.evaluations if self.predictor else options.flow_steps,
                self.token2wav_dtype,
                speakers=pools.speakers,
                voices=pools.voices,
            )

        return Planner(
            self.config,
            options.window_tokens,
            self.dtype.itemsize,
            self.cache_dtype.itemsize,
            weight_bytes,
            partial(_working_bytes, device),
            token2wav_bytes if files else None,
            host=measure_host(device, options.host_memory) if device.type == "cuda" else Host(),
        )

    def _plan(self, planner: Planner) -> MemoryPlan:
        room, most = self._room_bytes, _MOST_CALLS[self._device.type]
        return planner.plan(room, self._options.max_calls, most, capped=room < self._free_bytes)

    def _plan_whisper(self) -> None:
        """Adds the server's recogniser, unless it would leave too little for --max-calls, or only a few calls."""
        random = self._options.random_weights or self.config.random_weights
        if files := WhisperFiles.open(
            self._options.recogniser or (None if random else DEFAULT_RECOGNISER), self._device
        ):
            planner = replace(self.planner, whisper_bytes=files.size_bytes)
            with suppress(StartupError):
                if (plan := self._plan(planner)).calls > _WHISPER_ABOVE_CALLS[self._device.type]:
                    self.planner, self.plan, self.whisper = planner, plan, files


def _counted(advance: Callable[[int], None], source: Source) -> Source:
    def take(name: str, shape: Shape) -> Tensor:
        tensor = source(name, shape)
        advance(tensor.numel())
        return tensor

    return take
