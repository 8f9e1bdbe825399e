"""The soak's calls. Each sends its next second as soon as the last is answered."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from statistics import median

import numpy as np

from duplex_bench.client import Call, Notice, TurnEnd, UnitDone
from duplex_bench.client.address import Address
from duplex_bench.client.connection import OPEN_TIMEOUT_S, Connection
from duplex_bench.errors import CallFailedError
from duplex_bench.load.call_setup import new_voice
from duplex_bench.simulation.clips import camera_frame, read_clip
from duplex_bench.suites.soak.mix import Mix
from duplex_model.engine import INPUT_RATE
from duplex_model.resources import ASSETS
from duplex_model.synthetic.script import ENDLESS_PROMPT, SPARING_PROMPT

_VOICE_SAMPLES = 2 * INPUT_RATE
_CLIP_SECONDS = 15
_PCM = {"audio": {"input": "pcm16", "output": "pcm16"}, "playback": True}


@dataclass(frozen=True)
class Stint:
    """One call's part of an hour."""

    units: int
    spoken_units: int
    turns_ended: int
    speech_samples: int
    most_tokens: int
    median_ms: float  # of a unit, in the engine


@dataclass
class _Party:
    connection: Connection
    warnings: Counter[str]
    talks: bool = False  # speech would cut a reply that is heard
    frame: bytes | None = None
    sent: int = 0

    async def go_on(self, units: int) -> Stint:
        call, clip = Call(self.connection), read_clip(ASSETS / "sample_call.wav", _CLIP_SECONDS).samples
        seconds = np.resize(clip, (_CLIP_SECONDS, INPUT_RATE)) * self.talks
        answers, turns = list[UnitDone](), 0
        for _ in range(units):
            if self.frame:
                await call.send_image(self.frame)
            await call.send_audio(seconds[self.sent % len(seconds)])
            self.sent += 1
            try:
                async with asyncio.timeout(OPEN_TIMEOUT_S):
                    while not isinstance(event := await call.receive(), UnitDone):
                        turns += isinstance(event, TurnEnd)
                        if isinstance(event, Notice):
                            self.warnings[str(event)] += 1
            except TimeoutError:
                raise CallFailedError(f"a unit was unanswered after {OPEN_TIMEOUT_S:g} s") from None
            answers.append(event)
        return Stint(
            units=units,
            spoken_units=sum(answer.spoke for answer in answers),
            turns_ended=turns,
            speech_samples=sum(answer.sample_count for answer in answers),
            most_tokens=int(max(answer.metrics["kv_cache_length"] for answer in answers)),
            median_ms=round(median(answer.metrics["total_ms"] for answer in answers), 2),
        )


@dataclass
class Callers:
    address: Address
    mix: Mix
    warnings: Counter[str] = field(default_factory=Counter)
    _parties: dict[str, _Party] = field(default_factory=dict)
    _voices: "itertools.count[int]" = field(default_factory=itertools.count)

    async def open(self, held: AsyncExitStack) -> None:
        """These calls last until `held` is closed."""

        async def add(name: str, connection: Connection, *, talks: bool = True, frame: bytes | None = None) -> None:
            held.push_async_callback(connection.close)
            self._parties[name] = _Party(connection, self.warnings, talks, frame)

        quiet, few_units = {"generate_audio": False}, min(24, self.mix.units["context"] // 2)
        await add("long", await self._dial(quiet, SPARING_PROMPT, resume=True))
        await add(
            "context", await self._dial(quiet | {"sliding_window_mode": "context", "context_max_units": few_units})
        )
        await add("off", await self._dial(quiet | {"sliding_window_mode": "off"}))
        lowered = {"basic_window_high_tokens": self.mix.window_tokens // 4}
        await add("half_duplex", await self._dial(quiet | lowered, half_duplex=True))
        await add("video", await self._dial(quiet, video=True), frame=camera_frame())
        await add("endless", await self._dial({"force_listen_count": 0}, ENDLESS_PROMPT), talks=False)

    async def hour(self) -> dict[str, Stint]:
        stints = [party.go_on(self.mix.units[name]) for name, party in self._parties.items()]
        together = await asyncio.gather(*stints, self._visit(goodbye=True), self._visit(goodbye=False))
        return dict(zip([*self._parties, "visitor", "dropped"], together, strict=True))

    async def bring_voice(self) -> None:
        await (await self._dial({})).close()

    async def _visit(self, *, goodbye: bool) -> Stint:
        connection = await self._dial({"force_listen_count": 0})
        try:
            return await _Party(connection, self.warnings).go_on(self.mix.visit_units)
        finally:
            await connection.close(goodbye=goodbye)

    async def _dial(
        self,
        config: Mapping[str, object],
        prompt: str = "Be brief.",
        *,
        video: bool = False,
        half_duplex: bool = False,
        resume: bool = False,
    ) -> Connection:
        payload = {
            "config": {"seed": 0, **config},
            "system_prompt": prompt,
            "ref_audio_base64": new_voice(next(self._voices), _VOICE_SAMPLES),
            "extensions": _PCM | {"resume": resume},
        }
        return await Connection.open(self.address, video, payload, half_duplex=half_duplex)
