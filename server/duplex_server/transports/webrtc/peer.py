"""One call's peer connection, on aiortc. All that relies on that library's internals is here and in `ice`.

Its own receivers decode everything, in a thread for each track, into queues without a limit. So audio packets are
taken before that, and of the video only one key frame a second is kept, undecoded.
"""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from aiortc import RTCConfiguration, RTCDataChannel, RTCPeerConnection, RTCRtpReceiver, RTCSessionDescription
from aiortc.codecs import is_keyframe
from aiortc.exceptions import InvalidStateError, OperationError
from aiortc.rtp import RtpPacket
from aiortc.sdp import SessionDescription

from duplex_model.engine import Samples
from duplex_server import limits
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.telemetry import logs
from duplex_server.transports.webrtc import ice
from duplex_server.transports.webrtc.audio import PacketDecoder, Player

_MOST_CHANNELS = 8
_CHECK_S = 0.25
_STOPPED_S = 0.2  # with the check and its wait, a stall is known a second after the last packet
_FLUSH_S = 1.0
_FRAME_EVERY_S = 1.0

_not_connected = logs.OccasionalWarning(
    logging.getLogger(__name__), "A WebRTC caller did not connect. Check --webrtc-address, and that UDP can reach it."
)


class KeyFrame(NamedTuple):
    codec: str
    data: bytes


class Offer(NamedTuple):
    sdp: str
    has_events: bool

    @classmethod
    def parse(cls, text: str) -> "Offer":
        """Raises `EndOfCallError`."""
        try:
            description = SessionDescription.parse(sdp := ice.without_candidates(text))
        except Exception:  # the parser fails with whatever a line makes it meet
            raise _bad_offer("it is not SDP") from None
        kinds = [media.kind for media in description.media]
        if "audio" not in kinds or len(set(kinds)) < len(kinds) or not {"audio", "video", "application"} >= set(kinds):
            raise _bad_offer("it must have one audio section, and at most one for video and one for data")
        if not any(codec.name.lower() == "opus" for codec in description.media[kinds.index("audio")].rtp.codecs):
            raise _bad_offer("its audio has no Opus")
        bundles = [len(group.items) for group in description.group if group.semantic == "BUNDLE"]
        if len(kinds) > 1 and bundles != [len(kinds)]:
            raise _bad_offer("its sections must all be in one BUNDLE group")
        return cls(sdp, "application" in kinds)


def _bad_offer(problem: str) -> EndOfCallError:
    return EndOfCallError(Cause.BAD_REQUEST, f"The offer cannot be answered: {problem}.")


def take_audio(
    receiver: RTCRtpReceiver, on_audio: Callable[[Samples], None], on_outage: Callable[[float], None] | None = None
) -> None:
    decoder = PacketDecoder(on_outage)

    async def on_packet(packet: RtpPacket, arrival_time_ms: int) -> None:
        for samples in decoder.add(packet.sequence_number, packet.timestamp, packet.payload):
            on_audio(samples)

    receiver._handle_rtp_packet = on_packet  # type: ignore[method-assign]


class Peer:
    """Set the five callbacks before `answer`, and always `close`."""

    on_audio: Callable[[Samples], None]
    on_stall: Callable[[], None]
    on_outage: Callable[[float], None]
    on_text: Callable[[str], None]
    on_key_frame: Callable[[KeyFrame], None]

    def __init__(self, offer: Offer) -> None:
        self.player, self._offer = Player(), offer
        self._connection = RTCPeerConnection(RTCConfiguration(iceServers=[]))  # or it would ask a public STUN server
        self._connection.on("datachannel", self._on_channel)
        self._channel: RTCDataChannel | None = None
        self._unsent: deque[str] = deque()  # until the channel opens
        self._unsent_bytes = self._channels = 0
        self._clock = asyncio.get_running_loop().time
        self._frame_due_at = self._asked_at = 0.0
        self._audio_at = math.inf  # of the latest packet, unless the microphone is known to be off
        self._address = ""

    async def answer(self, address: ice.UdpAddress) -> str:
        """Raises `EndOfCallError`."""
        connection, self._address = self._connection, address.public
        sender = connection.addTrack(self.player)
        opus = [codec for codec in RTCRtpReceiver.getCapabilities("audio").codecs if codec.name == "opus"]  # type: ignore[union-attr]
        connection.getTransceivers()[0].setCodecPreferences(opus)
        try:
            await connection.setRemoteDescription(RTCSessionDescription(self._offer.sdp, "offer"))
        except Exception as error:  # it checks some things, and trips over the rest
            reason = str(error) if isinstance(error, ValueError | OperationError) else "it is incomplete"
            raise _bad_offer(reason[: limits.NAME_CHARACTERS]) from None
        ice.listen_at(sender.transport.transport._connection, address)
        for transceiver in connection.getTransceivers():
            if transceiver.kind == "audio":
                take_audio(transceiver.receiver, self._on_audio, lambda seconds: self.on_outage(seconds))
            else:
                self._take_video(transceiver.receiver)
        await connection.setLocalDescription()
        return connection.localDescription.sdp

    async def watch(self) -> None:
        """Returns when the caller has gone, has not connected in time, or holds too much of the server's memory."""
        connection, deadline = self._connection, self._clock() + limits.WEBRTC_CONNECT_SECONDS
        while connection.connectionState not in ("closed", "failed") and self._channels <= _MOST_CHANNELS:
            channel, sctp = self._channel, connection.sctp
            if connection.connectionState != "connected" and self._clock() > deadline:
                _not_connected.note(address=self._address)
                return
            unread = self._unsent_bytes + (channel.bufferedAmount if channel else 0)
            unfinished = -sctp._advertised_rwnd if sctp else 0
            if max(unread, unfinished) > limits.WEBRTC_EVENT_BYTES or (channel and channel.readyState == "closed"):
                return
            if self._clock() - self._audio_at > _STOPPED_S:
                await self._check_reachable()
            await asyncio.sleep(_CHECK_S)

    def send(self, text: str) -> bool:
        """False if the event is larger than the caller takes."""
        if self._channel:
            try:
                with suppress(InvalidStateError):  # it has closed
                    self._channel.send(text)
            except (TypeError, ValueError):
                return False
        elif self._offer.has_events:
            self._unsent.append(text)
            self._unsent_bytes += len(text)
        return True

    async def close(self) -> None:
        deadline, channel = self._clock() + _FLUSH_S, self._channel
        while channel and channel.readyState == "open" and self._clock() < deadline:
            if not (channel.bufferedAmount or channel.transport._sent_queue):  # the last events have arrived
                break
            await asyncio.sleep(_CHECK_S / 10)
        await self._connection.close()
        self.player.clear()
        del (
            self.on_audio,
            self.on_stall,
            self.on_outage,
            self.on_text,
            self.on_key_frame,
        )  # they refer to their owner

    def _on_audio(self, samples: Samples) -> None:
        self._audio_at = self._clock()
        self.on_audio(samples)

    async def _check_reachable(self) -> None:
        """A caller who has only stopped their microphone still answers ICE. One who stays away fails its consent."""
        audio_at, transport = self._audio_at, self._connection.getSenders()[0].transport.transport
        if not await ice.is_reachable(transport._connection):
            self.on_stall()
        elif self._audio_at == audio_at:
            self._audio_at = math.inf

    def _on_channel(self, channel: RTCDataChannel) -> None:
        self._channels += 1
        if not self._channel:
            self._channel, self._unsent_bytes = channel, 0
            channel.on("message", lambda message: self.on_text(message) if isinstance(message, str) else None)
            while self._unsent:
                self.send(self._unsent.popleft())

    def _take_video(self, receiver: RTCRtpReceiver) -> None:
        async def on_frames(codec: Any, media_ssrc: int, encoded_frames: list[Any], pli_flag: bool) -> None:
            if (now := self._clock()) < self._frame_due_at:
                return
            if data := next((frame.data for frame in encoded_frames if is_keyframe(codec, frame.data)), None):
                self._frame_due_at = max(self._frame_due_at + _FRAME_EVERY_S, now + _FRAME_EVERY_S / 2)
                self.on_key_frame(KeyFrame(codec.name.lower(), data))
            elif now > self._asked_at + _FRAME_EVERY_S / 2:
                self._asked_at = now
                await receiver._send_rtcp_pli(media_ssrc)

        receiver._handle_encoded_frames = on_frames  # type: ignore[method-assign]
