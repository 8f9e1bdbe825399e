"""What each open connection may hold and cost, which depends on what it has shown.

Anyone can open a connection, so an anonymous one gets little: its input is parsed in turns, a slice at a time, and it
is the first to be closed for room. Only a call's connection is never closed for another's sake.
"""

import asyncio
import logging
import resource
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from typing import Protocol

from starlette.types import Scope

from duplex_server import limits
from duplex_server.telemetry import logs
from duplex_server.transports.rate_limiter import Bucket

log = logging.getLogger(__name__)

STATE_NAME = "connection"  # in a request's `scope["state"]`
_ONE_READ_BYTES = 2**18  # more is not read from an anonymous connection before that has been parsed
_FIRST_TURNS = 4  # enough to show a key, so these go before the others
_DESCRIPTORS_EACH = 3  # its own, a file's or a relay's, and one that is being closed or passed on
_OTHER_DESCRIPTORS = 128


class Stage(Enum):
    ANONYMOUS = auto()  # also between two requests, and once it is closing
    AUTHENTICATED = auto()  # an HTTP request, or a caller in the queue
    IN_CALL = auto()


class Reader(Protocol):
    def parse_held(self) -> None:
        """Goes on with the input that it has held back, as far as its stage allows."""

    def abort(self) -> None: ...


class Connection:
    """One accepted socket. Without a table, as under another ASGI server, its methods do nothing."""

    reader: Reader

    def __init__(self, network: str = "", table: "ConnectionTable | None" = None) -> None:
        self.network, self.table = network, table
        self.stage, self.owner_name = Stage.ANONYMOUS, ""
        self.resuming = False
        self.anonymous_bytes = self.turns = 0

    @property
    def group(self) -> str:
        return self.network if self.stage is Stage.ANONYMOUS else self.owner_name

    def authenticate(self, owner_name: str, *, resuming: bool = False) -> None:
        """One that is resuming stays anonymous, since its token may have expired and its key may be wrong."""
        self.owner_name, self.resuming = owner_name, resuming
        self._move(Stage.ANONYMOUS if resuming else Stage.AUTHENTICATED)

    def admit(self) -> None:
        if self.stage is not Stage.IN_CALL:
            self._move(Stage.IN_CALL)

    def release(self) -> None:
        if self.stage is not Stage.ANONYMOUS:
            self._move(Stage.ANONYMOUS)

    def abort(self) -> None:
        if self.table:
            self.reader.abort()

    def _move(self, stage: Stage) -> None:
        if self.table:
            self.table.move(self, stage)


def connection_of(scope: Scope) -> Connection:
    return scope.get("state", {}).get(STATE_NAME) or Connection()


class _Groups:
    """Connections by their address or their key, each group's oldest first."""

    def __init__(self) -> None:
        self.groups: dict[str, dict[Connection, None]] = {}
        self.count = 0

    def add(self, connection: Connection) -> None:
        self.groups.setdefault(connection.group, {})[connection] = None
        self.count += 1

    def remove(self, connection: Connection) -> None:
        del self.groups[connection.group][connection]
        if not self.groups[connection.group]:
            del self.groups[connection.group]
        self.count -= 1

    def oldest_of_largest(self) -> Connection:
        largest = max(self.groups.values(), key=len)
        return next(iter(largest))


class ConnectionTable:
    """One HTTP server's connections, from before their TLS handshakes."""

    def __init__(self, on_dropped: Callable[[str], None]) -> None:
        """`on_dropped` is given the name of the limit."""
        self.limit = _connection_limit()
        self._on_dropped, self._loop = on_dropped, asyncio.get_running_loop()
        self._stages = {stage: _Groups() for stage in Stage}
        self._anonymous_bytes = 0
        self._newcomers: dict[Connection, None] = {}  # these two wait for a turn to be parsed
        self._others: dict[Connection, None] = {}
        self._turns = Bucket(limits.ANONYMOUS_TURNS_PER_S, limits.ANONYMOUS_TURN_BURST)
        self._next_turn: asyncio.Handle | None = None
        self._large: dict[str, list[Connection]] = {}  # by owner, those within a large message. The first few are read
        self._warning = logs.OccasionalWarning(log, "Connections are being closed to stay within a limit.")

    @property
    def count(self) -> int:
        return sum(each.count for each in self._stages.values())

    def open(self, network: str) -> Connection | None:
        """None if there is no room. Give it its `reader` at once."""
        anonymous = self._stages[Stage.ANONYMOUS]
        if anonymous.count >= limits.ANONYMOUS_CONNECTIONS or (anonymous.count and self.count >= self.limit):
            self._drop(anonymous.oldest_of_largest(), "anonymous")
        elif self.count >= self.limit:
            self._note_drop("all", network)
            return None
        anonymous.add(connection := Connection(network, self))
        return connection

    def remove(self, connection: Connection) -> None:
        self._leave_stage(connection)
        connection.table = None
        del connection.reader  # which refers back to it, and may be large

    def move(self, connection: Connection, stage: Stage) -> None:
        self._leave_stage(connection)
        connection.stage = stage
        (groups := self._stages[stage]).add(connection)
        self._wake(connection)
        if stage is Stage.AUTHENTICATED and groups.count > max(1, self.limit // 2):
            self._drop(groups.oldest_of_largest(), "authenticated")
        elif stage is Stage.ANONYMOUS and groups.count > limits.ANONYMOUS_CONNECTIONS:
            self._drop(groups.oldest_of_largest(), "anonymous")

    def on_anonymous_input(self, connection: Connection, size: int) -> None:
        """The count never falls, since the buffers of TLS do not shrink."""
        connection.anonymous_bytes += (added := min(size, _ONE_READ_BYTES - connection.anonymous_bytes))
        self._anonymous_bytes += added
        while self._anonymous_bytes > limits.ANONYMOUS_BYTES:
            everyone = (each for group in self._stages[Stage.ANONYMOUS].groups.values() for each in group)
            self._drop(max(everyone, key=lambda each: each.anonymous_bytes), "anonymous_bytes")

    def ask_for_turn(self, connection: Connection) -> None:
        """For an anonymous one. There is one turn in each pass of the event loop, so calls never wait for many."""
        (self._newcomers if connection.turns < _FIRST_TURNS else self._others)[connection] = None
        self._next_turn = self._next_turn or self._loop.call_soon(self._give_turn)

    def may_read_large(self, connection: Connection) -> bool:
        """If not, it is woken when it may. `end_large` must follow."""
        if connection not in (line := self._large.setdefault(connection.owner_name, [])):
            line.append(connection)
        return connection in line[: limits.LARGE_MESSAGES]

    def on_slow_large(self, connection: Connection) -> None:
        if len(self._large.get(connection.owner_name, ())) > limits.LARGE_MESSAGES:
            self._drop(connection, "large_messages")

    def end_large(self, connection: Connection) -> None:
        if connection in (line := self._large.get(connection.owner_name, [])):
            line.remove(connection)
            if len(line) >= limits.LARGE_MESSAGES:
                self._wake(line[limits.LARGE_MESSAGES - 1])
            elif not line:
                del self._large[connection.owner_name]

    def _give_turn(self) -> None:
        self._next_turn = None
        if line := self._newcomers or self._others:
            del line[connection := next(iter(line))]
            connection.turns += 1
            wait_s = self._turns.spend(1) if line is self._others else 0
            loop, again = self._loop, self._give_turn
            self._next_turn = loop.call_later(wait_s, again) if wait_s else loop.call_soon(again)
            connection.reader.parse_held()

    def _wake(self, connection: Connection) -> None:
        self._loop.call_soon(lambda: connection.reader.parse_held() if connection.table else None)

    def _leave_stage(self, connection: Connection) -> None:
        self._stages[connection.stage].remove(connection)
        self._newcomers.pop(connection, None)
        self._others.pop(connection, None)
        self.end_large(connection)
        self._anonymous_bytes -= connection.anonymous_bytes
        connection.anonymous_bytes = connection.turns = 0

    def _drop(self, connection: Connection, limit: str) -> None:
        reader = connection.reader
        self.remove(connection)
        reader.abort()
        self._note_drop(limit, connection.network)

    def _note_drop(self, limit: str, network: str) -> None:
        self._on_dropped(limit)
        self._warning.note(limit=limit, address=network)


def _connection_limit() -> int:
    """Raises this process's limit on open files if it can, and otherwise keeps within it."""
    wanted = _DESCRIPTORS_EACH * limits.CONNECTIONS + _OTHER_DESCRIPTORS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
    if not 0 <= (soft := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) < wanted:
        return limits.CONNECTIONS
    limit = max(soft - _OTHER_DESCRIPTORS, soft // 2) // _DESCRIPTORS_EACH
    log.info("The limit on open files (ulimit -n) is %d, which allows %d connections.", soft, limit)
    return limit
