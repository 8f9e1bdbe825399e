"""The `duplex-bench` commands and their options."""

import asyncio
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Any

import orjson
from rich.console import Console
from typer import Argument, Context, Exit, Option, Typer

from duplex_bench.client.address import ask_status
from duplex_bench.errors import BenchError
from duplex_bench.load.launch import server_at
from duplex_bench.load.runner import MAIN_RUN, Runner, read_sources, run_sweep
from duplex_bench.render import page, terminal
from duplex_bench.replay import call as replaying
from duplex_bench.results.report import build_report
from duplex_bench.results.storage import changes, check_writable, differences, read_result, write, write_result
from duplex_bench.simulation.plan import SAMPLE_CALL, Plan, Start
from duplex_bench.suites import churn as churn_suite
from duplex_bench.suites.agent import suite as agent_suite
from duplex_bench.suites.agent.lossy_link import lossy_link
from duplex_bench.suites.table import ROWS, SHORT_NAMES, Table
from duplex_bench.suites.turns import ends, real_barge_in
from duplex_bench.suites.turns import result as turns_result
from duplex_bench.suites.turns import suite as turns_suite
from duplex_bench.suites.turns.clips import ClipLibrary, with_recordings
from duplex_bench.suites.turns.phrases import MOST_CLIPS, Kind
from duplex_bench.suites.turns.recordings import Part, find
from duplex_bench.suites.turns.result import Measure
from duplex_model.errors import BadInputError, StartupError
from duplex_model.options import DEFAULT_TURN_MODEL
from duplex_server.recording import export as exporting
from duplex_server.recording.reader import Recording

FELL_SHORT = 1
NO_RUN = 2

_EPILOG = (
    "Flags after -- go to the server that it starts: duplex-bench --calls 8 -- --no-speech\n\n"
    "Other commands: table measures the performance table, turns tests turn-taking, churn and soak look for leaks, "
    "agent tests tools, Live and WebRTC, isolation sets costly input beside a call, "
    "compare finds regressions, report draws a result, "
    "and replay and export take a recording of a call."
)

app = Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_Url = Annotated[str | None, Option(help="A running server. Default: start one on loopback.")]
_Key = Annotated[str | None, Option(envvar="DUPLEX_API_KEY", help="If the server needs one. Prefer the variable.")]
_Json = Annotated[Path | None, Option(metavar="FILE", callback=check_writable, help="Also write the result.")]
_Recording = Annotated[Path, Argument(help="A folder that duplex-server --record made for a call.")]
_Config = Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="A setting of every call. Repeatable.")]
_Speech = Annotated[
    str | None, Option(metavar="FOLDER", help="Recordings for the callers' questions. Default: shipped ones.")
]


@app.command(epilog=_EPILOG)
def run(
    context: Context,
    files: Annotated[list[Path] | None, Argument(help="Audio or video, looped. Default: a shipped clip.")] = None,
    url: _Url = None,
    key: _Key = None,
    calls: Annotated[int | None, Option(min=1, max=10_000, help="At once. Default: 1, or all in a sweep.")] = None,
    seconds: Annotated[int, Option(min=1, help="Measured seconds of each call.")] = 60,
    warmup_s: Annotated[int, Option("--warmup", min=0, help="Seconds of each call before those.")] = 5,
    start: Annotated[Start, Option(help="midcall spreads the audio encoders' cycles; full fills contexts.")] = "fresh",
    sweep: Annotated[bool, Option("--sweep", help="Find the most calls that meet --lag-limit-ms.")] = False,
    lag_limit_ms: Annotated[int, Option(min=1, help="For 99% of a sweep's units.")] = 500,
    json: _Json = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write charts. For a sweep: sweep.html.")] = None,
    prompt: Annotated[str | None, Option(help="The system prompt of every call.")] = None,
    own_voices: Annotated[bool, Option("--own-voices", help="Every call brings a voice of its own.")] = False,
    camera: Annotated[bool, Option("--camera", help="Send a 640x480 frame every second.")] = False,
    visitors: Annotated[int, Option(min=0, max=1000, help="Further calls that keep joining and leaving.")] = 0,
    conversation: Annotated[bool, Option("--conversation", help="Ask and interrupt over room noise.")] = False,
    extensions: Annotated[bool, Option("--browser", "--extensions", help="Converse as the web page does.")] = False,
    webrtc: Annotated[bool, Option("--webrtc", help="Converse as the web page does, over WebRTC.")] = False,
    speech: _Speech = None,
    overload: Annotated[bool, Option("--overload", help="Offer too many calls, and judge the admission.")] = False,
    half_duplex: Annotated[bool, Option("--half-duplex", help="Take turns, and time each first audio.")] = False,
    longest_pause_ms: Annotated[int | None, Option(min=800, help="Shorten the files' pauses to this.")] = None,
    chat_tokens: Annotated[int, Option(min=0, max=10**6, help="Also send chats with this long a prompt.")] = 0,
    config: _Config = None,
    variant: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Run again with this. Repeatable.")] = None,
    chunk_ms: Annotated[int, Option(min=1, max=1000, help="Audio in each message.")] = 40,
    player_buffer_ms: Annotated[int | None, Option(min=0, max=10_000, help="Default: the server's lead.")] = None,
    jitter_ms: Annotated[int, Option("--jitter", min=0, max=10_000, help="Most ms that an event is delayed.")] = 0,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Picks when each call starts.")] = 0,
    processes: Annotated[int | None, Option(min=1, help="Default: one for 32 calls, or for 8 by WebRTC.")] = None,
    model: Annotated[str | None, Option(help="Passed to the server that it starts.")] = None,
    random_weights: Annotated[bool, Option("--random-weights", help="Passed to the server that it starts.")] = False,
) -> None:
    """Run real-time calls with a duplex-server and report how late its answers come. This is the default command."""
    flags = [*context.obj, *(() if model is None else ("--model", model)), *["--random-weights"] * random_weights]
    serving = server_at(url, flags, key)
    extensions |= webrtc
    conversation, ahead = conversation or extensions or speech is not None, start != "fresh"
    conflicts = {
        "--sweep and --variant do not combine. Run two sweeps, and give them to `compare`.": sweep and variant,
        "--webrtc takes no --camera, --chunk-ms, --jitter or --player-buffer-ms.": webrtc
        and (camera or chunk_ms != 40 or jitter_ms or player_buffer_ms is not None),
        "--browser and --conversation have their own audio, so no files.": conversation and (files or longest_pause_ms),
        "--camera needs files or --browser.": camera and conversation and not extensions,
        "--browser sends packets of 40 ms. Leave out --chunk-ms.": extensions and chunk_ms != 40,
        "--half-duplex does not combine with --browser or --conversation.": half_duplex and conversation,
        "--half-duplex does not combine with --sweep or --start.": half_duplex and (sweep or ahead),
        "--overload needs 5 --seconds, and no --sweep or --start.": overload and (seconds < 5 or sweep or ahead),
        "--overload takes no --half-duplex, visitors or chats.": overload and (half_duplex or visitors or chat_tokens),
    }
    if problem := next(filter(conflicts.get, conflicts), None):
        raise BenchError(problem)
    # An option with the name of a plan's field sets that field.
    given = {each.name: context.params[each.name] for each in fields(Plan) if each.name in context.params}
    given |= {"calls": calls or 1, "processes": processes or 0, "config": _settings("--config", config)}
    given |= {"conversation": conversation, "files": () if conversation else tuple(map(str, files or [SAMPLE_CALL]))}
    plan = replace(Plan(**given), extensions=extensions)
    variants = {MAIN_RUN: _settings("--variant", [])} | {text: _settings("--variant", [text]) for text in variant or []}
    html = check_writable(html or (Path("sweep.html") if sweep else None))
    sources = read_sources(plan)
    with serving as (address, launch):
        server, found = ask_status(address), None
        measure = Runner(address, server, _progress)
        if player_buffer_ms is None:
            plan = replace(plan, player_buffer_ms=server.playback_buffer_ms, follows_lead=True)
        if sweep and server.is_cpu_engine:
            raise BenchError(
                "A sweep judges the lag of units, and the CPU engine's replies are not in them. "
                "Use --calls N, and read the response time and the answers."
            )
        if sweep:
            plan = replace(plan, calls=calls or max(1, server.free_slots - visitors - bool(chat_tokens)))
            runs, found = run_sweep(lambda label, plan: measure(label, plan, sources), plan, lag_limit_ms)
        else:
            runs = [measure(name, replace(plan, config=plan.config | more), sources) for name, more in variants.items()]
        report = build_report(server, launch, runs, found)
    met = found.most_calls > 0 if found else not any(each.fell_short for each in runs)
    _conclude(report, terminal.show, json, met=met, html=html)


@app.command(epilog="Flags after -- go to every server that it starts.")
def table(
    context: Context,
    rows: Annotated[list[str] | None, Argument(help="Names of rows, such as one 128. Default: all.")] = None,
    out: Annotated[Path, Option(metavar="FOLDER", help="For each row's JSON, and table.md.")] = Path("results"),
    seconds: Annotated[int, Option(min=1, help="Measured seconds of each row.")] = 60,
    sizes: Annotated[Path | None, Option(metavar="FOLDER", help="A checkpoint whose sizes to take.")] = None,
    speech: _Speech = None,
) -> None:
    """Measure the performance table on this machine's GPU, with full-size random weights."""

    rows = [SHORT_NAMES.get(name, name) for name in rows or ROWS]
    if unknown := [name for name in rows if name not in ROWS]:
        raise BenchError(f"There is no row '{unknown[0]}'. The rows are: {', '.join(ROWS)}.")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BenchError(f"Cannot make the folder '{out}': {error.strerror}.") from error
    base = Plan(calls=1, seconds=seconds, warmup_s=3, chunk_ms=40, processes=0, start="full", follows_lead=True)
    base = replace(base, extensions=True, conversation=True, speech=speech)
    read_sources(base)  # a bad folder is named before any server starts
    measured = Table(base, context.obj, sizes, out, _progress)
    measured.measure(rows)
    print(measured.markdown(), end="")
    if not all(met for met, _ in measured.verdicts.values()):
        raise Exit(FELL_SHORT)


@app.command(epilog="Flags after -- go to the server that it starts: duplex-bench turns -- --engine cascade")
def turns(
    context: Context,
    kinds: Annotated[list[Kind] | None, Argument(help="Of trial. Default: all, or none with --recordings.")] = None,
    url: _Url = None,
    key: _Key = None,
    clips: Annotated[int, Option(min=1, max=MOST_CLIPS, help="Of each kind.")] = MOST_CLIPS,
    config: _Config = None,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Picks the clips' order and moments.")] = 0,
    recordings: Annotated[Path | None, Option(metavar="FOLDER", help="Real speech and noises to measure on.")] = None,
    part: Annotated[Part, Option(help="Of the recordings, which are split by source.")] = Part.ALL,
    measure: Annotated[list[Measure] | None, Option(help="On the recordings. Default: both, without a KIND.")] = None,
    pause_ms: Annotated[int, Option(min=0, max=5000, help="Put such a pause into each recorded turn.")] = 900,
    live_turns: Annotated[int, Option(min=0, help="Recorded turns to speak in live calls.")] = 40,
    turn_model: Annotated[
        str | None, Option(envvar="DUPLEX_TURN_MODEL", help="For the curve, and for the server that it starts.")
    ] = None,
    json: _Json = None,
    html: Annotated[Path | None, Option(metavar="FILE", callback=check_writable, help="Also write a report.")] = None,
) -> None:
    """Test that a server waits for the end of a turn, and stops for interruptions but not for noises or its echo."""
    if measure and not recordings:
        raise BenchError("--measure needs --recordings.")
    if any(flag.startswith("--turn-model") for flag in context.obj):
        raise BenchError("Give --turn-model before the --, since the bench needs it too.")
    flags = [*(("--turn-model", turn_model) if turn_model and not url else ()), *context.obj]
    serving, settings = server_at(url, flags, key), _settings("--config", config)
    found = find(recordings, part) if recordings else []
    measure = measure or (list(Measure) if found and not kinds else [])
    clip = with_recordings(found, ClipLibrary(_progress).clip)
    calls = turns_suite.schedule(kinds or ([] if found else list(Kind)), clips, seed, clip)
    spoken = ends.turns_of(found, pause_ms, _progress) if Measure.ENDS in measure else []
    ended = ends.measure(spoken, pause_ms, turn_model or DEFAULT_TURN_MODEL, _progress) if spoken else None
    barge_in = real_barge_in.measure(found, seed, _progress) if Measure.BARGE_IN in measure else None
    with serving as (address, launch):
        result = turns_suite.measure(address, launch, calls, settings, seed, _progress)
        if ended:
            ended.live = list(ends.call(address, spoken[:live_turns], settings, _progress))
    result = turns_result.with_recorded(result, ended, barge_in)
    if html:
        write(html, turns_result.render(result).encode())
    _conclude(result, turns_result.show, json, met=all(target.met for target in result.targets))


@app.command(epilog="Flags after -- go to the server that it starts: duplex-bench agent live -- --engine cascade")
def agent(
    context: Context,
    part: Annotated[agent_suite.Part, Argument(help="What to measure.")],
    url: _Url = None,
    key: _Key = None,
    json: _Json = None,
) -> None:
    """Count the right tool calls, time interruptions in a Live call, or compare WebRTC on a lossy link."""

    if (has_link := part == agent_suite.Part.LINK) and url:
        raise BenchError("The link is in front of a server that the bench starts. Leave out --url.")
    linking = lossy_link(agent_suite.ROUND_TRIP_S) if has_link else nullcontext()
    with linking as link, server_at(url, context.obj, key) as (address, launch):
        result = agent_suite.measure(address, launch, part, link, _progress)
    _conclude(result, agent_suite.show, json, met=all(check.met for check in result.checks))


@app.command(epilog="Flags after -- go to the server that it starts: duplex-bench churn -- --random-weights")
def churn(
    context: Context,
    url: _Url = None,
    key: _Key = None,
    calls: Annotated[int, Option(min=1, max=10_000, help="Calls at the same time.")] = 64,
    seconds: Annotated[int, Option(min=1, help="Of the run. Under 480, the calls shorten with it.")] = 480,
    plain: Annotated[bool, Option("--plain", help="Send the shipped clip, without extensions.")] = False,
    config: _Config = None,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Picks each call's length and kind.")] = 0,
    json: _Json = None,
) -> None:
    """Keep ending calls and replacing them, and check that memory stays flat and units on time."""

    serving, settings = server_at(url, context.obj, key), _settings("--config", config)
    plan = Plan(calls, seconds, 0, 40, seed, processes=0, config=settings)
    plan = replace(plan, files=(str(SAMPLE_CALL),) * plain, extensions=not plain, conversation=not plain)
    with serving as (address, launch):
        result = churn_suite.measure(address, launch, plan, _progress)
    _conclude(result, churn_suite.show, json, met=all(check.met for check in result.checks))


@app.command()
def soak(
    checkpoint: Annotated[Path, Option(metavar="FOLDER", help="A tiny checkpoint.")] = Path("tests/data/tiny"),
    hours: Annotated[int, Option(min=2, max=1000, help="Simulated hours.")] = 10,
    short: Annotated[bool, Option("--short", help="Shrink the hours and the caches, and judge no time.")] = False,
    json: _Json = None,
) -> None:
    """Take calls through hours on a CPU, faster than real time, and check that memory and time per unit stay flat."""

    from duplex_bench.suites.soak import FULL, SHORT, measure, show  # it imports PyTorch

    result = measure(checkpoint, SHORT if short else FULL, hours, _progress)
    _conclude(result, show, json, met=all(check.met for check in result.checks))


@app.command(epilog="Flags after -- go to every server that it starts.")
def isolation(
    context: Context,
    inputs: Annotated[list[str] | None, Argument(help="Names of costly inputs, or scaling. Default: all.")] = None,
    server: Annotated[list[str] | None, Option(help="minicpmo, cascade or cascade-url. Default: all.")] = None,
    checkpoint: Annotated[Path, Option(metavar="FOLDER", help="A tiny checkpoint.")] = Path("tests/data/tiny"),
    seconds: Annotated[int, Option(min=1, help="Of the healthy call beside each input.")] = 22,
    memory_mb: Annotated[int, Option(min=1, help="A server whose processes pass this is killed.")] = 2500,
    json: _Json = None,
) -> None:
    """Run a healthy call beside each costly input of another key, and check its lag and the server's memory."""

    from duplex_bench.suites.isolation.suite import Suite, show  # it imports PyTorch

    result = Suite(checkpoint, context.obj, seconds, memory_mb, _progress).measure(server, inputs)
    _conclude(result, show, json, met=all(check.met for check in result.checks))


@app.command()
def compare(before: Path, after: Path) -> None:
    """Set two JSON results side by side. Exits with 1 if the second is worse."""

    reports = read_result(before), read_result(after)
    found = changes(*reports)
    terminal.show_changes(found, differences(*reports), Console(highlight=False))
    if any(change.verdict == "worse" for change in found):
        raise Exit(FELL_SHORT)


@app.command()
def report(
    result: Annotated[Path, Argument(help="What --json wrote.")],
    out: Annotated[Path, Argument(help="An .html file for the whole page, or an .svg for the curve alone.")],
) -> None:
    """Draw a JSON result."""

    render = {".html": page.render_page, ".svg": page.render_curve}.get(out.suffix.lower())
    if render is None:
        raise BenchError(f"'{out}' must end in .html or .svg.")
    write(out, render(read_result(result)).encode())


@app.command()
def replay(context: Context, recording: _Recording, url: _Url = None, key: _Key = None) -> None:
    """Place a recorded call again, and compare its words and lag. Flags after -- go to the server that it starts."""
    serving, again = server_at(url, context.obj, key), replaying.Replay(_open_recording(recording))
    with serving as (address, _):
        engine = ask_status(address).engine
        _progress(f"Replaying {again.seconds:.0f} s of a call.")
        asyncio.run(again.run(address))
    replaying.show(again, engine, Console(highlight=False, markup=False, emoji=False))
    if again.failure:
        raise Exit(FELL_SHORT)


@app.command()
def export(
    recording: _Recording, out: Annotated[Path, Option(metavar="FOLDER", help="For the files.")] = Path()
) -> None:
    """Turn a recording into a wav with both sides, a transcript, and its frames as pictures."""
    try:
        print(*exporting.export(_open_recording(recording), out), sep="\n")
    except OSError as error:
        raise BenchError(f"Cannot write in '{out}': {error.strerror}. Choose another place with --out.") from error


def _open_recording(path: Path) -> Recording:
    recording = Recording(path)
    for problem in recording.problems:
        _progress(f"Warning: {exporting.printable(problem)}")
    return recording


def _conclude(
    result: Any, show: Callable[..., None], json: Path | None, *, met: bool, html: Path | None = None
) -> None:
    show(result, Console(highlight=False))
    if json:
        write_result(json, result)
    if html:
        write(html, page.render_page(result).encode())
        _progress(f"The charts are in {html}.")
    if not met:
        raise Exit(FELL_SHORT)


def _progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _settings(option: str, texts: Sequence[str] | None) -> dict[str, object]:
    """A value is JSON where it reads as JSON, and a string otherwise."""
    settings = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not name or not equals:
            raise BenchError(f"{option} takes KEY=VALUE, not '{text}'.")
        try:
            settings[name] = orjson.loads(value)
        except orjson.JSONDecodeError:
            settings[name] = value
    return settings


def main() -> None:
    # By default these signals end Python without unwinding, which would leave the server running.
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) is signal.SIG_DFL:
            signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))
    arguments, commands = sys.argv[1:], [getattr(each.callback, "__name__", "") for each in app.registered_commands]
    if not arguments or arguments[0] not in commands:
        arguments.insert(0, "run")
    split = arguments.index("--") if "--" in arguments else len(arguments)
    try:
        app(arguments[:split], prog_name="duplex-bench", obj=arguments[split + 1 :])
    except (BenchError, BadInputError, StartupError) as error:
        _progress(f"duplex-bench: {error}")
        sys.exit(NO_RUN)
