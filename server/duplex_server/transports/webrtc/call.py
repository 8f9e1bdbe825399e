"""Joins a peer connection to the server's own WebSocket route, which it calls as an ASGI server would.

So keys, admission, limits, agents, recording and a cluster's relay need know nothing of WebRTC.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress

import numpy as np
import orjson
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from duplex_model.engine import OUTPUT_RATE, Samples
from duplex_model.errors import BadInputError
from duplex_server import limits
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.events import Ended
from duplex_server.protocols.openbmb.protocol import OpenBMBProtocol
from duplex_server.transports.webrtc import pieces
from duplex_server.transports.webrtc.bridges import Json, NewBridge
from duplex_server.transports.webrtc.ice import UdpAddress
from duplex_server.transports.webrtc.native import NativeBridge
from duplex_server.transports.webrtc.peer import KeyFrame, Offer, Peer

log = logging.getLogger(__name__)

DecodeFrame = Callable[[KeyFrame], Awaitable[bytes]]
"""Gives a JPEG file. Raises `BadInputError`."""

_MESSAGE_SAMPLES = OUTPUT_RATE // 25
_MOST_SPEECH = 600 * OUTPUT_RATE
_GONE: Message = {"type": "websocket.disconnect", "code": 1006}
_TOO_LARGE = "An event was larger than the data channel takes, and was left out."
_TOO_MANY_OFFERS = (
    f"This key has {limits.WEBRTC_UNJOINED_OFFERS} WebRTC offers whose callers have not connected and sent an event."
)

_running: set[asyncio.Task[None]] = set()
_unjoined = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(limits.WEBRTC_UNJOINED_OFFERS))  # by key


class RefusedCallError(Exception):
    """Its argument is the `error` object of the server's event."""


class WebRtcCall:
    def __init__(self, offer: Offer, bridge: NewBridge, decode_frame: DecodeFrame) -> None:
        self._peer, self._decode_frame = Peer(offer), decode_frame
        self._bridge = bridge(self._peer.player, self._send_to_server, self._send_to_caller)
        self._peer.on_audio, self._peer.on_text, self._peer.on_key_frame = self._on_audio, self._on_text, self._on_frame
        self._peer.on_stall, self._peer.on_outage = self._bridge.on_stall, self._bridge.on_outage
        self._inbox = asyncio.Queue[Message]()  # for the server
        self._inbox_bytes = 0
        self._microphone: list[Samples] = []
        self._decoding: asyncio.Task[None] | None = None
        self._awaited = ""
        self._ready = asyncio.get_running_loop().create_future()
        self._over = asyncio.Event()

    async def open(
        self, app: ASGIApp, scope: Scope, first: Json | None, awaited: str, address: UdpAddress
    ) -> tuple[Json, str]:
        """Sends `first`, and returns the session of the event `awaited` and the SDP answer. The call then runs on.

        No port is opened before the call has a slot. Raises `RefusedCallError` or `EndOfCallError`.
        """
        self._awaited, answered = awaited, asyncio.Event()
        self._inbox.put_nowait({"type": "websocket.connect"})
        if first:
            self._send_to_server(first)
        _running.add(task := asyncio.create_task(self._run(app, scope, answered)))
        task.add_done_callback(_running.discard)
        try:
            return await self._ready, await self._peer.answer(address)
        except BaseException:
            self._hang_up()
            raise
        finally:
            answered.set()

    async def _run(self, app: ASGIApp, scope: Scope, answered: asyncio.Event) -> None:
        async def watch() -> None:
            await answered.wait()
            await self._peer.watch()
            self._hang_up()

        watching = asyncio.create_task(watch())
        try:
            await app(scope, self._receive, self._send)
        except Exception:  # the call's boundary, as an ASGI server's is
            log.exception("A WebRTC call failed.")
        finally:
            self._over.set()
            for task in filter(None, (watching, self._decoding)):
                task.cancel()
            if not self._ready.done():
                self._ready.set_exception(EndOfCallError(Cause.FAULT, "The call ended before it began."))
            await answered.wait()
            await self._peer.close()

    def _hang_up(self) -> None:
        self._over.set()
        self._inbox.put_nowait(_GONE)

    async def _receive(self) -> Message:
        message = await self._inbox.get()
        self._inbox_bytes -= len(message.get("text") or message.get("bytes", b""))
        return message

    async def _send(self, message: Message) -> None:
        if message["type"] != "websocket.send" or self._over.is_set():
            return
        if message.get("text") is None:
            self._bridge.from_server_binary(message["bytes"])
        else:
            self._on_event(message["text"])
        if self._peer.player.waiting > _MOST_SPEECH:
            self._hang_up()

    def _on_event(self, text: str) -> None:
        event = orjson.loads(text)
        if not self._ready.done() and event["type"] == "error":
            self._ready.set_exception(RefusedCallError(event["error"]))
        elif not self._ready.done() and event["type"] == self._awaited:
            self._ready.set_result(event["session"])
        if self._bridge.from_server(event) and not self._write(text):
            error = {"type": "server_error", "code": "message_too_large", "message": _TOO_LARGE}
            self._send_to_caller({"type": "error", "event_id": event.get("event_id"), "error": error})

    def _write(self, text: str) -> bool:
        return self._peer.send(text)

    def _send_to_caller(self, event: Json) -> None:
        self._write(orjson.dumps(event).decode())

    def _send_to_server(self, event: Json | bytes) -> None:
        self._put(event if isinstance(event, bytes) else orjson.dumps(event).decode())

    def _put(self, data: str | bytes) -> None:
        if self._over.is_set():
            return
        self._inbox_bytes += len(data)
        self._inbox.put_nowait({"type": "websocket.receive", "text" if isinstance(data, str) else "bytes": data})
        if self._inbox_bytes > limits.WEBRTC_EVENT_BYTES or self._inbox.qsize() > limits.EVENT_BURST:
            self._hang_up()

    def _on_text(self, text: str) -> None:
        if (passed := self._bridge.from_caller(text)) is not None:
            self._put(passed)

    def _on_audio(self, samples: Samples) -> None:
        self._microphone.append(samples)
        if sum(map(len, self._microphone)) >= _MESSAGE_SAMPLES:
            pieces, self._microphone = self._microphone, []
            self._bridge.from_microphone(np.concatenate(pieces))

    def _on_frame(self, frame: KeyFrame) -> None:
        async def send() -> None:
            with suppress(BadInputError):  # the next one comes in a second
                self._bridge.from_camera(await self._decode_frame(frame))

        if not self._over.is_set() and (self._decoding is None or self._decoding.done()):
            self._decoding = asyncio.create_task(send())


class NativeCall(WebRtcCall):
    """It asks for a slot only at the caller's first message.

    So an offer that never connects takes none, and the queue and refusals reach the caller as they do on a WebSocket.
    """

    def __init__(self, offer: Offer, decode_frame: DecodeFrame) -> None:
        """Raises `EndOfCallError`."""
        if not offer.has_events:
            raise EndOfCallError(Cause.BAD_REQUEST, "The offer cannot be answered: it has no data channel for events.")
        super().__init__(offer, NativeBridge, decode_frame)
        self._joiner, self._joined = pieces.Joiner(), asyncio.Event()
        self._ready.set_result({})  # the answer waits for no event

    async def accept(self, app: ASGIApp, scope: Scope, address: UdpAddress, key_name: str) -> str:
        """Returns the SDP answer. The call then runs on. Raises `EndOfCallError`."""

        async def run_once_joined(scope: Scope, receive: Receive, send: Send) -> None:
            with suppress(TimeoutError):  # a second more, so that the peer is first to log one that did not connect
                await asyncio.wait_for(self._joined.wait(), limits.WEBRTC_CONNECT_SECONDS + 1)
            _unjoined[key_name].release()
            if self._joined.is_set() and not self._over.is_set():
                await app(scope, receive, send)

        try:  # callers who come in a burst soon make room, and abandoned offers do not
            await asyncio.wait_for(_unjoined[key_name].acquire(), limits.WEBRTC_OFFER_WAIT_SECONDS)
        except TimeoutError:
            raise EndOfCallError(Cause.KEY_LIMIT, _TOO_MANY_OFFERS, limits.WEBRTC_CONNECT_SECONDS) from None
        return (await self.open(run_once_joined, scope, None, "", address))[1]

    def _hang_up(self) -> None:
        super()._hang_up()
        self._joined.set()

    def _write(self, text: str) -> bool:
        return all(map(self._peer.send, pieces.split(text)))

    def _on_text(self, text: str) -> None:
        self._joined.set()
        try:
            if not self._over.is_set() and (whole := self._joiner.add(text)) is not None:
                super()._on_text(whole)
        except EndOfCallError as error:
            for message in OpenBMBProtocol({}).encode(Ended(error.cause, str(error))):
                self._write(str(message.data))
            self._hang_up()

    def _on_frame(self, frame: KeyFrame) -> None:
        if self._joined.is_set():
            super()._on_frame(frame)
