"""Maps each failure to an HTTP status and an error object in OpenAI's format."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from duplex_model.errors import BadInputError, EngineFaultError, EngineFullError, EngineLostError
from duplex_server.errors import RESTART_RETRY_S, Cause, EndOfCallError, MalformedError
from duplex_server.media.voices import StorageError, UnknownVoiceError, VoiceExistsError
from duplex_server.protocols.validation import RefusedError

log = logging.getLogger(__name__)

CAUSE_CODES = {
    Cause.UNAUTHORISED: (401, "invalid_api_key"),
    Cause.WRONG_KEYS: (429, "too_many_wrong_keys"),
    Cause.FORBIDDEN: (403, "forbidden"),
    Cause.NO_SUCH_CALL: (404, "call_not_found"),
    Cause.FULL: (429, "server_full"),
    Cause.KEY_LIMIT: (429, "key_limit"),
    Cause.ENGINE_LOST: (503, "engine_restarting"),
    Cause.NOT_READY: (503, "not_ready"),
    Cause.SHUTDOWN: (503, "shutting_down"),
    Cause.TOO_LARGE: (413, "request_too_large"),
    Cause.BAD_REQUEST: (400, "invalid_request"),
}
EXCEPTION_CODES = {  # the first that matches
    UnknownVoiceError: (404, "voice_not_found"),
    VoiceExistsError: (409, "voice_exists"),
    StorageError: (507, "storage_failed"),
    BadInputError: (400, "invalid_request"),
    EngineFullError: (429, "server_full"),
    EngineLostError: (503, "engine_restarting"),
    EngineFaultError: (500, "engine_failed"),
}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_RETRY = {"Retry-After": str(RESTART_RETRY_S)}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: _RETRY, 503: _RETRY}


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(status, code, message, param)
        self.status, self.code, self.message, self.param = status, code, message, param
        self.headers: Mapping[str, str] = _HEADERS.get(status, {})

    @property
    def body(self) -> dict[str, object]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


def invalid(param: str, problem: str, code: str = "invalid_value") -> ApiError:
    return ApiError(400, code, f"{param} {problem}", param)


def api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case EndOfCallError(cause=cause):
            refusal = ApiError(*CAUSE_CODES.get(cause, (500, "engine_failed")), str(error))
            refusal.headers = {"Retry-After": str(error.retry_after_s)} if error.retry_after_s else refusal.headers
            return refusal
        case MalformedError(notice=notice):
            return ApiError(400, notice.code, notice.message, error.param if isinstance(error, RefusedError) else None)
    if isinstance(error, StorageError):
        log.error("%s", error)
    for kind, (status, code) in EXCEPTION_CODES.items():
        if isinstance(error, kind):
            return ApiError(status, code, str(error))
    log.error("A request failed", exc_info=error)
    return ApiError(500, "server_error", "The server failed. Its log has the cause.")


@contextmanager
def for_param(param: str) -> Iterator[None]:
    """Names the parameter in any refusal that is raised inside."""
    try:
        yield
    except (BadInputError, MalformedError) as error:
        known = api_error(error)
        status = 400 if known.status == 404 else known.status  # a client would read 404 as a wrong URL
        raise ApiError(status, known.code, f"{param}: {known.message}", param) from None
