import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from duplex_model.cascade.llm import Message, ReplyOptions
from duplex_model.cascade.llm.embedded.model import EmbeddedChatModel
from duplex_model.cascade.llm.embedded.tool_pass import grounded, tool_messages, within
from duplex_model.cascade.options import TOOLS_LLM
from duplex_model.engine import Tool, ToolCall

TEXT = {"type": "string"}
PROPERTIES = {"day": TEXT, "guests": {"type": "integer"}, "note": TEXT, "seat": TEXT | {"enum": ["in", "out"]}}
BOOK = Tool("book", "Books a table.", {"type": "object", "properties": PROPERTIES, "required": ["day", "guests"]})
FRIDAY = {"day": "Friday", "guests": 4}
ASKED = [Message("system", "Today is Monday the 3rd."), Message("user", "A table for four on Friday.")]
RESULT = Message("tool", "Booked. The code is 4827.", call=ToolCall("a", "book", json.dumps(FRIDAY)))
BOOKED = [*ASKED, RESULT, Message("assistant", "It is booked.")]


@pytest.mark.parametrize(
    ("given", "messages", "kept"),
    [
        (FRIDAY | {"seat": "out"}, ASKED, FRIDAY | {"seat": "out"}),
        (FRIDAY | {"note": "Birthday", "seat": "roof", "colour": "Friday"}, ASKED, FRIDAY),
        (FRIDAY | {"day": "Monday"}, ASKED, None),
        (FRIDAY, [ASKED[0], Message("user", "A table on Friday.")], None),
        ({"day": "周五", "guests": 4}, [Message("user", "我想订周五4位")], {"day": "周五", "guests": 4}),
        (FRIDAY, [*BOOKED, Message("user", "Is there parking?")], None),
        (FRIDAY, [*BOOKED, Message("user", "The same again, on Friday.")], FRIDAY),
        (FRIDAY | {"guests": 5}, [*BOOKED, Message("user", "Make it five.")], FRIDAY | {"guests": 5}),
    ],
)
def test_made_up_arguments_and_unasked_repeats_are_dropped(given, messages, kept):
    assert grounded(BOOK, given, messages) == kept


def test_a_new_turn_only_adds_to_what_the_tool_pass_has_read():
    first, second = (tool_messages(each, [BOOK]) for each in (ASKED, [*BOOKED, Message("user", "Thanks.")]))
    assert second[: len(first)] == first
    call, turn = second[len(first) :]
    assert call.text == f'<tool_call>[{{"name": "book", "arguments": {json.dumps(FRIDAY)}}}]</tool_call>'
    assert turn.text == "(Note: Booked. The code is 4827.)\n(You said: It is booked.)\nThanks."


@pytest.mark.parametrize(("limit", "kept"), [(100, 86), (80, 70), (1, 6)])
def test_a_long_call_loses_its_oldest_exchanges_and_never_the_prompt_or_the_turn(limit, kept):
    exchanges = [Message(role, f"{at}") for at in range(40) for role in ("user", "assistant")]
    turns = tool_messages([*exchanges, Message("user", "Now.")], [BOOK])
    assert within(turns, lambda _: 1, limit) == turns[:5] + turns[5 - kept :]


async def test_the_real_model_calls_a_tool_and_then_tells_its_result():
    tool = Tool(
        "book", "Books a table.", BOOK.parameters | {"properties": {"day": TEXT, "guests": PROPERTIES["guests"]}}
    )
    with ThreadPoolExecutor(1) as worker:
        model = EmbeddedChatModel.load(TOOLS_LLM, 4000, 2, worker, ASKED[:1])
        chat, options = model.open(), ReplyOptions(24, 0, 0, [tool])
        (call,) = [piece async for piece in chat.reply(ASKED, options)]
        told = "".join([piece async for piece in chat.reply([*ASKED, RESULT._replace(call=call)], options)])
    assert (model.takes_tools, call.name, json.loads(call.arguments)) == (True, "book", FRIDAY)
    assert "4827" in told
