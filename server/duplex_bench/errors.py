"""What can go wrong with a run, and with one call in it."""


class BenchError(Exception):
    """The run cannot take place. The message names the cause."""


class CallFailedError(Exception):
    """A call broke. A run goes on, and counts what the call did not finish as missed."""

    def __init__(self, message: str, code: str | None = None, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.code = code  # the server's error code, or its reason for closing
        self.retry_after_s = retry_after_s  # if the server says when to try again


class CallRefusedError(CallFailedError):
    """The server had no room for a call."""
