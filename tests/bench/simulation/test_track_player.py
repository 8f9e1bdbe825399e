import numpy as np
import pytest

from duplex_bench.client.events import Parser
from duplex_bench.simulation.player import Room
from duplex_bench.simulation.track_player import TrackPlayer

SILENCE, SOUND = np.zeros(480, np.float32), np.full(480, 0.5, np.float32)


def listen(late=range(0), announced=((1.0, 1000),)):
    """A reply is announced at 1 s, and is on the track from 1.26 s to 2.26 s. Late packets come with the next one."""
    player, parser, pieces = TrackPlayer(250, track_room=Room(100)), Parser({}), list(announced)
    for packet in range(200):
        if pieces and packet / 50 >= pieces[0][0]:
            at_s, audio_ms = pieces.pop(0)
            (audio,) = parser.message({"type": "playback.buffered", "reply": 7, "audio_ms": audio_ms})
            player.on_event(audio, at_s)
        player.on_track((late.stop if packet in late else packet) / 50, SOUND if 63 <= packet < 113 else SILENCE)
    return player


def test_a_reply_is_heard_and_echoed_a_jitter_buffer_after_its_packets():
    (reply,) = (player := listen()).replies
    assert (reply.audible_s, reply.samples, reply.underruns) == (pytest.approx(1.36), 24_000, [])
    assert not player.track_room.echo(1.40, 640).any()
    assert player.track_room.echo(1.48, 640).min() > 0.1


@pytest.mark.parametrize(
    ("late", "gaps_ms"), [(range(80, 84), []), (range(80, 90), [100]), (range(10, 30), []), (range(150, 170), [])]
)
def test_late_packets_are_a_gap_only_beyond_the_buffer_and_within_a_reply(late, gaps_ms):
    (reply,) = listen(late).replies
    assert [each.gap_ms for each in reply.underruns] == pytest.approx(gaps_ms)
    assert reply.audible_s == pytest.approx(1.36)


def test_a_piece_that_reaches_the_servers_player_late_is_a_gap():
    (reply,) = listen(announced=[(1.0, 500), (1.9, 1000)]).replies
    assert (reply.samples, [each.gap_ms for each in reply.underruns]) == (24_000, pytest.approx([150]))
