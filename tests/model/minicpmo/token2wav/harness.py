"""Runs Token2Wav turns through the scheduler."""

import asyncio
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

from duplex_model.minicpmo.nn.token2wav.model import Token2Wav
from duplex_model.minicpmo.nn.weights import Weights
from duplex_model.minicpmo.processing.voice_prompt import VoicePrompt
from duplex_model.minicpmo.runtime.scheduler import Scheduler
from duplex_model.minicpmo.runtime.token2wav import Prime, Token2WavStage, Vocode

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def error(ours, expected) -> float:
    """The measure of SPEC 11.2. NaN fails every comparison."""
    assert ours.shape == expected.shape
    return float(np.abs(ours - expected).max() / np.abs(expected).max())


def build(files, config, device, dtype=torch.float32, *, steps, **options) -> Token2Wav:
    flow, hift = (
        Weights(lambda name, _, tensors=files[file]: tensors[name], torch.device(device), dtype)
        for file in ("flow.pt", "hift.pt")
    )
    return Token2Wav(flow, hift, config, steps, **options)


def random_voice(codes: int) -> VoicePrompt:
    random = np.random.default_rng(codes)
    return VoicePrompt(
        random.integers(6561, size=codes),
        random.standard_normal((2 * codes, 80), np.float32),
        random.standard_normal(192, np.float32),
    )


def random_calls(*lengths: int) -> list[tuple[list[int], bool]]:
    """The codes of each call of a turn, and whether it is final."""
    random = np.random.default_rng(lengths)
    return [(random.integers(6561, size=n).tolist(), i == len(lengths) - 1) for i, n in enumerate(lengths)]


@dataclass
class Driver:
    stage: Token2WavStage
    scheduler: Scheduler = field(default_factory=Scheduler)
    batches: list[list[Prime | Vocode]] = field(default_factory=list)
    _planned: asyncio.Event = field(default_factory=asyncio.Event)

    def __post_init__(self):
        self.stage.plan = self._plan
        # A slot that was never written, and the scratch slot, may hold anything.
        for pool in self.stage.pools.values():
            pool.data.fill_(torch.nan)

    def _plan(self, batch):
        self.batches.append(list(batch))
        self._planned.set()
        self._planned = asyncio.Event()
        return Token2WavStage.plan(self.stage, batch)

    async def until_planned(self, batches):
        while len(self.batches) < batches:
            await self._planned.wait()

    async def submit(self, request):
        return await self.scheduler.submit(self.stage, request, deadline=0)

    async def prime(self, prompt):
        state = self.stage.new_state()
        await self.submit(Prime(prompt, state))
        return state

    async def speak(self, state, calls, *, after_batches=0):
        """Runs `calls` on a fork of `state`, from the batch that follows the next `after_batches`."""
        await self.until_planned(len(self.batches) + after_batches)
        turn = state.fork()
        results = [await self.submit(Vocode(turn, codes, final, seed=sum(codes))) for codes, final in calls]
        turn.clear()
        return results

    async def turn(self, prompt, calls):
        state = await self.prime(prompt)
        results = await self.speak(state, calls)
        state.clear()
        return results

    @property
    def largest_batch(self) -> int:
        return max(map(len, self.batches))
