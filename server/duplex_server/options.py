"""What the operator chose for the server, apart from the engine. Importing this module is quick."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class ServerOptions:
    host: str = "127.0.0.1"
    port: int = 8000
    share: bool = False
    tls_cert: Path | None = None
    tls_key: Path | None = None

    api_key: str | None = field(default=None, repr=False)
    api_keys: Path | None = None
    no_auth: bool = False
    allow_host: tuple[str, ...] = ()
    allow_origin: tuple[str, ...] = ()

    max_queue: int = 32
    idle_seconds: float = 600  # 0: no limit
    max_call_seconds: float = 0  # 0: no limit
    drain_seconds: float = 25

    data_dir: Path | None = None
    record: bool = False
    record_days: float = 7
    record_gib: float = 10
    log_format: str = "text"
    no_call_log: bool = False
    no_recogniser: bool = False
