"""The message models as a schema, the wording of their errors, and what a refusal leaves behind."""

import gc
import json
import weakref
from contextlib import suppress
from typing import Annotated, Literal

import pytest
from pydantic import Field

from duplex_model.engine import EngineInfo, ReplyChunk, Usage
from duplex_model.history import History
from duplex_server.api.chat_request import ChatCompletionRequest
from duplex_server.api.client_secrets import TokenRequest
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.events import Admitted, Answer, Ended, Preset, Started
from duplex_server.protocols import close_codes
from duplex_server.protocols.openai import messages as openai
from duplex_server.protocols.openbmb import messages as openbmb
from duplex_server.protocols.selection import select_protocol
from duplex_server.protocols.validation import List, Name, OrDefault, Parser, RefusedError, WireModel, between
from tests.server.clips import tone

MODELS = [*openbmb.CLIENT_MESSAGES, *openai.CLIENT_MESSAGES, ChatCompletionRequest, TokenRequest]


class Text(WireModel):
    type: Literal["text"]
    text: Name


class Size(WireModel):
    type: Literal["size"]
    value: OrDefault[Annotated[int, between(1, 3)]] = 2


class Example(WireModel):
    parts: str | List[Annotated[Text | Size, Field(discriminator="type")]]


@pytest.mark.parametrize("model", MODELS, ids=lambda model: f"{model.__module__.split('.')[-2]}.{model.__name__}")
def test_every_message_has_a_documented_schema(model):
    assert model.model_json_schema()["description"].endswith(".")


def test_every_cause_has_close_codes():
    assert set(close_codes.OPENBMB) == set(close_codes.OPENAI) == set(Cause)


@pytest.mark.parametrize(
    ("parts", "param", "problem"),
    [
        (None, "parts", "is missing"),
        (5, "parts", "must be a string"),
        ([5], "parts[0]", "must be an object"),
        ([{}], "parts[0].type", "is missing"),
        ([{"type": "{x}"}], "parts[0].type", "must be text or size, not '{x}'"),
        ([{"type": "text"}], "parts[0].text", "is missing"),
        ([{"type": "text", "text": "x" * 129}], "parts[0].text", "is over the limit of 128 characters"),
        ([{"type": "size", "value": None}, {"type": "size", "value": 4}], "parts[1].value", "must be from 1 to 3"),
        ([{"type": "size", "value": "1"}], "parts[0].value", "must be a whole number"),
    ],
)
def test_an_error_names_the_field_as_the_json_has_it(parts, param, problem):
    with pytest.raises(RefusedError) as refusal:
        Parser({}).parse(Example, {"parts": parts})
    assert (refusal.value.param, str(refusal.value)) == (param, f"{param} {problem}.")


def test_the_first_matching_wording_gives_the_code_message_and_param():
    parser = Parser({"other:.*": ("a", ""), r"(?P<param>parts)\[.*": ("b", "{param}: {value}"), ".*": ("c", "")})
    with pytest.raises(RefusedError) as refusal:
        parser.parse(Example, {"parts": [5]})
    assert (refusal.value.notice.code, str(refusal.value), refusal.value.param) == ("b", "parts: 5", "parts")


MESSAGES = [
    {"type": "session.init", "payload": {"tools": [5]}},
    {"type": "session.init", "payload": {"extensions": {"audio": {"input": "opus", "output": "opus"}}}},
    {"type": "input.append", "input": {"audio": "@", "video_frames": [5], "messages": [5]}},
    {"type": "input.standalone", "contents": [{"kind": "text", "text": "x" * 5000}]},
    {"type": "playback.ack"},
    {"type": "session.update", "session": {"tools": [{}], "max_output_tokens": 0}},
    {"type": "session.update", "session": {"audio": {"input": {"format": {"rate": 1}}}}},
    {"type": "input_audio_buffer.append", "audio": "AAAAAA=="},
    {"type": "response.create"},
    {"type": "conversation.item.delete", "item_id": "none"},
]


def run_call(query):
    protocol, engine = select_protocol(query, []).protocol, EngineInfo("fake", 1, False, True, False)
    protocol.attach(History(), Preset())
    protocol.encode(Admitted(engine))
    for message in map(json.dumps, MESSAGES):
        with suppress(EndOfCallError):
            list(protocol.decode(message))
    protocol.encode(Started("id", engine, Usage()))
    for message in ("{", b"\x02" * 20, b"\x02" + bytes(7)):
        next(iter(protocol.decode(message)), None)  # a session that ends stops reading midway
    protocol.encode(Answer(ReplyChunk(1, "Hi", tone(1, 24_000)), Usage()))
    protocol.encode(Ended(Cause.FAULT))
    return weakref.ref(protocol)


@pytest.mark.parametrize("query", [{"mode": "audio"}, {"mode": "chat"}, {"model": "any"}])
def test_a_protocol_leaves_nothing_for_the_garbage_collector(query):
    run_call(query)  # imports and caches have cycles of their own
    gc.collect()
    gc.disable()
    try:
        assert run_call(query)() is None
        assert gc.collect() == 0
    finally:
        gc.enable()
