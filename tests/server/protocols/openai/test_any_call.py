"""Whatever a client does, in whatever order, each response ends and the call leaves nothing behind."""

import asyncio
from dataclasses import replace

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from duplex_server.protocols.openai.protocol import OpenAIProtocol
from duplex_server.turn_taking.audio_input import AudioModels
from tests.clock import simulate
from tests.model.cascade.stand_ins import stand_in_engine
from tests.server.in_process import InProcess, ScriptedRecogniser, SpeechModels
from tests.server.protocols.openai.record import audio_input, message
from tests.server.protocols.openai.test_calls import Caller

CREATE, RESULT = ("create", ""), ("result", None)
CHOICES = {
    "wait": [0.01, 0.1, 0.25, 0.5, 1, 4],
    "say": [0, 0, 0.1, 0.2],  # silence, a cough and a word
    "text": ["hi", "two", "fail"],
    "create": ["", "", "", "loudly"],
    "result": [None] * 3,
    "rules": [None, {}, {"create_response": False}, {"interrupt_response": False}],
    "truncate": [0, 500],
    "send": ["response.cancel", "input_audio_buffer.commit", "input_audio_buffer.clear"],
}


def loud(frame):
    return float(np.abs(frame).max() > 0.05)


async def act(caller, number, action, value):
    spoken = [event["item_id"] for event in caller.of("response.content_part.added")]
    match action:
        case "wait":
            await asyncio.sleep(value)
        case "say":
            await caller.stay(0.5, np.full(8000, value, np.float32))
        case "text":
            caller.send("conversation.item.create", item=message(value))
        case "create":
            caller.send("response.create", response={"instructions": value})
        case "result":
            for kind, fields in (("call", {"name": "f", "arguments": "{}"}), ("call_output", {"output": "r"})):
                caller.send(
                    "conversation.item.create", item={"type": f"function_{kind}", "call_id": str(number), **fields}
                )
        case "rules":
            caller.send("session.update", session=audio_input(turn_detection=value))
        case "truncate" if spoken:
            caller.send("conversation.item.truncate", item_id=spoken[-1], content_index=0, audio_end_ms=value)
        case "send":
            caller.send(value)


async def run(steps):
    caller, unhandled = Caller(), []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: unhandled.append(context))
    engine, caller.chat, _ = stand_in_engine("One two three, four five six seven.")
    engine._parts = replace(
        engine._parts, activity=lambda: loud, transcribe=lambda sound: "one" * bool(sound.max() > 0.15)
    )
    models = SpeechModels(ScriptedRecogniser("Wait, stop that."), audio=AudioModels(lambda: loud, cancels_echo=True))
    sessions = InProcess(engine, models).sessions
    serving = asyncio.create_task(sessions.connect(caller.wire, OpenAIProtocol({"model": "any"})))
    caller.send("session.update", session={"tools": [{"type": "function", "name": "f"}]})
    for number, step in enumerate(steps):
        await act(caller, number, *step)
    await asyncio.sleep(40)
    assert (len(caller.of("response.created")), serving.done()) == (len(caller.responses), False)
    caller.wire.reset()
    await serving
    assert (caller.chat.running, caller.chat.open_chats, len(asyncio.all_tasks()), unhandled) == (0, 0, 1, [])
    return caller


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([(name, value) for name in CHOICES for value in CHOICES[name]]), min_size=8, max_size=25)
)
@example([RESULT, CREATE, RESULT, CREATE])
@example([CREATE, RESULT, ("wait", 1), CREATE])
@example([("say", 0.2), ("rules", None), CREATE])
def test_every_response_ends(steps):
    simulate(run(steps))


def test_a_clear_spares_a_turn_that_was_committed():
    steps = [
        ("rules", {"create_response": False}),
        ("say", 0.2),
        *[("say", 0)] * 3,
        ("send", "input_audio_buffer.clear"),
        CREATE,
    ]
    assert simulate(run(steps)).chat.requests[-1][-1].text == "one"


def test_a_chat_model_that_fails_fails_the_response():
    assert [response["status"] for response in simulate(run([("text", "fail"), CREATE])).responses] == ["failed"]
