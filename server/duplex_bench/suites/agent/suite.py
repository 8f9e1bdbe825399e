"""Runs the parts of the agent suite, and shows their figures. The JSON is a `Result`, field for field."""

import asyncio
import itertools
import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum

import httpx
from rich.console import Console
from rich.table import Table
from rich.text import Text
from websockets.exceptions import WebSocketException

from duplex_bench.client.address import Address, ServerStatus, ask_status
from duplex_bench.errors import BenchError
from duplex_bench.load.gauges import Check
from duplex_bench.render.summary import server_conditions
from duplex_bench.render.terminal import numbers_table, show_suite
from duplex_bench.results.report import Launch
from duplex_bench.suites.agent import tool_calls
from duplex_bench.suites.agent.live import STORY, LiveTrial, interrupt
from duplex_bench.suites.agent.lossy_link import Link, LinkTrial
from duplex_bench.suites.turns.clips import VOICES, ClipLibrary
from duplex_bench.suites.turns.phrases import Kind

FORMAT_VERSION = 1
SILENT_MS = 700
ROUND_TRIP_S = 0.1
_LOSSES = 0, 0.05
_CLIPS = 10  # of each kind


class Part(StrEnum):
    TOOLS = "tools"
    LIVE = "live"
    LINK = "link"


@dataclass
class Result:
    agent_format_version: int
    server: ServerStatus
    launch: Launch | None
    tools: list[tool_calls.ToolTrial] = field(default_factory=list)
    live: list[LiveTrial] = field(default_factory=list)
    link: list[LinkTrial] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)


def measure(
    address: Address, launch: Launch | None, part: Part, link: Link | None, progress: Callable[[str], None]
) -> Result:
    result, clips = Result(FORMAT_VERSION, server := ask_status(address), launch), ClipLibrary(progress)
    if not server.answers_aloud:
        raise BenchError("This suite needs a server that answers aloud, so random weights do not work.")
    if part == Part.TOOLS and not server.engine.get("tools"):
        raise BenchError("This server has no tools. See its --llm-model and --llm-url.")
    try:
        if part == Part.TOOLS:
            result.tools = asyncio.run(tool_calls.measure(address, clips, progress))
        elif link:
            result.link = asyncio.run(_over_link(address, link, clips, progress))
        else:
            request = clips.speech(STORY, VOICES[0])
            for clip in [clips.clip(kind, at) for kind in (Kind.INTERRUPTION, Kind.COMMAND) for at in range(_CLIPS)]:
                result.live.append(trial := asyncio.run(interrupt(address, request, clip)))
                progress(f"{trial.words} {trial.silent_ms} ms")
    except (OSError, WebSocketException, httpx.HTTPError) as error:
        raise BenchError(f"A call failed: {str(error) or 'it got no answer'}.") from error
    result.checks = list(checks(result))
    return result


async def _over_link(
    address: Address, link: Link, clips: ClipLibrary, progress: Callable[[str], None]
) -> list[LinkTrial]:
    from duplex_bench.suites.agent.transports import QUESTIONS, converse  # it imports aiortc

    speech, trials = [clips.speech(text, VOICES[at % len(VOICES)]) for at, text in enumerate(QUESTIONS)], []
    for link.loss, transport in itertools.product(_LOSSES, ("websocket", "webrtc")):
        async for trial in converse(address, transport, link.loss, speech):
            trials.append(trial)
            progress(f"{transport}, {link.loss:.0%} lost: {trial.latency_ms} ms, {trial.gaps} gaps. {trial.answer}")
    return trials


def _link_table(trials: list[LinkTrial]) -> Table:
    table = numbers_table("Call", "Answered", "Right", "Of", "With a gap", "Median, ms", "Worst, ms")
    for (transport, loss), group in itertools.groupby(trials, lambda trial: (trial.transport, trial.loss)):
        asked = list(group)
        times = [math.inf if trial.latency_ms is None else trial.latency_ms for trial in asked]
        counts = sum(map(math.isfinite, times)), sum(trial.right for trial in asked), len(asked)
        figures = *counts, sum(trial.gaps > 0 for trial in asked), statistics.median(times), max(times)
        table.add_row(f"{transport}, {loss:.0%} lost", *(f"{figure:.0f}" for figure in figures))
    return table


def checks(result: Result) -> Iterator[Check]:
    if times := [math.inf if trial.silent_ms is None else trial.silent_ms for trial in result.live]:
        median, within = statistics.median(times), sum(each <= SILENT_MS for each in times)
        measured = f"{median:.0f} ms; {within} of {len(times)} within that, and the worst {max(times):.0f} ms"
        yield Check(f"Median onset to silence ≤ {SILENT_MS} ms", measured, median <= SILENT_MS)


def show(result: Result, console: Console) -> None:
    table = numbers_table("Requests that need", "Right", "Of", "Median, s")
    for name, wants in (("a call", True), ("no call", False)):
        if trials := [trial for trial in result.tools if bool(trial.wanted) == wants]:
            seconds = statistics.median(trial.seconds for trial in trials)
            table.add_row(name, str(sum(trial.right for trial in trials)), str(len(trials)), f"{seconds:.1f}")
    conditions = server_conditions(result.server, result.launch)
    show_suite(
        conditions,
        table if result.tools else _link_table(result.link) if result.link else Text(),
        result.checks,
        console,
    )
