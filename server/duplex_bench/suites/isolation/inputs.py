"""Costly inputs, each as large as the server's limits allow, and ordinary ones whose size can be chosen."""

import asyncio
import io
import resource
import wave
from base64 import b64encode
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import cache
from urllib.parse import urlsplit

import httpx
import numpy as np
import orjson
from PIL import Image
from websockets.asyncio.client import ClientConnection
from websockets.exceptions import WebSocketException

from duplex_bench.client.address import Address
from duplex_bench.client.connection import open_socket
from duplex_bench.simulation.clips import camera_frame, loud_spans
from duplex_bench.simulation.plan import SAMPLE_CALL
from duplex_model.engine import INPUT_RATE, Samples
from duplex_model.speech.media import read_audio
from duplex_server import limits
from duplex_server.media.audio_codecs import encode_pcm16
from duplex_server.protocols.wire_json import Json

ANSWERED = "answered"
_TIMEOUT_S = 120.0
_SILENT_CONNECTIONS = 8300
_INIT: Json = {"type": "session.init", "payload": {}}
_RESPOND: Json = {"type": "response.create"}
_SENTENCE = "The ferry leaves the north pier at nine. "
_ANSWER_TOKENS = 8
_SPOKEN = {"modalities": ["text", "audio"], "audio": {"voice": "default", "format": "wav"}}


class Sender:
    """A client of the costly key. It counts what the server made of its input."""

    def __init__(self, address: Address, http: httpx.AsyncClient) -> None:
        self.address, self.http = address, http
        self.outcomes = Counter[str]()

    @classmethod
    @asynccontextmanager
    async def open(cls, address: Address) -> AsyncIterator["Sender"]:
        url = address.http_url
        async with httpx.AsyncClient(
            base_url=url, headers=address.headers, timeout=_TIMEOUT_S, trust_env=False
        ) as http:
            yield cls(address, http)

    async def request(self, method: str, path: str, body: bytes | None = None) -> None:
        response = await self.http.request(method, path, content=body)
        self.outcomes[ANSWERED if response.is_success else response.json()["error"]["message"]] += 1

    async def chat(self, *contents: object, **fields: object) -> None:
        messages = [{"role": "user", "content": content} for content in contents]
        body = {"model": "any", "messages": messages, "max_tokens": _ANSWER_TOKENS, **fields}
        await self.request("POST", "/v1/chat/completions", orjson.dumps(body))

    async def call(self, query: str, messages: Iterable[Json | bytes], until: str) -> None:
        """Sends as fast as the server reads, and hangs up at the first event of the type `until`."""
        url = f"ws://{self.address.root}/v1/realtime?{query}"
        async with open_socket(self.address, url) as socket, asyncio.TaskGroup() as tasks:
            sending = tasks.create_task(_send_all(socket, messages))
            with suppress(WebSocketException):
                async for data in socket:
                    event = orjson.loads(data)
                    if problem := event.get("error", event).get("message"):
                        self.outcomes[problem] += 1
                    if event["type"] == until:
                        self.outcomes[ANSWERED] += 1
                        break
            sending.cancel()
            socket.transport.abort()

    async def audio(self, messages: Iterable[bytes]) -> None:
        await self.call("mode=audio", (_INIT, *messages, {"type": "session.close"}), "session.closed")

    async def video(self, messages: Iterable[bytes]) -> None:
        """Hangs up once the first has been answered."""
        await self.call("mode=video", (_INIT, *messages), "response.output.delta")

    async def openai(self, events: Iterable[Json | bytes]) -> None:
        await self.call("model=any", (*events, _RESPOND), "response.done")


async def _send_all(socket: ClientConnection, messages: Iterable[Json | bytes]) -> None:
    with suppress(WebSocketException):
        for message in messages:
            await socket.send(message if isinstance(message, bytes) else orjson.dumps(message), text=True)
            await asyncio.sleep(1 / limits.EVENTS_PER_S)


def _text(data: bytes) -> str:
    return b64encode(data).decode()


def _saved(image: Image.Image, kind: str, **options: object) -> bytes:
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def _speech(seconds: int) -> Samples:
    """The shipped questions, without their pauses."""
    clip = read_audio(SAMPLE_CALL)
    return np.resize(np.concatenate([clip[start:end] for start, end in loud_spans(clip)]), seconds * INPUT_RATE)


@cache
def _wav(seconds: int) -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as wav:
        wav.setparams((1, 2, INPUT_RATE, 0, "NONE", ""))
        wav.writeframes(encode_pcm16(_speech(seconds)))
    return file.getvalue()


@cache
def _frames_message(empty_scans: int) -> bytes:
    """Eight progressive frames of 25 million pixels."""
    jpeg = _saved(Image.new("RGB", (5000, 5000), "grey"), "JPEG", progressive=True)
    scan = jpeg[(start := jpeg.rindex(b"\xff\xda")) : start + 2 + int.from_bytes(jpeg[start + 2 : start + 4])]
    frames = [_text(jpeg[:-2] + scan * empty_scans + jpeg[-2:])] * limits.FRAMES_PER_MESSAGE
    media = {"video_frames": frames, "max_slice_nums": 2, "audio": _text(bytes(4 * INPUT_RATE))}
    return orjson.dumps({"type": "input.append", "input": media})


@cache
def _audio_message() -> bytes:
    return orjson.dumps({"type": "input.append", "input": {"audio": _text(_speech(196).astype("<f4").tobytes())}})


@cache
def _largest_picture() -> bytes:
    return _saved(Image.new("RGBA", (8000, 8000)), "PNG")


def _picture_part(data: bytes) -> Json:
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{_text(data)}"}}


def _audio_part(seconds: int) -> Json:
    return {"type": "input_audio", "input_audio": {"data": _text(_wav(seconds)), "format": "wav"}}


def _item(**item: object) -> Json:
    return {"type": "conversation.item.create", "item": item}


def _message(text: str) -> Json:
    return _item(type="message", role="user", content=[{"type": "input_text", "text": text}])


def _words(characters: int, number: int = 0) -> str:
    """`number` keeps the server from reusing what it knows of the last."""
    return f"{number}. {_SENTENCE * (characters // len(_SENTENCE) + 1)}"[:characters]


def _tools(count: int, characters: int, number: int = 0) -> list[Json]:
    return [{"type": "function", "name": f"f{at}", "description": _words(characters, number)} for at in range(count)]


def _update(**session: object) -> Json:
    return {"type": "session.update", "session": {"type": "realtime", **session}}


def _results(count: int, characters: int) -> Iterator[Json]:
    for number in range(count):
        yield _item(type="function_call", call_id=f"c{number}", name="f", arguments="{}")
        yield _item(type="function_call_output", call_id=f"c{number}", output=_words(characters, number))


def _prompts() -> Iterator[Json]:
    for number in range(100):
        yield _update(instructions=_words(limits.PROMPT_CHARACTERS if number % 2 else 1500, number))
        yield _update(tools=_tools(limits.TOOLS, 900, number))


async def _add_voices(sender: Sender, count: int) -> None:
    for number in range(len((await sender.http.get("/v1/voices")).json()["data"]), count):
        await sender.request("POST", f"/v1/voices?name=v{number}", _wav(10))


async def _list_voices(sender: Sender) -> None:
    await _add_voices(sender, limits.VOICES)
    await asyncio.gather(*(sender.request("GET", "/v1/voices") for _ in range(100)))


async def _replace_voices(sender: Sender, count: int) -> None:
    for voice in (await sender.http.get("/v1/voices")).json()["data"]:
        await sender.http.delete(f"/v1/voices/{voice['id']}")
    await _add_voices(sender, count)
    await sender.request("GET", "/v1/voices")


async def _unfinished_frames(sender: Sender) -> None:
    """Thirty sockets that ask to resume with an expired token, and send all but the end of the largest message."""
    minted = await sender.http.post("/v1/realtime/client_secrets", json={"expires_after": {"seconds": 1}})
    address, size = replace(sender.address, key=minted.json()["value"]), limits.SOCKET_MESSAGE_BYTES
    await asyncio.sleep(2)

    async def hold() -> None:
        with suppress(OSError, WebSocketException):
            async with open_socket(address, f"ws://{address.root}/v1/realtime?mode=audio&resume=1") as socket:
                socket.transport.write(b"\x81\xff" + size.to_bytes(8) + bytes(4))
                for _ in range(size // 2**20 - 1):
                    if not socket.transport.is_closing():
                        socket.transport.write(bytes(2**20))
                        await socket.drain()
                await socket.wait_closed()
        sender.outcomes["closed"] += 1

    await asyncio.gather(*(hold() for _ in range(30)))


async def _silent_connections(sender: Sender) -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    server = urlsplit(sender.address.http_url)
    async with AsyncExitStack() as held:
        for _ in range(min(_SILENT_CONNECTIONS, most - 256)):
            with suppress(ConnectionError):
                held.callback((await asyncio.open_connection(server.hostname, server.port))[1].close)
                sender.outcomes["connected"] += 1
        await asyncio.sleep(limits.REQUEST_TIMEOUT_S)


async def _unreadable_replies(sender: Sender) -> None:
    """The suite's chat server repeats what it is told."""
    for text in ("\u0e01" * 140, "\u2265" * 100, "9" * 1000):
        await sender.openai([_message(text)])


_VISION, _ENGINES, _ECHO = ("minicpmo",), ("minicpmo", "cascade"), ("cascade-url",)

COSTLY: Mapping[str, tuple[Callable[[Sender], Awaitable[None]], tuple[str, ...]]] = {
    "scans": (lambda sender: sender.video([_frames_message(100_000)]), _VISION),
    "frames": (lambda sender: sender.video([_frames_message(0)] * 8), _VISION),
    "picture": (lambda sender: sender.chat([_picture_part(_largest_picture())] * 16), _VISION),
    "emoji": (lambda sender: sender.openai([orjson.dumps(_message("\U0001f600" * 16_000))] * 600), _ENGINES),
    "texts": (lambda sender: sender.openai(_message(_words(2000, number)) for number in range(600)), _ENGINES),
    "results": (lambda sender: sender.openai(_results(256, limits.PROMPT_CHARACTERS)), (*_ENGINES, *_ECHO)),
    "prompts": (lambda sender: sender.openai(_prompts()), (*_ENGINES, *_ECHO)),
    "audio": (lambda sender: sender.audio([_audio_message()] * 4), _ENGINES),
    "clip": (lambda sender: sender.chat([_audio_part(limits.MEDIA_SECONDS - 1)]), _ENGINES),
    "chat": (lambda sender: sender.chat(_words(2500), max_tokens=256, **_SPOKEN), _ENGINES),
    "voices": (_list_voices, _ENGINES),
    "sockets": (_unfinished_frames, _ENGINES),
    "silence": (_silent_connections, _ENGINES),
    "speech": (_unreadable_replies, _ECHO),
}
"""Each is repeated for as long as the healthy call lasts, on these servers."""

_SHORT = _update(max_output_tokens=_ANSWER_TOKENS)

SCALED: Mapping[str, tuple[Callable[[Sender, int], Awaitable[None]], int, tuple[str, ...]]] = {
    "chat's messages": (lambda sender, size: sender.chat(*(_words(30, at) for at in range(size))), 6, _ENGINES),
    "chat's characters": (lambda sender, size: sender.chat(_words(size)), 2000, _ENGINES),
    "chat's seconds": (lambda sender, size: sender.chat([_audio_part(size)]), 10, _ENGINES),
    "chat's pictures": (lambda sender, size: sender.chat([_picture_part(camera_frame())] * size), 4, _VISION),
    "items": (
        lambda sender, size: sender.openai([_SHORT, *(_message(_words(60, at)) for at in range(size))]),
        50,
        (*_ENGINES, *_ECHO),
    ),
    "tools": (
        lambda sender, size: sender.openai([_SHORT, _update(tools=_tools(size, 100)), _message("Hello.")]),
        6,
        (*_VISION, *_ECHO),
    ),
    "tool results": (lambda sender, size: sender.openai([_SHORT, *_results(size, 1000)]), 10, (*_VISION, *_ECHO)),
    "voices": (_replace_voices, 10, _VISION),
}
"""Each is sent at its usual size and at ten times that, on these servers."""
