"""Every Prometheus metric. They live in the main process alone. No label holds a caller's text or a key's name."""

from collections import Counter as Tally
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from duplex_model.engine import EngineInfo
from duplex_server.errors import Cause
from duplex_server.telemetry.latency import Timing

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 1.5, 2.5, 5, 15)
_WAITS = (1, 2.5, 5, 10, 20, 30, 60, 120)
_BATCHES = (1, 2, 4, 8, 16, 32, 64, 128)
_MISS_S = 1.0
_LATE_REPLY_S = 3.0

CounterName = Literal[
    "calls_ended",
    "http_requests",
    "connections_dropped",
    "warnings",
    "missed_units",
    "late_replies",
    "engine_restarts",
    "front_end_restarts",
    "recording_failures",
]

# Each counter's meaning, and then its labels.
_COUNTERS: Mapping[CounterName, tuple[str, ...]] = {
    "calls_ended": ("Calls that have ended or were refused", "cause"),
    "http_requests": ("Answered requests to the HTTP API and to /metrics", "status"),
    "connections_dropped": ("Connections that were closed to stay within a limit", "limit"),
    "warnings": ("Warnings sent to callers", "code"),
    "missed_units": (f"Units with a lag of over {_MISS_S:g} s",),
    "late_replies": (f"Turn-based replies with a delay of over {_LATE_REPLY_S:g} s",),
    "engine_restarts": ("Times that the engine died or hung",),
    "front_end_restarts": ("Times that a front end died or hung",),
    "recording_failures": ("Recordings that stopped before their call did",),
}


@dataclass(frozen=True)
class Status:
    """The server at this moment."""

    engine: EngineInfo | None = None  # while calls are admitted
    why_closed: str = ""
    calls: int = 0
    slots: int = 0
    limit: int = 0
    waiting: int = 0
    overloaded: bool = False
    load_ratios: Mapping[str, float] = field(default_factory=dict)
    vitals: Mapping[str, float] = field(default_factory=dict)
    recognisers: int = 0  # that are running
    turn_models: int = 0  # likewise


@dataclass
class Families(Collector):
    """Metrics that have been collected already."""

    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


class Metrics:
    def __init__(self) -> None:
        self._batches: defaultdict[str, Tally[int]] = defaultdict(Tally)
        registry = self._registry = CollectorRegistry()

        def histogram(name: str, meaning: str, *labels: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
            return Histogram(f"duplex_{name}_seconds", meaning, labels, registry=registry, buckets=buckets)

        self._counters = {
            name: Counter(f"duplex_{name}", meaning, labels, registry=registry)
            for name, (meaning, *labels) in _COUNTERS.items()
        }
        self.queue_wait = histogram("queue_wait", "From joining the queue to getting a slot", buckets=_WAITS)
        self._unit_lag = histogram(
            "unit_lag", "From when a live unit's last sample was due by the caller's audio clock to its answer", "kind"
        )
        self._reply_delay = histogram(
            "reply_delay", "From the end of a turn by the caller's audio clock to its reply, in turn-based calls"
        )
        self._stage = histogram("stage", "A stage's part of an answer, with the wait for its batch", "stage")
        for cause in Cause:
            self._counters["calls_ended"].labels(cause.name.lower())
        ProcessCollector(registry=registry)

    def count(self, name: CounterName, *labels: str) -> None:
        (self._counters[name].labels(*labels) if labels else self._counters[name]).inc()

    def on_timing(self, timing: Timing) -> None:
        for stage, ms in timing.stages_ms.items():
            if stage != "total":
                self._stage.labels(stage).observe(ms / 1000)
        if timing.lag_s is not None and timing.kind == "reply":
            self._reply_delay.observe(timing.lag_s)
            self._counters["late_replies"].inc(timing.lag_s > _LATE_REPLY_S)
        elif timing.lag_s is not None:
            self._unit_lag.labels(timing.kind).observe(timing.lag_s)
            self._counters["missed_units"].inc(timing.lag_s > _MISS_S)

    def on_batches(self, batches: Mapping[str, Mapping[int, int]]) -> None:
        for stage, sizes in batches.items():
            self._batches[stage].update(sizes)

    def families(self, status: Status) -> list[Metric]:
        return [*self._registry.collect(), *_gauges(status), self._batch_sizes()]

    def text(self, status: Status) -> bytes:
        lines = generate_latest(Families(self.families(status))).splitlines(keepends=True)
        return b"".join(line for line in lines if b"_created" not in line)  # they would double the series

    def _batch_sizes(self) -> Metric:
        batches = HistogramMetricFamily("duplex_batch_size", "Requests in one batch of a stage", labels=["stage"])
        for stage, sizes in self._batches.items():
            under = [(str(float(most)), sum(n for size, n in sizes.items() if size <= most)) for most in _BATCHES]
            batches.add_metric([stage], [*under, ("+Inf", sizes.total())], sum(size * n for size, n in sizes.items()))
        return batches


def _gauges(status: Status) -> Iterator[Metric]:
    def labelled(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
        family = GaugeMetricFamily(f"duplex_{name}", meaning, labels=[label])
        for key, value in values.items():
            family.add_metric([key], value)
        return family

    def vitals(suffix: str, scale: float = 1) -> dict[str, float]:
        return {key.removesuffix(suffix): value * scale for key, value in status.vitals.items() if key.endswith(suffix)}

    yield GaugeMetricFamily("duplex_ready", "1 while calls are admitted", status.engine is not None)
    yield GaugeMetricFamily("duplex_calls", "Calls and chats that hold a slot", status.calls)
    yield GaugeMetricFamily("duplex_slots", "The most calls at once", status.slots)
    yield GaugeMetricFamily("duplex_call_limit", "The most calls at once under the present load", status.limit)
    yield GaugeMetricFamily("duplex_queue", "Callers who wait for a slot", status.waiting)
    yield GaugeMetricFamily("duplex_overloaded", "1 while the load allows no more calls", status.overloaded)
    yield GaugeMetricFamily("duplex_recognisers", "Recogniser processes that are running", status.recognisers)
    yield labelled("load_ratio", "A signal of load against its ceiling", "of", status.load_ratios)
    yield labelled("pool_used_ratio", "Pages in use against a pool's size", "pool", vitals("_pool_share"))
    lags_s = vitals("_loop_lag_ms", 0.001)
    yield labelled("loop_lag_seconds", "An event loop's worst delay in the last second", "process", lags_s)
    yield labelled("cpu_cores", "A process's CPU use in the last second", "process", vitals("_cpu_cores"))
    yield labelled("tasks", "Tasks on an event loop", "process", vitals("_tasks"))
    memory = vitals("_used_bytes")
    yield labelled("memory_bytes", "A process's resident memory, or all that is used of the GPU", "of", memory)
    moved = status.vitals.get("pages_moved", 0)
    yield CounterMetricFamily("duplex_pages_moved", "Pages that overflowed a pool, which makes calls late", moved)
    parked = status.vitals.get("parking_bytes_moved", 0)
    yield CounterMetricFamily("duplex_parking_bytes", "Bytes of parked contexts moved to or from host memory", parked)
    failures = status.vitals.get("speech_failures", 0)
    yield CounterMetricFamily(
        "duplex_speech_failures", "Pieces of speech that were not finite, and are silent", failures
    )
