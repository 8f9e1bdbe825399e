"""What a client of Live has been sent. Each event is checked by the SDK's types as it comes."""

import base64
import json

import numpy as np
from openai.types.live import ServerEvent
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

_EVENT, _NESTED = TypeAdapter(ServerEvent), TypeAdapter(ResponseStreamEvent)


class LiveRecord:
    def __init__(self):
        self.events = []

    def add(self, text):
        event = json.loads(text)
        _EVENT.validate_python(event, strict=True)
        if event["type"] == "response.event":
            _NESTED.validate_python(event["event"], strict=True)
        self.events.append(event)
        return event

    def of(self, kind):
        return [event for event in self.events if event["type"] == kind]

    def words(self, side):
        return "".join(event["delta"] for event in self.of(f"session.{side}_transcript.delta"))

    @property
    def errors(self):
        return [event["error"] for event in self.of("error")]

    @property
    def warnings(self):
        return [event["code"] for event in self.of("info") if event["code"] != "recording"]

    @property
    def nested(self):
        return [event["event"] for event in self.of("response.event")]

    @property
    def calls(self):
        items = (event["item"] for event in self.nested if event["type"] == "response.output_item.done")
        return [item for item in items if item["type"] == "function_call"]

    @property
    def data(self):
        return b"".join(base64.b64decode(event["delta"]) for event in self.of("session.output_audio.delta"))

    @property
    def sound(self):
        return np.frombuffer(self.data, "<i2") / np.float32(2**15)
