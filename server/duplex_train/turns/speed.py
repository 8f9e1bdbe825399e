"""Times the cache and a LoRA step of MiniCPM-o, with random weights on a call of noise."""

import io
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from PIL import Image

from duplex_model.engine import INPUT_RATE
from duplex_train.console import progress
from duplex_train.turns import cache, labels
from duplex_train.turns.calls import PHASES, Stream
from duplex_train.turns.minicpmo import MiniCPMO
from duplex_train.turns.predictor import Predictor
from duplex_train.turns.training import BATCH, Trainer


def measure(model: str, device: torch.device, seconds: int, steps: int) -> Iterator[dict[str, Any]]:
    """Once for audio alone, and once with a new frame at every step."""
    predictor, rng = Predictor(MiniCPMO(model, device, random_weights=True)), np.random.default_rng(0)
    samples, gpu = rng.normal(0, 0.1, seconds * INPUT_RATE).astype(np.float32), device.type == "cuda"
    silent = labels.from_activity(seconds, [], [], {})

    def now() -> float:
        if gpu:
            torch.cuda.synchronize(device)
        return time.perf_counter()

    for video in (False, True):
        stream = Stream(samples, [_frame(rng) for _ in range(seconds * PHASES * video)])
        with tempfile.TemporaryDirectory() as folder:
            began = now()
            cached = cache.write(Path(folder), predictor.backbone, stream, silent, progress("Encoding"))
            encoded = now()
            cache.verify(cached, predictor, stream, progress("Verifying"))
            verified = now()
            batch = cached.steps()[-1:] * BATCH  # with the longest history
            trainer, times = Trainer(predictor, batch, [], steps + 1), []
            for _ in range(steps + 1):
                trainer.step(batch)
                times.append(now())  # the first step warms up
            yield {
                "device": torch.cuda.get_device_name(device) if gpu else "CPU",
                "video": video,
                "cache_times_real_time": round(seconds / (encoded - began), 2),
                "verify_times_real_time": round(seconds / (verified - encoded), 2),
                "cache_mib_per_minute": round(
                    sum(x.stat().st_size for x in Path(folder).iterdir()) / seconds * 60 / 2**20
                ),
                "cosine": cached.manifest.cosine,
                "lora_step_s": round(float(median(np.diff(times))), 3),
                "call_seconds_per_step": BATCH,
                "peak_gpu_gib": round(torch.cuda.max_memory_allocated(device) / 2**30, 1) if gpu else None,
            }


def _frame(rng: np.random.Generator) -> bytes:
    jpeg = io.BytesIO()
    Image.fromarray(rng.integers(256, size=(30, 40, 3), dtype=np.uint8)).resize((640, 480)).save(jpeg, "JPEG")
    return jpeg.getvalue()
