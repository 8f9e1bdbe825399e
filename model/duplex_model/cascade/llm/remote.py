"""A chat model behind an OpenAI-compatible server, such as Ollama, llama.cpp or vLLM."""

import asyncio
import contextlib
import ipaddress
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from dataclasses import astuple
from typing import Any

import httpx

from duplex_model.cascade.llm import CHARACTERS_PER_TOKEN, ChatError, Message, ReplyOptions
from duplex_model.cascade.llm.stream_parsers import CallParser, EventParser, ReasoningFilter, field_at
from duplex_model.engine import Tool, ToolCall
from duplex_model.errors import StartupError
from duplex_model.tools import declarations

TEXT_TIMEOUT_S = 60.0  # for each piece of text; a server may load its model before the first
CONNECT_TIMEOUT_S = 5.0
LIST_TIMEOUT_S = 10.0
MAX_BODY_BYTES = 8 << 20
_REFUSED = (401, 403)
_MAX_ERROR_BYTES = 1 << 14


class RemoteChat:
    def __init__(self, complete: Callable[[dict[str, Any]], AsyncGenerator[Any]]) -> None:
        self._complete = complete
        self.hit_limit = False

    async def prepare(self, messages: Sequence[Message]) -> None:
        """Servers cache the prefixes of recent requests themselves."""

    async def reply(self, messages: Sequence[Message], options: ReplyOptions) -> AsyncGenerator[str | ToolCall]:
        max_tokens, temperature, seed, tools, must_call = options
        request = {
            "messages": _on_the_wire(messages),
            "max_tokens": max_tokens,
            "temperature": temperature,
            "seed": seed % 2**31,
            "stream": True,
        }
        if tools:
            request |= {"tools": declarations(tools)} | ({"tool_choice": "required"} if must_call else {})
        limit = room = max_tokens * CHARACTERS_PER_TOKEN  # for a server that ignores max_tokens
        thoughts, parser, self.hit_limit = ReasoningFilter(), CallParser(), False
        async with contextlib.aclosing(self._complete(request)) as choices:
            while room > 0 and (piece := await self._next_piece(choices, thoughts, parser)):
                yield _encodable(piece[:room])
                room -= len(piece)
        self.hit_limit |= room <= 0
        calls = [_checked(call, tools) for call in parser.finish()]
        if room == limit and not calls:
            raise ChatError(
                "The chat server's reply had no text. A model that reasons first must have that turned off."
            )
        for call in calls:
            yield call

    async def _next_piece(self, choices: AsyncIterator[Any], thoughts: ReasoningFilter, parser: CallParser) -> str:
        """Empty at the end. Only text resets the timeout, since keep-alives and reasoning can go on for ever."""
        try:
            async with asyncio.timeout(TEXT_TIMEOUT_S):
                async for choice in choices:
                    self.hit_limit |= field_at(choice, "finish_reason") == "length"
                    parser.feed(field_at(choice, "delta", "tool_calls"))
                    content = field_at(choice, "delta", "content")
                    if isinstance(content, str) and (piece := thoughts.feed(content)):
                        return piece
        except TimeoutError:
            raise ChatError(f"The chat server sent no text for {TEXT_TIMEOUT_S:g} s.") from None
        return thoughts.flush()

    def close(self) -> None:
        """Each reply closes its own connection."""


def _on_the_wire(messages: Sequence[Message]) -> list[dict[str, object]]:
    sent: list[dict[str, object]] = []
    for role, text, _, call in messages:
        if call:
            if not sent or sent[-1]["role"] != "assistant":
                sent.append({"role": "assistant", "content": ""})
            function = {"name": call.name, "arguments": call.arguments}
            sent[-1]["tool_calls"] = [{"id": call.id, "type": "function", "function": function}]
        sent.append({"role": role, "content": text} | ({"tool_call_id": call.id} if call else {}))
    return sent


def _checked(call: ToolCall, tools: Sequence[Tool]) -> ToolCall:
    """An invalid call would also break every later request, which repeats it."""
    if call.name not in {tool.name for tool in tools}:
        raise ChatError(f"The chat model called {call.name[:64]!a}, which is not one of the tools.")
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(json.loads(call.arguments), dict):
            return ToolCall(call.id, call.name, _encodable(call.arguments))
    raise ChatError(f"The chat model's arguments for {call.name} are not a whole JSON object.")


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


class _StatusError(ChatError):
    def __init__(self, status: int, detail: str) -> None:
        super().__init__(f"The chat server answered with HTTP {status}{f': {detail}' if detail else ''}.")
        self.status = status


def _api_root(url: str) -> httpx.URL:
    try:
        parsed = httpx.URL(url.strip())
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host or not 0 <= (parsed.port or 0) < 65536:
        raise StartupError("The chat server's URL is not valid.", "Give one such as http://localhost:11434/v1.")
    path = parsed.path.rstrip("/").removesuffix("/chat/completions")
    if not any(part[:1] == "v" and part[1:2].isdigit() for part in path.split("/")):
        path += "/v1"
    return parsed.copy_with(path=path)


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


async def _read(response: httpx.Response, limit_bytes: int) -> bytes:
    body = bytearray()
    async for chunk in response.aiter_bytes():
        body += chunk
        if len(body) >= limit_bytes:
            break
    return bytes(body[:limit_bytes])


def _parse(data: bytes | str) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None


class RemoteChatModel:
    """One pool of connections for all calls. No message of its errors holds the API key."""

    takes_tools = True

    def __init__(self, root: httpx.URL, name: str, api_key: str | None, window_tokens: int) -> None:
        self.name = name
        self.window_tokens = window_tokens
        self._root = root
        self._secrets = [secret for secret in (api_key, root.password) if secret]
        self._client = httpx.AsyncClient(
            # Not left in the URL, which httpx logs.
            auth=(root.username, root.password) if root.userinfo and not api_key else None,
            headers={"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
            timeout=httpx.Timeout(None, connect=CONNECT_TIMEOUT_S),
            # A client that is given its transport ignores the environment's proxies.
            transport=httpx.AsyncHTTPTransport() if _is_loopback(root.host) else None,
        )

    @classmethod
    async def connect(cls, url: str, model: str | None, api_key: str | None, window_tokens: int) -> "RemoteChatModel":
        api_key = (api_key or "").strip()
        if not (api_key.isascii() and api_key.isprintable()):
            raise StartupError("The chat server's API key has characters that HTTP cannot carry.", "Copy it again.")
        self = cls(_api_root(url), model or "", api_key, window_tokens)
        try:
            await self._choose_model()
        except BaseException:
            await self.close()
            raise
        return self

    def count_tokens(self, message: Message) -> int:
        """The tokenizer is unknown. English takes four bytes a token, but digits and punctuation often one."""
        data = "".join([message.text, *(astuple(message.call) if message.call else ())]).encode(errors="replace")
        plain = sum(byte == 32 or 97 <= byte <= 122 for byte in data)
        return 8 + (plain + 2) // 3 + len(data) - plain

    def open(self) -> RemoteChat:
        return RemoteChat(self.complete)

    async def close(self) -> None:
        await self._client.aclose()

    async def complete(self, request: dict[str, Any]) -> AsyncGenerator[Any]:
        """The first choice of each event, as parsed."""
        parser, finished = EventParser(), False
        async with self._request("POST", "chat/completions", request | {"model": self.name}) as response:
            async for chunk in response.aiter_bytes():
                if response.num_bytes_downloaded > MAX_BODY_BYTES:
                    raise ChatError("The chat server's reply is too large.")
                for data in parser.feed(chunk):
                    if data.strip() == "[DONE]":
                        return
                    if not isinstance(event := _parse(data), dict):
                        raise ChatError("The chat server sent an event that is not a JSON object.")
                    if event.get("error") or event.get("object") == "error":
                        raise ChatError(f"The chat server failed: {self._detail(event) or 'it gave no reason'}.")
                    finished |= bool(field_at(event, "choices", 0, "finish_reason"))
                    yield field_at(event, "choices", 0)
        if not finished:
            raise ChatError("The chat server did not stream a whole reply.")

    async def _choose_model(self) -> None:
        where = f"{self._root.scheme}://{self._root.netloc.decode()}{self._root.path}"
        check_url = f"Check that {where} is the address of an OpenAI-compatible API."
        try:
            async with asyncio.timeout(LIST_TIMEOUT_S), self._request("GET", "models") as response:
                listing = _parse(await _read(response, MAX_BODY_BYTES))
            await self._try_key()
        except _StatusError as error:
            if error.status in _REFUSED:
                raise StartupError(str(error), f"Give an API key that {where} accepts.") from None
            raise StartupError(str(error), "Wait until it is ready." if error.status == 503 else check_url) from None
        except (ChatError, TimeoutError) as error:
            cause = str(error) or "The chat server did not answer in time."
            raise StartupError(cause, f"Start the server at {where}, or correct --llm-url.") from None
        if not isinstance(listing, dict) or not isinstance(entries := listing.get("data", 0) or [], list):
            raise StartupError("The chat server did not answer with a list of models.", check_url)
        models = {entry["id"]: entry for entry in entries if isinstance(field_at(entry, "id"), str)}
        if not models:
            raise StartupError(f"The chat server at {where} lists no models.", "Load one, as with `ollama pull`.")
        self.name = self.name or next(iter(models))
        entry = models.get(self.name) or models.get(f"{self.name}:latest")  # Ollama's default tag
        if entry is None:
            raise StartupError(
                f"The chat server at {where} has no model {self.name}.",
                f"Load it there, or choose one that it lists: {self._safe(', '.join(models))}.",
            )
        for limit in (entry.get("max_model_len"), field_at(entry, "meta", "n_ctx")):  # vLLM's, and llama.cpp's
            if isinstance(limit, int) and limit > 0:
                self.window_tokens = min(self.window_tokens, limit)

    async def _try_key(self) -> None:
        """llama.cpp lists its models for anyone. An empty request costs nothing, and its key is checked first."""
        try:
            async with asyncio.timeout(LIST_TIMEOUT_S), self._request("POST", "chat/completions", {}):
                pass
        except _StatusError as error:
            if error.status in _REFUSED:
                raise

    @contextlib.asynccontextmanager
    async def _request(self, method: str, path: str, body: object = None) -> AsyncIterator[httpx.Response]:
        url = self._root.copy_with(path=f"{self._root.path}/{path}", username="", password="")
        # Not httpx's own encoding, which fails on the lone surrogates that a caller's JSON can carry.
        content, headers = (None, None) if body is None else (json.dumps(body), {"Content-Type": "application/json"})
        try:
            async with self._client.stream(method, url, content=content, headers=headers) as response:
                if response.status_code in _REFUSED:  # servers quote parts of the key in these
                    raise _StatusError(response.status_code, "the API key is missing or was refused")
                if response.status_code != 200:
                    detail = self._detail(_parse(await _read(response, _MAX_ERROR_BYTES)))
                    raise _StatusError(response.status_code, detail)
                yield response
        except httpx.HTTPError as error:
            reason = self._safe(str(error)) or type(error).__name__
            if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
                raise ChatError(f"Could not reach the chat server: {reason}.") from None
            raise ChatError(f"The connection to the chat server broke: {reason}.") from None

    def _detail(self, body: Any) -> str:
        places = (field_at(body, "error", "message"), field_at(body, "error"), field_at(body, "message"))
        return self._safe(next((text for text in places if isinstance(text, str)), ""))

    def _safe(self, text: str) -> str:
        """The server's message, made safe for a log or a caller."""
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return "".join(filter(str.isprintable, " ".join(text.split())[:300])).rstrip(".")
