"""Opens the calls of a run: those that are measured, and the visitors who come and go beside them."""

import asyncio
import itertools
import random
import time
from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from duplex_bench.address import Address
from duplex_bench.caller import Caller
from duplex_bench.client.link import Link
from duplex_bench.errors import CallFailedError
from duplex_bench.head_start import run_ahead
from duplex_bench.ledger import Ledger
from duplex_bench.plan import Plan
from duplex_bench.player import Player
from duplex_bench.polite import EXTENSIONS, PoliteCaller, PoliteTape
from duplex_bench.room import Room
from duplex_bench.tape import Tape
from duplex_model.engine import Samples
from duplex_model.resources import ASSETS
from duplex_model.speech.media import read_audio

VISIT_SECONDS = 6
NOT_GRANTED = "not granted"

clock = time.perf_counter  # the same in every process, and finer than the event loop's


@cache
def _shipped_voice() -> Samples:
    return read_audio(ASSETS / "default_voice.wav")


def new_voice(number: int, samples: int | None = None) -> str:
    """The shipped voice at a loudness of its own, which a server must treat as a voice that it has not met."""
    return b64encode((_shipped_voice()[:samples] * (1 - (number + 1) / 2**18)).astype("<f4").tobytes()).decode()


def _check_grants(line: Link, asked: Mapping[str, object], ledger: Ledger) -> None:
    if line.granted.get("audio") != asked["audio"]:
        raise CallFailedError("the server did not grant Opus both ways")
    ledger.warnings.update(f"{NOT_GRANTED}: {name}" for name in asked if not line.granted.get(name))


@dataclass(frozen=True)
class Dialler:
    address: Address
    plan: Plan
    tapes: Sequence[Tape]
    extensions: Mapping[str, object] = field(default_factory=EXTENSIONS.copy)  # if the plan has them

    def ledger(self, call: int, *, own_voice: bool) -> Ledger:
        plan, delay_ms = self.plan, self.plan.echo_delay_ms(call)
        room, rng = None if delay_ms is None else Room(delay_ms), random.Random(f"{plan.seed}/{call}/jitter")
        player = Player(plan.player_buffer_ms, room=room, jitter_ms=plan.jitter_ms, rng=rng)
        return Ledger(call, own_voice=own_voice, player=player)

    async def dial(self, ledger: Ledger) -> Caller | None:
        """A failure goes into the ledger."""
        plan, tape = self.plan, self.tapes[ledger.call % len(self.tapes)]
        payload: dict[str, object] = {"config": plan.call_config(ledger.call)}
        if plan.prompt is not None:
            payload["system_prompt"] = plan.prompt
        if ledger.own_voice:
            payload["ref_audio_base64"] = new_voice(ledger.call)
        if plan.extensions:
            payload["extensions"] = self.extensions
        line, dialled_s = None, clock()
        try:
            line = await Link.open(self.address, tape.has_video, payload, half_duplex=plan.half_duplex)
            ledger.open_ms = round(1000 * (clock() - dialled_s), 2)
            if plan.extensions:
                _check_grants(line, self.extensions, ledger)
            await run_ahead(line, tape, plan, ledger)
        except CallFailedError as error:
            ledger.fail(error)
            if line:
                await line.close()
            return None
        if isinstance(tape, PoliteTape):
            return PoliteCaller(line, tape, plan, ledger, clock)
        return Caller(line, tape, plan, ledger, clock)

    async def visits(self, start_s: float) -> list[Ledger]:
        """Until the run ends, each of the visitors' places is taken again as soon as it is left."""
        plan, ledgers, numbers = self.plan, list[Ledger](), itertools.count(self.plan.calls)
        brief = replace(self, plan=replace(plan, seconds=VISIT_SECONDS, warmup_s=0, start="fresh"))

        async def visit(place: int) -> None:
            await asyncio.sleep(start_s + VISIT_SECONDS * place / plan.visitors - clock())
            while clock() < start_s + plan.units - 1:
                number = next(numbers)
                ledgers.append(ledger := brief.ledger(number, own_voice=number % 2 == 1))
                if caller := await brief.dial(ledger):
                    await caller.run(clock())
                if ledger.outcome != "completed":
                    await asyncio.sleep(1)

        await asyncio.gather(*map(visit, range(plan.visitors)))
        return ledgers
