"""The soak suite: runs calls through simulated hours on a CPU, and checks for leaks and slowdown."""

import asyncio
import itertools
import json
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch
import yaml
from rich.console import Console

from duplex_bench.client import Call, UnitDone
from duplex_bench.client.address import Address, ServerStatus, ask_status
from duplex_bench.client.connection import Connection
from duplex_bench.errors import BenchError, CallFailedError
from duplex_bench.load.call_setup import await_unit, new_voice
from duplex_bench.load.gauges import BLOCKS, CACHED_VOICES, MEMORY, MIB, TASKS, Check, Gauges, back_to_idle, flat_memory
from duplex_bench.load.launch import launched_server
from duplex_bench.render.summary import Facts, listed, server_conditions
from duplex_bench.render.terminal import gauges_table, show_suite
from duplex_bench.results.report import Launch
from duplex_bench.simulation.clips import camera_frame, read_clip
from duplex_bench.simulation.plan import SAMPLE_CALL
from duplex_model.engine import INPUT_RATE
from duplex_model.errors import StartupError
from duplex_model.minicpmo.config import ModelConfig
from duplex_model.minicpmo.files import TOKEN2WAV, read_json
from duplex_model.minicpmo.loading.random_weights import RandomTensors
from duplex_model.synthetic.checkpoint import write_random_token2wav
from duplex_model.synthetic.script import ENDLESS_PROMPT, SPARING_PROMPT

_MOST_BYTES = 256 * 2**20
_ENCODER = {"output_size": 16, "attention_heads": 1, "linear_units": 32, "num_blocks": 1, "num_up_blocks": 1}
_ESTIMATOR = {"hidden_size": 32, "num_heads": 1, "head_dim": 16, "depth": 1}
_HIFT_SHAPES = {"conv_pre.bias": (16,), "f0_predictor.condnet.0.bias": (16,)}
_VOICE_SAMPLES = 2 * INPUT_RATE
_CLIP_SECONDS = 15
_PCM = {"audio": {"input": "pcm16", "output": "pcm16"}, "playback": True}
FORMAT_VERSION = 1
_WINDOWS = "basic_window", "context_window", "off_window", "half_duplex_window"
TRIMS = *_WINDOWS, "audio_encoder", "speech_decoder", "token2wav", "voices"
_ALLOWED_BLOCKS = 10_000
_UNIT_TOKENS = 100  # a unit with a frame is added before the window is applied
_SLOWER = 1.15
_FLAGS = "--device", "cpu", "--max-calls", "8", "--flow-steps", "1", "--no-recogniser", "--idle-seconds", "0"
_ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # at this size more would only spin, which counts as CPU time


@dataclass(frozen=True)
class Workload:
    window_tokens: int
    speech_positions: int
    units: dict[str, int]  # that each call sends in an hour
    visit_units: int  # of each of the two calls that come and go
    allowed_mib: int  # of growth in a process
    timed: bool


FULL = Workload(
    window_tokens=1000,
    speech_positions=4096,
    units={"long": 3600, "context": 120, "off": 120, "half_duplex": 120, "video": 30, "endless": 140},
    visit_units=5,
    allowed_mib=16,
    timed=True,
)
SHORT = Workload(
    window_tokens=256,
    speech_positions=128,
    units={"long": 30, "context": 6, "off": 17, "half_duplex": 15, "video": 3, "endless": 5},
    visit_units=1,
    allowed_mib=32,  # its allocators are not yet warm after one hour
    timed=False,
)


def write_checkpoint(folder: Path, source: Path, speech_positions: int) -> None:
    """Copies the files of `source`, and adds a small random Token2Wav."""
    try:
        codes = ModelConfig.read(source).tts.audio_tokens - 1
    except StartupError as error:
        raise BenchError(f"{error.cause} Run this in a checkout, or give --checkpoint.") from error
    files = [path for path in source.iterdir() if path.is_file()]
    if sum(path.stat().st_size for path in files) > _MOST_BYTES:
        raise BenchError(f"A soak needs a tiny checkpoint, and '{source}' has over {_MOST_BYTES >> 20} MiB.")
    for path in files:
        shutil.copyfile(path, folder / path.name)
    config = read_json(source / "config.json")
    config["random_weights"] = True  # or the server would not follow the script
    config["tts_config"]["max_position_embeddings"] = speech_positions
    (folder / "config.json").write_text(json.dumps(config))
    (speech := folder / TOKEN2WAV).mkdir(parents=True)
    flow = {"vocab_size": codes, "encoder": _ENCODER, "decoder": {"estimator": _ESTIMATOR}}
    (speech / "flow.yaml").write_text(yaml.safe_dump({"flow": flow}))
    write_random_token2wav(speech, RandomTensors(torch.device("cpu")), _HIFT_SHAPES, voice_layers=0)


@dataclass(frozen=True)
class CallHour:
    """One call's part of an hour."""

    units: int
    spoken_units: int
    turns_ended: int
    speech_samples: int
    most_tokens: int
    median_ms: float  # of a unit, in the engine


@dataclass
class _SoakCall:
    connection: Connection
    warnings: Counter[str]
    talks: bool = False  # speech would cut a reply that is heard
    frame: bytes | None = None
    sent: int = 0

    async def run(self, units: int) -> CallHour:
        call, clip = Call(self.connection), read_clip(SAMPLE_CALL, _CLIP_SECONDS).samples
        seconds = np.resize(clip, (_CLIP_SECONDS, INPUT_RATE)) * self.talks
        answers, turns = list[UnitDone](), 0
        for _ in range(units):
            if self.frame:
                await call.send_image(self.frame)
            await call.send_audio(seconds[self.sent % len(seconds)])
            self.sent += 1
            done, ended = await await_unit(call.receive, self.warnings)
            answers.append(done)
            turns += ended
        return CallHour(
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
    mix: Workload
    warnings: Counter[str] = field(default_factory=Counter)
    _calls: dict[str, _SoakCall] = field(default_factory=dict)
    _voices: "itertools.count[int]" = field(default_factory=itertools.count)

    async def open(self, held: AsyncExitStack) -> None:
        """These calls last until `held` is closed."""

        async def add(name: str, connection: Connection, *, talks: bool = True, frame: bytes | None = None) -> None:
            held.push_async_callback(connection.close)
            self._calls[name] = _SoakCall(connection, self.warnings, talks, frame)

        quiet, few_units = {"generate_audio": False}, min(24, self.mix.units["context"] // 2)
        await add("long", await self._connect(quiet, SPARING_PROMPT))
        context = {"sliding_window_mode": "context", "context_max_units": few_units}
        await add("context", await self._connect(quiet | context))
        await add("off", await self._connect(quiet | {"sliding_window_mode": "off"}))
        lowered = {"basic_window_high_tokens": self.mix.window_tokens // 4}
        await add("half_duplex", await self._connect(quiet | lowered, mode="half_duplex"))
        await add("video", await self._connect(quiet, mode="video"), frame=camera_frame())
        await add("endless", await self._connect({"force_listen_count": 0}, ENDLESS_PROMPT), talks=False)

    async def hour(self) -> dict[str, CallHour]:
        call_hours = [call.run(self.mix.units[name]) for name, call in self._calls.items()]
        together = await asyncio.gather(*call_hours, self._visit(goodbye=True), self._visit(goodbye=False))
        return dict(zip([*self._calls, "visitor", "dropped"], together, strict=True))

    async def add_voice(self) -> None:
        await (await self._connect({})).close()

    async def _visit(self, *, goodbye: bool) -> CallHour:
        connection = await self._connect({"force_listen_count": 0})
        try:
            return await _SoakCall(connection, self.warnings).run(self.mix.visit_units)
        finally:
            await connection.close(goodbye=goodbye)

    async def _connect(
        self, config: Mapping[str, object], prompt: str = "Be brief.", mode: str = "audio"
    ) -> Connection:
        payload = {
            "config": {"seed": 0, **config},
            "system_prompt": prompt,
            "ref_audio_base64": new_voice(next(self._voices), _VOICE_SAMPLES),
            "extensions": _PCM | {"resume": prompt == SPARING_PROMPT},  # the long call
        }
        video, half_duplex = mode == "video", mode == "half_duplex"
        # The soak keeps the server busy, so a call may have to wait in the queue.
        return await Connection.open(self.address, video, payload, half_duplex=half_duplex, on_queued=None)


@dataclass(frozen=True)
class Hour:
    calls: dict[str, CallHour]
    trims: dict[str, int]
    wall_ms: float  # these three are for each unit, over all calls
    cpu_ms: float  # of the server's processes
    bench_cpu_ms: float
    vitals: dict[str, float]  # at its end


@dataclass(frozen=True)
class Result:
    soak_format_version: int
    server: ServerStatus
    launch: Launch
    mix: Workload
    seconds: float
    checks: list[Check]
    warnings: dict[str, int]
    hours: list[Hour]
    idle_before: dict[str, float]
    idle_after: dict[str, float]


def trims_between(before: Mapping[str, float], after: Mapping[str, float]) -> dict[str, int]:
    return {name: int(after.get(f"{name}_trims", 0) - before.get(f"{name}_trims", 0)) for name in TRIMS}


def checks(
    mix: Workload, hours: Sequence[Hour], before: Mapping[str, float], after: Mapping[str, float]
) -> Iterator[Check]:
    first, last = hours[0], hours[-1]
    totals = ", ".join(f"{name} {sum(hour.trims[name] for hour in hours)}" for name in TRIMS)
    yield Check("Every window and cache is cut in every hour", totals, all(all(hour.trims.values()) for hour in hours))

    endless = [hour.calls["endless"] for hour in hours]
    spoken, ends = sum(each.spoken_units for each in endless), sum(each.turns_ended for each in endless)
    whole = not ends and all(each.spoken_units == each.units and each.speech_samples for each in endless)
    yield Check("The endless turn goes on", f"{spoken} units spoken, {ends} ends", whole)

    most = max(call_hour.most_tokens for hour in hours for call_hour in hour.calls.values())
    moved = last.vitals["pages_moved"]
    met = most <= mix.window_tokens + _UNIT_TOKENS and not moved
    yield Check("No context outgrows its window, and no pool overflows", f"{most} tokens, {moved:g} pages moved", met)

    yield flat_memory(first.vitals, last.vitals, mix.allowed_mib * MIB, "after the first hour")
    yield _growth("Python's blocks", BLOCKS, _ALLOWED_BLOCKS, first, last)
    yield _growth("tasks", TASKS, 2, first, last)  # a half-duplex reply may be under way
    yield back_to_idle(before, after)
    if mix.timed:
        name = f"A unit's CPU time in the last hour is within {_SLOWER - 1:.0%} of the first's"
        yield Check(name, f"{first.cpu_ms:.1f} ms, then {last.cpu_ms:.1f}", last.cpu_ms <= _SLOWER * first.cpu_ms)


def _growth(what: str, suffix: str, allowed: int, first: Hour, last: Hour) -> Check:
    grown = {name: last.vitals[name] - count for name, count in first.vitals.items() if name.endswith(suffix)}
    figures = ", ".join(f"{name.removesuffix(suffix)} {more:+,.0f}" for name, more in grown.items())
    return Check(f"No process gains over {allowed:,} {what}", figures, max(grown.values()) <= allowed)


def measure(checkpoint: Path, mix: Workload, hours: int, progress: Callable[[str], None]) -> Result:
    with TemporaryDirectory(prefix="duplex-bench-") as folder:
        write_checkpoint(Path(folder), checkpoint, mix.speech_positions)
        flags = ["--model", folder, "--window-tokens", str(mix.window_tokens), *_FLAGS]
        with launched_server(flags, _ONE_THREAD) as (address, launch):
            try:
                return asyncio.run(_soak(address, launch, mix, hours, progress))
            except CallFailedError as error:
                raise BenchError(f"A call failed, so the soak has no result: {error}") from error


async def _soak(address: Address, launch: Launch, mix: Workload, count: int, progress: Callable[[str], None]) -> Result:
    server, gauges, callers, hours = ask_status(address), Gauges(address), Callers(address, mix), list[Hour]()
    if not gauges.sees_processes:
        raise BenchError("This system does not show the server's processes, so their CPU time cannot be read.")
    started_s = time.perf_counter()
    for _ in range(CACHED_VOICES):
        await callers.add_voice()
    before = gauges.when_idle()
    async with AsyncExitStack() as held:
        await callers.open(held)
        while len(hours) < count:
            hours.append(hour := await _hour(callers, gauges, hours[-1].vitals if hours else before))
            used_mib = sum(value for name, value in hour.vitals.items() if name.endswith(MEMORY)) / MIB
            progress(f"Hour {len(hours)} of {count}: {used_mib:.1f} MiB, and {hour.cpu_ms} ms of CPU for a unit.")
    after = gauges.idle_again(before)
    seconds, found = round(time.perf_counter() - started_s, 1), list(checks(mix, hours, before, after))
    return Result(FORMAT_VERSION, server, launch, mix, seconds, found, dict(callers.warnings), hours, before, after)


async def _hour(callers: Callers, gauges: Gauges, earlier: dict[str, float]) -> Hour:
    clocks = time.perf_counter, gauges.cpu_s, time.process_time
    starts_s = [clock() for clock in clocks]
    call_hours = await callers.hour()
    units = sum(call_hour.units for call_hour in call_hours.values())
    wall, cpu, own = (round(1000 * (clock() - at_s) / units, 2) for clock, at_s in zip(clocks, starts_s, strict=True))
    vitals = await asyncio.to_thread(gauges.when_idle, len(callers.mix.units))
    return Hour(call_hours, trims_between(earlier, vitals), wall, cpu, own, vitals)


def show(result: Result, console: Console) -> None:
    columns = {f"{number} h": hour.vitals | _times(hour) for number, hour in enumerate(result.hours, 1)}
    show_suite(_conditions(result), gauges_table(columns, *_times(result.hours[0])), result.checks, console)


def _times(hour: Hour) -> dict[str, float]:
    return {"wall, ms": hour.wall_ms, "CPU, ms": hour.cpu_ms, "bench's CPU, ms": hour.bench_cpu_ms}


def _conditions(result: Result) -> Facts:
    yield from server_conditions(result.server, result.launch)
    yield "Soak", f"{len(result.hours)} hours in {result.seconds:.0f} s"
    units = ", ".join(f"{name} {call_hour.units}" for name, call_hour in result.hours[0].calls.items())
    yield "An hour", f"{units} units"
    yield from listed("Warning", result.warnings)
