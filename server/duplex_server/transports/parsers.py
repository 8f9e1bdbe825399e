"""uvicorn's HTTP and WebSocket protocols, with bounds on what a connection can hold or cost below the application."""

import asyncio
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame
from websockets.protocol import State

from duplex_server import limits
from duplex_server.transports.connections import STATE_NAME, Connection, Stage

_GRACE_S = 5  # so that the application, which can name the cause, is first to give up on a reader
_SMALL_FRAME_BYTES = 64
_SLICE_BYTES = 4096
_FRAMES_AT_ONCE = 500  # a few milliseconds of parsing
_LINES_AT_ONCE = 8192  # more than JSON within its limits has
_LAST_BYTES = 2**18  # that may be on their way when a socket is closed
_JOINED_BYTES = 2**14
_DENSE_SLICE_BYTES = 1024  # of HTTP with many lines, each of which takes time


class _Bounded(asyncio.Protocol):
    """Holds input back until the connection's stage allows parsing it, and reads no more meanwhile."""

    transport: asyncio.Transport
    app_state: dict[str, Any]
    _unsent = _stalled_s = 0
    _holding = False

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._held = bytearray()
        self._entry: Connection = self.app_state[STATE_NAME]
        if self._entry.table:
            self._entry.reader = self
        else:  # it was dropped as its handshake ended
            self.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._held.clear()
        if self._entry.table:
            self._entry.table.remove(self._entry)

    def data_received(self, data: bytes) -> None:
        self._held += data
        if not self._is_anonymous:
            self.parse_held()
        elif table := self._entry.table:
            table.on_anonymous_input(self._entry, len(data))
            self._update_reading()

    def parse_held(self) -> None:
        if not self.transport.is_closing():
            self._parse_some()
        self._update_reading()

    def abort(self) -> None:
        self.transport.abort()

    def check(self) -> None:
        """Called once a second. uvicorn waits for ever to flush a connection that it has closed."""
        before, self._unsent = self._unsent, self.transport.get_write_buffer_size()
        self._stalled_s = self._stalled_s + 1 if 0 < before <= self._unsent else 0
        if self._stalled_s > limits.SEND_TIMEOUT_S + _GRACE_S:
            self.abort()

    @property
    def _is_anonymous(self) -> bool:
        return self._entry.stage is Stage.ANONYMOUS

    def _take(self, size: int) -> bytes:
        data = bytes(self._held[:size])
        del self._held[:size]
        return data

    def _parse_some(self) -> None:
        raise NotImplementedError

    def _update_reading(self) -> None:
        raise NotImplementedError

    def _hold(self, holding: bool, *, paused_by_uvicorn: bool, wants_turn: bool) -> None:
        was_holding, self._holding = self._holding, holding
        if self.transport.is_closing():
            self._held.clear()
        elif holding:
            self.transport.pause_reading()
            if wants_turn and self._is_anonymous and self._entry.table:
                self._entry.table.ask_for_turn(self._entry)
        elif was_holding and not paused_by_uvicorn:
            self.transport.resume_reading()


class Http(_Bounded, H11Protocol):
    _waited_s = 0
    _pipelined = False  # the next request is here already, and waits for a turn like any other

    def data_received(self, data: bytes) -> None:
        if data.count(b"\r\n") > _LINES_AT_ONCE:  # a body in tiny chunks, each of which takes time
            self.abort()
        else:
            super().data_received(data)

    def send_400_response(self, msg: str) -> None:
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            super().send_400_response(msg)
        else:
            self.transport.close()

    def handle_websocket_upgrade(self, event: h11.Request) -> None:
        self._held.clear()
        self._hold(False, paused_by_uvicorn=False, wants_turn=False)
        super().handle_websocket_upgrade(event)

    def on_response_complete(self) -> None:
        self._waited_s = 0
        self._entry.release()  # a proxy sends many clients' requests on one connection
        self._pipelined = self.conn.their_state is h11.DONE and bool(self.conn.trailing_data[0])
        if not self._pipelined:
            super().on_response_complete()
        self._update_reading()

    def check(self) -> None:
        """uvicorn waits for ever for a request's headers."""
        super().check()
        answered = (self.cycle is None or self.cycle.response_complete) and not self._unsent
        self._waited_s = self._waited_s + 1 if answered and not self.timeout_keep_alive_task else 0
        if self._waited_s > limits.REQUEST_TIMEOUT_S:
            self.abort()

    def _parse_some(self) -> None:
        if self._pipelined:
            self._pipelined = False
            super().on_response_complete()
        elif not self._held:
            return
        elif not self._is_anonymous:
            H11Protocol.data_received(self, self._take(len(self._held)))
        elif not self.flow.read_paused:
            is_dense = self._held.count(b"\n", 0, limits.HEADER_BYTES) > 2 * limits.HEADER_LINES
            H11Protocol.data_received(self, self._take(_DENSE_SLICE_BYTES if is_dense else limits.HEADER_BYTES))
            if not self.flow.read_paused and self.conn.trailing_data[0].count(b"\n") > limits.HEADER_LINES:
                self.send_400_response(f"The headers are over the limit of {limits.HEADER_LINES} lines.")

    def _update_reading(self) -> None:
        holding, paused = self._pipelined or bool(self._held), self.flow.read_paused
        self._hold(holding, paused_by_uvicorn=paused, wants_turn=self._pipelined or not paused)


class WebSocket(_Bounded, WebSocketsSansIOProtocol):
    """Pings, fragments and whatever follows a refusal never reach the application, and so neither its limits."""

    _control_frames = _parsed = _late_bytes = _fragment_bytes = _large_s = _joined_bytes = 0
    _has_delivered = False
    _later: asyncio.TimerHandle | None = None

    def data_received(self, data: bytes) -> None:
        self._late_bytes += len(data) if self.close_sent else 0
        if not self.handshake_initiated:  # the request, which has had its turn as HTTP
            WebSocketsSansIOProtocol.data_received(self, data)
        elif self._late_bytes > _LAST_BYTES:
            self._stop_reading()
        else:
            super().data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._discard_input()  # the parser is in a reference cycle, so it would stay until a full collection
        self.conn.parser.close()  # which holds the latest frame

    async def run_asgi(self) -> None:
        try:
            await super().run_asgi()
        finally:
            while not self.queue.empty():
                self.queue.get_nowait()

    async def receive(self) -> Any:
        message = await super().receive()
        if self._holding:
            self.parse_held() if self._entry.stage is Stage.AUTHENTICATED else self._update_reading()
        return message

    async def send(self, message: Any) -> None:
        if (data := message.get("bytes")) and self._may_join(len(data)):
            if not self._joined_bytes:
                self.loop.call_soon(self._write_joined)
            self._joined_bytes += len(data)
            self.conn.send_binary(data)  # any other write takes it along, in order
            return
        await super().send(message)
        if message["type"] == "websocket.close":
            while self.queue.qsize() > 1:  # nothing will read these, and the last says that it has closed
                self.queue.get_nowait()
            self._on_closing()

    def check(self) -> None:
        super().check()
        self._control_frames = 0
        if self.transport.is_closing():
            self._on_closing()
        elif self._unfinished_bytes > limits.EARLY_BYTES and not self._is_blocked and self._entry.table:
            self._large_s += 1
            if self._large_s > limits.LARGE_MESSAGE_S:
                self._entry.table.on_slow_large(self._entry)

    def keepalive_timeout(self) -> None:
        if (self.read_paused or self._holding) and not self.close_sent:  # the answer may be behind held input
            self.pong_timer = self.loop.call_later(limits.PING_TIMEOUT_S, self.keepalive_timeout)
        else:
            super().keepalive_timeout()

    def handle_text(self, event: Frame) -> None:
        if self._count_data(event):
            super().handle_text(event)

    def handle_bytes(self, event: Frame) -> None:
        if self._count_data(event):
            super().handle_bytes(event)

    def handle_cont(self, event: Frame) -> None:
        if self._count_data(event, seen=event.fin or len(event.data) >= _SMALL_FRAME_BYTES):
            super().handle_cont(event)

    def handle_ping(self) -> None:
        if self._count_frame(seen=False):
            super().handle_ping()

    def handle_pong(self, event: Frame) -> None:
        if self._count_frame(seen=False):
            super().handle_pong(event)

    @property
    def _unfinished_bytes(self) -> int:
        return self._fragment_bytes + len(self.conn.reader.buffer)

    @property
    def _is_blocked(self) -> bool:
        """Whether no more may be parsed for now."""
        entry = self._entry
        if self.close_sent or not entry.table:
            return self._late_bytes > _LAST_BYTES
        if entry.stage is Stage.IN_CALL:
            return self._unfinished_bytes > limits.EARLY_BYTES and not entry.table.may_read_large(entry)
        most_bytes = limits.RESUME_BYTES if self._is_anonymous else limits.EARLY_BYTES
        return self.read_paused or self._unfinished_bytes > most_bytes

    def _may_join(self, size: int) -> bool:
        """Whether a binary frame may wait for the end of this pass. A second of Opus is then one write, and not 25."""
        is_open = self.handshake_complete and self.conn.state is State.OPEN and not self.transport.is_closing()
        return is_open and self.writable.is_set() and self._joined_bytes + size <= _JOINED_BYTES

    def _write_joined(self) -> None:
        self._joined_bytes = 0
        if (data := b"".join(self.conn.data_to_send())) and not self.transport.is_closing():
            self.transport.write(data)

    def _parse_some(self) -> None:
        """One read can hold tens of thousands of frames, so other calls get their turn in between."""
        self._parsed = 0
        while self._held and self._parsed < _FRAMES_AT_ONCE and not (self._is_blocked or self.transport.is_closing()):
            WebSocketsSansIOProtocol.data_received(self, self._take(_SLICE_BYTES))
            if self._is_anonymous:
                break
        if self._entry.resuming and not self._has_delivered and self._unfinished_bytes > limits.RESUME_BYTES:
            self._has_delivered = True
            self.queue.put_nowait({"type": "websocket.receive", "bytes": b""})  # it is refused, as the whole would be

    def _update_reading(self) -> None:
        blocked = self._is_blocked
        self._hold(blocked or bool(self._held), paused_by_uvicorn=self.read_paused, wants_turn=not blocked)
        if self._held and not (blocked or self._is_anonymous or self._later):
            self._later = self.loop.call_later(0.01, self._parse_later)

    def _parse_later(self) -> None:
        self._later = None
        self.parse_held()

    def _on_closing(self) -> None:
        if self._unfinished_bytes > _LAST_BYTES:
            self._stop_reading()
        self._entry.release()
        self._update_reading()

    def _stop_reading(self) -> None:
        """Closing at once would send a reset, which could cost the client the reason that it was given."""
        self._late_bytes = _LAST_BYTES + 1
        self._discard_input()
        if not self.transport.is_closing():
            self.transport.pause_reading()
            self.loop.call_later(2, self.transport.close)

    def _discard_input(self) -> None:
        self._held.clear()
        self.conn.reader.discard()
        self.frames, self._fragment_bytes = [], 0

    def _count_data(self, frame: Frame, *, seen: bool = True) -> bool:
        self._fragment_bytes += len(frame.data)
        if frame.fin:
            if self._entry.table:
                self._entry.table.end_large(self._entry)
            self._fragment_bytes, self._large_s, self._has_delivered = 0, 0, True
        return self._count_frame(seen=seen and not self.close_sent)

    def _count_frame(self, *, seen: bool) -> bool:
        self._parsed, self._control_frames = self._parsed + 1, self._control_frames + (not seen)
        if self._control_frames == limits.EVENTS_PER_S and not seen:
            self._stop_reading() if self.close_sent else self.abort()
        return self._control_frames < limits.EVENTS_PER_S
