"""Fixed shapes, padding and CUDA graphs. No other module knows whether a function is replayed or called."""

import asyncio
import bisect
import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from duplex_model.minicpmo.cache.host import SCRATCH_SLOT, Ids

T = TypeVar("T")
Padding = Mapping[str, NDArray[Any] | Tensor]
_ALIGNMENT_BYTES = 256


class StageThread:
    """A stage's thread and, on a GPU, its stream and graph memory pool. Stages run concurrently.

    An `eager` stage has neither, and captures no graphs.
    """

    _working: ClassVar[set[str]] = set()

    def __init__(self, name: str, device: torch.device, *, urgent: bool = False, eager: bool = False) -> None:
        self.name, self.device = name, device
        self.stream = self.memory = None
        if device.type == "cuda" and not eager:
            self.stream = torch.cuda.Stream(device, priority=-1 if urgent else 0)
            self.memory = torch.cuda.graph_pool_handle()
            self._done = torch.cuda.Event(blocking=True)
        self._executor = ThreadPoolExecutor(1, f"stage-{name}", _begin_thread, (self.stream,))

    async def run(self, work: Callable[[], T]) -> T:
        """Returns once the device has finished, so any other stage may read the result."""
        return await asyncio.get_running_loop().run_in_executor(self._executor, self._complete, work)

    def call(self, work: Callable[[], T]) -> T:
        """`run` for start-up code, which may block."""
        if self.stream is not None:
            torch.cuda.synchronize(self.device)  # weights and pools are written on the default stream
        return self._executor.submit(self._complete, work).result()

    def wait(self) -> None:
        """CUDA waits by spinning, which is quickest for a single call. With more, the front ends need the cores."""
        if self.stream is None or self.stream.query():
            return
        if len(self._working) > 1:
            self._done.record(self.stream)
            self._done.synchronize()
        else:
            self.stream.synchronize()

    def _complete(self, work: Callable[[], T]) -> T:
        self._working.add(self.name)
        try:
            result = work()
            self.wait()
        finally:
            self._working.discard(self.name)
        return result


def _begin_thread(stream: torch.cuda.Stream | None) -> None:
    torch.set_grad_enabled(False)
    if stream is not None:
        torch.cuda.set_stream(stream)


class HostBuffer:
    """Takes a result to the host as part of its graph. Each further call into torch would give up the GIL."""

    def __init__(self, thread: StageThread, dtype: torch.dtype, *shape: int) -> None:
        self._thread, self._pinned = thread, thread.stream is not None
        self._tensor = torch.empty(shape, dtype=dtype, pin_memory=self._pinned)
        self._array = self._tensor.numpy()

    def write(self, rows: Tensor) -> None:
        self._tensor[: len(rows)].copy_(rows, non_blocking=self._pinned)

    def read(self, rows: int) -> NDArray[Any]:
        """Waits for the stage's work. The next run overwrites the array."""
        self._thread.wait()
        return self._array[:rows]


class _Bucket(Generic[T]):
    """The input buffers for one size, and the graph that reads them."""

    def __init__(self, thread: StageThread, function: Callable[..., T], padding: Padding) -> None:
        self._function = function
        self._padding = {name: pad for name, pad in padding.items() if isinstance(pad, np.ndarray)}
        self._inputs = {name: pad for name, pad in padding.items() if isinstance(pad, Tensor)}
        self._filled = dict.fromkeys(self._padding, 0)
        self._replay: tuple[torch.cuda.CUDAGraph, T] | None = None

        # All host inputs share one buffer, which the graph itself uploads.
        sizes = [-(-pad.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES for pad in self._padding.values()]
        self._host = torch.zeros(sum(sizes), dtype=torch.uint8, pin_memory=thread.stream is not None)
        self._device = self._host.to(thread.device)
        self._staged: dict[str, NDArray[Any]] = {}
        start = 0
        for (name, pad), size in zip(self._padding.items(), sizes, strict=True):
            span = slice(start, start + pad.nbytes)
            self._staged[name] = self._host[span].numpy().view(pad.dtype).reshape(pad.shape)
            self._staged[name][...] = pad
            dtype = torch.from_numpy(self._staged[name]).dtype
            self._inputs[name] = self._device[span].view(dtype).view(pad.shape)
            start += size

        if thread.stream is not None:
            self.run({})  # compiles kernels and picks algorithms, neither of which a capture allows
            thread.stream.synchronize()
            torch.cuda.empty_cache()  # the graph cannot reuse that run's memory, nor free it while capturing
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(thread.memory, capture_error_mode="thread_local")
            try:
                outputs = self._compute()
            finally:
                graph.capture_end()
            graph.replay()  # the first replay uploads the graph
            thread.stream.synchronize()
            self._replay = graph, outputs

    def run(self, inputs: Mapping[str, Any]) -> T:
        for name, value in inputs.items():
            if name in self._staged:
                staged, rows = self._staged[name], len(value)
                if rows:
                    staged[:rows] = value
                if rows < (filled := self._filled[name]):
                    staged[rows:filled] = self._padding[name][rows:filled]
                self._filled[name] = rows
            elif value:
                torch.cat(list(value), out=self._inputs[name][: sum(map(len, value))])
        if self._replay is None:
            return self._compute()
        graph, outputs = self._replay
        graph.replay()
        return outputs

    def _compute(self) -> T:
        self._device.copy_(self._host, non_blocking=True)
        return self._function(**self._inputs)


class Graphs(Generic[T]):
    """A function of tensors at a few fixed sizes: captured now on a GPU, and simply called on a CPU.

    `padding(size)` gives every argument for a batch that is all padding. A numpy argument takes host data, which
    fills its first rows; the others stay padding. A tensor argument takes a list of device tensors, which are joined
    into its first rows; the others keep old values.
    """

    def __init__(
        self,
        thread: StageThread,
        function: Callable[..., T],
        padding: Callable[[int], Padding],
        sizes: Iterable[int],
        *,
        tf32: bool = False,
    ) -> None:
        self.sizes, self._thread = sorted(set(sizes)), thread
        self._buckets: dict[int, _Bucket[T]] = {}

        def capture() -> None:
            for size in reversed(self.sizes):  # the smaller graphs then fit in the memory of the largest
                self._buckets[size] = _Bucket(thread, function, padding(size))

        with _capture_settings(tf32):
            thread.call(capture)

    def run(self, rows: int, **inputs: Sequence[Any] | NDArray[Any]) -> T:
        """Runs on the stage's thread, once a batch. The next run of any graph there may overwrite the outputs."""
        return self._buckets[self.sizes[bisect.bisect_left(self.sizes, rows)]].run(inputs)

    def run_all(self, **inputs: NDArray[Any]) -> None:
        """`run` for any number of rows, where the function has no outputs."""
        for start in range(0, len(next(iter(inputs.values()))), most := self.sizes[-1]):
            if start:
                self._thread.wait()  # the last run's inputs may not have left the host yet
            part = {name: value[start : start + most] for name, value in inputs.items()}
            self.run(len(next(iter(part.values()))), **part)


@contextmanager
def _capture_settings(tf32: bool) -> Iterator[None]:
    """A graph keeps the kernels that these switches chose, so they need not outlast its capture."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32, matmul.allow_tf32, gc.isenabled()
    cudnn.benchmark = True  # cuDNN's own choice is ten times slower at some batch sizes
    cudnn.deterministic = True  # or the same seed might not give the same audio
    cudnn.allow_tf32 = matmul.allow_tf32 = tf32
    gc.disable()  # collecting another model's graphs would break the capture
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32, matmul.allow_tf32, collecting = before
        if collecting:
            gc.enable()


def sizes_up_to(limit: int, sizes: Iterable[int]) -> list[int]:
    """Those of `sizes` that a batch of at most `limit` rows can need."""
    ordered = sorted(sizes)
    return ordered[: bisect.bisect_left(ordered, limit) + 1]


def padding_layout(rows: int, tiles: int, keys: int) -> dict[str, NDArray[Any]]:
    """The `slots`, `tiles` and `writes` of a batch that is all padding."""
    return {
        "slots": np.full(keys, SCRATCH_SLOT, np.int32),
        "tiles": np.zeros((tiles, 4), np.int32),
        "writes": np.full(rows, SCRATCH_SLOT, np.int64),
    }


def lay_out(
    sequences: Sequence[Ids],
    new_rows: Sequence[int],
    tile_rows: int,
    *,
    causal: bool,
    stride: int | None = None,
) -> dict[str, NDArray[Any]]:
    """The `slots`, `tiles` and `writes` for sequences whose last `new_rows` slots are being fed.

    Rows are packed, unless `stride` gives every sequence that many and leaves the rest as padding.
    """
    tiles = []
    writes = np.full(sum(new_rows) if stride is None else stride * len(sequences), SCRATCH_SLOT, np.int64)
    first_row = first_key = 0
    for slots, rows in zip(sequences, new_rows, strict=True):
        cached = len(slots) - rows
        writes[first_row : first_row + rows] = slots[cached:]
        for start in range(0, rows, tile_rows):
            stop = min(rows, start + tile_rows)
            tiles.append((first_row + start, stop - start, first_key, cached + (stop if causal else rows)))
        first_row += stride or rows
        first_key += len(slots)
    return {"slots": np.concatenate(sequences), "tiles": np.array(tiles, np.int32), "writes": writes}
