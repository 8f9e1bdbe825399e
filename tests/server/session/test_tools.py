"""Tools and chats over the OpenBMB protocol, in simulated time."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest

from duplex_model.engine import Calls, Instruct, Note, Respond, Tool, ToolCall, Transcript, Usage
from duplex_model.errors import BadInputError
from duplex_model.messages import Finished
from duplex_server.events import File
from duplex_server.media.chat_files import ChatFiles
from duplex_server.protocols.openbmb.protocol import OpenBMBProtocol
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
    class Decoder:
        async def audio(self, data):
            return np.zeros(200 * 16_000, np.float32)

    files = ChatFiles(Decoder())
    await files.decode(File("audio", b""))
    with pytest.raises(BadInputError, match="300 s in all"):
        await files.decode(File("audio", b""))


@simulated
async def test_words_that_come_during_a_pass_do_not_hide_its_call_from_the_next():
    engine, told = ChatsBeside(), asyncio.Queue()
    tool_pass = ToolPass(engine, asyncio.Semaphore, Instruct(None, (Tool("count"),)))
    running = asyncio.create_task(tool_pass.run(told.put))
    for turn, text in enumerate(("count sheep", "thanks")):
        tool_pass.on_event(Transcript(text, turn))
        await asyncio.sleep(1)
    await asyncio.sleep(9)
    running.cancel()
    assert [[each.role for each in request.messages[1:]] for request in engine.requests] == [["user"], ["user", "tool"]]


@simulated
async def test_a_pass_reads_the_start_of_a_long_result_and_the_end_of_long_speech():
    engine = ChatsBeside()
    tool_pass = ToolPass(engine, asyncio.Semaphore, Instruct(None, (Tool("count"),)))
    running = asyncio.create_task(tool_pass.run(asyncio.Queue().put))
    tool_pass.on_request(Note("tool", "first" + "." * 2000, ToolCall("c", "count", "{}")))
    tool_pass.on_event(Transcript("." * 2000 + "last", 1))
    await asyncio.sleep(1)
    running.cancel()
    assert [each.content for each in engine.requests[0].messages[1:]] == ["first" + "." * 1495, "." * 1496 + "last"]
