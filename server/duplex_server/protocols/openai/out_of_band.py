"""Responses that stay outside the conversation. They are text, and only the side that asked gets their events."""

from dataclasses import replace

from duplex_model.engine import Calls, Notice, ReplyChunk, ToolCall, Usage
from duplex_model.history import MOST_CHARACTERS, Item
from duplex_model.messages import Finished, Piece
from duplex_server import limits
from duplex_server.events import Audience, CancelOutOfBand, OutOfBand, OutOfBandOutput
from duplex_server.protocols.openai import messages
from duplex_server.protocols.openai.items import Items, message_item
from duplex_server.protocols.openai.outbox import Outbox, new_id
from duplex_server.protocols.openai.responses import Response
from duplex_server.protocols.openai.session import SessionConfig, chosen_tools, extra_fields
from duplex_server.protocols.validation import RefusedError


class OutOfBandResponses:
    def __init__(self, outbox: Outbox, items: Items) -> None:
        self._outbox, self._items = outbox, items
        self._open: dict[str, Response] = {}

    def create(
        self, options: messages.OutOfBandOptions, session: SessionConfig, has_tools: bool, sender: Audience
    ) -> OutOfBand:
        if len(self._open) >= limits.OUT_OF_BAND_RESPONSES:
            problem = f"The call is at its limit of {limits.OUT_OF_BAND_RESPONSES} out-of-band responses."
            raise RefusedError("too_many_responses", problem)
        items = None if options.input is None else self._context(options.input, sender)
        if items == [] and not options.instructions:
            raise RefusedError("invalid_value", "An empty response.input needs instructions.", "response.input")
        offered = session.tools if options.tools is None and options.tool_choice else options.tools or ()
        tools, must_call = chosen_tools(offered, options.tool_choice or "auto", has_tools, "response")
        if "audio" in (options.output_modalities or ()):
            self._outbox.warn("unsupported", "An out-of-band response is not spoken, and comes as text.", sender)
        self._outbox.warn_of_fields(extra_fields(options, "response"), sender)
        max_tokens = None if options.max_output_tokens == "inf" else options.max_output_tokens
        as_text = replace(session, spoken=False, max_tokens=max_tokens)
        response = Response(self._outbox, None, as_text, options.metadata or None, sender)
        self._open[response.id] = response
        return OutOfBand(response.id, options.instructions, items, tools, must_call, max_tokens)

    def cancel(self, response_id: str | None) -> CancelOutOfBand | None:
        if not (response := self._open.pop(response_id or "", None)):
            return None
        response.finish(Usage(), "client_cancelled")
        return CancelOutOfBand(response.id)

    def on_output(self, event: OutOfBandOutput) -> None:
        if not (response := self._open.get(event.id)):
            return
        match event.output:
            case Piece(text) if text:
                response.add_chunk(ReplyChunk(0, text))
            case Calls(calls):
                for call in calls:
                    response.add_call(call)
            case Finished(usage, whole):
                response.at_limit = not whole
                self._open.pop(event.id).finish(usage, None)
            case Notice(_, message):
                response.failure = message
                self._open.pop(event.id).finish(Usage(), None)

    def _context(self, given: list[messages.ContextItem], sender: Audience) -> list[Item]:
        items: list[Item] = []
        for index, each in enumerate(given):
            item, param = Item(f"input-{index}"), f"response.input[{index}]"
            if isinstance(each, messages.ItemReference):
                wire = self._items.require(each.id, "invalid_value")
                if sender == "sideband" or wire.callers_body is wire.body:
                    item = replace(wire.item, id=item.id)
            elif isinstance(each, messages.FunctionCall):
                item.role, item.call = "assistant", ToolCall(each.call_id or new_id("call"), each.name, each.arguments)
            elif isinstance(each, messages.FunctionCallOutput):
                calls = (earlier.call for earlier in items if earlier.call and earlier.call.id == each.call_id)
                if not (call := next(calls, None)):
                    raise RefusedError("invalid_tool_call_id", f"{param} follows no call with its id.", param)
                item.role, item.text, item.call = "tool", each.output, call
            elif (created := message_item(item, each)).audio or created.frames:
                raise RefusedError("invalid_value", f"{param} may have only text.", param)
            items.append(item)
        if sum(item.characters for item in items) > MOST_CHARACTERS:
            problem = f"response.input is over the limit of {MOST_CHARACTERS} characters."
            raise RefusedError("invalid_value", problem, "response.input")
        return items
