"""The flags of a command that serves, declared once."""

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from duplex_server.cli.flags import flag, take_parameters
from duplex_server.options import ServerOptions


class _LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


def _amount(name: str, help_text: str, *, zero: bool = True) -> Any:
    def check(value: float) -> float:
        if not (0 <= value < math.inf and (zero or value)):
            raise typer.BadParameter(f"give a number{', 0 or more' if zero else ' above 0'}.")
        return value

    return flag(name, help_text, callback=check)


@dataclass(frozen=True)
class _ServerFlags:
    """Named as the fields of `ServerOptions`."""

    host: Annotated[str | None, flag("host", "The address to listen on. Unset: 127.0.0.1, or all with --share.")] = None
    port: Annotated[int, flag("port", "0 takes any free port.", min=0, max=65535)] = ServerOptions.port
    share: Annotated[bool, flag("share", "Serve the local network over HTTPS, and print a link and its QR code.")] = (
        False
    )
    tls_cert: Annotated[Path | None, flag("tls-cert", "Serve HTTPS with this certificate chain, in PEM.")] = None
    tls_key: Annotated[Path | None, flag("tls-key", "Its private key, unless that is in the same file.")] = None

    api_key: Annotated[str | None, flag("api-key", "A key that every client must show. Prefer the variable.")] = None
    api_keys: Annotated[Path | None, flag("api-keys", "A TOML file of named keys, each with its own call limit.")] = (
        None
    )
    no_auth: Annotated[bool, flag("no-auth", "Serve an address beyond loopback without keys.")] = False
    allow_host: Annotated[
        list[str] | None,
        flag("allow-host", "A name that clients reach this server by. May be repeated.", metavar="NAME"),
    ] = None
    allow_origin: Annotated[
        list[str] | None,
        flag("allow-origin", "A site whose pages may use this server. May be repeated.", metavar="URL"),
    ] = None

    max_queue: Annotated[int, flag("max-queue", "Callers who may wait for a slot.", min=0, max=1024)] = (
        ServerOptions.max_queue
    )
    idle_seconds: Annotated[
        float, _amount("idle-seconds", "End a call in which nothing happens for this long. 0: never.")
    ] = ServerOptions.idle_seconds
    max_call_seconds: Annotated[float, _amount("max-call-seconds", "End any call after this long. 0: never.")] = (
        ServerOptions.max_call_seconds
    )
    drain_seconds: Annotated[float, _amount("drain-seconds", "How long calls may go on after SIGTERM.")] = (
        ServerOptions.drain_seconds
    )

    data_dir: Annotated[
        Path | None,
        flag("data-dir", "Where voices and recordings are kept. Unset: duplex-server in your XDG data folder."),
    ] = None
    record: Annotated[bool, flag("record", "Record every call: sound, frames, words and timings.")] = False
    record_days: Annotated[float, _amount("record-days", "Delete recordings that are older.", zero=False)] = (
        ServerOptions.record_days
    )
    record_gib: Annotated[
        float, _amount("record-gib", "Delete the oldest recordings beyond this size.", zero=False)
    ] = ServerOptions.record_gib
    log_format: Annotated[_LogFormat, flag("log-format", "json writes one object a line.")] = _LogFormat.TEXT
    no_call_log: Annotated[bool, flag("no-call-log", "Do not log each call's start and end, only its faults.")] = False
    no_recogniser: Annotated[
        bool, flag("no-recogniser", "Judge interruptions by their length alone, and give MiniCPM-o no transcripts.")
    ] = False


def with_server_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command these flags in place of its first parameter, which receives their `ServerOptions`."""

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(_options({field.name: given.pop(field.name) for field in fields(_ServerFlags)}), **given)

    _, *others = inspect.signature(command).parameters.values()
    take_parameters(run, [*inspect.signature(_ServerFlags).parameters.values(), *others])
    return run


def _options(given: dict[str, Any]) -> ServerOptions:
    if given["tls_key"] and not given["tls_cert"]:
        raise typer.BadParameter("it needs --tls-cert.", param_hint="--tls-key")
    if given["no_auth"] and (given["api_key"] is not None or given["api_keys"] or given["share"]):
        raise typer.BadParameter("it contradicts --api-key, --api-keys and --share.", param_hint="--no-auth")
    for name in ("allow_host", "allow_origin"):
        given[name] = tuple(part.strip() for value in given[name] or () for part in value.split(",") if part.strip())
    given["host"] = given["host"] or ("0.0.0.0" if given["share"] else ServerOptions.host)
    given["log_format"] = str(given["log_format"])
    return ServerOptions(**given)
