"""Live's delegations. Here one model both talks and calls tools, so a delegation is one of its tool calls."""

import time
from dataclasses import dataclass, field

from duplex_model.engine import Calls, Instruct, Note, ReplyChunk, Respond, Tool, ToolCall
from duplex_server import limits
from duplex_server.errors import quoted
from duplex_server.protocols.live import messages
from duplex_server.protocols.openai.messages import FunctionCallOutput, FunctionChoice
from duplex_server.protocols.openai.outbox import Outbox, new_id
from duplex_server.protocols.openai.session import chosen_tools
from duplex_server.protocols.validation import RefusedError
from duplex_server.protocols.wire_json import Json

DELEGATE = Tool(
    "ask_backend",
    "Hands the user's request to a backend, which can look things up and take actions. Not for small talk.",
)
_FRAMES = {  # of an append, by its channel
    "instructions": "{}",
    "thinking": "For you to know, and not to say now: {}",
    "commentary": "Speak to the user now, as this says: {}",
}


@dataclass
class _Response:
    delegation_id: str | None
    number: int = 0
    id: str = field(default_factory=lambda: new_id("resp"))
    created_at: int = field(default_factory=lambda: int(time.time()))
    reply: int | None = None
    text: str = ""
    items: int = 0
    events: int = 0


class Delegations:
    def __init__(self, outbox: Outbox, config: messages.Delegation, has_tools: bool) -> None:
        self._outbox, self.config, self._has_tools = outbox, config, has_tools
        self._calls: dict[str, tuple[ToolCall, str]] = {}  # without a result, by id, each with its delegation's id
        self._continues: str | None = None  # the delegation of the latest result
        self._response: _Response | None = None
        self._requests = 0

    def instruct(self, instructions: str | None, config: messages.Delegation | None = None) -> Instruct:
        """Raises `RefusedError`."""
        config = config or self.config
        if config.type == "client":
            return Instruct(instructions or None, (DELEGATE,) * self._has_tools)
        backend = config.responses
        prompt = "\n\n".join(filter(None, (instructions, backend.instructions))) or None
        owner = "session.delegation.responses"
        return Instruct(
            prompt, *chosen_tools(backend.tools or (), backend.tool_choice or "auto", self._has_tools, owner)
        )

    def updated(self, update: messages.Delegation) -> messages.Delegation:
        if update.type != self.config.type:
            raise RefusedError("invalid_value", "A session's kind of delegation cannot change.", "session.delegation")
        if update.type == "client":
            if "responses" in update.model_fields_set:
                raise RefusedError("invalid_value", "Client delegation has no responses.", "session.delegation")
            return self.config
        given = {
            name: value
            for name in messages.Backend.model_fields
            if (value := getattr(update.responses, name)) is not None
        }
        return self.config.model_copy(update={"responses": self.config.responses.model_copy(update=given)})

    def describe(self, model: str) -> Json:
        if self.config.type == "client":
            return {"type": "client"}
        backend = self.config.responses
        tools = [{"type": "function", **vars(tool)} for tool in backend.tools or ()]
        choice = choice.model_dump() if isinstance(choice := backend.tool_choice, FunctionChoice) else choice
        described = {"model": backend.model or model, "instructions": backend.instructions, "tools": tools}
        return {"type": "responses", "responses": described | {"tool_choice": choice or "auto"}}

    def append(self, event: messages.Append) -> list[Note | Respond]:
        """The first thought or commentary for a client's delegation is that call's result."""
        if event.delegation_id and self.config.type != "client":
            raise RefusedError(
                "invalid_value", "delegation_id must be null with Responses delegation.", "delegation_id"
            )
        if not (content := event.content.strip()):
            raise RefusedError("invalid_value", "content is blank.", "content")
        channel = event.type.split(".")[1]
        call = next((call for call, of in self._calls.values() if of == event.delegation_id), None)
        if call and channel != "instructions":
            note = Note("tool", content, self._calls.pop(call.id)[0])
        else:
            note = Note("system", _FRAMES[channel].format(content))
        return [note, Respond()] if channel == "commentary" else [note]

    def add_item(self, item: FunctionCallOutput | messages.TextMessage) -> list[Note]:
        if isinstance(item, messages.TextMessage):
            self._check_responses()
            return notes_of([item])
        if item.call_id not in self._calls:
            problem = f"No call {quoted(item.call_id)} is waiting for a result."
            raise RefusedError("invalid_tool_call_id", problem, "item.call_id")
        call, self._continues = self._calls.pop(item.call_id)
        return [Note("tool", item.output, call)]

    def respond(self) -> Respond:
        if not self._continues:
            self._check_responses()
        self._finish()
        self._requests += 1
        self._open(_Response(self._continues, self._requests))
        self._continues = None
        return Respond(number=self._requests)

    def on_calls(self, event: Calls, now_ms: int) -> None:
        for call in event.calls:
            if call.name == DELEGATE.name and self.config.type == "client":
                self._keep(call, self._announce("client", now_ms))
                continue
            if not (response := self._response):
                response = _Response(None)
                response.delegation_id = self._announce("responses", now_ms, response_id=response.id)
                self._open(response)
            self._keep(call, response.delegation_id or response.id)
            item = {"type": "function_call", "id": new_id("fc"), "call_id": call.id, "name": call.name}
            self._add_item(response, item, {"arguments": ""}, {"arguments": call.arguments})
        self._finish()

    def on_chunk(self, chunk: ReplyChunk) -> None:
        if response := self._response:
            response.reply = chunk.reply if chunk.answers == response.number else response.reply
            if chunk.reply == response.reply:
                response.text += chunk.text
                if chunk.last:
                    self._finish()

    def on_no_reply(self, number: int) -> None:
        if self._response and self._response.number == number:
            self._finish()

    def _check_responses(self) -> None:
        if self.config.type != "responses":
            raise RefusedError("invalid_event", "This event needs Responses delegation.", "type")

    def _announce(self, target: str, now_ms: int, **fields: str) -> str:
        delegation = {"id": new_id("dlg"), "type": "delegation", "target": target, **fields}
        self._outbox.add("session.delegation.created", delegation=delegation, offset_ms=now_ms)
        return delegation["id"]

    def _keep(self, call: ToolCall, delegation_id: str) -> None:
        self._calls = dict([*self._calls.items(), (call.id, (call, delegation_id))][-limits.OPEN_TOOL_CALLS :])

    def _open(self, response: _Response) -> None:
        self._response = response
        self._send(response, "response.created", response=self._snapshot(response, "in_progress"))

    def _add_item(self, response: _Response, item: Json, empty: Json, whole: Json) -> None:
        for stage, fields in (
            ("added", {"status": "in_progress", **empty}),
            ("done", {"status": "completed", **whole}),
        ):
            self._send(response, f"response.output_item.{stage}", output_index=response.items, item=item | fields)
        response.items += 1

    def _finish(self) -> None:
        if response := self._response:
            if text := response.text.strip():
                item = {"type": "message", "id": new_id("msg"), "role": "assistant"}
                part = {"type": "output_text", "text": text, "annotations": []}
                self._add_item(response, item, {"content": []}, {"content": [part]})
            self._send(response, "response.completed", response=self._snapshot(response, "completed"))
            self._response = None

    def _send(self, of: _Response, kind: str, **fields: object) -> None:
        event = {"type": kind, "sequence_number": of.events, **fields}
        self._outbox.add("response.event", delegation_id=of.delegation_id, event=event)
        of.events += 1

    def _snapshot(self, response: _Response, status: str) -> Json:
        facts = {"id": response.id, "object": "response", "created_at": response.created_at, "status": status}
        model = self.config.responses.model or ""
        return facts | {"model": model, "output": [], "tools": [], "tool_choice": "auto", "parallel_tool_calls": True}


def notes_of(history: list[messages.TextMessage]) -> list[Note]:
    return [Note("system" if each.role == "developer" else each.role, each.text) for each in history if each.text]
