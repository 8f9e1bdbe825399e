"""Every Prometheus metric. docs/operations.md lists them. No label holds a caller's text or a key's name."""

import asyncio
from collections import Counter as Tally
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from duplex_model.engine import INPUT_RATE, Audio, Notice, ReplyChunk, UnitResult
from duplex_server.errors import Cause
from duplex_server.events import Answer, Event, Request

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 1.5, 2.5, 5, 15)
_WAITS = (0, 1, 2.5, 5, 10, 20, 30, 60, 120)
_BATCHES = (1, 2, 4, 8, 16, 32, 64, 128)
_MISS_S = 1.0
_LIVE_S = 0.5  # a second of sound that comes sooner after the last is part of a recording, or was held up


@dataclass(frozen=True)
class Levels:
    """The server at this moment."""

    ready: bool
    calls: int
    slots: int
    waiting: int
    vitals: Mapping[str, float]


class Metrics(Collector):
    def __init__(self, levels: Callable[[], Levels]) -> None:
        self._levels = levels
        self._batches: defaultdict[str, Tally[int]] = defaultdict(Tally)
        registry = self._registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"duplex_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, *labels: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
            return Histogram(f"duplex_{name}_seconds", meaning, labels, registry=registry, buckets=buckets)

        self.calls_ended = counter("calls_ended", "Calls that have ended or were refused", "cause")
        self.http_requests = counter("http_requests", "Answered requests to the HTTP API", "status")
        self.warnings = counter("warnings", "Warnings sent to callers", "code")
        self.missed_units = counter("missed_units", "Units with a lag of over a second")
        self.engine_restarts = counter("engine_restarts", "Times that the engine died or hung")
        self.recording_failures = counter("recording_failures", "Recordings that stopped before their call did")
        self.queue_wait = histogram("queue_wait", "From asking for a slot to getting it", buckets=_WAITS)
        self.unit_lag = histogram("unit_lag", "From a live unit's last sample to its answer", "kind")
        self.reply_delay = histogram("reply_delay", "From the end of a turn to its reply, where calls go turn by turn")
        self.stage = histogram("stage", "A stage's part of an answer, with the wait for its batch", "stage")
        for cause in Cause:
            self.calls_ended.labels(cause.name.lower())
        ProcessCollector(registry=registry)
        registry.register(self)

    def add_batches(self, batches: Mapping[str, Mapping[int, int]]) -> None:
        for stage, sizes in batches.items():
            self._batches[stage].update(sizes)

    def text(self) -> bytes:
        lines = generate_latest(self._registry).splitlines(keepends=True)
        return b"".join(line for line in lines if b"_created" not in line)  # they would double the series

    def collect(self) -> Iterator[Metric]:
        levels = self._levels()
        vitals = levels.vitals

        def gauge(name: str, meaning: str, label: str, suffix: str, scale: float = 1) -> Metric:
            family = GaugeMetricFamily(f"duplex_{name}", meaning, labels=[label])
            for key in (key for key in vitals if key.endswith(suffix)):
                family.add_metric([key.removesuffix(suffix)], vitals[key] * scale)
            return family

        yield GaugeMetricFamily("duplex_ready", "1 while calls are admitted", levels.ready)
        yield GaugeMetricFamily("duplex_calls", "Calls and chats that hold a slot", levels.calls)
        yield GaugeMetricFamily("duplex_slots", "The most calls at once", levels.slots)
        yield GaugeMetricFamily("duplex_queue", "Callers who wait for a slot", levels.waiting)
        yield gauge("pool_used_ratio", "Pages in use against a pool's size", "pool", "_pool_share")
        yield gauge("loop_lag_seconds", "The event loop's worst delay in a second", "process", "_loop_lag_ms", 0.001)
        yield gauge("tasks", "Tasks on the event loop", "process", "_tasks")
        yield gauge("memory_bytes", "A process's resident memory, or all that is used of the GPU", "of", "_used_bytes")
        yield CounterMetricFamily("duplex_pages_moved", "To or from host memory", vitals.get("pages_moved", 0))
        batches = HistogramMetricFamily("duplex_batch_size", "Requests in one batch of a stage", labels=["stage"])
        for stage, sizes in self._batches.items():
            under = [(str(float(most)), sum(n for size, n in sizes.items() if size <= most)) for most in _BATCHES]
            batches.add_metric([stage], [*under, ("+Inf", sizes.total())], sum(size * n for size, n in sizes.items()))
        yield batches


class CallMetrics:
    """A `Observer`."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics, self._clock = metrics, asyncio.get_running_loop().time
        self._samples = 0
        self._second_at = -_LIVE_S
        self._arrivals: deque[tuple[int, float]] = deque(maxlen=64)  # of live seconds: the number, and the time
        self._behind = False  # the latest live unit was a miss
        self._reply: int | None = None

    def take(self, request: Request) -> None:
        if isinstance(request, Audio):
            before, self._samples = self._samples // INPUT_RATE, self._samples + len(request.samples)
            if seconds := self._samples // INPUT_RATE - before:
                earlier, self._second_at = self._second_at, self._clock()
                if seconds == 1 and self._behind and self._arrivals:  # it has waited in the socket
                    self._arrivals.append((before + 1, min(self._second_at, self._arrivals[-1][1] + 1)))
                elif seconds == 1 and self._second_at - earlier >= _LIVE_S:
                    self._arrivals.append((before + 1, self._second_at))

    def pass_on(self, event: Event) -> None:
        if isinstance(event, Notice):
            self._metrics.warnings.labels(event.code).inc()
        elif isinstance(event, Answer) and event.unit:
            self._time_unit(event.unit)
        elif isinstance(event, Answer) and event.reply != self._reply:  # each piece of a reply has the same timings
            self._reply = event.reply
            self._time_stages(event.output)

    def _time_unit(self, output: UnitResult) -> None:
        self._time_stages(output)
        while self._arrivals and self._arrivals[0][0] <= output.heard_s:
            second, arrived_at = self._arrivals.popleft()
            if second == output.heard_s:
                lag_s = self._clock() - arrived_at
                self._metrics.unit_lag.labels("listen" if output.listening else "speak").observe(lag_s)
                self._behind = lag_s > _MISS_S
                self._metrics.missed_units.inc(self._behind)

    def _time_stages(self, output: UnitResult | ReplyChunk) -> None:
        for stage, ms in output.timings_ms.items():
            if stage == "after_turn":
                self._metrics.reply_delay.observe(ms / 1000)
            elif stage != "total":
                self._metrics.stage.labels(stage).observe(ms / 1000)
