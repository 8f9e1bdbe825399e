"""An asyncio client of `/v1/realtime`. The names here are public, and the modules below are not."""

from duplex_bench.client.call import Call, connect
from duplex_bench.client.events import (
    Audio,
    Duck,
    Event,
    Flush,
    Notice,
    Paused,
    Queued,
    Resumed,
    Text,
    ToolCall,
    Transcript,
    Truncated,
    TurnEnd,
    Unduck,
    UnitDone,
    Unpaused,
)
from duplex_bench.errors import CallFailedError, CallRefusedError

__all__ = [
    "Audio",
    "Call",
    "CallFailedError",
    "CallRefusedError",
    "Duck",
    "Event",
    "Flush",
    "Notice",
    "Paused",
    "Queued",
    "Resumed",
    "Text",
    "ToolCall",
    "Transcript",
    "Truncated",
    "TurnEnd",
    "Unduck",
    "UnitDone",
    "Unpaused",
    "connect",
]
