"""The conversation as the client sees it: a list of items. The engine keeps its own memory."""

from dataclasses import dataclass, field
from typing import Literal, cast

from duplex_model.engine import Frames, Note, ToolCall
from duplex_server import limits
from duplex_server.errors import quoted
from duplex_server.protocols.decoding import base64_bytes
from duplex_server.protocols.openai.wire import Fields, Json, Outbox, RefusedError, new_id

KEPT_ITEMS = 512
KEPT_CALLS = 128

_PARTS = {
    "system": ["input_text"],
    "user": ["input_text", "input_audio", "input_image"],
    "assistant": ["output_text", "output_audio"],
}
_MOST_PARTS = 64


@dataclass
class Item:
    body: Json
    reply: int | None = None  # that it holds

    @property
    def id(self) -> str:
        return str(self.body["id"])


def new_item(kind: str, item_id: str | None = None, status: str = "completed", **fields: object) -> Item:
    return Item({"id": item_id or new_id("item"), "object": "realtime.item", "type": kind, "status": status, **fields})


@dataclass
class Given:
    """An item from the client, and what the engine gets of it. Its sound and pictures are not stored."""

    item: Item
    inputs: list[Frames | Note] = field(default_factory=list)
    sound: bytes = b""


class Items:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._items: list[Item] = []
        self._calls: dict[str, ToolCall] = {}
        self._results: dict[str, int] = {}  # a hash of each call's latest
        self._forgot_items = self._forgot_calls = False

    @property
    def last_id(self) -> str | None:
        return self._items[-1].id if self._items else None

    def find(self, item_id: str) -> Item | None:
        return next((item for item in reversed(self._items) if item.id == item_id), None)

    def of_reply(self, reply: int) -> Item | None:
        return next((item for item in reversed(self._items) if item.reply == reply), None)

    def named(self, event: Fields, code: str) -> Item:
        if item := self.find(item_id := event.needed_text("item_id")):
            return item
        raise RefusedError(code, f"There is no item {quoted(item_id)} among the latest {KEPT_ITEMS}.", "item_id")

    def add(self, item: Item, place: int | None = None) -> None:
        self._items.insert(len(self._items) if place is None else place, item)
        self.announce("added", item)
        if len(self._items) > KEPT_ITEMS:
            del self._items[0]
            self._forgot_items = True

    def announce(self, what: Literal["added", "done"], item: Item) -> None:
        place = next((index for index, each in enumerate(self._items) if each is item), 0)
        previous = self._items[place - 1].id if place else None
        self._outbox.add(f"conversation.item.{what}", previous_item_id=previous, item=item.body)

    def delete(self, event: Fields) -> Item | None:
        """An item that may have been forgotten counts as deleted."""
        item_id, item = event.needed_text("item_id"), None
        if self.find(item_id) or not self._forgot_items:
            self._items.remove(item := self.named(event, "item_delete_invalid_item_id"))
        self._outbox.add("conversation.item.deleted", item_id=item_id)
        return item

    def note_call(self, call: ToolCall) -> None:
        self._calls[call.id] = call
        self._results.pop(call.id, None)
        if len(self._calls) > KEPT_CALLS:
            del self._calls[oldest := next(iter(self._calls))]
            self._results.pop(oldest, None)
            self._forgot_calls = True

    def create(self, event: Fields) -> Given:
        event.need("item", event.get("item", dict))
        fields, place = event.child("item"), self._place_after(event.text("previous_item_id"))
        if (item_id := fields.text("id")) and self.find(item_id):
            raise RefusedError("item_create_duplicate_item_id", f"There is an item {quoted(item_id)}.", "item.id")
        match fields.choice("type", ["message", "function_call", "function_call_output"]):
            case "message":
                given = _message(fields, item_id)
            case "function_call":
                given = self._replayed_call(fields, item_id)
            case _:
                given = self._result(fields, item_id)
        self.add(given.item, place)
        self.announce("done", given.item)
        return given

    def _place_after(self, previous_id: str | None) -> int | None:
        if previous_id == "root":
            return 0
        if previous_id and (previous := self.find(previous_id)):
            return self._items.index(previous) + 1
        if previous_id and not self._forgot_items:
            problem = f"There is no item {quoted(previous_id)}."
            raise RefusedError("item_create_invalid_previous_item_id", problem, "previous_item_id")
        return None

    def _replayed_call(self, fields: Fields, item_id: str | None) -> Given:
        name, arguments = fields.needed_text("name"), fields.needed_text("arguments", limits.PROMPT_CHARACTERS)
        self.note_call(call := ToolCall(fields.text("call_id") or new_id("call"), name, arguments))
        return Given(new_item("function_call", item_id, call_id=call.id, name=name, arguments=arguments))

    def _result(self, fields: Fields, item_id: str | None) -> Given:
        call_id, output = fields.needed_text("call_id"), fields.needed_text("output", limits.PROMPT_CHARACTERS)
        given = Given(new_item("function_call_output", item_id, call_id=call_id, output=output))
        if call := self._calls.get(call_id):
            if self._results.get(call_id) != hash(output):
                given.inputs.append(Note("tool", output, call))
            self._results[call_id] = hash(output)
        elif self._forgot_calls:
            self._outbox.warn("unknown_tool_call", f"The result is for none of the latest {KEPT_CALLS} calls.")
        else:
            raise RefusedError("invalid_tool_call_id", f"There was no call {quoted(call_id)}.", "item.call_id")
        return given


def _message(fields: Fields, item_id: str | None) -> Given:
    role = cast(Literal["system", "user", "assistant"], fields.choice("role", _PARTS))
    if len(parts := fields.children("content")) > _MOST_PARTS:
        raise fields.invalid("content", f"is over the limit of {_MOST_PARTS} parts")
    content: list[Json] = []
    texts, images, sounds = [], [], []
    for part in parts:
        content.append(stored := {"type": part.choice("type", _PARTS[role])})
        match stored["type"]:
            case "input_image":
                images.append(_image(part))
            case "input_audio" if part.values.get("audio"):
                sounds.append(base64_bytes(part.values["audio"], "An item's audio"))
            case "input_audio" | "output_audio":
                stored["transcript"] = part.needed_text("transcript", limits.PROMPT_CHARACTERS)
                texts.append(stored["transcript"])
            case _:
                stored["text"] = part.needed_text("text", limits.PROMPT_CHARACTERS)
                texts.append(stored["text"])
    if sum(map(len, texts)) > limits.PROMPT_CHARACTERS:
        raise fields.invalid("content", f"is over the limit of {limits.PROMPT_CHARACTERS} characters")
    if len(images) > limits.FRAMES_PER_MESSAGE:
        raise fields.invalid("content", f"is over the limit of {limits.FRAMES_PER_MESSAGE} images")
    given = Given(new_item("message", item_id, role=role, content=content), sound=b"".join(sounds))
    if images:
        given.inputs.append(Frames(tuple(images)))
    if (text := "\n".join(texts)).strip():
        given.inputs.append(Note(role, text))
    return given


def _image(part: Fields) -> bytes:
    header, _, data = part.need("image_url", part.get("image_url", str)).partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise part.invalid("image_url", "must be a base64 data URL, since the server fetches nothing")
    return base64_bytes(data, "An item's image")
