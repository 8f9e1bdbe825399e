"""What a client has been sent. Each event is checked as it comes: its shape by the SDK's types, and its place."""

import base64
import json
from typing import get_args

import numpy as np
from openai.types.realtime import RealtimeServerEvent

TYPES = {get_args(kind.model_fields["type"].annotation)[0]: kind for kind in get_args(get_args(RealtimeServerEvent)[0])}


def b64(data):
    return base64.b64encode(data).decode()


def pcm(samples):
    return np.rint(np.asarray(samples) * 32767).astype("<i2").tobytes()


def message(text, role="user", **fields):
    part = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
    return {"type": "message", "role": role, "content": [part], **fields}


def audio_input(**fields):
    return {"audio": {"input": fields}}


class Record:
    def __init__(self):
        self.events = []
        self._ids, self._committed, self._transcribed = set(), set(), set()
        self._response = self._speaking = None
        self._out_of_band = set()
        self._open_items, self._closed_items = {}, []

    def of(self, kind):
        return [event for event in self.events if event["type"] == kind]

    @property
    def kinds(self):
        return [event["type"] for event in self.events]

    @property
    def responses(self):
        return [event["response"] for event in self.of("response.done")]

    @property
    def errors(self):
        return [event["error"]["code"] for event in self.of("error")]

    @property
    def warnings(self):
        return [event["code"] for event in self.of("session.warning")]

    @property
    def transcripts(self):
        return [event["transcript"] for event in self.of("conversation.item.input_audio_transcription.completed")]

    def sound(self, response):
        deltas = self.of("response.output_audio.delta")
        return b"".join(base64.b64decode(each["delta"]) for each in deltas if each["response_id"] == response["id"])

    def add(self, text):
        event = json.loads(text)
        if event["type"] != "session.warning":
            TYPES[event["type"]].model_validate(event, strict=True)
        assert event["event_id"] not in self._ids
        self._ids.add(event["event_id"])
        self._check_place(event)
        self.events.append(event)
        return event

    def _check_place(self, event):
        match event["type"].split("."):
            case ["response", "created"] if "conversation_id" in event["response"]:
                self._out_of_band.add(event["response"]["id"])
            case ["response", *_] if event.get("response", {}).get("id", event.get("response_id")) in self._out_of_band:
                pass
            case ["response", "created"]:
                assert self._response is None
                self._response, self._closed_items = event["response"]["id"], []
            case ["response", "done"]:
                assert (event["response"]["id"], self._open_items) == (self._response, {})
                assert sorted(item["id"] for item in event["response"]["output"]) == sorted(self._closed_items)
                self._response = None
            case ["response", "output_item", "added"]:
                assert event["response_id"] == self._response
                assert event["output_index"] == len(self._open_items) + len(self._closed_items)
                self._open_items[event["item"]["id"]] = event["output_index"]
            case ["response", "output_item", "done"]:
                assert self._open_items.pop(event["item"]["id"]) == event["output_index"]
                self._closed_items.append(event["item"]["id"])
            case ["response", *_]:
                assert event["response_id"] == self._response
                assert event["output_index"] == self._open_items[event["item_id"]]
            case [_, "speech_started"]:
                assert self._speaking is None
                self._speaking = event["item_id"]
            case [_, "speech_stopped"]:
                assert self._speaking == event["item_id"]
                self._speaking = None
            case [_, "committed"]:
                assert event["item_id"] not in {*self._committed, self._speaking}
                self._committed.add(event["item_id"])
            case [_, "item", "added"]:
                self._transcribed.discard(event["item"]["id"])
                self._committed.add(event["item"]["id"])
            case [_, _, "input_audio_transcription", "completed"]:
                assert event["item_id"] in self._committed - self._transcribed
                self._transcribed.add(event["item_id"])


def words_of(response):
    return "".join(part.get("transcript") or part.get("text") or "" for part in response["output"][0]["content"])
