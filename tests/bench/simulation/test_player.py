import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_bench.client import Audio, Duck, Flush, TurnEnd, Unduck
from duplex_bench.client.events import OPUS, Parser
from duplex_bench.simulation.player import Player, Room, Underrun
from duplex_server.media.opus import OpusEncoder


def sound(length_ms, silent_ms=0):
    samples = np.full(24 * length_ms, -0.3, np.float32)
    samples[: 24 * silent_ms] = 0.002  # hiss
    return samples


def play(player, now_s, samples):
    player.play(now_s, len(samples), lambda: samples)


def tick_by_tick(buffer_ms, pieces):
    """A loudspeaker that takes a millisecond from a queue at a time. Returns its first loud one, and its gaps."""
    queue, played, waiting = [], "", list(pieces)
    while waiting or queue:
        while waiting and waiting[0][0] == len(played):
            _, length_ms, silent_ms = waiting.pop(0)
            hold_ms = buffer_ms if len(waiting) == len(pieces) - 1 else 0
            queue += "." * hold_ms + ("." * silent_ms + "#" * length_ms)[:length_ms]
        played += queue.pop(0) if queue else "_"
    gaps = played.lstrip("_").replace(".", " ").replace("#", " ").split()
    return played.find("#"), [len(gap) for gap in gaps]


PIECE = st.tuples(st.integers(0, 400), st.integers(1, 300), st.integers(0, 350))


@given(buffer_ms=st.integers(0, 300), steps=st.lists(PIECE, min_size=1, max_size=8))
def test_the_player_equals_one_that_runs_tick_by_tick(buffer_ms, steps):
    arrivals_ms = np.cumsum([wait_ms for wait_ms, _, _ in steps])
    pieces = [(int(at_ms), *step[1:]) for at_ms, step in zip(arrivals_ms, steps, strict=True)]
    player = Player(buffer_ms)
    for at_ms, length_ms, silent_ms in pieces:
        play(player, at_ms / 1000, sound(length_ms, silent_ms))
    audible_ms, gaps_ms = tick_by_tick(buffer_ms, pieces)
    (reply,) = player.replies
    assert reply.audible_s == (None if audible_ms < 0 else pytest.approx(audible_ms / 1000))
    assert [underrun.gap_ms for underrun in reply.underruns] == pytest.approx(gaps_ms)


def test_running_dry_counts_inside_a_reply_and_not_between_two():
    player = Player(250)
    play(player, 1.0, sound(1000))
    play(player, 2.5, sound(500))
    player.end_reply()
    play(player, 9.0, sound(500))
    assert [(reply.audible_s, reply.underruns) for reply in player.replies] == [
        (1.25, [Underrun(2.25, 250)]),
        (9.25, []),
    ]


def test_a_reply_waits_for_the_one_before_it():
    player = Player(250)
    play(player, 0.0, sound(2000))
    player.end_reply()
    play(player, 1.0, sound(1000, silent_ms=500))
    assert player.replies[1].audible_s == 2.75


def test_nothing_is_decoded_once_a_reply_is_audible():
    player = Player(250)
    play(player, 0.0, sound(1000))
    player.play(1.0, 24_000, lambda: pytest.fail("decoded"))
    assert player.replies[0].samples == 48_000


def speech(length_ms, reply):
    return Audio(24 * length_ms, lambda: sound(length_ms), reply)


def acks(player, from_ms, to_ms):
    return [(ms, *ack) for ms in range(from_ms, to_ms, 40) if (ack := player.due_ack(ms / 1000))]


def test_playback_is_acknowledged_four_times_a_second_and_at_its_end():
    player = Player(100)
    player.on_event(speech(1100, reply=7), 0)
    player.on_event(TurnEnd(7), 0)
    assert acks(player, 0, 3000) == [(ms, 7, min(ms - 100, 1100)) for ms in (120, 280, 520, 760, 1000, 1280)]


def test_a_flush_silences_its_reply_for_good_and_is_acknowledged_at_once():
    player = Player(100)
    player.on_event(speech(2000, reply=1), 0)
    assert player.due_ack(0.5) == (1, 400)
    player.on_event(Flush(1), 0.6)
    player.on_event(speech(500, reply=1), 0.6)
    assert acks(player, 600, 2000) == [(600, 1, 500)]
    player.on_event(speech(500, reply=2), 2)
    player.on_event(Flush(1), 2.2)
    assert [(reply.flushed, reply.ends_s) for reply in player.replies] == [(True, 0.6), (False, 2.6)]


def test_the_room_gives_back_what_is_played_late_and_10_db_down_with_its_ducks_and_flushes():
    def wave(times_s):
        return 0.5 * np.sin(2 * np.pi * 1000 * times_s)

    player = Player(100, room=Room(delay_ms=50))
    for piece in wave(np.arange(24_000) / 24_000).reshape(-1, 960):
        player.on_event(Audio(960, lambda piece=piece: piece, 1), 0)
    for event, at_s in ((Duck(1), 0.3), (Unduck(1), 0.5), (Flush(1), 0.7)):
        player.on_event(event, at_s)
    echo = np.concatenate([player.room.echo(chunk * 0.04, 640) for chunk in range(25)])
    played_s = np.arange(16_000) / 16_000 - 0.05
    gains = np.interp(played_s, [0.3, 0.32, 0.5, 0.52], [1, 0.2, 0.2, 1]) * ((played_s >= 0.1) & (played_s < 0.7))
    settled = (abs(played_s - 0.1) > 0.001) & (abs(played_s - 0.7) > 0.001)
    np.testing.assert_allclose(echo[settled], (wave(played_s) * gains / 10**0.5)[settled], atol=1e-3)


@pytest.mark.parametrize(("buffer_ms", "runs_dry"), [(40, True), (150, False)])
def test_jitter_delays_pieces_in_order_and_a_buffer_as_long_absorbs_it(buffer_ms, runs_dry):
    player = Player(buffer_ms, jitter_ms=150)
    for reply in range(20):
        for piece in range(10):
            player.on_event(speech(200, reply), 10 * reply + 0.2 * piece)
    assert all(0 <= reply.arrived_s % 10 <= 0.15 for reply in player.replies)
    assert any(reply.underruns for reply in player.replies) == runs_dry


def test_the_player_follows_each_lead_with_the_jitter_that_its_client_has_measured(monkeypatch):
    monkeypatch.setattr("time.perf_counter", lambda: 5.0)
    parser, player = Parser({}), Player(250)
    for index, transit_s in enumerate([0, 0.125, 0, 0.5, 4]):
        unit = {"kind": "listen", "chunk_index": index, "unit_done": True, "server_send_ts": 1000 - transit_s}
        list(parser.message({"type": "response.output.delta", **unit}))
    for reply, fields in enumerate([{"lead_ms": 30, "server_send_ts": 1000}, {"lead_ms": 400}], 1):
        (lead,) = parser.message({"type": "playback.lead", "reply": reply, **fields})
        player.on_event(lead, 10 * reply)
        player.play(10 * reply, 240, lambda: np.ones(240, np.float32), reply)
    assert [reply.audible_s - reply.arrived_s for reply in player.replies] == pytest.approx([0.155, 0.4])


def test_a_flushed_replys_last_packets_do_not_make_the_next_one_audible_early():
    encoder, parser = OpusEncoder(40), Parser({"output": "opus", "frame_ms": 40})
    player, tone = Player(room=Room(100)), np.sin(np.arange(24_000) / 12, dtype=np.float32) / 2

    def send(reply, samples, at_s, *, last):
        for packet in encoder.encode(samples, last=last):
            player.on_event(*parser.frame(OPUS, reply, packet), at_s)

    send(1, tone, 0, last=False)
    player.flush(0.5, 1)
    send(1, tone[:0], 1, last=True)
    send(2, np.pad(tone, (3840, 0)), 2, last=True)
    assert player.replies[1].audible_s == pytest.approx(2.165, abs=0.005)
