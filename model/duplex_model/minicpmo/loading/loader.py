"""Loads a checkpoint into a runtime. Everything that can be checked is checked before the first tensor is loaded."""

import gc
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn
from torch import Tensor

from duplex_model.errors import StartupError
from duplex_model.minicpmo.config import ModelConfig
from duplex_model.minicpmo.files import RESTORE_FILES, TOKEN2WAV, token2wav_folder
from duplex_model.minicpmo.loading import token2wav_check
from duplex_model.minicpmo.loading.allocation import allocate
from duplex_model.minicpmo.loading.budget import MemoryBudget, working_bytes
from duplex_model.minicpmo.loading.checkpoint import Overlay, Shards, Tensors
from duplex_model.minicpmo.loading.devices import cache_dtype, check_triton, model_dtype, token2wav_dtype
from duplex_model.minicpmo.loading.flow_predictor import FlowPredictor
from duplex_model.minicpmo.loading.host import measure_host
from duplex_model.minicpmo.loading.random_weights import RandomTensors
from duplex_model.minicpmo.loading.token2wav_files import Token2WavFiles
from duplex_model.minicpmo.loading.weight_forms import WeightForm, WeightForms
from duplex_model.minicpmo.nn.networks import Networks
from duplex_model.minicpmo.nn.token2wav.config import SILENCE_CODE
from duplex_model.minicpmo.nn.token2wav.model import Token2Wav
from duplex_model.minicpmo.nn.weights import Shape, Source, Weights
from duplex_model.minicpmo.options import ModelOptions
from duplex_model.minicpmo.processing.tokenizer import Vocabulary
from duplex_model.minicpmo.processing.voice_prompt import Frontend
from duplex_model.minicpmo.runtime.memory import GIB, Host, MemoryPlan, Planner, Pools
from duplex_model.minicpmo.runtime.stages import Runtime
from duplex_model.minicpmo.runtime.token2wav import Token2WavStage, token2wav_pool_bytes

logger = logging.getLogger(__name__)

_UNCOUNTED_BYTES = 1280 << 20  # the CUDA context, and the kernels and graphs that torch's allocator does not see
_TOKEN2WAV_BATCH = 32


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
        if options.weights:
            self._tensors = Overlay(self._tensors, Path(options.weights).expanduser())
        forms = WeightForms(options, self.config, self._tensors, shards.shapes if shards else {}, device, self.dtype)
        self._form = forms.select("none" if options.quantize == "auto" else options.quantize)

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
        self._budget, self.planner = MemoryBudget(options, device), self._planner()
        if gpu and options.quantize == "auto" and options.precision == "auto":
            # Only one call counts, so a GPU that holds the unrounded model keeps it whatever --max-calls asks.
            self._form, reason = forms.round_until_it_fits(
                self._form, lambda form: self._budget.check_one_call(self._planner_with(form))
            )
            self.planner = self._planner_with(self._form)
            if reason:
                self.reasons["quantize"] = reason
        self.planner, self.plan, self.whisper = self._budget.with_whisper(self.planner, self._budget.plan(self.planner))
        if gpu:
            check_triton(device)

    @property
    def quantisation(self) -> str:
        return self._form.name

    @property
    def frontend(self) -> Frontend | None:
        return self._files.frontend if self._files else None

    def load(self, vocabulary: Vocabulary) -> Runtime:
        options, device = self._options, self._device
        self._check_tokens(vocabulary)
        if reason := self.reasons.get("quantize"):
            logger.warning(
                "Using --quantize %s, which changes the output: `duplex-server check` shows how much. %s",
                self._form.flag,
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
                title, total=self._form.parameters + len(self._token2wav_dtypes) * self._token2wav_values
            )
            counted = partial(_counted, partial(progress.advance, task))
            weights = Weights(counted(self._tensors), device, self.dtype)
            networks = self._form.networks(weights)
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
            self.token2wav_dtype = torch.float32
            self.planner = self._planner_with(self._form)
            self.plan = self._budget.plan(self.planner)
            logger.info("%s", self.plan)
        gc.collect()  # the comparison's stages are cycles that hold pools

    @property
    def _token2wav_dtypes(self) -> list[torch.dtype]:
        """The one that serves, and then any that repeats a chunk that overflowed."""
        return list(dict.fromkeys([self.token2wav_dtype, torch.float32]))

    def _weight_bytes(self, form: WeightForm) -> int:
        return form.device_bytes + self._token2wav_values * sum(dtype.itemsize for dtype in self._token2wav_dtypes)

    def _planner_with(self, form: WeightForm) -> Planner:
        return replace(self.planner, weight_bytes=self._weight_bytes(form))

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

    def _planner(self) -> Planner:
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
            self._weight_bytes(self._form),
            partial(working_bytes, device),
            token2wav_bytes if files else None,
            host=measure_host(device, options.host_memory) if device.type == "cuda" else Host(),
        )


def _counted(advance: Callable[[int], None], source: Source) -> Source:
    def take(name: str, shape: Shape) -> Tensor:
        tensor = source(name, shape)
        advance(tensor.numel())
        return tensor

    return take
