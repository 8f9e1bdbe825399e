"""The server's options, apart from the engine's. Each is also a flag and a DUPLEX_ variable."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from duplex_model.options import Option
from duplex_server.options.ice_url import IceUrl


@dataclass(frozen=True)
class ServerOptions:
    host: Annotated[str, Option("The address to listen on.", "127.0.0.1, or 0.0.0.0 with --share")] = "127.0.0.1"
    port: Annotated[int, Option("The port to listen on. 0 takes any free port.", min=0, max=65535)] = 8000
    share: Annotated[bool, Option("Serve the local network over HTTPS, and print a link and its QR code.")] = False
    tls_cert: Annotated[Path | None, Option("Serve HTTPS with this certificate chain, in PEM.")] = None
    tls_key: Annotated[Path | None, Option("Its unencrypted private key, unless that is in the same file.")] = None

    api_key: Annotated[str | None, Option("A key that every client must send. Prefer the variable.")] = field(
        default=None, repr=False
    )
    api_keys: Annotated[Path | None, Option("A TOML file of named keys, each with its own call limit.")] = None
    no_auth: Annotated[bool, Option("Serve an address beyond loopback, or behind a proxy, without keys.")] = False
    allow_host: Annotated[
        tuple[str, ...], Option("A name that clients reach this server by. Repeat it, or use commas.", metavar="NAME")
    ] = ()
    allow_origin: Annotated[
        tuple[str, ...], Option("A site whose pages may use this server. Repeat it, or use commas.", metavar="URL")
    ] = ()
    webrtc_address: Annotated[
        str | None,
        Option("The IP address at which WebRTC callers reach this machine.", "that of each request", metavar="IP"),
    ] = None
    webrtc_ports: Annotated[
        str | None, Option("The UDP ports for WebRTC calls, one for each.", "any", metavar="FIRST-LAST")
    ] = None
    stun_server: Annotated[
        str | None, Option("Ask this STUN server at startup for --webrtc-address.", metavar="HOST:PORT")
    ] = None
    turn_server: Annotated[
        tuple[str, ...], Option("A TURN server for WebRTC callers. Repeat it, or use commas.", metavar="URL")
    ] = ()
    turn_secret: Annotated[
        str | None, Option("The TURN server's shared secret, which signs credentials. Prefer the variable.")
    ] = field(default=None, repr=False)
    webrtc_relay: Annotated[
        bool, Option("Also take WebRTC calls through the first --turn-server, if no UDP can reach this machine.")
    ] = False

    agents: Annotated[Path | None, Option("A TOML file of agents, with their prompts, tools and webhooks.")] = None
    webhook_secret: Annotated[
        str | None,
        Option("Signs agents' tool calls and webhooks. Prefer the variable.", "one that is made in --data-dir"),
    ] = field(default=None, repr=False)
    twilio_auth_token: Annotated[
        str | None, Option("Lets that Twilio account's numbers ring the agents. Prefer the variable.")
    ] = field(default=None, repr=False)

    front_ends: Annotated[
        int | None,
        Option(
            "Processes that carry calls.", "one for every 8 calls, up to three quarters of the cores", min=1, max=64
        ),
    ] = None
    max_queue: Annotated[int, Option("Callers who may wait for a slot.", min=0, max=1024)] = 32
    idle_seconds: Annotated[float, Option("End a call in which nothing happens for this long. 0: never.")] = 600
    max_call_seconds: Annotated[float, Option("End any call after this long. 0: never.")] = 0
    drain_seconds: Annotated[float, Option("How long calls may go on after SIGTERM.")] = 25

    data_dir: Annotated[
        Path | None,
        Option("Where voices, recordings and the server's secrets are kept.", "duplex-server in your XDG data folder"),
    ] = None
    record: Annotated[bool, Option("Record every call: audio, frames, text and timings.")] = False
    record_days: Annotated[
        float | None,
        Option("Delete recordings that are older than this.", "7, or as an earlier recording says", positive=True),
    ] = None
    record_gib: Annotated[float, Option("Delete the oldest recordings beyond this size.", positive=True)] = 10
    log_format: Annotated[Literal["text", "json"], Option("json writes one object a line.")] = "text"
    no_call_log: Annotated[bool, Option("Do not log each call's start, resume and end, only its faults.")] = False
    no_recogniser: Annotated[
        bool, Option("Judge interruptions by their length alone, and give MiniCPM-o no transcripts.")
    ] = False

    @property
    def udp_ports(self) -> range | None:
        """Raises `ValueError`."""
        if not self.webrtc_ports:
            return None
        first, _, last = self.webrtc_ports.partition("-")
        if not 0 < int(first) <= int(last or first) < 2**16:
            raise ValueError
        return range(int(first), int(last or first) + 1)

    @property
    def turn_urls(self) -> list[IceUrl]:
        """Raises `ValueError`."""
        return [IceUrl.parse(text, "turn") for text in self.turn_server]
