"""The conversation as the client sees it: a list of items. The engine keeps its own memory."""

from dataclasses import dataclass, field
from typing import Literal

from duplex_model.engine import Frames, Note, ToolCall
from duplex_server import limits
from duplex_server.errors import quoted
from duplex_server.protocols.openai import messages
from duplex_server.protocols.openai.outbox import Outbox, new_id
from duplex_server.protocols.validation import RefusedError
from duplex_server.protocols.wire_json import Json, base64_bytes

KEPT_ITEMS = 512
KEPT_CALLS = 128


@dataclass
class Item:
    body: Json
    reply: int | None = None  # the id of the reply that it holds

    @property
    def id(self) -> str:
        return str(self.body["id"])


def new_item(kind: str, item_id: str | None = None, status: str = "completed", **fields: object) -> Item:
    return Item({"id": item_id or new_id("item"), "object": "realtime.item", "type": kind, "status": status, **fields})


@dataclass
class ClientItem:
    """An item from the client, and the engine's inputs for it. The item keeps no audio or images."""

    item: Item
    inputs: list[Frames | Note] = field(default_factory=list)
    audio: bytes = b""


class Items:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._items: list[Item] = []
        self._calls: dict[str, ToolCall] = {}
        self._results: dict[str, int] = {}  # a hash of each call's latest result
        self._forgot_items = self._forgot_calls = False

    @property
    def last_id(self) -> str | None:
        return self._items[-1].id if self._items else None

    def find(self, item_id: str) -> Item | None:
        return next((item for item in reversed(self._items) if item.id == item_id), None)

    def of_reply(self, reply: int) -> Item | None:
        return next((item for item in reversed(self._items) if item.reply == reply), None)

    def require(self, item_id: str, code: str) -> Item:
        if item := self.find(item_id):
            return item
        raise RefusedError(code, f"There is no item {quoted(item_id)} among the latest {KEPT_ITEMS}.", "item_id")

    def add(self, item: Item, index: int | None = None) -> None:
        self._items.insert(len(self._items) if index is None else index, item)
        self.send_event("added", item)
        if len(self._items) > KEPT_ITEMS:
            del self._items[0]
            self._forgot_items = True

    def send_event(self, stage: Literal["added", "done"], item: Item) -> None:
        index = next((at for at, each in enumerate(self._items) if each is item), 0)
        previous = self._items[index - 1].id if index else None
        self._outbox.add(f"conversation.item.{stage}", previous_item_id=previous, item=item.body)

    def delete(self, item_id: str) -> Item | None:
        """An item that may have been forgotten counts as deleted."""
        item = None
        if self.find(item_id) or not self._forgot_items:
            self._items.remove(item := self.require(item_id, "item_delete_invalid_item_id"))
        self._outbox.add("conversation.item.deleted", item_id=item_id)
        return item

    def add_call(self, call: ToolCall) -> None:
        self._calls[call.id] = call
        self._results.pop(call.id, None)
        if len(self._calls) > KEPT_CALLS:
            del self._calls[oldest := next(iter(self._calls))]
            self._results.pop(oldest, None)
            self._forgot_calls = True

    def create(self, event: messages.ItemCreate) -> ClientItem:
        item, index = event.item, self._index_after(event.previous_item_id)
        if item.id and self.find(item.id):
            raise RefusedError("item_create_duplicate_item_id", f"There is an item {quoted(item.id)}.", "item.id")
        if isinstance(item, messages.FunctionCall):
            self.add_call(call := ToolCall(item.call_id or new_id("call"), item.name, item.arguments))
            stored = new_item(item.type, item.id, call_id=call.id, name=call.name, arguments=call.arguments)
            created = ClientItem(stored)
        else:
            created = self._result(item) if isinstance(item, messages.FunctionCallOutput) else _message(item)
        self.add(created.item, index)
        self.send_event("done", created.item)
        return created

    def _index_after(self, previous_id: str | None) -> int | None:
        if previous_id == "root":
            return 0
        if previous_id and (previous := self.find(previous_id)):
            return self._items.index(previous) + 1
        if previous_id and not self._forgot_items:
            problem = f"There is no item {quoted(previous_id)}."
            raise RefusedError("item_create_invalid_previous_item_id", problem, "previous_item_id")
        return None

    def _result(self, item: messages.FunctionCallOutput) -> ClientItem:
        call_id, output = item.call_id, item.output
        created = ClientItem(new_item(item.type, item.id, call_id=call_id, output=output))
        if call := self._calls.get(call_id):
            if self._results.get(call_id) != hash(output):
                created.inputs.append(Note("tool", output, call))
            self._results[call_id] = hash(output)
        elif self._forgot_calls:
            self._outbox.warn("unknown_tool_call", f"The result is for none of the latest {KEPT_CALLS} calls.")
        else:
            raise RefusedError("invalid_tool_call_id", f"There was no call {quoted(call_id)}.", "item.call_id")
        return created


def _message(message: messages.MessageItem) -> ClientItem:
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
    created = ClientItem(new_item("message", message.id, role=message.role, content=content), audio=b"".join(clips))
    if images:
        created.inputs.append(Frames(tuple(images)))
    if (text := "\n".join(texts)).strip():
        created.inputs.append(Note(message.role, text))
    return created
