"""The `duplex-server` command. Each subcommand imports its code when it runs, so that `--help` is fast."""

import sys
from collections.abc import Coroutine
from pathlib import Path
from typing import Annotated, Any

import typer

from duplex_model.errors import BadInputError, EngineFaultError, StartupError
from duplex_server.engine.flags import with_engine_flags
from duplex_server.engine.selection import EngineChoice, engine_factory
from duplex_server.options import ServerOptions
from duplex_server.options.flags import flag, with_server_flags

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_COMMANDS = ("serve", "cluster", "talk", "check")


@app.command(
    epilog="Other commands: cluster serves on many GPUs, talk runs a recording through a call, and check tests this "
    "machine."
)
@with_engine_flags()
@with_server_flags
def serve(options: ServerOptions, choice: EngineChoice) -> None:
    """Serve full-duplex voice and video calls, and the page that places them. This is the default command."""
    from duplex_server import server

    _run(server.serve(options, choice, engine_factory), options)


@app.command()
@with_engine_flags()
@with_server_flags
def cluster(
    options: ServerOptions,
    choice: EngineChoice,
    replicas: Annotated[
        int | None,
        flag("replicas", "Replicas here. 0 runs only the gateway. Unset: one for each GPU, or 1.", min=0, max=64),
    ] = None,
    reports: Annotated[
        str, flag("reports", "Where replicas report to the gateway.", metavar="HOST:PORT")
    ] = "127.0.0.1:0",
) -> None:
    """Serve on many GPUs through one port, with Ray Serve. SIGHUP replaces the replicas, a few at a time."""
    from duplex_server.cluster.command import run_cluster

    _run(run_cluster(options, choice, engine_factory, replicas, reports), options)


@app.command()
@with_engine_flags(max_calls=1)
def talk(
    choice: EngineChoice,
    file: Annotated[Path, typer.Argument(help="An audio file, or a video file with audio.")],
    out: Annotated[str, flag("out", "A folder for the .txt and the .wav, or the prefix of both.")] = ".",
    prompt: Annotated[str | None, flag("prompt", "The system prompt. Unset: as in a live call.")] = None,
    voice: Annotated[Path | None, flag("voice", "A clip of the voice to answer in.")] = None,
    half_duplex: Annotated[bool, flag("half-duplex", "Answer only once the caller has finished.")] = False,
    tail: Annotated[float, flag("tail", "Seconds of silence to add, for the last reply.", min=0, max=3600)] = 10,
    settings: Annotated[list[str] | None, flag("set", "A call setting. May be repeated.", metavar="NAME=VALUE")] = None,
) -> None:
    """Run a recording through a call offline. Writes the transcript, and a wav with both sides."""
    if any("=" not in setting for setting in settings or ()):
        raise typer.BadParameter("write it as NAME=VALUE.", param_hint="--set")
    if not tail >= 0:  # NaN passes the range check
        raise typer.BadParameter("give a number of seconds.", param_hint="--tail")
    from duplex_model.engine import CallOptions
    from duplex_server.cli.talk import talk

    options = CallOptions(prompt, settings=dict(each.split("=", 1) for each in settings or ()), half_duplex=half_duplex)
    _run(talk(engine_factory(choice), file, options, voice=voice, out=out, tail_s=tail, turn_model=choice.turn_model))


@app.command()
@with_engine_flags(max_calls=1)
def check(
    choice: EngineChoice,
    quick: Annotated[bool, flag("quick", "Do not measure MiniCPM-o's narrower settings.")] = False,
) -> None:
    """Report on this machine, and ask the engine a spoken question. Exits with 0 if the answer is right."""
    from duplex_server.cli.check import check

    _run(check(choice, engine_factory, quick=quick))


def main() -> None:
    arguments = sys.argv[1:]
    if not arguments or arguments[0] not in _COMMANDS:
        arguments.insert(0, "serve")
    app(arguments, prog_name="duplex-server")


def _run(command: Coroutine[Any, Any, None], options: ServerOptions | None = None) -> None:
    from duplex_server.ipc import process
    from duplex_server.telemetry import logs

    logs.choose(options or ServerOptions())
    try:
        process.run(command)
    except StartupError as error:
        sys.exit(f"Cannot start: {error.cause}\nFix: {error.fix}")
    except (BadInputError, EngineFaultError) as error:
        sys.exit(f"Error: {error}")
