"""Decides whether a request may use the server, from its key or token, host and origin."""

import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cached_property
from typing import Literal, NamedTuple

from starlette.requests import HTTPConnection

from duplex_model.errors import StartupError
from duplex_server.auth.guesses import GuessLimiter, Source
from duplex_server.auth.keys import ANYONE, WEAK_CHARACTERS, Key, Keys, Owner, read_keys
from duplex_server.auth.origins import Sites, network_of
from duplex_server.auth.tokens import Token, check_token, may_have_claims
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.options import ServerOptions
from duplex_server.options.data_dir import data_folder, stored_secret

log = logging.getLogger(__name__)

# A browser cannot set a header on a WebSocket, so it offers its token as a subprotocol.
_SUBPROTOCOLS = ("bearer.", "openai-insecure-api-key.")
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")
_NOBODY = Owner("?")  # no key can have this name
_WRONG_KEY = "The key is wrong."
_GIVE_KEYS = "Set DUPLEX_API_KEY or --api-keys FILE. If something else guards it, pass --no-auth."

Redeem = Callable[[str], Awaitable[bytes]]
"""Gives the claims of a telephone stream's token, once. Raises `EndOfCallError`."""


class Credential(NamedTuple):
    owner: Owner = ANYONE
    claims: bytes = b""  # of a token


class Access:
    """Authenticates connections. Its methods raise `EndOfCallError` to refuse one."""

    def __init__(
        self, options: ServerOptions, shared_key: str | None = None, clock: Callable[[], float] = time.time
    ) -> None:
        """Raises `StartupError`."""
        keys = [] if options.api_key is None else [Key.checked(options.api_key, ANYONE, "The API key")]
        keys += [Key(shared_key, read_only=True)] if shared_key else []
        keys += read_keys(options.api_keys) if options.api_keys else []
        if any(key.is_weak for key in keys):
            log.warning("An API key of under %d characters, or a repetitive one, can be guessed.", WEAK_CHARACTERS)
        self._keys, self._no_auth, self._clock = Keys(keys), options.no_auth, clock
        self._guesses = GuessLimiter()
        self._secret_file = data_folder(options.data_dir) / "token-secret"
        self.needs_key = bool(keys)
        self.sites = Sites(options.allow_host, options.allow_origin)

    def check_exposure(self, address: str, *, loopback: bool) -> None:
        """Raises `StartupError` if a server without keys would listen beyond this machine."""
        if loopback or self.needs_key:
            return
        if not self._no_auth:
            raise StartupError(f"Anyone who reaches {address} could use this server, since it has no keys.", _GIVE_KEYS)
        log.warning("Listening on %s with no authentication: anyone who reaches it can place calls.", address)

    @cached_property
    def own_key(self) -> Key:
        """Encrypts tokens' claims on a server without keys. Raises `OSError`."""
        return Key(stored_secret(self._secret_file))

    async def key_of(self, connection: HTTPConnection) -> Key | None:
        """The request's API key, or None on a server without keys. A token is refused."""
        self._check_site(connection)
        if not self.needs_key:
            return None
        if not (offered := _credential(connection)):
            raise EndOfCallError(Cause.UNAUTHORISED, "This server needs a key: send Authorization: Bearer KEY.")
        if check_token(offered, self._keys):
            raise EndOfCallError(Cause.UNAUTHORISED, "A token only places calls. This needs an API key.")
        key = self._find_key(connection)
        if not key or key.is_weak:
            await self._guesses.take_turn(_source(connection), is_right=key is not None)
        if not key:
            raise EndOfCallError(Cause.UNAUTHORISED, _WRONG_KEY)
        return key

    def check_backend(self, key: Key | None) -> None:
        """Raises unless whoever has this key may see and steer all of its calls."""
        if key and key.read_only:
            raise EndOfCallError(Cause.FORBIDDEN, "The key of a --share link cannot reach calls. Use DUPLEX_API_KEY.")
        if self._no_auth:
            raise EndOfCallError(Cause.FORBIDDEN, "With --no-auth any caller could reach the others' calls. Use keys.")

    async def backend_of(self, connection: HTTPConnection) -> Owner:
        self.check_backend(key := await self.key_of(connection))
        return key.owner if key else ANYONE

    async def caller_of(self, connection: HTTPConnection, *, resuming: bool) -> Credential:
        """Accepts a key or a token. An expired token can still resume a call, since a call may outlast it."""
        offered = _credential(connection)
        if token := check_token(offered, self._keys) or self._own_token(offered):
            self._check_site(connection)
            if token.expires_at <= self._clock() and not resuming:
                raise EndOfCallError(Cause.UNAUTHORISED, "The token has expired.")
            return Credential(token.key.owner, token.claims)
        if resuming and offered and self.needs_key:
            return Credential(self._resumer_of(connection))
        key = await self.key_of(connection)
        return Credential(key.owner if key else ANYONE)

    async def stream_of(self, connection: HTTPConnection, token: str, redeem: Redeem) -> Credential:
        """A telephone call belongs to the unnamed key."""
        return Credential(ANYONE, await redeem(token))

    def _own_token(self, offered: str) -> Token | None:
        """A server without keys takes anything, except claims that it cannot read and would silently drop."""
        if self.needs_key or not may_have_claims(offered):
            return None
        with suppress(OSError):
            if self._secret_file.exists() and (token := check_token(offered, Keys([self.own_key]))):
                return token
        raise EndOfCallError(Cause.UNAUTHORISED, "The token is damaged, or another server made it.")

    def _resumer_of(self, connection: HTTPConnection) -> Owner:
        """A live call must not wait behind guessers. Without a turn, a wrong key only fails as a wrong call id does."""
        self._check_site(connection)
        key = self._find_key(connection)
        if self._guesses.take_free_turn(is_right=key is not None) and not key:
            raise EndOfCallError(Cause.UNAUTHORISED, _WRONG_KEY)
        return key.owner if key else _NOBODY

    def _find_key(self, connection: HTTPConnection) -> Key | None:
        return self._keys.find(_credential(connection))

    def token_state(self, connection: HTTPConnection) -> Literal["valid", "expired"] | None:
        """None unless the request has a token of one of the keys."""
        token = check_token(_credential(connection), self._keys)
        return None if token is None else "expired" if token.expires_at <= self._clock() else "valid"

    def _check_site(self, connection: HTTPConnection) -> None:
        """A browser never sends a key by itself. So with keys, only the lists that the operator gave are checked."""
        headers, sites = connection.headers, self.sites
        if sites.hosts or not self.needs_key:
            sites.check_host(headers.get("host", "localhost"))
        if sites.origins or not self.needs_key:
            sites.check_origin(headers.get("origin"), headers.get("host", ""))
        if not (self.needs_key or self._no_auth) and any(name in headers for name in _PROXY_HEADERS):
            raise EndOfCallError(Cause.FORBIDDEN, f"This server is behind a proxy, and has no keys. {_GIVE_KEYS}")


def _credential(connection: HTTPConnection) -> str:
    scheme, _, credentials = connection.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return credentials.strip()
    names: list[str] = connection.scope.get("subprotocols", [])
    return next((name.removeprefix(start) for name in names for start in _SUBPROTOCOLS if name.startswith(start)), "")


def _source(connection: HTTPConnection) -> Source:
    """A proxy adds the last entry of X-Forwarded-For, so its clients cannot choose that one."""
    forwarded_for = ",".join(connection.headers.getlist("x-forwarded-for")).rpartition(",")[2].strip()
    return Source(network_of(connection.client.host if connection.client else ""), network_of(forwarded_for))
