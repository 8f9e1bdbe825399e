"""What a client of the native protocol does with audio, done on the server for a WebRTC caller."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import orjson

from duplex_model.engine import INPUT_RATE, OUTPUT_RATE, Samples
from duplex_server.errors import MalformedError
from duplex_server.media.audio_codecs import Resampler, decode_pcm16, encode_pcm16
from duplex_server.protocols.openbmb.media import HEADER, IMAGE, PCM16
from duplex_server.protocols.wire_json import json_object
from duplex_server.transports.webrtc.bridges import Bridge, Json, Send, ToServer
from duplex_server.turn_taking.playback import DUCKED_GAIN

if TYPE_CHECKING:
    from duplex_server.transports.webrtc.audio import Player

_REPORT_SAMPLES = OUTPUT_RATE // 4
_EXTENSIONS = {"audio": {"input": "pcm16", "output": "pcm16"}, "playback": True, "lead": True, "resume": False}
_OWN_EVENTS = ('"session.join"', '"session.init"', '"playback.ack"', '"force_listen"')


@dataclass
class _Reply:
    number: int
    added: int = 0  # samples
    announced: int = 0  # of those, to the caller
    began: int | None = None  # in the player's samples
    ended: bool = False


class NativeBridge(Bridge):
    """It is the call's player: it obeys the session's playback events, and reports its position to both sides."""

    def __init__(self, player: "Player", to_server: ToServer, to_caller: Send) -> None:
        super().__init__(player, to_server, to_caller)
        self._resampler = Resampler(OUTPUT_RATE, INPUT_RATE)
        self._replies: list[_Reply] = []  # in the player
        self._flushed: int | None = None  # a reply of which more may be on its way
        self._lead_ms = 0
        self._shows_lead = False  # the caller asked for it too
        self._received = 0
        self._started = False

    def from_microphone(self, samples: Samples) -> None:
        if self._started:
            self._to_server(HEADER.pack(PCM16, 0, 0, 0) + encode_pcm16(self._resampler.feed(samples)))

    def from_camera(self, jpeg: bytes) -> None:
        if self._started:
            self._to_server(HEADER.pack(IMAGE, 0, 0, 0) + jpeg)

    def on_stall(self) -> None:
        if self._started:
            super().on_stall()

    def on_outage(self, seconds: float) -> None:
        if self._started and not self._player.held:  # a paused call hears nothing anyway
            super().on_outage(seconds)

    def _warn(self, code: str, message: str) -> None:
        self._to_caller({"type": "session.warning", "code": code, "message": message})

    def from_caller(self, text: str) -> str | None:
        self._received += 1
        self._to_caller({"type": "session.ack", "seq": self._received})
        if any(name in text for name in _OWN_EVENTS):
            with suppress(MalformedError, orjson.JSONEncodeError):  # the session names the fault
                match event := json_object(text):
                    case {"type": "session.join" | "playback.ack"}:
                        return None
                    case {"type": "session.init"}:
                        self._shows_lead |= _asks_for_lead(event)
                        return orjson.dumps(_with_extensions(event)).decode()
                    case {"input": {"force_listen": True} | {"hints": {"force_listen": True}}}:
                        self._flush()
        return text

    def from_server_binary(self, frame: bytes) -> None:
        number, samples = HEADER.unpack_from(frame)[2], decode_pcm16(frame[HEADER.size :])
        if number == self._flushed:
            return
        if not self._replies or self._replies[-1].number != number:
            self._end_reply()
            self._player.wait(self._lead_ms)
            self._replies.append(_Reply(number))
            self._flushed = None
            self._player.when_reached(partial(self._on_start, self._replies[-1]))
        reply = self._replies[-1]
        while len(samples):
            piece, samples = np.split(samples, [_REPORT_SAMPLES - reply.added % _REPORT_SAMPLES])
            self._player.add(piece)
            reply.added += len(piece)
            if reply.added % _REPORT_SAMPLES == 0:
                self._player.when_reached(partial(self._report, reply))

    def from_server(self, event: Json) -> bool:
        match event:
            case {"type": "response.output.delta"} if self._replies and event.get("reply") == self._replies[-1].number:
                if (reply := self._replies[-1]).announced < reply.added:
                    reply.announced = reply.added
                    self._to_caller({"type": "playback.buffered", "reply": reply.number, "audio_ms": _ms(reply.added)})
                if event["kind"] == "listen" and event.get("end_of_turn"):
                    self._end_reply()
            case {"type": "playback.lead", "reply": number, "lead_ms": lead_ms}:
                self._lead_ms = lead_ms
                if self._shows_lead:  # without its time, since the data channel's jitter is not the track's
                    self._to_caller({"type": "playback.lead", "reply": number, "lead_ms": lead_ms})
                return False
            case {"type": "playback.duck" | "playback.unduck" as kind}:
                self._player.gain = DUCKED_GAIN if kind == "playback.duck" else 1
            case {"type": "playback.flush", "reply": number}:
                self._flush()
                self._flushed = number
            case {"type": "session.paused" | "session.unpaused" as kind}:
                self._player.held = kind == "session.paused"
            case {"type": "session.created", "engine": engine, "extensions": extensions}:
                self._started, self._lead_ms = True, engine["playback_buffer_ms"]
                if not self._shows_lead:
                    extensions.pop("lead", None)
                extensions.pop("audio", None)  # the tracks have their own format
                self._to_caller(event)
                return False
        return True

    def _end_reply(self) -> None:
        if self._replies and not (reply := self._replies[-1]).ended:
            reply.ended = True
            self._player.when_reached(lambda: self._report(self._replies.pop(0), playing=False))

    def _flush(self) -> None:
        """What has been sent is still played, so it counts as heard."""
        self._player.fade_out()
        self._player.gain = 1
        replies, self._replies = self._replies, []
        for reply in replies:
            self._flushed = reply.number
            self._report(reply, playing=False)

    def _on_start(self, reply: _Reply) -> None:
        reply.began = self._player.played
        self._report(reply)

    def _report(self, reply: _Reply, *, playing: bool = True) -> None:
        played = 0 if reply.began is None else self._player.played - reply.began
        position = {"reply": reply.number, "played_ms": _ms(played)}
        self._to_server({"type": "playback.ack", **position})
        self._to_caller({"type": "playback.progress", **position, "playing": playing})


def _asks_for_lead(init: Json) -> bool:
    match init:
        case {"payload": {"extensions": {"lead": True}}}:
            return True
    return False


def _with_extensions(init: Json) -> Json:
    """An invalid `session.init` is left as it is."""
    payload = {} if init.get("payload") is None else init["payload"]
    if not isinstance(payload, dict) or not isinstance(asked := payload.get("extensions"), dict | None):
        return init
    return init | {"payload": payload | {"extensions": (asked or {}) | _EXTENSIONS}}


def _ms(samples: int) -> float:
    return round(1000 * samples / OUTPUT_RATE, 2)
