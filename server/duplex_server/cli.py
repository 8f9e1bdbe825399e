"""The `duplex-server` command. Each command imports what it needs, so that `--help` answers at once."""

import sys
from collections.abc import Coroutine
from pathlib import Path
from typing import Annotated, Any

import typer

from duplex_model.errors import BadInputError, EngineFaultError, StartupError
from duplex_server.engines import EngineChoice, engine_factory
from duplex_server.flags import flag, with_engine_flags

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_COMMANDS = ("serve", "talk", "check")


@app.command(epilog="Other commands: talk runs a recording through a call, and check tests this machine.")
@with_engine_flags()
def serve(
    choice: EngineChoice,
    host: Annotated[
        str | None, flag("host", "The address to listen on. Unset: 127.0.0.1, or all with --share.")
    ] = None,
    port: Annotated[int, flag("port", "0 takes any free port.", min=0, max=65535)] = 8000,
    share: Annotated[
        bool, flag("share", "Serve the local network over HTTPS, and print a link and its QR code.")
    ] = False,
    tls_cert: Annotated[Path | None, flag("tls-cert", "Serve HTTPS with this certificate chain, in PEM.")] = None,
    tls_key: Annotated[Path | None, flag("tls-key", "Its private key, unless that is in the same file.")] = None,
    data_dir: Annotated[
        Path | None, flag("data-dir", "Where named voices are kept. Unset: duplex-server in your XDG data folder.")
    ] = None,
    no_recogniser: Annotated[
        bool, flag("no-recogniser", "Judge interruptions by their length alone, and give MiniCPM-o no transcripts.")
    ] = False,
) -> None:
    """Serve full-duplex voice and video calls, and the page that places them. This is the default command."""
    if tls_key and not tls_cert:
        raise typer.BadParameter("it needs --tls-cert.", param_hint="--tls-key")
    from duplex_server import serving, tls
    from duplex_server.turn_taking.listener import EarOptions

    certificate = tls.Certificate(tls_cert, tls_key) if tls_cert else None
    host = host or ("0.0.0.0" if share else "127.0.0.1")
    ears = EarOptions(choice.asr_model, choice.asr_language, recognise=not no_recogniser)
    _run(serving.serve(engine_factory(choice), ears, host, port, certificate, share=share, data_dir=data_dir))


@app.command()
@with_engine_flags(max_calls=1)
def talk(
    choice: EngineChoice,
    file: Annotated[Path, typer.Argument(help="An audio file, or a video file with sound.")],
    out: Annotated[str, flag("out", "A folder for the .txt and the .wav, or the prefix of both.")] = ".",
    prompt: Annotated[str | None, flag("prompt", "The system prompt.")] = None,
    voice: Annotated[Path | None, flag("voice", "A clip of the voice to answer in.")] = None,
    half_duplex: Annotated[bool, flag("half-duplex", "Answer only once the caller has finished.")] = False,
    tail: Annotated[float, flag("tail", "Seconds of silence after the file.", min=0, max=3600)] = 10,
    settings: Annotated[list[str] | None, flag("set", "A call setting. May be repeated.", metavar="NAME=VALUE")] = None,
) -> None:
    """Run a recording through a call offline. Writes the transcript, and a wav with both sides."""
    if any("=" not in setting for setting in settings or ()):
        raise typer.BadParameter("write it as NAME=VALUE.", param_hint="--set")
    if not tail >= 0:  # NaN passes the range check
        raise typer.BadParameter("give a number of seconds.", param_hint="--tail")
    named = dict(setting.split("=", 1) for setting in settings or ())
    from duplex_server.talk import talk

    factory = engine_factory(choice)
    _run(talk(factory, file, out=out, prompt=prompt, voice=voice, half_duplex=half_duplex, tail_s=tail, settings=named))


@app.command()
@with_engine_flags(max_calls=1)
def check(choice: EngineChoice) -> None:
    """Report on this machine, and put a spoken question through the engine. Exits with 0 if the answer is right."""
    from duplex_server.check import check

    _run(check(choice, engine_factory))


def main() -> None:
    arguments = sys.argv[1:]
    if not arguments or arguments[0] not in _COMMANDS:
        arguments.insert(0, "serve")
    app(arguments, prog_name="duplex-server")


def _run(command: Coroutine[Any, Any, None]) -> None:
    from duplex_server import runtime

    try:
        runtime.run(command)
    except StartupError as error:
        sys.exit(f"Cannot start: {error.cause}\nFix: {error.fix}")
    except (BadInputError, EngineFaultError) as error:
        sys.exit(f"Error: {error}")
