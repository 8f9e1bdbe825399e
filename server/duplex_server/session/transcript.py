"""A call and its history as JSON for its backend. docs/reference/backend.md describes the format."""

import asyncio
import time
from contextlib import suppress

import orjson

from duplex_model.history import History, Item, reply_item
from duplex_server.errors import Cause
from duplex_server.events import Preset
from duplex_server.protocols.wire_json import Json
from duplex_server.session.context import ServerContext
from duplex_server.session.history import HistoryWriter
from duplex_server.session.last_words import LastWords
from duplex_server.turn_taking.playback import Playback

FORMAT = 1
_LAST_WORDS_S = 5.0


class CallTranscript:
    def __init__(
        self, context: ServerContext, writer: HistoryWriter, call_id: str, key: str, protocol: str, preset: Preset
    ) -> None:
        self.has_all_speech = False  # the caller has been transcribed from the start
        self.last_words: LastWords | None = None
        self._context, self._writer, self._preset, self._id, self._key = context, writer, preset, call_id, key
        self._facts = {"status": "live", "created_at": int(time.time()), "protocol": protocol, "key": key}

    @property
    def call(self) -> Json:
        about = {"agent": self._preset.agent or None, "metadata": self._preset.metadata}
        return {"id": self._id, "object": "call", **self._facts, **about}

    def json(self, **ending: object) -> bytes:
        history = self._writer.history
        items = [_entry(item, history) for item in history if item.text or item.call]
        facts = {"caller_transcribed": self.has_all_speech, "truncated": history.has_forgotten, **ending}
        return orjson.dumps(self.call | {"object": "call.transcript", "format": FORMAT, **facts, "items": items})

    async def finish(self, cause: Cause, playback: Playback, language: str | None) -> None:
        """Hands it to the coordinator, which keeps it for a while and sends any webhook."""
        coordinator = self._context.coordinator
        if self.last_words and (speech := self.last_words.speech()):
            (began_s, samples), words = speech, None
            with suppress(TimeoutError):
                async with asyncio.timeout(_LAST_WORDS_S):
                    words = await coordinator.recognise(samples, language, True)
            self.has_all_speech &= words is not None
            self._writer.add_last_words(words.text if words else "", began_s)
        if playback.under_way and (unheard := self._writer.history.find(reply_item(playback.reply))):
            unheard.cut_off = True
        transcript = self.json(status="ended", ended_at=int(time.time()), cause=cause.name.lower())
        agent = self._context.agents.by_name.get(self._preset.agent)
        coordinator.on_call_ended(self._key, self._id, transcript, agent.webhook if agent else None)


def _entry(item: Item, history: History) -> Json:
    entry: Json
    if not item.call:
        entry = {"type": "message", "role": item.role, "text": item.text.strip()}
    elif item.role == "tool":
        entry = {"type": "function_call_output", "call_id": item.call.id, "output": item.text}
    else:
        entry = {"type": "function_call", "call_id": item.call.id, "name": item.call.name}
        entry["arguments"] = item.call.arguments
    from_client = item.role != "user" and history.was_issued(item.id) and not item.from_backend
    marks = {"interrupted": item.cut_off, "from_client": from_client}
    return entry | {"at_seconds": round(item.at_s, 2)} | {name: True for name, applies in marks.items() if applies}
