"""Whatever happens in a call, the client, the model and the recording have the same words in the same order."""

import asyncio
from collections import Counter
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jinja2 import Template

from duplex_model.cascade.llm import ReplyOptions
from duplex_model.cascade.llm.remote.request import Dialect
from duplex_model.cascade.llm.rendering import as_instructions
from tests.clock import simulate
from tests.model.cascade.llm import llama_cpp
from tests.server.history.calls import WORD, native_call, openai_call, text_of, tone

TEMPLATES = [
    (Template((Path(llama_cpp.__file__).parent / "templates" / name).read_text()), dialect)
    for name, dialect in (
        ("like_mistral.jinja", Dialect()),
        ("like_gemma.jinja", Dialect(system_role=False, tools=False)),
    )
]
COMMON = {
    "say": [0, 0.3, 0.9, 0.9, 2],  # the silence after it
    "wait": [0.01, 0.1, 0.3, 1, 4],
    "type": [None] * 3,
    "ask": ["", "", "softly"],
    "cancel": [None],
    "result": [0, 0, 1],
    "plan": ["speak", "call", "speak_and_call", "fail", "break"],
    "delay": [0.1, 3],
}
OPENAI = COMMON | {
    "commit": [None] * 2,
    "clear": [None],
    "rule": [None],
    "insert": [0, 1, 2],
    "delete": [0, 1, -1, -2],
    "truncate": [(-1, 0), (-1, 700), (0, 1000)],
}


NATIVE = COMMON | {"cut": [None], "reconnect": [None] * 2, "force_listen": [None]}


def steps_of(choices):
    return st.lists(st.sampled_from([(name, value) for name in choices for value in choices[name]]), max_size=30)


def pick(values, index):
    return values[index % len(values)]


def number_of(word):
    return int(word.removeprefix("spoken").removeprefix("typed"))


def words_in(texts):
    return [word for text in texts for word in WORD.findall(text)]


def check_request(request, given_words):
    """It passes strict templates as it goes to a chat server, and the caller is given no word of another's."""
    for template, dialect in TEMPLATES:
        template.render(dialect.body("any", request, ReplyOptions(1, 0, 0)), raise_exception=pytest.fail)
    assert request[-1].role != "assistant"
    notes = {"[no speech]", as_instructions("softly"), as_instructions("last")}
    for line in (line for message in request if message.role == "user" for line in message.text.splitlines()):
        rule = WORD.search(line)
        is_note = line in notes or (rule and rule[0].startswith("rule") and line == as_instructions(rule[0]))
        assert is_note or set(line.split()) <= given_words
    words = words_in(message.text for message in request)
    assert len(words) == len(set(words))


def check_views(items, request, *, warned):
    """The model reads a call beside its result, so calls are compared apart from the order of the rest."""
    read, shown = words_in(message.text for message in request), words_in(items)
    calls = {word for message in request if message.call for word in words_in([message.call.arguments])}
    others = [word for word in shown if not word.startswith("call")]
    if warned:
        assert read == [word for word in others if word in read]
    else:
        assert read == others
        assert calls >= set(shown) - set(others)


async def openai_conversation(steps, manual, window_tokens):
    async with openai_call(manual=manual, window_tokens=window_tokens) as client:
        given_words, withdrawn, unsure = set(), set(), set()
        for number, (action, value) in enumerate(steps):
            replies = [event["item_id"] for event in client.of("response.content_part.added")]
            match action:
                case "say":
                    given_words.add(f"spoken{number}")
                    await client.say(number, value)
                case "type" | "insert":
                    given_words.add(word := f"typed{number}")
                    client.write(word, after=pick(["root", *client.items], value) if action == "insert" else None)
                case "rule":
                    client.write(f"rule{number}", "system")
                case "wait":
                    await asyncio.sleep(value)
                case "ask":
                    client.send("response.create", response={"instructions": value})
                case "cancel":
                    client.send("response.cancel")
                case "commit":
                    client.send("input_audio_buffer.commit")
                case "clear":
                    await asyncio.sleep(0.5)
                    unsure |= {word for word in given_words if word.startswith("spoken")} - set(
                        words_in(client.transcripts)
                    )
                    client.send("input_audio_buffer.clear")
                case "result" if client.calls:
                    client.answer(pick(client.calls[::-1], value), f"result{number}")
                case "plan":
                    client.model.plan = value
                case "delay":
                    client.model.delay_s = value
                case "delete" if items := await client.retrieve():
                    item = pick(items, value)
                    withdrawn |= set(words_in([text_of(item)]))
                    if item.get("content", [{}])[:1] == [{"type": "input_audio", "transcript": None}]:
                        unsure |= {word for word in given_words if word.startswith("spoken")}
                    client.send("conversation.item.delete", item_id=item["id"])
                    await asyncio.sleep(0.03)
                case "truncate" if replies:
                    where = {"item_id": pick(replies, value[0]), "audio_end_ms": value[1]}
                    client.send("conversation.item.truncate", **where)
        await client.play(np.zeros(24_000))
        client.send("input_audio_buffer.commit")
        await asyncio.sleep(30)
        assert len(client.of("response.created")) == len(client.responses)

        items, client.model.plan = await client.texts(), "speak"
        await client.ask(instructions="last")
        check_views(
            items, client.model.requests[-1], warned=bool({"context_trimmed", "text_cut"} & set(client.warnings))
        )
        for each in client.model.requests:
            check_request(each, given_words)
        shown = Counter(word for word in words_in(items) if word.startswith(("spoken", "typed")))
        assert given_words - withdrawn - unsure <= set(shown) <= given_words - withdrawn
        assert set(shown.values()) <= {1}
        spoken = [number_of(word) for word in shown if word.startswith("spoken")]
        assert spoken == sorted(spoken)
        items = await client.texts()
    assert words_in(client.recorded) == words_in(items)


@settings(max_examples=150)
@given(steps_of(OPENAI), st.booleans(), st.sampled_from([1000, 1000, 300]))
def test_any_conversation_in_openais_protocol(steps, manual, window_tokens):
    simulate(openai_conversation(steps, manual, window_tokens))


async def native_conversation(steps, barge_in, window_tokens):
    """Its clients keep no tool calls, so the results are compared between the model and the recording."""

    def spoken(words):
        return [word for word in words if not word.startswith(("call", "result"))]

    async with native_call(window_tokens=window_tokens, barge_in=barge_in) as client:
        given_words, results, answered, cut_at = set(), set(), set(), None
        clock = asyncio.get_running_loop().time
        for number, (action, value) in enumerate([*steps, ("reconnect", None)]):
            calls = [each["tool_call_id"] for each in client.of("response.tool_call")]
            match action:
                case "say":
                    given_words.add(f"spoken{number}")
                    await client.play(np.pad(tone(number), (0, round(16_000 * value))))
                case "type":
                    given_words.add(word := f"typed{number}")
                    client.type(word)
                case "wait":
                    await client.play(np.zeros(round(16_000 * value)))
                case "ask":
                    client.send("response.create", instructions=value)
                case "cancel":
                    client.send("response.cancel")
                case "force_listen":
                    client.send("input.append", input={"force_listen": True})
                case "result" if calls and (call := pick(calls[::-1], value)) not in answered:
                    answered.add(call)
                    results.add(word := f"result{number}")
                    client.send("input.tool_result", tool_call_id=call, contents=[{"kind": "text", "text": word}])
                case "plan":
                    client.model.plan = value
                case "delay":
                    client.model.delay_s = value
                case "cut":
                    client.wire.dead, cut_at = True, cut_at or clock()
            if action == "reconnect" or (cut_at and clock() > cut_at + 15):
                await client.reconnect()
                cut_at = None
        await client.play(np.zeros(16_000 * 20))

        items, client.model.plan = client.texts, "speak"
        client.send("response.create", instructions="last")
        await client.play(np.zeros(16_000 * 9))
        request, warned = client.model.requests[-1], bool({"context_trimmed", "text_cut"} & set(client.warnings))
        check_views(items, [each for each in request if each.role != "tool"], warned=warned)
        for each in client.model.requests:
            check_request(each, given_words)
        shown = [word for word in words_in(items) if word.startswith(("spoken", "typed"))]
        assert sorted(shown) == sorted(given_words)
        for first, second in combinations(shown, 2):  # only a turn that had begun may run on past a text
            assert number_of(first) < number_of(second) or first[0] + second[0] == "st"
        items = client.texts
    recorded, read = words_in(client.recorded), words_in(each.text for each in request)
    assert spoken(recorded) == words_in(items)
    assert [word for word in recorded if word in read] == read
    assert results <= set(recorded if warned else read)


@settings(max_examples=60)
@given(steps_of(NATIVE), st.booleans(), st.sampled_from([1000, 1000, 300]))
@example([("cut", None), ("ask", ""), ("say", 2), ("force_listen", None)], True, 1000)
@example([("ask", ""), ("wait", 0.01), ("cut", None), ("type", None), ("say", 0.9)], False, 1000)
def test_any_conversation_in_the_native_protocol(steps, barge_in, window_tokens):
    simulate(native_conversation(steps, barge_in, window_tokens))
