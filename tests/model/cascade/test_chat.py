"""A chat with the CPU engine, on stand-in models."""

import asyncio
import threading
from dataclasses import replace

import numpy as np
import pytest

from duplex_model.cascade.models import ModelThread
from duplex_model.engine import Calls, Notice, Tool
from duplex_model.errors import BadInputError, EngineFaultError
from duplex_model.messages import ChatRequest, Message, Picture, Piece
from tests.clock import simulate
from tests.model.cascade.stand_ins import SPOKEN_WORD_S, say, silence, stand_in_engine


def chat(*content, takes_tools=True, **fields):
    engine, model, recognised = stand_in_engine()
    model.takes_tools = takes_tools

    async def run():
        try:
            return [each async for each in engine.chat(ChatRequest((Message("user", list(content)),), **fields))]
        finally:
            assert (model.open_chats, model.running) == (0, 0)

    outputs = simulate(run())
    return outputs, "".join(each.text for each in outputs if isinstance(each, Piece)), recognised


def test_audio_is_read_as_its_words_and_the_answer_is_spoken():
    outputs, text, _ = chat("first", say("one", 1), settings={"generate_audio": True})
    assert text == "You said first one."
    assert sum(len(piece.audio) for piece in outputs[:-1]) == pytest.approx(4 * SPOKEN_WORD_S * 24_000)
    assert (outputs[-1].whole, outputs[-1].usage.output_text_tokens) == (True, 4)


def test_a_long_clip_is_cut_between_its_words():
    _, text, recognised = chat(np.concatenate([say("one", 22), silence(0.2), say("two", 10)]))
    assert (text, sum(recognised)) == ("You said one two.", pytest.approx(32.2))


def test_a_clip_is_refused_as_soon_as_its_words_are_too_many():
    engine, model, recognised = stand_in_engine()
    model.window_tokens = 20
    clip = np.concatenate([say(word, 1) for word in ("one", "two") * 149])
    with pytest.raises(BadInputError, match="the limit is 20 tokens"):
        simulate(asyncio.wait_for(anext(engine.chat(ChatRequest((Message("user", [clip]),)))), None))
    assert sum(recognised) <= 25


def test_the_limit_of_tokens_and_what_was_ignored_are_reported():
    outputs, text, _ = chat("hello", settings={"max_turn_tokens": 2, "top_p": 0.5}, voice=say("one", 2))
    assert (text, outputs[-1].whole) == ("You said", False)
    assert [each.code for each in outputs if isinstance(each, Notice)] == ["unknown_setting", "unsupported"]


def test_a_call_comes_before_the_end():
    (calls, _), text, _ = chat("hello", tools=(Tool("count"),), must_call=True)
    assert (type(calls), calls.calls[0].name, text) == (Calls, "count", "")


@pytest.mark.parametrize(
    ("content", "fields", "cause"),
    [
        (Picture(b""), {}, "no vision"),
        (silence(1), {}, "No speech"),
        (silence(301), {}, "limit of 300 s"),
        ("word " * 1000, {}, "too long"),
        ("\ud800", {}, "Unicode"),
        ("hello", {"tools": (Tool("count"),), "takes_tools": False}, "--llm-url"),
        ("hello", {"settings": {"max_turn_tokens": 0}}, "max_turn_tokens"),
    ],
    ids=range(7),
)
def test_what_cannot_be_answered_is_refused_with_its_cause(content, fields, cause):
    with pytest.raises(BadInputError, match=cause):
        chat(content, **fields)


def test_a_failed_chat_server_is_not_the_callers_fault():
    with pytest.raises(EngineFaultError, match="is down"):
        chat("fail")


def test_the_engine_reports_a_models_thread_that_has_hung():
    engine, gate = stand_in_engine()[0], threading.Event()
    with ModelThread() as worker:
        engine._parts = replace(engine._parts, worker=worker)
        for _ in range(200):
            engine.vitals()
            engine._probe.result()
        worker.submit(gate.wait)
        try:
            assert all(0 <= engine.vitals()["models_busy_ratio"] <= 1 for _ in range(120))
            with pytest.raises(TimeoutError):
                engine.vitals()
        finally:
            gate.set()
