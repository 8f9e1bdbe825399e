"""Tools and chats over the OpenBMB protocol, in simulated time."""

import asyncio
import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from duplex_model.engine import (
    Calls,
    Instruct,
    Note,
    Notice,
    Remove,
    Respond,
    Text,
    Tool,
    ToolCall,
    Transcript,
    TurnRules,
    Usage,
)
from duplex_model.errors import BadInputError
from duplex_model.messages import Finished
from duplex_server.events import File
from duplex_server.media.chat_files import ChatFiles
from duplex_server.protocols.openbmb.protocol import OpenBMBProtocol
from duplex_server.session.history import HistoryWriter
from duplex_server.session.tools import ToolPass
from tests.clock import simulated
from tests.model.cascade.stand_ins import say, stand_in_engine
from tests.server.client import b64
from tests.server.fakes import FakeEngine
from tests.server.in_process import ScriptedRecogniser, SpeechModels
from tests.server.phone import QUESTION, Phone, Wire

TOOLS = [{"name": "count", "description": "Counts.", "parameters": {"type": "object"}}]


async def dial(engine, mode="audio", words="", **payload):
    phone = Phone(engine, SpeechModels(ScriptedRecogniser(words)))
    phone.wire, phone.extensions = Wire(phone._on_message, 0), {}
    phone._run(phone.sessions.connect(phone.wire, OpenBMBProtocol({"mode": mode})))
    phone.send("session.init", payload=payload)
    await asyncio.sleep(0.1)
    return phone


def give(phone, call_id, text):
    phone.send("input.tool_result", tool_call_id=call_id, contents=[{"kind": "text", "text": text}])


def warnings(phone):
    return [warning["code"] for warning in phone.of("session.warning")]


@simulated
async def test_a_function_is_called_and_its_result_spoken_once_while_sound_flows():
    phone = await dial(stand_in_engine()[0], tools=TOOLS)
    phone.type("two")
    await phone.wait(1)
    (call,) = phone.of("response.tool_call")
    assert (call["name"], json.loads(call["arguments"])) == ("count", {"n": 2})
    for call_id, text in (
        (call["tool_call_id"], " "),
        (call["tool_call_id"], "four"),
        (call["tool_call_id"], "five"),
        ([], "x"),
    ):
        give(phone, call_id, text)
    await phone.wait(3)
    assert phone.replies == ["You said four."]
    assert warnings(phone) == ["invalid_field", "unknown_tool_call", "unknown_tool_call"]
    await phone.hang_up()


@simulated
async def test_an_engine_without_tools_says_so_and_a_bad_declaration_is_refused():
    engine = stand_in_engine()[0]
    engine.info = replace(engine.info, tools=False)
    phone = await dial(engine, tools=TOOLS)
    assert warnings(phone) == ["unsupported"]
    await phone.hang_up()
    phone = await dial(engine, tools=[{"name": "two words"}])
    assert "'two words'" in phone.of("error")[0]["error"]["message"]


class ChatsBeside(FakeEngine):
    """Like MiniCPM-o, it has no transcripts and calls tools only in a chat, which here takes three seconds."""

    def __init__(self):
        super().__init__()
        self.info, self.requests = replace(self.info, transcripts=False, tools=True, calls_tools_itself=False), []

    async def chat(self, request):
        self.requests.append(request)
        await asyncio.sleep(3)
        if request.messages[-1].content == "refuse":
            raise BadInputError("Too long.")
        if request.messages[-1].content == "count sheep":
            yield Calls((ToolCall("c", "count", "{}"),))
        yield Finished(Usage(), True)


@simulated
async def test_calls_are_derived_from_the_transcript_while_the_units_go_on():
    engine = ChatsBeside()
    phone = await dial(engine, words="count sheep", tools=TOOLS, system_prompt="Be kind.", config={"barge_in": False})
    await phone.stay(7, QUESTION)
    assert [call["tool_call_id"] for call in phone.of("response.tool_call")] == ["c"]
    assert [delta["chunk_index"] for delta in phone.of("response.output.delta") if "chunk_index" in delta] == [
        *range(6)
    ]
    assert not phone.of("input.transcript")
    assert "Be kind." in engine.requests[0].messages[0].content

    give(phone, "c", "twelve")
    phone.type("refuse")
    await phone.wait(4)
    result = Note("tool", "twelve", ToolCall("c", "count", "{}"))
    assert engine.conversations[0].received[-3:-1] == [result, Respond()]
    asked = [(each.role, each.content) for each in engine.requests[-1].messages[1:] if each.role != "assistant"]
    assert asked == [("user", "count sheep"), ("tool", "twelve"), ("user", "refuse")]
    assert warnings(phone) == ["tools_failed"]
    await phone.hang_up()


async def chat(phone, content, wait_s=3, **fields):
    phone.send("input.append", input={"messages": [{"role": "user", "content": content}], **fields})
    await phone.wait(wait_s)
    return phone.of("response.done")


@simulated
async def test_chat_mode_answers_one_list_after_another_streamed_or_whole():
    engine, model, _ = stand_in_engine()
    phone = await dial(engine, "chat", system_prompt="Be brief.")
    assert phone.of("session.created")[0]["mode"] == "turn_based"
    (done,) = await chat(phone, [{"type": "audio", "data": b64(say("one", 1))}], tts={"enabled": True})
    assert (done["text"], done["reason"], phone.replies) == ("You said one.", "turn_end", ["You said one."])
    assert (model.requests[0][0].text, "audio" in done) == ("Be brief.", False)

    _, whole = await chat(phone, "one", streaming=False, tts={"enabled": True})
    assert whole["audio"] == b64(np.concatenate([samples for _, samples in phone.speech]))
    *_, short = await chat(phone, "one", generation={"max_new_tokens": 2})
    assert (short["text"], short["reason"], len(phone.replies)) == ("You said", "length", 2)
    await phone.hang_up()
    spent = sum(done["response"]["usage"]["total_tokens"] for done in phone.of("response.done"))
    assert phone.of("session.closed")[0]["usage"]["total_tokens"] == spent > 0


@simulated
async def test_every_chat_ends_with_done_even_if_it_is_refused_or_cancelled():
    engine, model, _ = stand_in_engine(word_s=1)
    phone = await dial(engine, "chat")
    await chat(phone, [{"type": "image", "url": "http://127.0.0.1/"}])
    await chat(phone, "word " * 2000)
    await chat(phone, "one", 1.5)
    await chat(phone, "two", 0)
    phone.send("response.cancel")
    phone.type("hello")
    await phone.wait(0.1)
    assert [(done["text"], done["reason"]) for done in phone.of("response.done")] == [("", "stopped")] * 2 + [
        ("You", "stopped")
    ]
    assert (warnings(phone), model.running) == (["bad_chat", "bad_chat", "busy", "unknown_event"], 0)
    assert (await chat(phone, "three", 4))[-1]["text"] == "You said three."
    await phone.hang_up()


async def test_the_files_of_one_chat_are_limited_together():
    async def decode(work, bounds):
        return np.zeros(200 * 16_000, np.float32)

    files = ChatFiles(decode)
    await files.decode(File("audio", b""))
    with pytest.raises(BadInputError, match="300 s in all"):
        await files.decode(File("audio", b""))


async def passes_over(*steps):
    """The messages of each pass, and what the passes sent."""
    engine, writer, told = ChatsBeside(), HistoryWriter(), []
    context = SimpleNamespace(engine=engine, coordinator=SimpleNamespace(tool_pass_slot=asyncio.Semaphore))
    tool_pass = ToolPass(context, writer.history, Instruct(None, (Tool("count"), Tool("spell"))))

    async def send(event):
        writer.on_event(event)
        tool_pass.on_event(event)
        told.append(event)

    running = asyncio.create_task(tool_pass.run(send, None))
    for step in steps:
        if isinstance(step, Transcript):
            await send(step)
        elif isinstance(step, Remove):
            writer.history.remove(step.item)
        else:
            tool_pass.on_request(writer.on_request(step))
        await asyncio.sleep(1)
    await asyncio.sleep(9)
    running.cancel()
    return engine.requests, told


@simulated
async def test_words_that_come_during_a_pass_do_not_hide_its_call_from_the_next():
    requests, _ = await passes_over(Transcript("count sheep", 1), Transcript("thanks", 2))
    assert [[each.role for each in request.messages[1:]] for request in requests] == [
        ["user"],
        ["user", "user", "tool"],
    ]


@simulated
async def test_a_pass_reads_the_history_as_it_is_and_warns_once_of_what_it_leaves_out():
    result = Note("tool", "first" + "." * 4000, ToolCall("c", "count", "{}"))
    notes = Note("system", "Be exact."), Note("user", "deleted"), Remove("item-2"), Note("user", "asked"), result
    (first, second), told = await passes_over(*notes, Text("more"), Text("." * 4000 + "last"))
    assert [each.content[:9] for each in first.messages[1:]] == ["Be exact.", "asked", "first....", "more"]
    assert [each.content[-6:] for each in second.messages[1:]] == ["exact.", "..last"]
    assert [event.code for event in told if isinstance(event, Notice)] == ["context_trimmed"]


@simulated
async def test_a_pass_follows_a_requests_choice_of_tools_and_waits_for_it_with_manual_turns():
    manual, spell = TurnRules(False, False, False), (Tool("spell"),)
    requests, _ = await passes_over(manual, Transcript("count sheep", 1), Respond(tools=()))
    assert requests == []
    requests, _ = await passes_over(manual, Transcript("hello", 1), Respond(tools=spell, must_call=True))
    assert [(request.tools, request.must_call) for request in requests] == [(spell, True)]


@simulated
async def test_a_request_of_an_earlier_conversation_is_not_carried_out_again():
    earlier = Note("user", "count sheep"), Note("assistant", "Done.")
    assert (await passes_over(*earlier, Respond("Welcome them back.")))[0] == []
