"""Turns declared options into the flags and DUPLEX_ variables of a typer command."""

import functools
import inspect
from collections.abc import Callable, Iterable
from ipaddress import ip_address
from typing import Annotated, Any, get_args, get_origin

import typer

from duplex_model.options import Declaration, Option, declarations
from duplex_server.options import ServerOptions
from duplex_server.options.ice_url import IceUrl

Command = Callable[..., None]


def flag(name: str, help_text: str, **rules: Any) -> Any:
    """The typer option `--name`, which is also read from its DUPLEX_ variable."""
    return typer.Option(f"--{name}", envvar=variable_name(name), help=help_text, **rules)


def variable_name(name: str) -> str:
    return f"DUPLEX_{name.upper().replace('-', '_')}"


def flag_name(declared: Declaration) -> str:
    """A switch that is on by default gets a flag that turns it off."""
    return ("no-" if declared.default is True else "") + declared.name.replace("_", "-")


def with_flags(
    parameter: str, options: Iterable[Declaration], build: Callable[[dict[str, Any], set[str]], object]
) -> Callable[[Command], Command]:
    """Replaces a command's `parameter` with a flag for each option.

    The parameter receives the result of `build`, which gets every option's value and the names of those that were set.
    """
    by_name = {declared.name: declared for declared in options}

    def decorate(command: Command) -> Command:
        own = inspect.signature(command).parameters

        @functools.wraps(command)
        def run(context: typer.Context, **arguments: Any) -> None:
            values = {name: _value(declared, arguments.pop(name)) for name, declared in by_name.items()}
            sources = {name: context.get_parameter_source(name) for name in values}
            given = {name for name, source in sources.items() if source and source.name != "DEFAULT"}
            if "context" in own:
                arguments["context"] = context
            command(**{parameter: build(values, given)}, **arguments)

        parameters = {"context": inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)}
        for name, each in own.items():
            if name == parameter:
                parameters |= {declared.name: _parameter(declared) for declared in by_name.values()}
            else:
                parameters[name] = each.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        run.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
        run.__annotations__ = {name: each.annotation for name, each in parameters.items()}
        return run

    return decorate


def _parameter(declared: Declaration) -> inspect.Parameter:
    name, kind, default, option = declared
    if get_origin(kind) is tuple:
        kind, default = list[str] | None, None
    typer_option = flag(
        flag_name(declared),
        f"{option.help} Unset: {option.unset}." if option.unset else option.help,
        min=option.min,
        max=option.max,
        metavar=option.metavar,
        show_default=not option.unset,
        callback=_bounds_check(option) if float in (kind, *get_args(kind)) else None,
    )
    default = False if kind is bool else default
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, typer_option]
    )


def _bounds_check(option: Option) -> Callable[[float | None], float | None]:
    """Typer's own range check lets NaN through."""

    def check(value: float | None) -> float | None:
        if expected := option.problem(value):
            raise typer.BadParameter(f"give {expected}.")
        return value

    return check


def _value(declared: Declaration, parsed: Any) -> Any:
    if get_origin(declared.type) is tuple:
        return tuple(part.strip() for text in parsed or () for part in text.split(",") if part.strip())
    return not parsed if declared.default is True else parsed


def _server_options(values: dict[str, Any], given: set[str]) -> ServerOptions:
    if values["tls_key"] and not values["tls_cert"]:
        raise typer.BadParameter("it needs --tls-cert.", param_hint="--tls-key")
    if values["no_auth"] and (values["api_key"] is not None or values["api_keys"] or values["share"]):
        raise typer.BadParameter("it contradicts --api-key, --api-keys and --share.", param_hint="--no-auth")
    if "host" not in given or not values["host"]:
        values["host"] = "0.0.0.0" if values["share"] else ServerOptions.host
    try:
        address = (values["webrtc_address"] or "").strip()
        values["webrtc_address"] = str(ip_address(address)) if address else None
    except ValueError:
        raise typer.BadParameter("give an IP address, and not a name.", param_hint="--webrtc-address") from None
    values["turn_secret"] = (values["turn_secret"] or "").strip() or None
    options = ServerOptions(**values)
    try:
        _ = options.udp_ports
    except ValueError:
        raise typer.BadParameter("give a range such as 50000-50099.", param_hint="--webrtc-ports") from None
    _check_ice_servers(options)
    return options


def _check_ice_servers(options: ServerOptions) -> None:
    """No message repeats a value, which may hold a password."""
    try:
        _ = options.stun_server and IceUrl.parse(options.stun_server, "stun")
    except ValueError:
        raise typer.BadParameter("give one such as stun.example.com:3478.", param_hint="--stun-server") from None
    try:
        _ = options.turn_urls
    except ValueError:
        example = "turn:HOST:3478, turn:HOST:3478?transport=tcp or turns:HOST:443, with no user or password"
        raise typer.BadParameter(f"give {example}.", param_hint="--turn-server") from None
    if options.turn_server and not options.turn_secret:
        raise typer.BadParameter("it needs DUPLEX_TURN_SECRET.", param_hint="--turn-server")
    if options.webrtc_relay and not options.turn_server:
        raise typer.BadParameter("it needs --turn-server.", param_hint="--webrtc-relay")


with_server_flags = with_flags("options", declarations(ServerOptions), _server_options)
