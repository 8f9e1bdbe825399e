"""A short call with every kind of entry. The folders in tests/data/recordings hold it, and are never written again."""

from dataclasses import replace

import numpy as np

from duplex_model import engine
from duplex_model.engine import Audio, CallOptions, Frames, ReplyChunk, Tool, ToolCall, Usage
from duplex_server import events
from duplex_server.errors import Cause
from duplex_server.events import Answer, Ended, Start
from duplex_server.recording.writer import Writer
from tests.paths import DATA

FIXTURE = DATA / "recordings" / "format-1"
FORMAT_2 = DATA / "recordings" / "format-2"
IMAGE = b"\x89PNG and so on"
CALL = ToolCall("call_1", "weather", '{"city": "Rome"}')
HEADER = {
    "call": "0123456789abcdef",
    "began": "2026-01-02T03:04:05.000+00:00",
    "protocol": "openbmb",
    "key_name": "kiosk",
    "engine": {"name": "fake", "transcripts": True, "playback_buffer_ms": 100},
}


def level(value, count):
    return np.full(count, value, np.float32)


def answer(reply, text, audio=None, **fields):
    return Answer(ReplyChunk(reply, text, audio, **fields), Usage())


ITEMS = [
    (0, Start(CallOptions("Be brief.", level(0.1, 50), settings={"seed": 7}, tools=(Tool("weather"),)), video=True)),
    (0.01, Frames((IMAGE,), 2)),
    (0.05, Audio(level(0.25, 800))),
    (0.1, Audio(level(0.25, 800))),
    (0.2, engine.Transcript("Hello", 1, 0.05)),
    (0.2, engine.Transcript("Hello there", 1, 0.1)),
    (0.3, answer(1, "Good day", level(0.5, 2400), timings_ms={"llm": 12.5}, heard_s=0.1)),
    (0.4, events.Played(1, 0.01)),
    (0.4, events.Duck(1, True)),
    (0.45, events.Cancel(1, 0.05)),
    (0.45, events.Flush(1)),
    (0.45, engine.Heard(1, "Good", 0.05)),
    (1.05, Audio(level(-0.25, 800))),
    (1.1, engine.Text("Weather?\n[00:00.0] \x1b[2J好")),
    (1.2, engine.Calls((CALL,))),
    (1.3, engine.Note("tool", "Sunny", CALL)),
    (1.3, engine.Respond()),
    (1.4, answer(2, "Sunny.", last=True)),
    (1.6, engine.Notice("invalid_field", "Something was ignored.")),
    *((1.7, item) for item in (engine.Interrupt(), engine.Backchannel(), engine.EndOfTurn(), engine.TurnRules())),
    *((1.7, item) for item in (engine.Instruct("Be kind."), engine.Truncate(2, 0), events.Pause(True))),
    (1.8, Ended(Cause.HUNG_UP)),
]
_IDS = {engine.Text: "item-1", engine.Note: "item-2"}
_ORDER = ["turn-1", "reply-1", "item-1", "call-call_1", "item-2", "reply-2"]
EDITED_ITEMS = [
    *((at_s, replace(item, item=_IDS[type(item)]) if type(item) in _IDS else item) for at_s, item in ITEMS[:-1]),
    *((1.7, engine.Place(item, after)) for item, after in zip(_ORDER, [None, *_ORDER], strict=False)),
    *((1.7, item) for item in (engine.Place("item-3", None), engine.Note("system", "First", item="item-3"))),
    *((1.7, item) for item in (engine.Remove("item-1"), engine.Remove("item-2"), engine.Remove("turn-1", True))),
    (1.7, events.Lead(3, 40)),
    ITEMS[-1],
]


def write(folder, items=ITEMS):
    writer = Writer(folder, HEADER)
    writer.write(items)
    writer.close()
    return folder
