"""HTTP requests to the chat server. No error from here holds the API key or the words of a conversation."""

import contextlib
import ipaddress
import json
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from duplex_model.cascade.llm import ChatError
from duplex_model.cascade.llm.remote.stream_parsers import EventParser, count_at, field_at, parse_json, text_at
from duplex_model.errors import StartupError

MAX_BODY_BYTES = 8 << 20
BAD_KEY = (401, 403)
_CONNECT_TIMEOUT_S = 3.0
_MAX_ERROR_BYTES = 1 << 16
_TRANSIENT = (408, 429, 500, 502, 503, 504, 529)
_OVERFLOW = re.compile(r"context[ _](size|length|window)|max_model_len|maximum model length|prompt is too long", re.I)


class ServerError(ChatError):
    """`status` is 0 if the connection failed, and 200 for an error inside a stream."""

    def __init__(self, message: str, status: int = 0, *, transient: bool = False, retry_after_s: float = 0) -> None:
        super().__init__(message)
        self.status, self.transient, self.retry_after_s = status, transient, retry_after_s


class ContextOverflowError(ServerError):
    def __init__(self, status: int, prompt_tokens: int) -> None:
        super().__init__(
            "The conversation is longer than the chat server's context. Raise that, or lower --window-tokens.", status
        )
        self.prompt_tokens = prompt_tokens  # 0 if the server did not say


class ApiClient:
    """One pool of connections for all calls."""

    def __init__(self, url: str, api_key: str | None) -> None:
        api_key = (api_key or "").strip()
        if not (api_key.isascii() and api_key.isprintable()):
            raise StartupError("The chat server's API key has characters that HTTP cannot carry.", "Copy it again.")
        self._root = root = _api_root(url)
        self.address = f"{root.scheme}://{root.netloc.decode()}{root.path}"
        self._secrets = [secret for secret in (api_key, root.password, *root.params.values()) if secret]
        self._client = httpx.AsyncClient(
            # Not left in the URL, which httpx logs.
            auth=(root.username, root.password) if root.userinfo and not api_key else None,
            headers={"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
            timeout=httpx.Timeout(None, connect=_CONNECT_TIMEOUT_S),
            # A client that is given its transport ignores the environment's proxies.
            transport=httpx.AsyncHTTPTransport() if _is_loopback(root.host) else None,
        )

    async def close(self) -> None:
        await self._client.aclose()

    async def get(self, path: str) -> Any:
        """`path` is relative to the API's root, and may start with `../`."""
        async with self._request("GET", path) as response:
            return parse_json(await _read(response, MAX_BODY_BYTES))

    async def stream(self, body: dict[str, Any], *, private: bool) -> AsyncGenerator[list[dict[str, Any]]]:
        """A completion's events, in the groups in which they arrive. `private` says that the body is a caller's."""
        parser, finished, secret = EventParser(), False, body if private else None
        async with self._request("POST", "chat/completions", body, secret) as response:
            async for chunk in response.aiter_bytes():
                if response.num_bytes_downloaded > MAX_BODY_BYTES:
                    raise ChatError("The chat server's reply is too large.")
                events: list[dict[str, Any]] = []
                for data in parser.feed(chunk):
                    if data.strip() == "[DONE]":
                        yield events
                        return
                    if not isinstance(event := parse_json(data), dict):
                        raise ChatError("The chat server sent an event that is not a JSON object.")
                    reason = field_at(event, "choices", 0, "finish_reason")
                    if event.get("error") or event.get("object") == "error" or reason in ("error", "abort"):
                        raise self._error(response, event, secret)
                    finished |= bool(reason)
                    events.append(event)
                yield events
        if not finished:
            raise ServerError("The chat server did not stream a whole reply.", transient=True)

    def printable(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return "".join(filter(str.isprintable, " ".join(text.split())[:300])).rstrip(".")

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, path: str, body: object = None, secret: object = None
    ) -> AsyncIterator[httpx.Response]:
        url = self._root.copy_with(path=f"{self._root.path}/{path}", username="", password="")
        # Not httpx's own encoding, which fails on the lone surrogates that a caller's JSON can carry.
        content, headers = (None, None) if body is None else (json.dumps(body), {"Content-Type": "application/json"})
        try:
            async with self._client.stream(method, url, content=content, headers=headers) as response:
                if response.status_code != 200:
                    raise self._error(response, parse_json(await _read(response, _MAX_ERROR_BYTES)), secret)
                yield response
        except httpx.HTTPError as error:
            reason = self._quoted(str(error), secret) or type(error).__name__
            if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
                raise ServerError(f"Could not reach the chat server: {reason}.", transient=True) from None
            raise ServerError(f"The connection to the chat server broke: {reason}.", transient=True) from None

    def _error(self, response: httpx.Response, body: Any, secret: object) -> ServerError:
        status, body = response.status_code, field_at(body, 0) if isinstance(body, list) else body
        places = (("error", "message"), ("error",), ("message",), ("detail",))
        found = next(filter(None, (field_at(body, *place) for place in places)), "")
        said = found if isinstance(found, str) else json.dumps(found)
        kind = text_at(body, "error", "code") + text_at(body, "error", "type")
        if status in (200, 400, 413, 422, 500) and _OVERFLOW.search(f"{kind} {said[:300]}"):
            return ContextOverflowError(status, count_at(body, "error", "n_prompt_tokens"))
        if status in BAD_KEY:  # servers quote parts of the key in these
            detail = "the API key is missing or was refused"
        else:  # llama.cpp puts a template's own message after a traceback
            detail = self._quoted(said.rpartition("Jinja Exception:")[2], secret)
        what = "failed" if status == 200 else f"answered with HTTP {status}"
        transient = (count_at(body, "error", "code") if status == 200 else status) in _TRANSIENT
        message = f"The chat server {what}{f': {detail}' if detail else ''}."
        return ServerError(message, status, transient=transient, retry_after_s=_retry_after_s(response.headers))

    def _quoted(self, text: str, secret: object) -> str:
        """Servers quote requests and replies in errors. So this cuts at any markup, and hides the words of `secret`."""
        text = self.printable(text)
        if secret is None:
            return text
        private = " ".join(_strings([field_at(secret, "messages"), field_at(secret, "tools")])).casefold()
        words = set(re.findall(r"[^\W_]+", private))

        def is_private(word: str) -> bool:  # a quotation may start or end inside a word
            return word in words or ((len(word) > 3 or not (word.isascii() and word.isalpha())) and word in private)

        shown = [
            "…" if re.search(r"[\\%]", each) or any(map(is_private, re.findall(r"[^\W_]+", each.casefold()))) else each
            for each in re.split(r"[{<\[]", text)[0].split()
        ]
        return re.sub("…( …)+", "…", " ".join(shown))


def _strings(value: object) -> Iterator[str]:
    """The texts in a request, without the names of its roles and types."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings([each for key, each in value.items() if key not in ("role", "type")])
    elif isinstance(value, list):
        for each in value:
            yield from _strings(each)


def _retry_after_s(headers: httpx.Headers) -> float:
    value = headers.get("Retry-After", "")
    with contextlib.suppress(ValueError):
        return max(0.0, float(value))
    with contextlib.suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return 0.0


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
