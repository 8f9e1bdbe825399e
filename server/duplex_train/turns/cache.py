"""The towers' output for one call: a file for each block, and a manifest that is written last."""

import re
import shutil
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import safetensors.torch
import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor
from torch.nn import functional

from duplex_model.engine import INPUT_RATE
from duplex_model.errors import StartupError
from duplex_model.speech.turn_predictor import BLOCK_SAMPLES, WINDOW_BLOCKS
from duplex_train.turns.backbone import WHOLE, Backbone, Block
from duplex_train.turns.calls import PHASES, STEP_S, Stream
from duplex_train.turns.labels import Labels
from duplex_train.turns.predictor import Predictor, Window, passes

MIN_COSINE = 0.999
_MANIFEST = "manifest.json"
_VERIFIED_EVERY = 10
_OWN_FILE = re.compile(r"[0-9a-f]{32}/(manifest\.json|\d{6}\.safetensors)")


class Manifest(BaseModel):
    format: Literal[1] = 1
    model: str
    timing: tuple[int, int] = BLOCK_SAMPLES, PHASES
    audio: int  # a checksum of the caller's samples, which a new decoder or echo canceller may change
    labels: Labels
    problems: list[str] = []  # of a recording
    streams: list[tuple[int, int]]  # the blocks [first, end) of the call, and then of each decision's clip
    checksums: list[int]  # by block
    cosine: float = 0  # the lowest against streaming


class DamagedCacheError(StartupError):
    pass


@dataclass(frozen=True, eq=False)
class Cache:
    folder: Path
    manifest: Manifest
    device: torch.device

    @classmethod
    def open(cls, folder: Path, backbone: Backbone) -> "Cache | None":
        """None if it is unfinished, or of another model or format. Raises `DamagedCacheError`."""
        try:
            manifest = Manifest.model_validate_json((folder / _MANIFEST).read_bytes())
        except (FileNotFoundError, ValidationError):
            return None
        if (manifest.model, manifest.timing) != (_model(backbone), (BLOCK_SAMPLES, PHASES)):
            return None
        cache = cls(folder, manifest, backbone.device)
        for index in range(len(manifest.checksums)):
            cache._bytes(index)
        return cache

    def block(self, index: int) -> Block:
        tensors = safetensors.torch.load(self._bytes(index))
        return {int(phase): tensors[phase].to(self.device) for phase in sorted(tensors)}

    def window(self, first: int, index: int) -> Window:
        """Of a block in the stream that begins at `first`."""
        history = [self.block(each)[WHOLE] for each in range(max(first, index + 1 - WINDOW_BLOCKS), index)]
        return Window(history, list(self.block(index).values()))

    def steps(self) -> list["Example"]:
        blocks = self.manifest.streams[0][1]
        targets = self.manifest.labels.targets(STEP_S * np.arange(1, blocks * PHASES + 1))
        return [Example(self, 0, index, each) for index, each in enumerate(torch.from_numpy(targets).split(PHASES))]

    def decisions(self) -> list["Example"]:
        labels = self.manifest.labels
        targets = torch.from_numpy(labels.targets(np.array([each.end / INPUT_RATE for each in labels.decisions])))
        clips = self.manifest.streams[1:]
        return [Example(self, first, end - 1, each[None]) for (first, end), each in zip(clips, targets, strict=True)]

    def _bytes(self, index: int) -> bytes:
        path = _block_path(self.folder, index)
        data = path.read_bytes() if path.is_file() else b""
        if zlib.crc32(data) != self.manifest.checksums[index]:
            raise DamagedCacheError(f"The cached block {path} is damaged or missing.", "Run the command again.")
        return data


class Example(NamedTuple):
    cache: Cache
    first: int
    block: int
    targets: Tensor  # [steps, targets, horizons]

    def window(self) -> Window:
        return self.cache.window(self.first, self.block)


def streams_of(caller: Stream, labels: Labels) -> list[Stream]:
    """A served model gets a turn's clip that ends off the steps' grid. So each is also a stream of its own."""
    return [caller, *(caller.clip(each.start, each.end) for each in labels.decisions)]


def write(folder: Path, backbone: Backbone, caller: Stream, labels: Labels, progress: Callable[[float], None]) -> Cache:
    """It cannot be opened until `verify` has passed it."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(mode=0o700)  # it holds a caller's voice, encoded
    streams = streams_of(caller, labels)
    manifest = Manifest(model=_model(backbone), audio=caller.checksum, labels=labels, streams=[], checksums=[])
    total = sum(stream.blocks for stream in streams)
    for stream in streams:
        first = len(manifest.checksums)
        manifest.streams.append((first, first + stream.blocks))
        blocks = backbone.encode(stream) if stream is caller else backbone.encode(stream, lambda step: False)
        for index, block in enumerate(blocks, first):
            data = safetensors.torch.save({str(phase): tokens.cpu().contiguous() for phase, tokens in block.items()})
            _block_path(folder, index).write_bytes(data)
            manifest.checksums.append(zlib.crc32(data))
            progress(index / total)
    return Cache(folder, manifest, backbone.device)


def remove_others(root: Path, kept: Iterable[Cache]) -> None:
    """Removes the caches of other calls. `root` may also hold folders that are not ours."""
    for folder in set(root.iterdir()) - {each.folder for each in kept}:
        if _block_path(folder, 0).is_file() and all(
            _OWN_FILE.fullmatch(file.relative_to(root).as_posix()) for file in folder.iterdir()
        ):
            shutil.rmtree(folder)


@torch.no_grad()
def verify(cache: Cache, predictor: Predictor, caller: Stream, progress: Callable[[float], None]) -> None:
    """Compares every tenth step and clip, as training reads them, with streaming. Then writes the manifest."""
    manifest, lowest = cache.manifest, 1.0
    streams = list(zip(streams_of(caller, manifest.labels), manifest.streams, strict=True))
    for stream, (first, end) in [streams[0], *streams[1::_VERIFIED_EVERY]]:
        last = stream.blocks * PHASES - 1
        wanted = _is_verified if stream is caller else last.__eq__
        live = _streamed(predictor, stream, wanted)
        indexes = [first + step // PHASES for step in range(last + 1) if wanted(step)]
        for batch in passes(cache.window(first, index) for index in indexes):
            states = predictor.states(batch).split([len(window.phases) for window in batch])
            for window, cached, (step, tokens, replayed) in zip(batch, states, live, strict=False):
                phase = step % PHASES - PHASES  # from the end, since a clip has only the last
                cosine = _lowest_cosine([(window.phases[phase].ravel(), tokens.ravel()), (cached[phase], replayed)])
                if not cosine >= MIN_COSINE:
                    block = _block_path(cache.folder, first + step // PHASES)
                    cause = f"{block} and streaming agree at a cosine of {cosine:.5f}, which is under {MIN_COSINE}."
                    raise StartupError(cause, "Check the model's weights and the device.")
                lowest = min(lowest, cosine)
                if stream is caller:
                    progress(step / (end * PHASES))
    manifest.cosine = lowest
    (cache.folder / _MANIFEST).write_text(manifest.model_dump_json())


def _is_verified(step: int) -> bool:
    """One in ten, at each phase in turn."""
    return step % _VERIFIED_EVERY == step // _VERIFIED_EVERY % _VERIFIED_EVERY


def _streamed(
    predictor: Predictor, stream: Stream, wanted: Callable[[int], bool]
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each wanted step with its tokens and its states, computed alone and in order of time."""
    history: deque[Tensor] = deque(maxlen=WINDOW_BLOCKS - 1)
    for index, block in enumerate(predictor.backbone.encode(stream, wanted, batch=1)):
        for phase, tokens in block.items():
            if wanted(step := index * PHASES + phase):
                yield step, tokens, predictor.replayed(list(history), tokens)
        history.append(block[WHOLE])


def _lowest_cosine(pairs: Iterable[tuple[Tensor, Tensor]]) -> float:
    return float(
        torch.stack([functional.cosine_similarity(a.float(), b.float(), dim=-1).min() for a, b in pairs]).min()
    )


def _model(backbone: Backbone) -> str:
    return f"{backbone.kind} {backbone.fingerprint} {backbone.dtype}"


def _block_path(folder: Path, index: int) -> Path:
    return folder / f"{index:06}.safetensors"
