"""A call, as its user sees it."""

from base64 import b64encode
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from ssl import SSLContext
from typing import Any
from urllib.parse import urlencode

import numpy as np
import orjson
from numpy.typing import ArrayLike

from duplex_bench.client.address import Address
from duplex_bench.client.connection import Connection
from duplex_bench.client.events import IMAGE, OPUS, PCM16, Audio, Event, Flush, Queued, is_later
from duplex_bench.client.history import CallHistory
from duplex_bench.client.opus import MicrophoneEncoder
from duplex_bench.errors import BenchError, CallFailedError
from duplex_model.engine import INPUT_RATE
from duplex_server.media.audio_codecs import encode_pcm16
from duplex_server.media.opus import has_opus


@asynccontextmanager
async def connect(
    url: str,
    *,
    key: str | None = None,
    agent: str | None = None,
    prompt: str | None = None,
    voice: str | None = None,
    tools: Sequence[Mapping[str, object]] | None = None,
    history: Sequence[Mapping[str, str]] | None = None,
    settings: Mapping[str, object] | None = None,
    extensions: Mapping[str, Any] | None = None,
    video: bool = False,
    half_duplex: bool = False,
    ssl: SSLContext | None = None,
    on_queued: Callable[[Queued], object] | None = None,
) -> AsyncIterator["Call"]:
    """Opens a call for the length of an `async with`. The lists and mappings are the protocol's own."""
    try:
        address = Address.parse(url, key)
    except BenchError as error:
        raise ValueError(str(error)) from None
    if agent:
        address = replace(address, query=f"{address.query}&{urlencode({'agent': agent})}")
    formats = (extensions or {}).get("audio")
    if isinstance(formats, Mapping) and "opus" in formats.values() and not has_opus():
        raise ImportError("Opus needs PyAV with libopus. Run `pip install av`, or ask for pcm16.")
    if history is not None:  # so that this call's own history has the caller's speech
        extensions = {"transcripts": True, **(extensions or {})}
    parts = {
        "system_prompt": prompt,
        "voice": voice,
        "tools": tools and [dict(tool) for tool in tools],
        "history": history and [dict(message) for message in history],
        "config": settings and dict(settings),
        "extensions": extensions,
    }
    payload = {name: part for name, part in parts.items() if part is not None}
    connection = await Connection.open(address, video, payload, ssl, half_duplex=half_duplex, on_queued=on_queued)
    try:
        yield Call(connection, history or (), transcripts=bool(extensions and extensions.get("transcripts")))
    finally:
        await connection.close()


class Call:
    """Made by `connect`. One task may send while another receives. Every method raises `CallFailedError` at its end."""

    def __init__(
        self, connection: Connection, history: Sequence[Mapping[str, str]] = (), *, transcripts: bool = False
    ) -> None:
        self.session_id: str = connection.created.get("session_id", "")
        self.engine: Mapping[str, Any] = connection.created.get("engine", {})
        self.extensions: Mapping[str, Any] = connection.granted
        self._connection = connection
        self._formats = connection.granted.get("audio")
        self._opus = MicrophoneEncoder() if self._formats and self._formats.get("input") == "opus" else None
        self._latest: int | None = None  # the reply whose audio was given last
        self._flushed: int | None = None
        self._history, self._transcripts = CallHistory(history), transcripts
        self._needs_transcripts = False  # the caller has spoken or cut a reply, and only the server knows the words
        connection.on_event = self._history.on_event

    @property
    def history(self) -> list[dict[str, str]]:
        """The conversation so far, for `connect`. It can still be read after the call."""
        if self._needs_transcripts and not self._transcripts:
            raise RuntimeError("The call has no transcripts, so its history would lack words. Connect with history=[].")
        return self._history.messages()

    async def send_audio(self, samples: ArrayLike) -> None:
        """Mono floats within ±1 at 16 kHz, of any length."""
        audio = np.asarray(samples)
        if audio.ndim != 1 or audio.dtype.kind != "f" or not np.isfinite(audio).all():
            raise ValueError(f"Audio must be one row of finite floats, and this is {audio.dtype} {audio.shape}.")
        self._needs_transcripts = self._needs_transcripts or bool(audio.any())
        for start in range(0, len(audio), INPUT_RATE):
            second = audio[start : start + INPUT_RATE].astype("<f4")
            if self._opus:
                for packet in self._opus.encode(second):
                    await self._connection.send_frame(OPUS, packet)
            elif self._formats:
                await self._connection.send_frame(PCM16, encode_pcm16(second))
            else:
                await self._send("input.append", input={"audio": b64encode(second.tobytes()).decode()})

    async def send_image(self, image: bytes) -> None:
        """A JPEG or PNG file, for the unit that takes the next sample."""
        if self._formats:
            await self._connection.send_frame(IMAGE, image)
        else:
            await self._send("input.append", perishable=True, input={"video_frames": [b64encode(image).decode()]})

    async def send_text(self, text: str) -> None:
        await self._send("input.standalone", contents=[{"kind": "text", "text": text}])
        self._needs_transcripts |= self._history.in_reply and not self.extensions.get("playback")
        self._history.add_text(text)

    async def respond(self, instructions: str | None = None) -> None:
        """Asks for a reply now, such as a greeting. If none will come, a `Notice` has the code `no_reply`."""
        await self._send("response.create", instructions=instructions)

    async def send_tool_result(self, tool_call_id: str, text: str) -> None:
        await self._send("input.tool_result", tool_call_id=tool_call_id, contents=[{"kind": "text", "text": text}])

    async def ack(self, reply: int, played_ms: float) -> None:
        """Says how much of a reply has left the loudspeaker."""
        self._history.on_played(reply, played_ms)
        await self._send("playback.ack", perishable=True, reply=reply, played_ms=round(played_ms))

    async def cancel(self, reply: int | None = None, played_ms: float | None = None) -> None:
        """Stops a reply, by default the current one. No more of its `Audio` is given."""
        self._drop(self._latest if reply is None else reply)
        self._needs_transcripts |= not self.extensions.get("playback")
        if played_ms is not None:
            self._history.on_played(reply, played_ms)
        await self._send("response.cancel", reply=reply, played_ms=None if played_ms is None else round(played_ms))

    async def pause(self) -> None:
        await self._send("session.pause")

    async def unpause(self) -> None:
        await self._send("session.unpause")

    async def receive(self) -> Event:
        """The next event. Cancelling this, as a timeout does, loses none."""
        while isinstance(event := await self._connection.receive(), Audio):
            _ = event.samples  # an Opus decoder must have every packet, in order
            if event.reply is None or self._flushed is None or is_later(event.reply, self._flushed):
                self._latest, self._flushed = event.reply, None
                return event
        if isinstance(event, Flush):
            self._drop(event.reply)
        return event

    async def __aiter__(self) -> AsyncIterator[Event]:
        """Ends when the `async with` is left, or when an agent or a backend hangs up."""
        try:
            while True:
                yield await self.receive()
        except CallFailedError as error:
            if not (self._connection.closed or error.code == "server_hangup"):
                raise

    def _drop(self, reply: int | None) -> None:
        if reply is not None and (self._flushed is None or is_later(reply, self._flushed)):
            self._flushed = reply

    async def _send(self, kind: str, *, perishable: bool = False, **fields: object) -> None:
        given = {name: value for name, value in fields.items() if value is not None}
        await self._connection.send(orjson.dumps({"type": kind, **given}), perishable=perishable)
