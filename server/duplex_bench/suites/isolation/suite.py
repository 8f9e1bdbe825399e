"""Runs a healthy call alone and then beside each costly input, and judges its lag and the server's memory."""

import asyncio
import os
import secrets
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
from rich.console import Console
from rich.text import Text
from websockets.exceptions import WebSocketException

from duplex_bench.client.address import Address, ServerStatus, ask_status
from duplex_bench.errors import BenchError
from duplex_bench.load.gauges import Check, Gauges
from duplex_bench.load.launch import launched_server
from duplex_bench.load.runner import MAIN_RUN, Runner, read_sources
from duplex_bench.render.terminal import numbers_table, show_suite
from duplex_bench.results.spread import Spread
from duplex_bench.simulation.plan import SAMPLE_CALL, Plan
from duplex_bench.suites.isolation.echo_server import echo_server
from duplex_bench.suites.isolation.inputs import ANSWERED, COSTLY, SCALED, Sender
from duplex_bench.suites.soak import FULL, write_checkpoint

FORMAT_VERSION = 1
SERVERS = "minicpmo", "cascade", "cascade-url"
ALONE, SCALING = "alone", "scaling"
_MB = 10**6
_SLOWER = 2
_LEFT_MB = 100
_SETTLE_S = 15
_POLL_S = 0.05
_ROUND_S = 0.05  # between two rounds of an input, so that a refusal is not repeated thousands of times
_ABOUT_TEN = 15
_LEAST_S, _LEAST_MB = 0.05, 5  # less is within the noise
_QUICK_S = 1.0
_TINY_FLAGS = "--device", "cpu", "--max-calls", "8", "--flow-steps", "1"


@dataclass(frozen=True)
class Case:
    """The healthy call beside one input."""

    server: str
    input: str
    lag_ms: Spread | None  # of MiniCPM-o's units, or of the CPU engine's answers
    unanswered: int
    peak_mb: int  # of all the server's processes
    left_mb: int  # afterwards, above what they had after the call alone
    outcomes: dict[str, int]  # of the input
    vitals: dict[str, float] = field(default_factory=dict)  # afterwards


@dataclass(frozen=True)
class Cost:
    size: int
    seconds: float
    peak_mb: int  # above what the server had before
    outcomes: dict[str, int]


@dataclass(frozen=True)
class Scaling:
    server: str
    input: str
    usual: Cost
    tenfold: Cost


@dataclass
class Result:
    isolation_format_version: int
    seconds: int
    memory_cap_mb: int
    servers: dict[str, ServerStatus] = field(default_factory=dict)
    cases: list[Case] = field(default_factory=list)
    scaling: list[Scaling] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)


def case_checks(case: Case, alone: Case) -> Iterator[Check]:
    name, lag, base = f"{case.server}, {case.input}", case.lag_ms, alone.lag_ms
    if lag and base:
        met = lag.p50 <= _SLOWER * base.p50 and lag.max <= _SLOWER * base.max and case.unanswered <= alone.unanswered
        measured = f"{lag.p50 / base.p50:.1f} times the median, {lag.max / base.max:.1f} times the worst"
        yield Check(f"{name}: lag within twice", f"{measured}, {case.unanswered} unanswered", met)
    else:
        yield Check(f"{name}: lag within twice", "no answer", False)
    yield Check(f"{name}: memory back within {_LEFT_MB} MB", f"{case.left_mb:+} MB", case.left_mb <= _LEFT_MB)


def scaling_check(scaling: Scaling) -> Check:
    usual, tenfold = scaling.usual, scaling.tenfold
    times = tenfold.seconds / max(usual.seconds, _LEAST_S), tenfold.peak_mb / max(usual.peak_mb, _LEAST_MB)
    measured = f"{usual.seconds:.2f} s and {usual.peak_mb} MB, then {tenfold.seconds:.2f} s and {tenfold.peak_mb} MB"
    met = ANSWERED in usual.outcomes and max(times) <= _ABOUT_TEN
    if ANSWERED not in tenfold.outcomes:
        refusal = next(iter(tenfold.outcomes), "no answer")
        measured += f" ({refusal})"
        met = "limit" in refusal and tenfold.seconds <= max(_QUICK_S, usual.seconds)
    return Check(f"{scaling.server}, {usual.size} and {tenfold.size} {scaling.input}: in proportion", measured, met)


class _Memory:
    """Follows the RSS of all the server's processes, and kills the server beyond the cap."""

    def __init__(self, gauges: Gauges, cap_mb: int) -> None:
        self._gauges, self._cap_mb = gauges, cap_mb
        self.peak_mb = 0

    def read_mb(self) -> int:
        self.peak_mb = max(self.peak_mb, used_mb := self._gauges.rss_bytes() // _MB)
        if used_mb > self._cap_mb:
            self._gauges.kill()
        return used_mb

    @contextmanager
    def watched(self) -> Iterator[None]:
        def watch() -> None:
            while not done.wait(_POLL_S):
                self.read_mb()

        self.peak_mb, done = 0, threading.Event()
        self.read_mb()
        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            done.set()
            if self.peak_mb > self._cap_mb:
                raise BenchError(f"The server took {self.peak_mb} MB, over the cap of {self._cap_mb}, and was killed.")

    def settled_mb(self, goal_mb: int) -> int:
        """Waits for the calls to end, and then for idle workers to stop."""
        self._gauges.when_idle()
        deadline_s = time.monotonic() + _SETTLE_S
        while self._has_idle_workers() or self.read_mb() > goal_mb:
            if time.monotonic() > deadline_s:
                break
            time.sleep(10 * _POLL_S)
        return self.read_mb()

    def _has_idle_workers(self) -> bool:
        return self._gauges.read().get("media_workers_used_bytes", 0) > 0


@dataclass(frozen=True)
class Suite:
    checkpoint: Path
    flags: Sequence[str]
    seconds: int
    memory_cap_mb: int
    progress: Callable[[str], None]

    def measure(self, servers: Sequence[str] | None, inputs: Sequence[str] | None) -> Result:
        for given, known in ((servers, SERVERS), (inputs, (*COSTLY, SCALING))):
            if unknown := [name for name in given or () if name not in known]:
                raise BenchError(f"There is no '{unknown[0]}'. Choose from: {', '.join(known)}.")
        result, scales = Result(FORMAT_VERSION, self.seconds, self.memory_cap_mb), not inputs or SCALING in inputs
        for server in servers or SERVERS:
            names = [name for name in inputs or COSTLY if name in COSTLY and server in COSTLY[name][1]]
            if names or scales:
                with self._launched(server) as (healthy, costly):
                    self._measure_server(result, server, names, scales, healthy, costly)
        if not result.checks:
            raise BenchError("None of those inputs applies to those servers.")
        return result

    @contextmanager
    def _launched(self, server: str) -> Iterator[tuple[Address, Address]]:
        """Yields the server's address with each of its two keys."""
        with ExitStack() as stack:
            folder = Path(stack.enter_context(TemporaryDirectory(prefix="duplex-bench-")))
            keys = {"healthy": secrets.token_hex(24), "costly": secrets.token_hex(24)}
            (folder / "keys.toml").write_text("".join(f'[{name}]\nkey = "{key}"\n' for name, key in keys.items()))
            flags = ["--api-keys", str(folder / "keys.toml"), "--data-dir", str(folder)]
            if server == "minicpmo":
                (model := folder / "model").mkdir()
                write_checkpoint(model, self.checkpoint, FULL.speech_positions)
                flags += ["--model", str(model), *_TINY_FLAGS]
            else:
                flags += ["--engine", "cascade"]
                flags += ["--llm-url", stack.enter_context(echo_server())] if server == "cascade-url" else []
            address, _ = stack.enter_context(launched_server([*flags, *self.flags], key=keys["healthy"]))
            yield address, replace(address, key=keys["costly"])

    def _measure_server(
        self, result: Result, server: str, names: Sequence[str], scales: bool, healthy: Address, costly: Address
    ) -> None:
        status = result.servers[server] = ask_status(healthy)
        if not (gauges := Gauges(healthy)).sees_processes:
            raise BenchError("This system does not show the server's processes, so their memory cannot be read.")
        memory, start_mb = _Memory(gauges, self.memory_cap_mb), None
        for name in (ALONE, *names) if names else ():
            with memory.watched(), _repeated(COSTLY[name][0] if name in COSTLY else None, costly) as outcomes:
                lag_ms, unanswered = self._healthy_call(healthy, status)
            end_mb = memory.settled_mb(self.memory_cap_mb if start_mb is None else start_mb + _LEFT_MB // 2)
            start_mb = start_mb or end_mb
            case = Case(server, name, lag_ms, unanswered, memory.peak_mb, end_mb - start_mb, dict(outcomes))
            case = replace(case, vitals=gauges.read())
            alone = next((each for each in result.cases if (each.server, each.input) == (server, ALONE)), None)
            result.cases.append(case)
            result.checks += case_checks(case, alone) if alone else []
            self.progress(", ".join(_row(case)))
        for name, (send, size, servers) in SCALED.items() if scales else ():
            if server in servers:
                _, usual, tenfold = (_cost(send, each, costly, memory) for each in (size // 2, size, 10 * size))
                result.scaling.append(Scaling(server, name, usual, tenfold))
                result.checks.append(scaling_check(result.scaling[-1]))

    def _healthy_call(self, address: Address, status: ServerStatus) -> tuple[Spread | None, int]:
        plan = Plan(1, self.seconds, 0, 40, files=(str(SAMPLE_CALL),), camera=bool(status.engine.get("vision")))
        plan = replace(plan, player_buffer_ms=status.playback_buffer_ms)
        run = Runner(address, status, lambda _: None)(MAIN_RUN, plan, read_sources(plan))
        if run.response:
            return run.response.time_ms, run.response.unanswered
        return run.all.lag_ms, run.misses.unanswered


@contextmanager
def _repeated(send: Callable[[Sender], Awaitable[None]] | None, address: Address) -> Iterator[Counter[str]]:
    """Sends round after round from a thread, and hangs up in mid-round at the end. Yields the outcomes."""

    async def rounds(sender: Sender) -> None:
        while send:
            try:
                await send(sender)
            except (OSError, WebSocketException, httpx.HTTPError) as error:
                sender.outcomes[type(error).__name__] += 1
            await asyncio.sleep(_ROUND_S)

    async def until_done() -> None:
        async with Sender.open(address) as sender:
            sender.outcomes, task = outcomes, asyncio.create_task(rounds(sender))
            await asyncio.to_thread(done.wait)
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

    outcomes, done = Counter[str](), threading.Event()
    # A real sender has a machine of its own. On Linux, niceness belongs to one thread.
    with ThreadPoolExecutor(1, initializer=os.nice, initargs=(19,)) as thread:
        sending = thread.submit(asyncio.run, until_done())
        try:
            yield outcomes
        finally:
            done.set()
        sending.result()


def _cost(send: Callable[[Sender, int], Awaitable[None]], size: int, address: Address, memory: _Memory) -> Cost:
    async def timed() -> tuple[float, dict[str, int]]:
        async with Sender.open(address) as sender:
            began_s = time.perf_counter()
            await send(sender, size)
            return round(time.perf_counter() - began_s, 3), dict(sender.outcomes)

    before_mb = memory.settled_mb(2**31)
    with memory.watched():
        seconds, outcomes = asyncio.run(timed())
    return Cost(size, seconds, max(0, memory.peak_mb - before_mb), outcomes)


def _row(case: Case) -> list[str]:
    figures = (case.lag_ms.p50, case.lag_ms.max) if case.lag_ms else (None, None)
    cells = ["-" if each is None else f"{each:,.0f}" for each in (*figures, case.peak_mb)]
    return [f"{case.server} {case.input}", *cells, f"{case.left_mb:+}"]


def show(result: Result, console: Console) -> None:
    table = numbers_table("", "lag p50, ms", "worst", "peak, MB", "left, MB")
    for case in result.cases:
        table.add_row(*map(Text, _row(case)))
    conditions = [("Healthy call", f"{result.seconds} s beside each input"), ("Cap", f"{result.memory_cap_mb} MB")]
    for case in result.cases:
        conditions += [
            (f"{case.server} {case.input}", f"{count} times: {outcome}")
            for outcome, count in Counter(case.outcomes).most_common(2)
        ]
    show_suite(iter(conditions), table, result.checks, console)
