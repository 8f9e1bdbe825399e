"""Why a call ends, and why a message is refused."""

from enum import Enum, auto

from duplex_model.engine import Notice

RESTART_RETRY_S = 5  # the retry hint while the engine loads
STOPPING = "The server is stopping."


class Cause(Enum):
    """Why a call ended."""

    HUNG_UP = auto()
    SERVER_HUNG_UP = auto()
    DISCONNECTED = auto()
    SHUTDOWN = auto()
    UNAUTHORISED = auto()
    WRONG_KEYS = auto()
    FORBIDDEN = auto()
    NOT_READY = auto()
    FULL = auto()
    KEY_LIMIT = auto()
    UNSUPPORTED_MODE = auto()
    BAD_REQUEST = auto()
    TOO_LARGE = auto()
    TOO_FAST = auto()
    NEVER_STARTED = auto()
    IDLE = auto()
    TOO_LONG = auto()
    STALLED = auto()
    PAUSED_TOO_LONG = auto()
    RESUME_FAILED = auto()
    NO_SUCH_CALL = auto()
    FAULT = auto()
    ENGINE_LOST = auto()


class EndOfCallError(Exception):
    """Ends one call. The message is safe to show to its caller."""

    def __init__(self, cause: Cause, message: str = "", retry_after_s: int | None = None) -> None:
        super().__init__(message)
        self.cause, self.retry_after_s = cause, retry_after_s

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.cause, str(self), self.retry_after_s)


class MalformedError(ValueError):
    """A message, or a part of one, is unusable."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.notice = Notice(code, message)


def no_such_call() -> EndOfCallError:
    """Another key's call gets the same answer as one that never was."""
    return EndOfCallError(Cause.NO_SUCH_CALL, "This key has no call with that id, or the call has ended.")


def quoted(value: object) -> str:
    """A caller's own value, short and escaped, for a message about it."""
    text = repr(value[:41] if isinstance(value, str) else value)
    return text if len(text) <= 42 else f"{text[:40]}..."
