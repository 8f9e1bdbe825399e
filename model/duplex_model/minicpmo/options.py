"""How to load the model. Importing this module does not import torch."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

from duplex_model.options import EngineOptions, Option

RELEASED_MODEL = "openbmb/MiniCPM-o-4_5"
RELEASED_REVISION = "503e754207c94da6bb26850b4469f367c9ea3582"

Precision = Literal["auto", "fp32"]


@dataclass(frozen=True)
class ModelOptions(EngineOptions):
    model: Annotated[str, Option("A checkpoint folder, or a name on the Hugging Face hub.")] = RELEASED_MODEL
    device: Annotated[
        str, Option("cuda, cuda:N or cpu. With cpu, auto takes the CPU engine.", "cuda for MiniCPM-o", any_engine=True)
    ] = "cuda"
    _: KW_ONLY
    weights: Annotated[str | None, Option("A file of fine-tuned tensors, which replace the checkpoint's.")] = None
    random_weights: Annotated[
        bool, Option("Use random weights and scripted turns, to measure speed. Full size, unless --model is a folder.")
    ] = False
    flow_steps: Annotated[int, Option("Token2Wav's solver steps for each second of speech.", min=1)] = 5
    flow_predictor: Annotated[
        str | None, Option("A folder or file from `duplex-train flow`, which replaces Token2Wav's later steps.")
    ] = None
    precision: Annotated[Precision, Option("auto is bf16 on a GPU and fp32 on a CPU.")] = "auto"
    token2wav_precision: Annotated[
        Literal["auto", "fp16", "fp32"],
        Option("auto is fp16 on a GPU, unless a test at the start finds that it differs from fp32."),
    ] = "auto"
    quantize: Annotated[
        Literal["auto", "none", "fp8", "int4"],
        Option("Round the LLM's weights while loading. auto does so only if the GPU could not hold one call."),
    ] = "auto"
    kv_cache: Annotated[
        Literal["auto", "fp8"],
        Option("auto follows --precision. fp8 rounds the LLM's and the audio caches to half their size."),
    ] = "auto"
    gpu_memory: Annotated[
        float | None,
        Option(
            "The most GPU memory to use, in GiB, CUDA's own included.",
            "all that is free",
            positive=True,
            expected="a number of GiB above 0, such as 22",
        ),
    ] = None
    host_memory: Annotated[
        float | None,
        Option(
            "The most host memory to pin, in GiB, for contexts that do not fit the GPU. 0 admits only those that do.",
            "half of what is free, divided between the GPUs",
            expected="a number of GiB, such as 32 or 0",
        ),
    ] = None
    recognises: bool = False  # with many calls, also run the server's recogniser
    recogniser: str | None = None  # its Whisper; None: the default, or a stand-in beside random weights
    trace: bool = False  # keep every unit's intermediate tensors, for debugging
