"""The `duplex-bench` command. Each command imports what it needs, so that `--help` answers at once."""

import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import orjson
import typer

from duplex_bench.cli.recordings import export, replay
from duplex_bench.errors import BenchError
from duplex_bench.simulation.plan import SAMPLE_CALL, Plan
from duplex_bench.suites.turns.kinds import MOST_CLIPS, Kind

if TYPE_CHECKING:
    from rich.console import Console

FELL_SHORT = 1
NO_RUN = 2

_COMMANDS = ("run", "table", "turns", "churn", "soak", "compare", "report", "replay", "export")
_EPILOG = (
    "Flags after -- go to the server that it starts: duplex-bench --calls 8 -- --no-speech\n\n"
    "Other commands: table measures the performance table, turns tests interruptions, churn and soak look for leaks, "
    "compare finds regressions, "
    "report draws a result, and replay and export take a recording of a call."
)

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_Result = TypeVar("_Result")
_Url = Annotated[str | None, typer.Option(help="A running server. Default: start one on loopback.")]
_Key = Annotated[
    str | None,
    typer.Option(envvar="DUPLEX_API_KEY", show_envvar=True, help="If the server needs one. Prefer the variable."),
]
_Json = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the result as JSON.")]
_Config = Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="A setting of every call. Repeatable.")]
_Speech = Annotated[
    str | None, typer.Option(metavar="FOLDER", help="Recordings for the callers' questions. Default: shipped ones.")
]


class _Start(StrEnum):
    FRESH = "fresh"
    MIDCALL = "midcall"
    FULL = "full"


@app.command(epilog=_EPILOG)
def run(
    context: typer.Context,
    files: Annotated[
        list[Path] | None,
        typer.Argument(help="Audio or video, looped and dealt to the calls in turn. Default: a shipped clip."),
    ] = None,
    url: _Url = None,
    key: _Key = None,
    calls: Annotated[
        int | None,
        typer.Option(min=1, max=10_000, help="Calls at the same time. Default: 1, or for a sweep the server's most."),
    ] = None,
    seconds: Annotated[int, typer.Option(min=1, help="Measured seconds of each call.")] = 60,
    warmup: Annotated[int, typer.Option(min=0, help="Seconds of each call before those.")] = 5,
    start: Annotated[
        _Start, typer.Option(help="midcall spreads the calls over the audio encoder's cycle; full also fills contexts.")
    ] = _Start.FRESH,
    sweep: Annotated[bool, typer.Option("--sweep", help="Find the most calls that meet --lag-limit-ms.")] = False,
    lag_limit_ms: Annotated[int, typer.Option(min=1, help="For 99% of a sweep's units.")] = 500,
    json: _Json = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a page of charts. A sweep's default: sweep.html.")
    ] = None,
    prompt: Annotated[str | None, typer.Option(help="The system prompt of every call.")] = None,
    own_voices: Annotated[bool, typer.Option("--own-voices", help="Every call brings a voice of its own.")] = False,
    camera: Annotated[bool, typer.Option("--camera", help="Send a 640x480 frame every second.")] = False,
    visitors: Annotated[int, typer.Option(min=0, max=1000, help="Further calls that keep joining and leaving.")] = 0,
    conversation: Annotated[
        bool, typer.Option("--conversation", help="Ask, backchannel and interrupt over room noise, with barge-in on.")
    ] = False,
    browser: Annotated[
        bool, typer.Option("--browser", "--extensions", help="That, as the page does it: Opus, echo, transcripts.")
    ] = False,
    speech: _Speech = None,
    overload: Annotated[
        bool, typer.Option("--overload", help="Offer more calls than the server carries, and judge its admission.")
    ] = False,
    half_duplex: Annotated[
        bool, typer.Option("--half-duplex", help="Take turns, and time each answer's first audio.")
    ] = False,
    longest_pause_ms: Annotated[
        int | None, typer.Option(min=800, help="Shorten the files' pauses to this, for more turns in a run.")
    ] = None,
    chat_tokens: Annotated[
        int, typer.Option(min=0, max=10**6, help="Beside the calls, send chats with this long a prompt, one by one.")
    ] = 0,
    config: _Config = None,
    variant: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Repeat the load with this setting, and compare. Repeatable."),
    ] = None,
    chunk_ms: Annotated[int, typer.Option(min=1, max=1000, help="Sound in each message.")] = 40,
    player_buffer_ms: Annotated[
        int | None,
        typer.Option(min=0, max=10_000, help="How long the player holds a reply. Default: what the server advises."),
    ] = None,
    jitter: Annotated[
        int, typer.Option(min=0, max=10_000, metavar="MS", help="Deliver each event to the player up to this late.")
    ] = 0,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Picks when each call starts.")] = 0,
    processes: Annotated[
        int | None,
        typer.Option(min=1, help="Of the load generator. Default: one for 32 calls, or 16 with --browser."),
    ] = None,
    model: Annotated[str | None, typer.Option(help="Passed to the server that it starts.")] = None,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Passed to the server that it starts.")
    ] = False,
) -> None:
    """Hold real-time calls with a duplex-server and report how late its answers come. This is the default command."""
    from rich.console import Console

    from duplex_bench.client.address import ask_status
    from duplex_bench.load.launch import server_at
    from duplex_bench.load.runner import MAIN_RUN, Runner, read_sources
    from duplex_bench.load.sweep import run_sweep
    from duplex_bench.render.page import render_page
    from duplex_bench.render.terminal import show
    from duplex_bench.results import storage
    from duplex_bench.results.report import build_report

    flags = [*context.obj, *(() if model is None else ("--model", model)), *["--random-weights"] * random_weights]
    serving = server_at(url, flags, key)
    if sweep and variant:
        raise BenchError("--sweep and --variant do not combine. Run two sweeps, and give them to `compare`.")
    conversation = conversation or browser or speech is not None
    if conversation and (files or longest_pause_ms or (camera and not browser)):
        raise BenchError(
            "--browser and --conversation have their own audio. Leave out files and --longest-pause-ms, "
            "and --camera unless the callers are browsers."
        )
    if browser and chunk_ms != 40:
        raise BenchError("--browser sends packets of 40 ms. Leave out --chunk-ms.")
    if half_duplex and (sweep or conversation or start is not _Start.FRESH):
        raise BenchError("--half-duplex does not combine with --sweep, --browser, --conversation or --start.")
    if overload and (sweep or half_duplex or visitors or chat_tokens or start is not _Start.FRESH or seconds < 5):
        raise BenchError(
            "--overload needs at least 5 --seconds, "
            "and does not combine with --sweep, --half-duplex, --visitors, --chat-tokens or --start."
        )
    plan = Plan(
        calls=calls or 1,
        seconds=seconds,
        warmup_s=warmup,
        chunk_ms=chunk_ms,
        seed=seed,
        processes=processes or 0,
        files=() if conversation else tuple(map(str, files or [SAMPLE_CALL])),
        config=dict(_setting("--config", text) for text in config or []),
        start=start.value,
        prompt=prompt,
        own_voices=own_voices,
        camera=camera,
        visitors=visitors,
        extensions=browser,
        conversation=conversation,
        speech=speech,
        overload=overload,
        jitter_ms=jitter,
        half_duplex=half_duplex,
        longest_pause_ms=longest_pause_ms,
        chat_tokens=chat_tokens,
    )
    settings: dict[str, dict[str, object]] = {MAIN_RUN: {}}
    settings |= {text: dict([_setting("--variant", text)]) for text in variant or []}
    html = html or (Path("sweep.html") if sweep else None)
    for path in filter(None, (json, html)):
        storage.check_writable(path)
    sources = read_sources(plan)
    with serving as (address, launch):
        server, found = ask_status(address), None
        measure = Runner(address, server, _progress)
        plan = replace(
            plan, player_buffer_ms=server.playback_buffer_ms if player_buffer_ms is None else player_buffer_ms
        )
        if sweep and server.is_cpu_engine:
            raise BenchError(
                "A sweep judges the lag of units, and the CPU engine's replies are not in them. "
                "Use --calls N, and read the response time and the answers."
            )
        if sweep:
            plan = replace(plan, calls=calls or max(1, server.free_slots - visitors - bool(chat_tokens)))
            runs, found = run_sweep(lambda label, plan: measure(label, plan, sources), plan, lag_limit_ms)
        else:
            runs = [
                measure(label, replace(plan, config=plan.config | more), sources) for label, more in settings.items()
            ]
        report = build_report(server, launch, runs, found)
    show(report, Console(highlight=False))
    if json:
        storage.write_result(json, report)
    if html:
        storage.write(html, render_page(report).encode())
        _progress(f"The charts are in {html}.")
    if not found.most_calls if found else any(each.fell_short for each in runs):
        raise typer.Exit(FELL_SHORT)


@app.command(epilog="Flags after -- go to every server that it starts.")
def table(
    context: typer.Context,
    rows: Annotated[list[str] | None, typer.Argument(help="Names of rows, such as one 128. Default: all.")] = None,
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="For each row's JSON, and table.md.")] = Path("results"),
    seconds: Annotated[int, typer.Option(min=1, help="Measured seconds of each row.")] = 60,
    sizes: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="A checkpoint whose sizes to take. Default: the released ones."),
    ] = None,
    speech: _Speech = None,
) -> None:
    """Measure the performance table on this machine's GPU, with full-size random weights."""
    from duplex_bench.load.runner import read_sources
    from duplex_bench.suites.table.command import Table
    from duplex_bench.suites.table.rows import ROWS, SHORT_NAMES

    rows = [SHORT_NAMES.get(name, name) for name in rows or ROWS]
    if unknown := [name for name in rows if name not in ROWS]:
        raise BenchError(f"There is no row '{unknown[0]}'. The rows are: {', '.join(ROWS)}.")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BenchError(f"Cannot make the folder '{out}': {error.strerror}.") from error
    base = Plan(calls=1, seconds=seconds, warmup_s=3, chunk_ms=40, processes=0, start="full")
    base = replace(base, extensions=True, conversation=True, speech=speech)
    read_sources(base)  # a bad folder is named before any server starts
    measured = Table(base, context.obj, sizes, out, _progress)
    measured.measure(rows)
    print(measured.markdown(), end="")
    if not all(met for met, _ in measured.verdicts.values()):
        raise typer.Exit(FELL_SHORT)


@app.command(epilog="Flags after -- go to the server that it starts: duplex-bench turns -- --engine cascade")
def turns(
    context: typer.Context,
    kinds: Annotated[list[Kind] | None, typer.Argument(help="Of trial. Default: all.")] = None,
    url: _Url = None,
    key: _Key = None,
    clips: Annotated[int, typer.Option(min=1, max=MOST_CLIPS, help="Of each kind.")] = MOST_CLIPS,
    config: _Config = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Picks the clips' order and moments.")] = 0,
    json: _Json = None,
) -> None:
    """Test that a server stops for interruptions, and not for backchannels, coughs, noises or its own echo."""

    from duplex_bench.load.launch import server_at
    from duplex_bench.results import storage
    from duplex_bench.suites.turns.clips import Library
    from duplex_bench.suites.turns.command import measure
    from duplex_bench.suites.turns.schedule import schedule
    from duplex_bench.suites.turns.terminal import show

    serving, settings = server_at(url, context.obj, key), dict(_setting("--config", text) for text in config or [])
    if json:
        storage.check_writable(json)
    sittings = schedule(kinds or list(Kind), clips, seed, Library(_progress).clip)
    with serving as (address, launch):
        result = measure(address, launch, sittings, settings, seed, _progress)
    _conclude(result, show, json, met=all(target.met for target in result.targets))


@app.command(epilog="Flags after -- go to the server that it starts: duplex-bench churn -- --random-weights")
def churn(
    context: typer.Context,
    url: _Url = None,
    key: _Key = None,
    calls: Annotated[int, typer.Option(min=1, max=10_000, help="Calls at the same time.")] = 64,
    seconds: Annotated[int, typer.Option(min=1, help="Of the run. Under 480, the calls shorten with it.")] = 480,
    plain: Annotated[bool, typer.Option("--plain", help="Send the shipped clip, without extensions.")] = False,
    config: _Config = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Picks each call's length and kind.")] = 0,
    json: _Json = None,
) -> None:
    """Keep ending calls and replacing them, and check that memory stays flat and units on time."""

    from duplex_bench.load.launch import server_at
    from duplex_bench.results import storage
    from duplex_bench.suites.churn.command import measure
    from duplex_bench.suites.churn.terminal import show

    serving, settings = server_at(url, context.obj, key), dict(_setting("--config", text) for text in config or [])
    if json:
        storage.check_writable(json)
    plan = Plan(calls, seconds, 0, 40, seed, processes=0, config=settings)
    plan = replace(plan, files=(str(SAMPLE_CALL),) * plain, extensions=not plain, conversation=not plain)
    with serving as (address, launch):
        result = measure(address, launch, plan, _progress)
    _conclude(result, show, json, met=all(check.met for check in result.checks))


@app.command()
def soak(
    checkpoint: Annotated[
        Path, typer.Option(metavar="FOLDER", help="A tiny checkpoint. It gets a small random Token2Wav.")
    ] = Path("tests/data/tiny"),
    hours: Annotated[int, typer.Option(min=2, max=1000, help="Simulated hours.")] = 10,
    short: Annotated[bool, typer.Option("--short", help="Shrink the hours and the caches, and judge no time.")] = False,
    json: _Json = None,
) -> None:
    """Take calls through hours on a CPU, faster than real time, and check that memory and time per unit stay flat."""

    from duplex_bench.results import storage
    from duplex_bench.suites.soak.command import measure
    from duplex_bench.suites.soak.mix import FULL, SHORT
    from duplex_bench.suites.soak.terminal import show

    if json:
        storage.check_writable(json)
    result = measure(checkpoint, SHORT if short else FULL, hours, _progress)
    _conclude(result, show, json, met=all(check.met for check in result.checks))


@app.command()
def compare(before: Path, after: Path) -> None:
    """Set two JSON results side by side. Exits with 1 if the second is worse."""
    from rich.console import Console

    from duplex_bench.render.terminal import show_changes
    from duplex_bench.results.compare import changes, differences
    from duplex_bench.results.storage import read_result

    reports = read_result(before), read_result(after)
    found = changes(*reports)
    show_changes(found, differences(*reports), Console(highlight=False))
    if any(change.verdict == "worse" for change in found):
        raise typer.Exit(FELL_SHORT)


@app.command()
def report(
    result: Annotated[Path, typer.Argument(help="What --json wrote.")],
    out: Annotated[Path, typer.Argument(help="An .html file for the whole page, or an .svg for the curve alone.")],
) -> None:
    """Draw a JSON result."""
    from duplex_bench.render.page import render_curve, render_page
    from duplex_bench.results.storage import read_result, write

    render = {".html": render_page, ".svg": render_curve}.get(out.suffix.lower())
    if render is None:
        raise BenchError(f"'{out}' must end in .html or .svg.")
    write(out, render(read_result(result)).encode())


app.command()(replay)
app.command()(export)


def _conclude(result: _Result, show: "Callable[[_Result, Console], None]", json: Path | None, *, met: bool) -> None:
    from rich.console import Console

    from duplex_bench.results.storage import write_result

    show(result, Console(highlight=False))
    if json:
        write_result(json, result)
    if not met:
        raise typer.Exit(FELL_SHORT)


def _progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _setting(option: str, text: str) -> tuple[str, object]:
    """The value is JSON where it reads as JSON, and a string otherwise."""
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise BenchError(f"{option} takes KEY=VALUE, not '{text}'.")
    try:
        return name, orjson.loads(value)
    except orjson.JSONDecodeError:
        return name, value


def main() -> None:
    # By default these signals end Python without unwinding, which would leave the server running.
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) is signal.SIG_DFL:
            signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))
    arguments = sys.argv[1:]
    if not arguments or arguments[0] not in _COMMANDS:
        arguments.insert(0, "run")
    split = arguments.index("--") if "--" in arguments else len(arguments)
    try:
        app(arguments[:split], prog_name="duplex-bench", obj=arguments[split + 1 :])
    except BenchError as error:
        _progress(f"duplex-bench: {error}")
        sys.exit(NO_RUN)
