"""The turn model that all calls share. It runs in worker processes, so that no call's audio waits for it."""

import logging
import math
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from duplex_model.engine import Samples
from duplex_model.errors import StartupError
from duplex_model.options import DEFAULT_TURN_MODEL, NO_TURN_MODEL
from duplex_model.resources import usable_cores
from duplex_model.speech.turn_model import load_turn_model
from duplex_server.coordinator.workers import ModelWorkers, running
from duplex_server.ipc.worker import Worker, vitals_of, yield_cpu

log = logging.getLogger(__name__)

_CALLS_PER_WORKER = 32
_MOST_WORKERS = 4
_JOBS_PER_WORKER = 4  # a later one would come after the timer
_NICENESS = 10
_LOSS = "a silence timer ends each turn"


class TurnModelPool(ModelWorkers):
    def __init__(self, workers: Sequence[Worker] = (), name: str | None = None) -> None:
        super().__init__(workers)
        self.name = name

    def vitals(self) -> dict[str, float]:
        return vitals_of("turn_models", self._workers) if self._workers else {}

    async def probability(self, samples: Samples) -> float | None:
        probability: float | None = await self._run_soon("probability", _JOBS_PER_WORKER, samples)
        return probability


@asynccontextmanager
async def open_pool(model: str | None, calls: int) -> AsyncIterator[TurnModelPool]:
    """Raises `StartupError` if the operator named the model. Otherwise it does without."""
    pool = TurnModelPool()
    count = max(1, min(math.ceil(calls / _CALLS_PER_WORKER), usable_cores() // 4, _MOST_WORKERS))
    make = partial(_TurnModelWorker, model or DEFAULT_TURN_MODEL, shares_cores=count > 1)
    workers = [Worker("A turn model process", make) for _ in range(count)]
    async with AsyncExitStack() as stack:
        if model == NO_TURN_MODEL:
            log.info("There is no turn model, so %s.", _LOSS)
        else:
            try:
                await stack.enter_async_context(running(workers))
            except StartupError as error:
                if model:
                    raise
                log.warning("There is no turn model, so %s. %s", _LOSS, error)
            else:
                pool = TurnModelPool(workers, await workers[0].call("name"))
        yield pool


class _TurnModelWorker:
    def __init__(self, model: str, *, shares_cores: bool) -> None:
        if shares_cores:
            yield_cpu(_NICENESS)
        self._model = load_turn_model(model)

    def name(self) -> str:
        return self._model.name

    def probability(self, samples: Samples) -> float:
        return self._model.probability(samples)
