"""Opens the device, and chooses the number formats that the model has on it."""

import torch

from duplex_model.errors import StartupError
from duplex_model.minicpmo.kernels import kernels_for
from duplex_model.minicpmo.options import ModelOptions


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


def check_triton(device: torch.device) -> None:
    try:
        kernels_for(device).rms_norm(torch.zeros(1, 2, device=device), torch.ones(2, device=device), 1.0)
    except Exception as error:  # it builds a helper with the system's compiler, which can fail in many ways
        raise StartupError(
            f"Triton cannot build GPU kernels here ({type(error).__name__}: {str(error)[:200]}).",
            "It needs a C compiler and Python's headers. On Debian or Ubuntu: apt install gcc python3-dev.",
        ) from error
