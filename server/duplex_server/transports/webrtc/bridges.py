"""What a WebSocket client of each of OpenAI's protocols does with audio, done on the server for a WebRTC caller."""

import base64
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import orjson

from duplex_model.engine import OUTPUT_RATE, Samples
from duplex_server.media.audio_codecs import decode_pcm16, encode_pcm16
from duplex_server.protocols.openai.items import INPUT_LOST, INPUT_STALLED
from duplex_server.protocols.openai.outbox import Outbox, new_id

if TYPE_CHECKING:
    from duplex_server.transports.webrtc.audio import Player

Json = dict[str, Any]
Send = Callable[[Json], None]
ToServer = Callable[[Json | bytes], None]

_LIVE_BACKLOG = OUTPUT_RATE // 10  # beyond it silence is left out, or a slow start would delay the whole call
_PCM = {"type": "audio/pcm", "rate": OUTPUT_RATE}


class Bridge:
    """Live's, whose stream the session has paced already."""

    append = "session.input_audio.append"

    def __init__(self, player: "Player", to_server: ToServer, to_caller: Send) -> None:
        self._player, self._to_server, self._to_caller = player, to_server, to_caller

    def from_microphone(self, samples: Samples) -> None:
        self._to_server({"type": self.append, "audio": base64.b64encode(encode_pcm16(samples)).decode()})

    def from_camera(self, jpeg: bytes) -> None:
        self._to_server({"type": "input_video_frame.append", "image": base64.b64encode(jpeg).decode()})

    def on_stall(self) -> None:
        """The microphone's audio has stopped because the caller cannot be reached."""
        self._to_server({"type": INPUT_STALLED})

    def on_outage(self, seconds: float) -> None:
        """The network has lost so much of the microphone's audio, and now delivers it again."""
        self._to_server({"type": INPUT_LOST})
        message = f"The network lost {seconds:.1f} s of your audio. If you were speaking, please say it again."
        self._warn("audio_lost", message)

    def _warn(self, code: str, message: str) -> None:
        self._to_caller({"type": "info", "event_id": new_id("event"), "code": code, "message": message})

    def from_caller(self, text: str) -> str | None:
        """What goes on to the server."""
        return text

    def from_server_binary(self, frame: bytes) -> None:
        """OpenAI's protocols have no binary frames."""

    def from_server(self, event: Json) -> bool:
        """Whether it goes on to the caller."""
        if event["type"] != "session.output_audio.delta":
            return True
        if (samples := _samples(event)).any() or self._player.waiting < _LIVE_BACKLOG:
            self._player.add(samples)
        return False


@dataclass
class _Speech:
    response_id: str
    item_id: str
    began: int | None = None  # in the player's samples


class RealtimeBridge(Bridge):
    """It holds the output buffer, so it also tells the session how much of a cut reply was played."""

    append = "input_audio_buffer.append"

    def __init__(
        self, player: "Player", to_server: ToServer, to_caller: Send, *, barge_in: bool = True, strict: bool = False
    ) -> None:
        super().__init__(player, to_server, to_caller)
        self._outbox = Outbox()
        self._outbox.strict = strict
        self._speeches: list[_Speech] = []  # in the player
        self._cut_item = ""
        self._lead_ms = 0
        self._interrupts, self._barge_in, self._has_pcm = True, barge_in, True

    def from_caller(self, text: str) -> str | None:
        if '"output_audio_buffer.clear"' in text or '"format"' in text:
            with suppress(orjson.JSONDecodeError, orjson.JSONEncodeError):  # the session names the fault
                match event := orjson.loads(text):
                    case {"type": "output_audio_buffer.clear"}:
                        self._clear()
                        return None
                    case {"type": "session.update", "session": dict(session)}:
                        return orjson.dumps(event | {"session": without_formats(session)}).decode()
        return text

    def from_server(self, event: Json) -> bool:
        match event:
            case {"type": "playback.lead", "lead_ms": lead_ms}:
                self._lead_ms = lead_ms
                return False
            case {"type": "response.output_audio.delta", "item_id": item_id}:
                if item_id != self._cut_item:
                    if not self._speeches or self._speeches[-1].item_id != item_id:
                        self._speeches.append(speech := _Speech(event["response_id"], item_id))
                        self._player.wait(self._lead_ms)
                        self._player.when_reached(partial(self._on_start, speech))
                    self._player.add(_samples(event))
                return False
            case {"type": "response.done", "response": {"id": response_id} as response}:
                if self._speeches and self._speeches[-1].response_id == response_id:
                    if response["status"] == "cancelled":
                        self._clear()
                    else:
                        self._player.when_reached(self._on_end)
            case {"type": "input_audio_buffer.speech_started"} if self._interrupts and self._barge_in:
                self._clear()
            case {"type": "conversation.item.truncated" | "conversation.item.deleted", "item_id": item_id}:
                if any(speech.item_id == item_id for speech in self._speeches):
                    self._clear(but=item_id)
            case {"type": "session.created" | "session.updated", "session": {"audio": audio}}:
                self._interrupts = (audio["input"]["turn_detection"] or {}).get("interrupt_response", False)
                had_pcm, self._has_pcm = self._has_pcm, all(side["format"] == _PCM for side in audio.values())
                if had_pcm and not self._has_pcm:
                    formats = {side: {"format": _PCM} for side in audio}  # in place of a token's or a sideband's
                    self._to_server({"type": "session.update", "session": {"audio": formats}})
        return True

    def _warn(self, code: str, message: str) -> None:
        self._outbox.warn(code, message)
        self._to_caller(orjson.loads(self._outbox.pop().data))

    def _on_start(self, speech: _Speech) -> None:
        speech.began = self._player.played
        self._announce("started", speech)

    def _on_end(self) -> None:
        self._announce("stopped", self._speeches.pop(0))

    def _clear(self, but: str = "") -> None:
        self._player.clear()
        speeches, self._speeches = self._speeches, []
        for speech in speeches:
            self._cut_item = speech.item_id
            played = 0 if speech.began is None else self._player.played - speech.began
            where = {"item_id": speech.item_id, "content_index": 0, "audio_end_ms": 1000 * played // OUTPUT_RATE}
            if speech.item_id != but:
                self._to_server({"type": "conversation.item.truncate", **where})
            self._announce("cleared", speech)

    def _announce(self, what: str, speech: _Speech) -> None:
        event_id = new_id("event")
        self._to_caller(
            {"type": f"output_audio_buffer.{what}", "event_id": event_id, "response_id": speech.response_id}
        )


def without_formats(session: Json) -> Json:
    """The tracks have their own format, whatever the session says."""
    if not isinstance(audio := session.get("audio"), dict):
        return session
    sides = {name: side | {"format": _PCM} if isinstance(side, dict) else side for name, side in audio.items()}
    return session | {"audio": sides}


def _samples(event: Json) -> Samples:
    return decode_pcm16(base64.b64decode(event["delta"]))


NewBridge = Callable[["Player", ToServer, Send], Bridge]
