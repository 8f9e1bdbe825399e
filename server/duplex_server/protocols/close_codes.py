"""How each protocol reports the cause of a call's end."""

from typing import NamedTuple

from duplex_server.errors import Cause

CLIENT_ERROR, SERVER_ERROR = "invalid_request_error", "server_error"


class CloseCodes(NamedTuple):
    close_code: int  # of the WebSocket
    error_code: str | None = None  # None: no `error` event is sent
    error_type: str = CLIENT_ERROR
    reason: str = "backend_error"  # in OpenBMB's `session.closed`


OPENBMB = {
    Cause.HUNG_UP: CloseCodes(1000, reason="user_stop"),
    Cause.SERVER_HUNG_UP: CloseCodes(1000, reason="server_hangup"),
    Cause.DISCONNECTED: CloseCodes(1000, reason="client_closed"),
    Cause.SHUTDOWN: CloseCodes(1001, reason="server_shutdown"),
    Cause.UNAUTHORISED: CloseCodes(1008, "unauthorized"),
    Cause.WRONG_KEYS: CloseCodes(1013, "too_many_wrong_keys"),
    Cause.FORBIDDEN: CloseCodes(1008, "forbidden"),
    Cause.KEY_LIMIT: CloseCodes(1013, "key_limit"),
    Cause.TOO_FAST: CloseCodes(1008, "too_many_events"),
    Cause.IDLE: CloseCodes(1008, "idle_timeout", reason="timeout"),
    Cause.TOO_LONG: CloseCodes(1008, "call_timeout", reason="timeout"),
    Cause.ENGINE_LOST: CloseCodes(1012, "engine_restarting", SERVER_ERROR),
    Cause.NOT_READY: CloseCodes(1013, "not_ready", SERVER_ERROR),
    Cause.FULL: CloseCodes(1013, "queue_full", SERVER_ERROR),
    Cause.UNSUPPORTED_MODE: CloseCodes(1008, "unsupported_mode"),
    Cause.BAD_REQUEST: CloseCodes(1008, "invalid_request"),
    Cause.TOO_LARGE: CloseCodes(1009, "message_too_large"),
    Cause.NEVER_STARTED: CloseCodes(1008, "init_timeout", reason="timeout"),
    Cause.STALLED: CloseCodes(1008, "slow_reader", reason="timeout"),
    Cause.PAUSED_TOO_LONG: CloseCodes(1008, "pause_timeout", reason="timeout"),
    Cause.RESUME_FAILED: CloseCodes(1008, "resume_failed"),
    Cause.NO_SUCH_CALL: CloseCodes(1008, "call_not_found"),
    Cause.FAULT: CloseCodes(1011, "session_failed", SERVER_ERROR),
}
# OpenAI's protocols have no modes, pause, resume or time limit for a call's start, so they never use those rows.
OPENAI = OPENBMB | {
    Cause.SHUTDOWN: CloseCodes(1001, "server_shutdown", SERVER_ERROR),
    Cause.UNAUTHORISED: CloseCodes(1008, "invalid_api_key"),
    Cause.TOO_LONG: CloseCodes(1008, "session_expired"),
    Cause.FULL: CloseCodes(1013, "server_full", SERVER_ERROR),
}
