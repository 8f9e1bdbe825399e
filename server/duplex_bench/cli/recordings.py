"""The commands that take a recording. Each imports what it needs, so that `--help` answers at once."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from duplex_bench.errors import BenchError

if TYPE_CHECKING:
    from duplex_server.recording.reader import Recording

_Recording = Annotated[Path, typer.Argument(help="A folder that duplex-server --record made for a call.")]


def replay(
    context: typer.Context,
    recording: _Recording,
    url: Annotated[str | None, typer.Option(help="A running server. Default: start one on loopback.")] = None,
    key: Annotated[str | None, typer.Option(envvar="DUPLEX_API_KEY", help="If the server needs one.")] = None,
) -> None:
    """Place a recorded call again, and compare its words and lag. Flags after -- go to the server that it starts."""
    import asyncio

    from rich.console import Console

    from duplex_bench.client.address import ask_status
    from duplex_bench.load.launch import server_at
    from duplex_bench.replay.call import Replay
    from duplex_bench.replay.terminal import show

    serving, again = server_at(url, context.obj, key), Replay(_open(recording))
    with serving as (address, _):
        engine = ask_status(address).engine
        print(f"Replaying {again.seconds:.0f} s of a call.", file=sys.stderr, flush=True)
        asyncio.run(again.run(address, address.key))
    show(again, engine, Console(highlight=False, markup=False, emoji=False))
    if again.failure:
        raise typer.Exit(1)


def export(
    recording: _Recording,
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="For the files.")] = Path(),
) -> None:
    """Turn a recording into a wav with both sides, a transcript, and its frames as pictures."""
    from duplex_server.recording.export import export

    try:
        print(*export(_open(recording), out), sep="\n")
    except OSError as error:
        raise BenchError(f"Cannot write in '{out}': {error.strerror}. Choose another place with --out.") from error


def _open(path: Path) -> "Recording":
    from duplex_model.errors import BadInputError
    from duplex_server.recording.export import printable
    from duplex_server.recording.reader import Recording

    try:
        recording = Recording(path)
    except BadInputError as error:
        raise BenchError(str(error)) from None
    for problem in recording.problems:
        print(f"Warning: {printable(problem)}", file=sys.stderr)
    return recording
