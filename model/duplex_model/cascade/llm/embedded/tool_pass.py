"""Tools for SmolLM2-1.7B, which was trained either to call functions or to converse, under different prompts.

So a reply has two passes. The tool pass chooses one call, or none. The speech pass reads the results as notes.
"""

import itertools
import json
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from duplex_model.cascade.llm import ChatError, Message
from duplex_model.cascade.llm.embedded.decoder import common_length
from duplex_model.cascade.llm.embedded.template import ChatTemplate
from duplex_model.cascade.llm.rendering import NO_REPLY
from duplex_model.engine import Tool, ToolCall
from duplex_model.tools import declarations, new_call_id

Logits = Callable[[list[int]], Awaitable[NDArray[np.float32]]]
Arguments = dict[str, object]

CALL_TOKENS = 160

_OPEN = "<tool_call>"
# Its opening and its markup are those that the model was trained on, from SmolLM2's model card (Apache-2.0).
_PROMPT = """You are an expert in composing functions. Given what the user says and a set of functions, you make the \
function call that the user's latest words ask for.

You have access to the following tools:
<tools>{tools}</tools>

Output only this format.
<tool_call>[{{"name": "func_name", "arguments": {{"argument": "value"}}}}]</tool_call>"""
# The model would rather call any function than none, so one stands for none.
_TALK = Tool("talk_to_user", "Answers a question, chats, or asks for more details. Use it when no other function fits.")
_TALK_BIAS = 1.5  # in logits: a wrong call does more harm than a missed one
_SMALL_TALK = ("Hello, who are you?", "Sorry, can you repeat that?")
_DROPPED_EXCHANGES = 8
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")  # Chinese and Japanese have no spaces
_NUMBER = re.compile(
    r"\d|\b(zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|(twen|thir|for|fif|six|seven"
    r"|eigh|nine)ty|hundred|thousand|half|dozen|noon|midnight|today|tonight|tomorrow)\b",
    re.IGNORECASE,
)


def tool_messages(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """The conversation as the tool pass reads it: the assistant's turns are its calls, and all words are the user's."""
    context = "".join(f"\n\n{each.text}" for each in messages if each.role == "system")
    turns = [Message("system", _PROMPT.format(tools=json.dumps(declarations(_with_talk(tools)))) + context)]
    for text in _SMALL_TALK:
        turns += [Message("user", text), Message("assistant", _written([]))]
    before: list[str] = []
    for place, message in enumerate(messages):
        if message.role == "user":
            turns.append(Message("user", "\n".join([*before, message.text])))
            before = []
            if rest := messages[place + 1 :]:
                later = itertools.takewhile(lambda each: each.role != "user", rest)
                turns.append(Message("assistant", _written([each.call for each in later if each.call])))
        elif message.role != "system" and message.text != NO_REPLY:
            before.append(f"({'You said' if message.role == 'assistant' else 'Note'}: {message.text})")
    return [*turns, Message("user", "\n".join(before))] if messages and messages[-1].call else turns


def within(turns: Sequence[Message], count: Callable[[Message], int], limit: int) -> list[Message]:
    """Without the oldest exchanges, if need be. They go several at a time, so that the KV cache mostly stays valid."""
    kept, start = list(turns), 1 + 2 * len(_SMALL_TALK)
    while sum(map(count, kept)) > limit and (exchanges := min(_DROPPED_EXCHANGES, (len(kept) - start - 1) // 2)) > 0:
        del kept[start : start + 2 * exchanges]
    return kept


def results_as_notes(messages: Sequence[Message]) -> list[Message]:
    """The conversation as the speech pass reads it."""
    spoken: list[Message] = []
    for message in messages:
        if message.call:
            note = f"[The system ran {message.call.name}. Tell the user its result: {message.text}]"
            message = Message("user", note)
        spoken.append(message)
    return spoken


async def choose_call(
    template: ChatTemplate, logits: Logits, request: list[int], tools: Sequence[Tool], must_call: bool
) -> tuple[Tool, Arguments] | None:
    """The start of the answer is forced, so that the model chooses only among the tools' names. Raises `ChatError`."""
    starts = {
        tuple(template.encode(f'{_OPEN}[{{"name": {json.dumps(tool.name)}, "arguments":')): tool
        for tool in (tools if must_call else _with_talk(tools))
    }
    choices = list(starts)
    while len(choices) > 1:
        shared = min(common_length(choices[0], other) for other in choices)
        scores = await logits([*request, *choices[0][:shared]])
        best = max(choices, key=lambda each: scores[each[shared]] + _TALK_BIAS * (starts[each] is _TALK))[shared]
        choices = [choice for choice in choices if choice[shared] == best]
    tool, written = starts[choices[0]], list[int]()
    if not tool.parameters.get("properties"):
        return None if tool is _TALK else (tool, {})
    while len(choices[0]) + len(written) < CALL_TOKENS and template.stops.isdisjoint(written[-1:]):
        written.append(int((await logits([*request, *choices[0], *written])).argmax()))
        with suppress(ValueError):
            if isinstance(arguments := json.JSONDecoder().raw_decode(template.text(written).lstrip())[0], dict):
                return tool, arguments
    raise ChatError(f"The chat model began to call {tool.name}, and did not finish.")


def grounded(tool: Tool, given: Arguments, messages: Sequence[Message]) -> Arguments | None:
    """The arguments that the conversation supports, or None if the call must not be made.

    The model makes up what the caller has yet to say, and repeats an earlier call when it has nothing else to do.
    """
    schemas, required = tool.parameters.get("properties"), tool.parameters.get("required")
    if not isinstance(schemas, Mapping):
        return {}
    said = " ".join(each.text for each in messages if each.role != "system")
    arguments = {key: value for key, value in given.items() if key in schemas and _was_said(value, schemas[key], said)}
    if isinstance(required, list) and any(str(key) not in arguments for key in required):
        return None
    earlier = [(each.call.name, each.call.arguments) for each in messages if each.call]
    is_repeat = bool(arguments) and (tool.name, as_call(tool, arguments).arguments) in earlier
    is_asked = any(_was_said(value, None, messages[-1].text) for value in arguments.values())
    return None if is_repeat and not is_asked else arguments


def as_call(tool: Tool, arguments: Arguments) -> ToolCall:
    return ToolCall(new_call_id(), tool.name, json.dumps(arguments, ensure_ascii=False))


def _was_said(value: object, schema: object, said: str) -> bool:
    """A value may be reworded, so one shared word is enough, or for a number any number."""
    if isinstance(schema, Mapping) and isinstance(allowed := schema.get("enum"), list):
        return value in allowed
    if isinstance(value, bool):
        return True
    text = json.dumps(value, ensure_ascii=False)
    shares_word = not set(_WORD.findall(text.casefold())).isdisjoint(_WORD.findall(said.casefold()))
    return shares_word or bool(_NUMBER.search(text) and _NUMBER.search(said))


def _with_talk(tools: Sequence[Tool]) -> list[Tool]:
    return [_TALK, *tools]


def _written(calls: Sequence[ToolCall]) -> str:
    calls = calls or [ToolCall("", _TALK.name, "{}")]
    listed = ", ".join(f'{{"name": {json.dumps(call.name)}, "arguments": {call.arguments}}}' for call in calls)
    return f"{_OPEN}[{listed}]</tool_call>"
