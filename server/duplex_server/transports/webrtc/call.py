"""Joins a peer connection to the server's own WebSocket route, which it calls as an ASGI server would.

So keys, admission, limits, agents, recording and a cluster's relay need know nothing of WebRTC.
"""

import asyncio
import base64
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

import numpy as np
import orjson
from starlette.types import ASGIApp, Message, Scope

from duplex_model.engine import OUTPUT_RATE, Samples
from duplex_model.errors import BadInputError
from duplex_server import limits
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.transports.webrtc.bridges import Json, NewBridge
from duplex_server.transports.webrtc.ice import UdpAddress
from duplex_server.transports.webrtc.peer import KeyFrame, Offer, Peer

log = logging.getLogger(__name__)

DecodeFrame = Callable[[KeyFrame], Awaitable[bytes]]
"""Gives a JPEG file. Raises `BadInputError`."""

_MESSAGE_SAMPLES = OUTPUT_RATE // 25
_MOST_SPEECH = 600 * OUTPUT_RATE
_GONE: Message = {"type": "websocket.disconnect", "code": 1006}
_TOO_LARGE = "An event was larger than the data channel takes, and was left out."

_running: set[asyncio.Task[None]] = set()


class RefusedCallError(Exception):
    """Its argument is the `error` object of the server's event."""


class WebRtcCall:
    def __init__(self, offer: Offer, bridge: NewBridge, decode_frame: DecodeFrame) -> None:
        self._peer, self._decode_frame = Peer(offer), decode_frame
        self._bridge = bridge(self._peer.player, self._send_to_server, self._send_to_caller)
        self._peer.on_audio, self._peer.on_text, self._peer.on_key_frame = self._on_audio, self._on_text, self._on_frame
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
        self._inbox_bytes -= len(message.get("text", ""))
        return message

    async def _send(self, message: Message) -> None:
        if message["type"] != "websocket.send" or self._over.is_set():
            return
        event = orjson.loads(text := message["text"])
        if not self._ready.done() and event["type"] == "error":
            self._ready.set_exception(RefusedCallError(event["error"]))
        elif not self._ready.done() and event["type"] == self._awaited:
            self._ready.set_result(event["session"])
        if self._bridge.from_server(event) and not self._peer.send(text):
            error = {"type": "server_error", "code": "message_too_large", "message": _TOO_LARGE}
            self._send_to_caller({"type": "error", "event_id": event["event_id"], "error": error})
        if self._peer.player.waiting > _MOST_SPEECH:
            self._hang_up()

    def _send_to_caller(self, event: Json) -> None:
        self._peer.send(orjson.dumps(event).decode())

    def _send_to_server(self, event: Json) -> None:
        self._put(orjson.dumps(event).decode())

    def _put(self, text: str) -> None:
        if self._over.is_set():
            return
        self._inbox_bytes += len(text)
        self._inbox.put_nowait({"type": "websocket.receive", "text": text})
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
                image = base64.b64encode(await self._decode_frame(frame)).decode()
                self._send_to_server({"type": "input_video_frame.append", "image": image})

        if not self._over.is_set() and (self._decoding is None or self._decoding.done()):
            self._decoding = asyncio.create_task(send())
