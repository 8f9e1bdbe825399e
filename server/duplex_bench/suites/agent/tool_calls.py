"""Speaks requests in a Realtime call that has five tools, and judges the model's calls."""

import asyncio
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import orjson
from websockets.asyncio.client import ClientConnection

from duplex_bench.client.address import Address
from duplex_bench.client.connection import open_socket
from duplex_bench.suites.agent.events import receive, send
from duplex_bench.suites.turns.clips import VOICES, ClipLibrary
from duplex_server.media.audio_codecs import encode_pcm16
from duplex_server.protocols.wire_json import base64_text

_PATIENCE_S = 180
_PROMPT = "You are a home assistant. Answer in one short sentence."
_TEXT, _NUMBER = {"type": "string"}, {"type": "integer"}
_TOOLS: dict[str, tuple[str, dict[str, object]]] = {
    "get_weather": ("Gives the weather in a city.", {"city": _TEXT}),
    "set_timer": ("Starts a timer.", {"minutes": _NUMBER}),
    "add_to_list": ("Adds an item to the shopping list.", {"item": _TEXT}),
    "switch_light": ("Turns a room's light on or off.", {"room": _TEXT, "state": _TEXT | {"enum": ["on", "off"]}}),
    "send_message": ("Sends a text message to a person.", {"to": _TEXT, "text": _TEXT}),
}
# No prompt or rule was tuned on these requests or tools; keep it so. Each value is a word that its argument must have.
REQUESTS: tuple[tuple[str, str | None, dict[str, str]], ...] = (
    ("What's the weather like in Madrid?", "get_weather", {"city": "madrid"}),
    ("Is it raining in London right now?", "get_weather", {"city": "london"}),
    ("Will I need a coat in Chicago?", "get_weather", {"city": "chicago"}),
    ("Tell me how warm it is in Tokyo.", "get_weather", {"city": "tokyo"}),
    ("Set a timer for ten minutes.", "set_timer", {"minutes": "10"}),
    ("Start a twenty five minute timer, please.", "set_timer", {"minutes": "25"}),
    ("Let me know when three minutes are up.", "set_timer", {"minutes": "3"}),
    ("I need a timer for half an hour.", "set_timer", {"minutes": "30"}),
    ("Add butter to my shopping list.", "add_to_list", {"item": "butter"}),
    ("We're out of coffee, put it on the list.", "add_to_list", {"item": "coffee"}),
    ("Can you put tomatoes on the shopping list?", "add_to_list", {"item": "tomatoes"}),
    ("I have to buy batteries, write that down.", "add_to_list", {"item": "batteries"}),
    ("Turn on the kitchen light.", "switch_light", {"room": "kitchen", "state": "on"}),
    ("Switch the bedroom light off.", "switch_light", {"room": "bedroom", "state": "off"}),
    ("It's too dark in the garage.", "switch_light", {"room": "garage", "state": "on"}),
    ("Lights off in the bathroom, please.", "switch_light", {"room": "bathroom", "state": "off"}),
    ("Send a message to Peter saying that I am late.", "send_message", {"to": "peter", "text": "late"}),
    ("Text Maria that dinner is ready.", "send_message", {"to": "maria", "text": "dinner"}),
    ("Tell David that the meeting is tomorrow.", "send_message", {"to": "david", "text": "meeting"}),
    ("Write to Susan and say happy birthday.", "send_message", {"to": "susan", "text": "birthday"}),
    ("What is the capital of Spain?", None, {}),
    ("Tell me a joke.", None, {}),
    ("Thank you, that was helpful.", None, {}),
    ("How many legs does a spider have?", None, {}),
    ("I'd like to send a message.", None, {}),
)


@dataclass(frozen=True)
class ToolTrial:
    request: str
    wanted: str | None  # the tool
    heard: str
    calls: list[tuple[str, str]]  # each a name and its arguments
    seconds: float  # from the end of the speech to the end of the response
    right: bool


def is_right(calls: list[tuple[str, str]], wanted: str | None, words: Mapping[str, str]) -> bool:
    if [name for name, _ in calls] != [wanted] * bool(wanted):
        return False
    try:
        given = dict(orjson.loads(calls[0][1])) if calls else {}
    except (ValueError, TypeError):
        return False
    return all(word in re.findall(r"\w+", str(given.get(name)).lower()) for name, word in words.items())


async def measure(address: Address, clips: ClipLibrary, progress: Callable[[str], None]) -> list[ToolTrial]:
    speech = [clips.speech(text, VOICES[number % len(VOICES)]) for number, (text, _, _) in enumerate(REQUESTS)]
    tools = [
        {
            "type": "function",
            "name": name,
            "description": description,
            "parameters": {"type": "object", "properties": properties, "required": list(properties)},
        }
        for name, (description, properties) in _TOOLS.items()
    ]
    session = {"instructions": _PROMPT, "tools": tools, "max_output_tokens": 64}
    audio: object = {"input": {"turn_detection": None, "transcription": {}}}
    trials, clock = [], asyncio.get_running_loop().time
    async with open_socket(address, address.socket_url("/v1/realtime?model=any")) as socket:
        await send(socket, "session.update", session=session | {"audio": audio})
        for (request, wanted, words), samples in zip(REQUESTS, speech, strict=True):
            await send(socket, "input_audio_buffer.append", audio=base64_text(encode_pcm16(samples)))
            began = clock()
            await send(socket, "input_audio_buffer.commit")
            await send(socket, "response.create")
            events = await _until_done(socket)
            output = events[-1]["response"]["output"]
            calls = [(item["name"], item["arguments"]) for item in output if item["type"] == "function_call"]
            heard = " ".join(each["transcript"] for each in events if each["type"].endswith("transcription.completed"))
            right = events[-1]["response"]["status"] != "failed" and is_right(calls, wanted, words)
            trials.append(ToolTrial(request, wanted, heard, calls, round(clock() - began, 2), right))
            progress(f"{'right' if right else 'WRONG'}: {heard} {calls}")
            for event in events:  # so that each request stands alone
                if event["type"] == "conversation.item.added":
                    await send(socket, "conversation.item.delete", item_id=event["item"]["id"])
    return trials


async def _until_done(socket: ClientConnection) -> list[dict[str, Any]]:
    events: list[dict[str, Any]] = []
    async with asyncio.timeout(_PATIENCE_S):
        while not events or events[-1]["type"] != "response.done":
            events.append(await receive(socket))
    return events
