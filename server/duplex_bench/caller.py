"""One caller: plays a tape in real time and notes the answers."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol

from duplex_bench.client.events import Audio, Event
from duplex_bench.client.link import Traffic
from duplex_bench.errors import CallFailedError
from duplex_bench.ledger import Ledger
from duplex_bench.plan import Plan
from duplex_bench.tape import UNIT_SAMPLES, Tape
from duplex_model.engine import INPUT_RATE

PATIENCE_S = 10.0  # how long answers may still come after the last unit was due to be sent

Clock = Callable[[], float]


class Line(Protocol):
    """What a caller needs of the client's `Link`."""

    traffic: Traffic

    async def send(self, message: bytes) -> None: ...

    async def send_frame(self, kind: int, body: bytes) -> None: ...

    async def receive(self) -> Event: ...

    async def close(self, *, goodbye: bool = True) -> None: ...


@dataclass(frozen=True)
class Caller:
    line: Line
    tape: Tape
    plan: Plan
    ledger: Ledger
    clock: Clock

    async def run(self, start_s: float, *, goodbye: bool = True) -> None:
        """Holds the call to its end. A failure goes into the ledger. Without `goodbye`, it is dropped in mid-unit."""
        opens_s = start_s + self.plan.phase_s(self.ledger.call)
        sending = asyncio.create_task(self._send(start_s, opens_s))
        try:
            async with asyncio.timeout(opens_s + self.plan.units + PATIENCE_S - self.clock()):
                await self._receive(start_s)
                if not goodbye:
                    await self.line.send(self.tape.first_second)
                    await self.line.close(goodbye=False)
        except TimeoutError:
            self.ledger.fail(CallFailedError(f"units were unanswered {PATIENCE_S:g} s after the last was due"))
        except CallFailedError as error:
            self.ledger.fail(error)
        finally:
            sending.cancel()
            # A send fails only on a closed line, and the receiver has the server's own reason for that.
            with suppress(asyncio.CancelledError, CallFailedError):
                await sending
            await self.line.close()

    async def _send(self, start_s: float, opens_s: float) -> None:
        """A chunk is due when a microphone would have filled it. Times are absolute: delays never add up."""
        ledger, chunk, sent_samples = self.ledger, 0, 0
        before = replace(self.line.traffic)
        while len(ledger.units) < self.plan.units:
            message = self._message(chunk, opens_s - start_s + sent_samples / INPUT_RATE)
            chunk += 1
            sent_samples += self.tape.chunk_samples
            due_s = opens_s + sent_samples / INPUT_RATE
            await asyncio.sleep(max(0.0, due_s - self.clock()))
            now_s = self.clock()
            if sent_samples // UNIT_SAMPLES > len(ledger.units):
                ledger.unit_sent(now_s - start_s)  # before the write, so that a stalled write counts as lag
            if self.plan.half_duplex:
                ledger.chunks_sent_s.append(now_s - start_s)
            measured = sent_samples > self.plan.warmup_s * UNIT_SAMPLES
            if measured:
                ledger.send_delays_ms.append(1000 * max(0.0, now_s - due_s))
            await self._deliver(message, now_s - start_s)
            if measured:
                ledger.longest_write_ms = max(ledger.longest_write_ms, 1000 * (self.clock() - now_s))
                ledger.traffic = Traffic(self.line.traffic.up - before.up, self.line.traffic.down - before.down)
            else:
                before = replace(self.line.traffic)

    def _message(self, chunk: int, from_s: float) -> bytes:
        """`from_s` is when the chunk begins, after the run's start."""
        return self.tape.message(chunk)

    async def _deliver(self, message: bytes, at_s: float) -> None:
        await self.line.send(message)

    async def _receive(self, start_s: float) -> None:
        stopped = 0
        while self.ledger.answered < self.plan.units:
            event = await self.line.receive()
            self.ledger.add(event, start_s)
            if self.plan.half_duplex and isinstance(event, Audio) and len(self.ledger.openings) > stopped:
                stopped = len(self.ledger.openings)
                await self.line.send(b'{"type":"response.cancel"}')  # or the next turn would wait for this reply
            if len(self.ledger.units) >= self.plan.warmup_s:
                self.ledger.events[type(event).__name__] += 1
