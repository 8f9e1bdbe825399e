import socket

import numpy as np
import pytest

from duplex_bench.suites.agent.live import LiveTrial, Player
from duplex_bench.suites.agent.lossy_link import readdressed
from duplex_bench.suites.agent.suite import Result, checks
from duplex_bench.suites.agent.tool_calls import is_right
from duplex_bench.suites.agent.transports import played


@pytest.mark.parametrize(
    ("calls", "wanted", "right"),
    [
        ([("timer", '{"minutes": 3}')], "timer", True),
        ([("timer", '{"minutes": 30}')], "timer", False),
        ([("timer", '{"minutes": 3')], "timer", False),
        ([("timer", '{"minutes": 3}')] * 2, "timer", False),
        ([("other", '{"minutes": 3}')], "timer", False),
        ([], "timer", False),
        ([("timer", "{}")], None, False),
        ([], None, True),
    ],
)
def test_a_call_is_right_only_with_its_name_and_its_values(calls, wanted, right):
    assert is_right(calls, wanted, {"minutes": "3"} if wanted else {}) == right


def test_silence_begins_when_the_queued_sound_has_played_and_a_short_pause_is_none():
    player = Player()
    for level, seconds in ((0.5, 1), (0, 0.3), (0.01, 0.5), (0, 1), (0.5, 1)):
        player.add(np.full(round(24_000 * seconds), level, np.float32), 10)
    assert player.silent_from(10.5) == pytest.approx(11.8)
    assert player.silent_from(12) is None


def test_a_reply_that_went_on_counts_against_the_median():
    def met(*times):
        return next(checks(Result(1, None, None, live=[LiveTrial("", each) for each in times]))).met

    assert (met(600, 700, None), met(600, None, None), met(701)) == (True, False, False)


def test_a_reply_begins_after_the_buffer_and_has_a_gap_only_if_that_runs_dry():
    silence, sound = np.zeros(2400, np.float32), np.ones(2400, np.float32)
    pieces = [(0, silence), (1, np.concatenate([silence, sound])), (1.29, silence), (1.5, sound), (9, silence)]
    assert played(pieces) == (pytest.approx(1.2), pytest.approx(1.6), 1)
    assert played(pieces[:1]) is None


@pytest.mark.parametrize(("source", "target"), [("10.7.0.1", "127.0.0.1"), ("127.0.0.1", "10.7.0.1")])
def test_the_link_readdresses_a_packet_and_keeps_its_checksums_right(source, target):
    def datagram(*addresses):
        def checksum(data):
            return (0xFFFF - int.from_bytes(data) % 0xFFFF).to_bytes(2)

        ends = b"".join(map(socket.inet_aton, addresses))
        head, udp = bytes.fromhex("4500001e 12344000 4011"), bytes.fromhex("1f40 c350 000a")
        return head + checksum(head + ends) + ends + udp + checksum(ends + b"\0\x11\0\x0a" + udp + b"hi") + b"hi"

    assert readdressed(datagram(source, "10.7.0.2")) == datagram("10.7.0.2", target)
