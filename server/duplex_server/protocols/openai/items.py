"""The call's history as the client sees it: each item in its wire form, and the client's edits."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from duplex_model.engine import Frames, Note, ToolCall
from duplex_model.history import MOST_ITEMS, History, Item
from duplex_server import limits
from duplex_server.errors import quoted
from duplex_server.protocols.openai import messages
from duplex_server.protocols.openai.outbox import Outbox, new_id
from duplex_server.protocols.validation import RefusedError
from duplex_server.protocols.wire_json import Json, base64_bytes

# This server's own client events.
VIDEO_FRAME, INPUT_STALLED, INPUT_LOST = "input_video_frame.append", "input.stalled", "input.lost"


@dataclass(eq=False)
class WireItem:
    item: Item
    body: Json
    reply: int | None = None  # the id of the reply that it holds

    @property
    def id(self) -> str:
        return str(self.body["id"])

    @property
    def callers_body(self) -> Json:
        """A backend's instructions and results are the model's to read, so the caller gets only their places."""
        if not (self.item.from_backend and self.body.get("role", "system") == "system") or "name" in self.body:
            return self.body
        return self.body | {"output": ""} if "output" in self.body else self.body | {"content": []}


def wire_item(item: Item, kind: str, wire_id: str | None = None, status: str = "completed", **fields: Any) -> WireItem:
    body = {"id": wire_id or new_id("item"), "object": "realtime.item", "type": kind, "status": status, **fields}
    return WireItem(item, body)


@dataclass
class ClientItem:
    """An item from the client. The history keeps no audio or images."""

    wire: WireItem
    frames: Frames | None = None
    audio: bytes = b""
    is_repeat: bool = False  # the same result has come before
    is_last: bool = field(default=True, init=False)

    @property
    def note(self) -> Note | None:
        item = self.wire.item
        return Note(item.role, item.text, item.call, item.id) if item.text or item.call else None


class Items:
    """The history alone has the items' order."""

    history: History

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._wire: dict[str, WireItem] = {}  # by the history's ids

    def of(self, item_id: str) -> WireItem | None:
        """By the history's id."""
        return self._wire.get(item_id) if self.history.find(item_id) else None

    def find(self, wire_id: str) -> WireItem | None:
        return next((wire for wire in self._wire.values() if wire.id == wire_id and self.of(wire.item.id)), None)

    def require(self, wire_id: str, code: str) -> WireItem:
        if wire := self.find(wire_id):
            return wire
        raise RefusedError(code, f"There is no item {quoted(wire_id)} among the latest {MOST_ITEMS}.", "item_id")

    def previous_id(self, wire: WireItem) -> str | None:
        previous = self.history.before(wire.item)
        while previous and previous.id not in self._wire:  # the client is about to learn of it
            previous = self.history.before(previous)
        return self._wire[previous.id].id if previous else None

    def announce(self, wire: WireItem) -> None:
        """Shows the client an item that the history has."""
        self._wire[wire.item.id] = wire
        self._wire = {item.id: self._wire[item.id] for item in self.history if item.id in self._wire}
        self.send_event("added", wire)

    def send_event(self, stage: Literal["added", "done"], wire: WireItem) -> None:
        if not self.of(wire.item.id):
            return
        add = partial(self._outbox.add, f"conversation.item.{stage}", previous_item_id=self.previous_id(wire))
        if wire.callers_body is wire.body:
            add(item=wire.body)
        else:
            add("sideband", item=wire.body)
            add("caller", item=wire.callers_body)

    def show(self, item: Item) -> None:
        """Announces an item that came by another protocol."""
        fields: Json
        if item.call:
            kind = "function_call_output" if item.role == "tool" else "function_call"
            fields = (
                {"output": item.text}
                if item.role == "tool"
                else {"name": item.call.name, "arguments": item.call.arguments}
            )
            wire = wire_item(item, kind, call_id=item.call.id, **fields)
        else:
            part = {"type": "output_text" if item.role == "assistant" else "input_text", "text": item.text}
            wire = wire_item(item, "message", role=item.role, content=[part])
        self.announce(wire)
        self.send_event("done", wire)

    def delete(self, wire_id: str, *, from_backend: bool) -> WireItem | None:
        """An item that may have been forgotten counts as deleted."""
        wire = None
        if self.find(wire_id) or not self.history.has_forgotten:
            wire = self.require(wire_id, "item_delete_invalid_item_id")
            if wire.item.from_backend and not from_backend:
                raise RefusedError("item_delete_invalid_item_id", "That item is the backend's to delete.", "item_id")
            self.history.remove(wire.item.id)
            del self._wire[wire.item.id]
        self._outbox.add("conversation.item.deleted", item_id=wire_id)
        return wire

    def on_refused(self, item_id: str) -> None:
        """The session has removed an item that the engine could not take."""
        if wire := self._wire.pop(item_id, None):
            self._outbox.add("conversation.item.deleted", item_id=wire.id)

    def create(self, event: messages.ItemCreate, *, from_backend: bool) -> ClientItem:
        given, history = event.item, self.history
        last = next(reversed(history), None)
        after = self._place_after(event.previous_item_id, last)
        if given.id and self.find(given.id):
            raise RefusedError("item_create_duplicate_item_id", f"There is an item {quoted(given.id)}.", "item.id")
        item = Item(history.new_id(), at_s=history.now_s, from_backend=from_backend)
        if isinstance(given, messages.FunctionCall):
            call = ToolCall(given.call_id or new_id("call"), given.name, given.arguments)
            item.role, item.call = "assistant", call
            created = ClientItem(
                wire_item(item, given.type, given.id, call_id=call.id, name=call.name, arguments=call.arguments)
            )
        elif isinstance(given, messages.FunctionCallOutput):
            created = self._result(item, given)
        else:
            created = message_item(item, given)
        if from_backend and created.audio:
            raise RefusedError("invalid_value", "A sideband cannot send audio.", "item.content")
        created.is_last = after is last
        history.insert(item, after)
        self.announce(created.wire)
        self.send_event("done", created.wire)
        return created

    def _place_after(self, previous_id: str | None, last: Item | None) -> Item | None:
        if previous_id and (previous := self.find(previous_id)) and previous_id != "root":
            return previous.item
        if previous_id not in (None, "", "root") and not self.history.has_forgotten:
            problem = f"There is no item {quoted(previous_id)}."
            raise RefusedError("item_create_invalid_previous_item_id", problem, "previous_item_id")
        return None if previous_id else last  # a forgotten item came before all the others

    def _result(self, item: Item, given: messages.FunctionCallOutput) -> ClientItem:
        created = ClientItem(wire_item(item, given.type, given.id, call_id=given.call_id, output=given.output))
        earlier = next((each for each in reversed(self.history) if each.call and each.call.id == given.call_id), None)
        if earlier:
            item.role, item.text, item.call = "tool", given.output, earlier.call
            created.is_repeat = earlier.role == "tool" and earlier.text == given.output
        elif self.history.has_forgotten:
            self._outbox.warn("unknown_tool_call", f"The result's call is not among the latest {MOST_ITEMS} items.")
        else:
            raise RefusedError("invalid_tool_call_id", f"There was no call {quoted(given.call_id)}.", "item.call_id")
        return created


def message_item(item: Item, message: messages.MessageItem) -> ClientItem:
    content: list[Json] = []
    texts, images, clips = [], [], []
    for part in message.content:
        content.append(stored := {"type": part.type})
        if isinstance(part, messages.InputImage):
            images.append(base64_bytes(part.image_url.partition(",")[2], "An item's image"))
        elif isinstance(part, messages.InputAudio) and part.audio:
            clips.append(base64_bytes(part.audio, "An item's audio"))
        else:
            name = "transcript" if part.type.endswith("audio") else "text"
            stored[name] = getattr(part, name)
            texts.append(stored[name])
    sizes = {
        "characters": (sum(map(len, texts)), limits.PROMPT_CHARACTERS),
        "images": (len(images), limits.FRAMES_PER_MESSAGE),
    }
    for unit, (size, limit) in sizes.items():
        if size > limit:
            raise RefusedError("invalid_value", f"item.content is over the limit of {limit} {unit}.", "item.content")
    item.role, item.text = message.role, text if (text := "\n".join(texts)).strip() else ""
    wire = wire_item(item, "message", message.id, role=message.role, content=content)
    return ClientItem(wire, Frames(tuple(images)) if images else None, b"".join(clips))


def video_frame(event: Json) -> Frames:
    """Of `VIDEO_FRAME`. Unlike a message's image, it is no item."""
    return Frames((base64_bytes(event.get("image"), "image"),))
