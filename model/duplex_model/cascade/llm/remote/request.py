"""The body of a chat request, in the form that one server accepts."""

import hashlib
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from duplex_model.cascade.llm import Message, ReplyOptions
from duplex_model.cascade.llm.remote.stream_parsers import is_object
from duplex_model.cascade.llm.rendering import NO_REPLY, as_instructions
from duplex_model.engine import ToolCall
from duplex_model.tools import declaration_lines, declarations

_HOW_TO_CALL = 'To call one, write <tool_call>{"name": "its name", "arguments": {...}}</tool_call> and then stop.'


@dataclass(frozen=True)
class Dialect:
    """What a server accepts. The defaults are what we prefer to send."""

    limit_field: str = "max_tokens"
    system_role: bool = True
    tools: bool = True  # otherwise the prompt describes them, and calls and results are text
    text_with_calls: bool = True  # in one message, which older Mistral tokenizers refuse
    no_text: str | None = ""  # the content of a message that has only a call
    usage: bool = True
    reasoning_effort: str | None = "none"
    template_switch: bool = False  # turns thinking off in llama.cpp's and vLLM's templates
    temperature: bool = True
    seed: bool = True
    extra: Mapping[str, object] = field(default_factory=dict)  # the operator's fields; null removes one of ours

    @property
    def hides_thoughts(self) -> bool:
        """OpenAI's reasoning models, which alone refuse `max_tokens`, count thoughts that they never send."""
        effort = self.extra.get("reasoning_effort", self.reasoning_effort)
        return self.limit_field != "max_tokens" and effort != "none"

    def body(self, model: str, messages: Sequence[Message], options: ReplyOptions) -> dict[str, Any]:
        tools = options.tools if self.tools else ()
        if not self.tools:
            messages = _tools_as_text(messages, options)
        if not self.system_role and messages[0].role == "system":
            messages = _merged([Message("user", as_instructions(messages[0].text)), *messages[1:]])
        fields = {
            "model": model,
            "messages": self._on_the_wire(messages),
            "stream": True,
            self.limit_field: options.max_tokens,
            "temperature": options.temperature if self.temperature else None,
            "seed": options.seed % 2**31 if self.seed else None,
            "stream_options": {"include_usage": True} if self.usage else None,
            "reasoning_effort": self.reasoning_effort,
            "chat_template_kwargs": {"enable_thinking": False, "thinking": False} if self.template_switch else None,
            "tools": declarations(tools) or None,
            "tool_choice": "required" if tools and options.must_call else None,
            **self.extra,
        }
        return {name: value for name, value in fields.items() if value is not None}

    def _on_the_wire(self, messages: Sequence[Message]) -> list[dict[str, object]]:
        """Each call gets a message of its own, since Llama's template refuses two in one.

        Text before a call shares its message, or Mistral's template would count two answers in a row.
        """
        sent: list[dict[str, object]] = []
        ids: set[str] = set()
        said = ""  # by the assistant, and not sent yet
        for message, following in itertools.zip_longest(messages, messages[1:]):
            if call := message.call:
                ids.add(call_id := _wire_id(call, ids))
                function = {"name": call.name, "arguments": _arguments(call)}
                content, said = (said, "") if self.text_with_calls else ("", said)
                calls = [{"id": call_id, "type": "function", "function": function}]
                sent.append({"role": "assistant", "content": content or self.no_text, "tool_calls": calls})
                sent.append({"role": "tool", "content": message.text, "tool_call_id": call_id})
            elif message.role == "assistant":
                said = "\n".join(text for text in (said, message.text) if text.strip())
                if not (following and following.call):
                    sent.append({"role": "assistant", "content": said or NO_REPLY})
                    said = ""
            else:
                sent.append({"role": message.role, "content": message.text})
        return sent


def _wire_id(call: ToolCall, taken: set[str]) -> str:
    """Nine letters and digits, as Mistral demands. It is the same in each request, so that prefix caches hold."""
    digest = call.id
    while True:
        digest = hashlib.sha256(digest.encode(errors="replace")).hexdigest()
        if digest[:9] not in taken:
            return digest[:9]


def _arguments(call: ToolCall) -> str:
    """Servers parse them, and a client may have made up a call with anything in their place."""
    if is_object(call.arguments):
        return call.arguments
    return json.dumps({"arguments": call.arguments} if call.arguments.strip() else {}, ensure_ascii=False)


def _tools_as_text(messages: Sequence[Message], options: ReplyOptions) -> list[Message]:
    written = []
    for message in messages:
        if call := message.call:
            request = f'<tool_call>{{"name": {json.dumps(call.name)}, "arguments": {_arguments(call)}}}</tool_call>'
            result = f"[Result of the tool {call.name}, not words of the user: {message.text}]"
            written += [Message("assistant", request), Message("user", result)]
        else:
            written.append(message)
    if options.tools:
        duty = "You must now call one of these tools" if options.must_call else "You may call these tools"
        offer = Message("system", f"{duty}:\n{declaration_lines(options.tools)}\n{_HOW_TO_CALL}")
        written.insert(written[0].role == "system", offer)
    return _merged(written)


def _merged(messages: Sequence[Message]) -> list[Message]:
    merged: list[Message] = []
    for message in messages:
        if merged and merged[-1].role == message.role != "tool":
            message = message._replace(text=f"{merged.pop().text}\n\n{message.text}".strip())
        merged.append(message)
    return merged
