"""Posts JSON to an operator's address, signed as the Standard Webhooks specification says."""

import asyncio
import base64
import hmac
import time

import httpx

from duplex_model.errors import StartupError

_LOOPBACK = ("all://localhost", "all://127.0.0.1", "all://[::1]")  # reached directly, whatever the proxy settings say


class RequestFailedError(Exception):
    """The message has neither the address nor the answer, so it is safe to log and to give to a model."""


def signing_key(secret: str) -> bytes:
    """Raises `StartupError`."""
    if not secret.startswith("whsec_"):
        return secret.encode()
    try:
        return base64.b64decode(secret.removeprefix("whsec_"), validate=True)
    except ValueError:
        cause = "The webhook secret begins with whsec_, and the rest is not base64."
        raise StartupError(cause, "Make one with: openssl rand -hex 24") from None


class SignedClient:
    """Making one loads the certificates, which takes too long for a live call."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        # A reused connection can fail after the request was sent, and a tool's call must not be repeated.
        pool = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._http = httpx.AsyncClient(timeout=None, limits=pool, mounts=dict.fromkeys(_LOOPBACK))

    async def post(self, url: str, message_id: str, body: bytes, timeout_s: float, most_bytes: int = 0) -> bytes:
        """Returns the answer's start. It follows no redirect. Raises `RequestFailedError`."""
        now = str(int(time.time()))
        signature = hmac.digest(self._key, f"{message_id}.{now}.".encode() + body, "sha256")
        headers = {
            "Content-Type": "application/json",
            "Accept-Encoding": "identity",
            "webhook-id": message_id,
            "webhook-timestamp": now,
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }
        answer = bytearray()
        try:
            async with asyncio.timeout(timeout_s), self._http.stream("POST", url, content=body, headers=headers) as got:
                if not got.is_success:
                    raise RequestFailedError(f"It answered with HTTP {got.status_code}.")
                pieces = got.aiter_raw()
                while len(answer) < most_bytes and (piece := await anext(pieces, None)):
                    answer += piece
        except TimeoutError:
            raise RequestFailedError(f"It did not answer within {timeout_s:g} s.") from None
        except httpx.HTTPError as error:
            raise RequestFailedError(f"It could not be reached ({type(error).__name__}).") from None
        return bytes(answer[:most_bytes])

    async def close(self) -> None:
        await self._http.aclose()
