"""The real HTTP server on the test's own loop, in front of the fake engine, and the parts of requests."""

import asyncio
import base64
import json
import socket
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

import httpx
import openai

from duplex_server.app import create_app
from duplex_server.auth.access import Access
from duplex_server.transports.http_server import HttpServer


class Api:
    def __init__(self, server, port, http):
        self.server, self.port, self.http = server, port, http
        self.sdk = openai.AsyncOpenAI(**sdk_options(f"http://127.0.0.1:{port}", openai.DefaultAsyncHttpxClient))

    @property
    def engine(self):
        return self.server.context.engine

    async def post(self, content="one two", **fields):
        return await self.http.post("/v1/chat/completions", json=body(content, **fields))

    async def create(self, content="one two", **fields):
        return await self.sdk.chat.completions.create(**body(content, **fields))

    async def streamed(self, content="one two", **fields):
        """What the SDK makes of the stream."""
        async with self.sdk.chat.completions.stream(**body(content, **fields)) as stream:
            await stream.until_done()
            return stream.current_completion_snapshot

    async def add_voice(self, name, data, **options):
        return await self.http.post("/v1/voices", params={"name": name}, content=data, **options)

    @asynccontextmanager
    async def raw(self, data, length=None):
        """A chat request on a bare socket that buffers little."""
        end = socket.socket()
        end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        end.connect(("127.0.0.1", self.port))
        reader, writer = await asyncio.open_connection(sock=end)
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        writer.write(b"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\n")
        writer.write(b"Content-Length: %d\r\n\r\n%b" % (length or len(data), data))
        try:
            yield reader
        finally:
            writer.transport.abort()


@asynccontextmanager
async def listening(server, key=None):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        app = create_app(server.sessions, Access(replace(server.context.options, api_key=key)))
        port = listener.getsockname()[1]
        try:
            async with (
                HttpServer(app, None, partial(server.coordinator.count, "connections_dropped")).serving(listener),
                httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as http,
            ):
                api = Api(server, port, http)
                async with api.sdk:
                    yield api
        finally:
            await server.coordinator.media.close()


def sdk_options(url, client):
    return {"base_url": f"{url}/v1", "api_key": "unused", "max_retries": 0, "http_client": client(trust_env=False)}


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


def body(content, **fields):
    return {"model": "any", "messages": [{"role": "user", "content": content}], **fields}


def refusal(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def spoken(name="pcm16", voice="alloy", **more):
    return {"modalities": ["text", "audio"], "audio": {"voice": voice, "format": name, **more}}


def audio_part(data):
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(data).decode(), "format": "wav"}}


def file_part(data, kind="image_url"):
    return {"type": kind, kind: {"url": f"data:image/png;base64,{base64.b64encode(data).decode()}"}}
