from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_server.media.audio_codecs import encode_pcm16
from duplex_server.media.opus import OpusEncoder
from duplex_server.transports.webrtc.audio import PacketDecoder, Player
from duplex_server.transports.webrtc.bridges import Bridge, RealtimeBridge
from tests.server.clips import tone
from tests.server.protocols.openai.record import b64

PACKETS = OpusEncoder(20).encode(tone(1.2, 24_000), last=False)[:50]


def decoded(order, sequence=65_530, timestamp=2**32 - 3000):
    decoder = PacketDecoder()
    numbered = [((sequence + at) % 2**16, (timestamp + 960 * at) % 2**32, PACKETS[at]) for at in order]
    return np.concatenate([samples for packet in numbered for samples in decoder.add(*packet)])


@given(st.sets(st.integers(1, 45), max_size=20))
def test_lost_packets_are_made_up_for_so_the_audio_keeps_its_length(lost):
    assert len(decoded([at for at in range(50) if at not in lost])) == 24_000


def test_a_lost_packet_leaves_no_silence_and_swapped_or_doubled_ones_change_nothing():
    assert decoded([*range(20), *range(21, 50)])[20 * 480 : 21 * 480].std() > 0.15
    assert np.array_equal(decoded([*range(5), 6, 7, 5, 7, *range(8, 50)]), decoded(range(50)))


def test_a_sender_that_begins_again_is_heard_again():
    assert len(decoded([*range(30, 50), *range(20)])) == (20 + 17) * 480


@pytest.mark.parametrize(
    ("lost", "gap", "outages"),
    [(24, 24, []), (25, 25, [0.5]), (250, 250, [5]), (0, 250, []), (12, 250, [])],  # the last two: a silent sender
)
def test_an_outage_is_told_once_where_it_was_and_a_senders_pause_is_none(lost, gap, outages):
    told = []
    decoder = PacketDecoder(told.append)
    for at, packet in enumerate(PACKETS):
        number, frame = (at, at) if at < 10 else (at + lost, at + gap)
        told.extend(None for _ in decoder.add((65_520 + number) % 2**16, 960 * frame, packet))
    assert [(at, each) for at, each in enumerate(told) if each] == [(10, seconds) for seconds in outages]


class Ends:
    def __init__(self, kind):
        self.player, self.server, self.caller = Player(), [], []
        self.bridge = kind(self.player, self.server.append, self.caller.append)

    def speak(self, name, seconds, status="completed"):
        delta = {"type": "response.output_audio.delta", "delta": b64(encode_pcm16(tone(seconds, 24_000)))}
        assert not self.bridge.from_server(delta | {"item_id": name, "response_id": f"of {name}"})
        if status:
            self.bridge.from_server({"type": "response.done", "response": {"id": f"of {name}", "status": status}})

    def play(self, seconds):
        return np.concatenate([self.player.next_frame() for _ in range(round(50 * seconds))])

    @property
    def told(self):
        return [(event["type"].rpartition(".")[2], event["response_id"][3:]) for event in self.caller]


@pytest.mark.parametrize("by_caller", [False, True])
def test_a_cut_empties_the_buffer_and_truncates_each_reply_to_what_was_played(by_caller):
    ends = Ends(RealtimeBridge)
    ends.speak("a", 0.5), ends.speak("b", 2), ends.speak("c", 1, status=None)
    ends.play(1.2)
    if by_caller:
        assert ends.bridge.from_caller('{"type": "output_audio_buffer.clear"}') is None
    else:
        assert ends.bridge.from_server({"type": "input_audio_buffer.speech_started"})
    ends.speak("c", 1)  # which was on its way
    assert not ends.play(1).any()
    assert [(event["item_id"], event["audio_end_ms"]) for event in ends.server] == [("b", 700), ("c", 0)]
    assert ends.told == [("started", "a"), ("stopped", "a"), ("started", "b"), ("cleared", "b"), ("cleared", "c")]


def test_a_cancel_stops_the_speech_and_without_barge_in_the_caller_does_not():
    ends = Ends(partial(RealtimeBridge, barge_in=False))
    ends.speak("a", 2, status=None)
    ends.bridge.from_server({"type": "input_audio_buffer.speech_started"})
    assert ends.play(0.5).any()
    ends.speak("a", 1, status="cancelled")
    assert (ends.play(0.5).any(), ends.server[0]["audio_end_ms"]) == (False, 500)


def test_a_format_that_a_sideband_sets_is_set_back_once():
    ends = Ends(RealtimeBridge)
    audio = {"input": {"format": {"type": "audio/pcmu"}, "turn_detection": None}}
    for _ in range(2):
        ends.bridge.from_server({"type": "session.updated", "session": {"audio": audio}})
    assert [event["session"]["audio"]["input"]["format"]["type"] for event in ends.server] == ["audio/pcm"]


def test_lives_silence_from_before_the_connection_does_not_delay_its_speech():
    ends = Ends(Bridge)
    for level in [0] * 100 + [0.5]:
        ends.bridge.from_server({"type": "session.output_audio.delta", "delta": b64(encode_pcm16(np.full(960, level)))})
    assert ends.play(0.16)[-1] == 0.5


@pytest.mark.parametrize(
    ("kind", "event_type"),
    [
        (Bridge, "info"),
        (RealtimeBridge, "session.warning"),
        (partial(RealtimeBridge, strict=True), "rate_limits.updated"),
    ],
)
def test_an_outage_is_a_warning_in_the_protocols_own_form(kind, event_type):
    ends = Ends(kind)
    ends.bridge.on_stall()
    ends.bridge.on_outage(2)
    assert ends.server == [{"type": "input.stalled"}, {"type": "input.lost"}]
    (event,) = ends.caller
    assert (event["type"], event.get("duplex_event", event)["code"]) == (event_type, "audio_lost")
