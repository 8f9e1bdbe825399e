"""Float32 samples in JSON, and the `audio` extension: PCM16, Opus and images in binary frames."""

import json
import struct
import warnings
from itertools import pairwise

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import correlate

from duplex_model.engine import Audio, EngineInfo, Frames, Interrupt, Notice, ReplyChunk, UnitResult, Usage
from duplex_model.resources import ASSETS
from duplex_model.speech.media import read_audio
from duplex_server import limits
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.events import Admitted, Answer, Started
from duplex_server.protocols.openbmb import messages as client_messages
from duplex_server.protocols.openbmb.media import Float32Stream
from duplex_server.protocols.openbmb.protocol import OpenBMBProtocol
from tests.server.client import dial, init
from tests.server.fakes import FakeEngine, unit_with
from tests.serving import serve

PCM16, OPUS, IMAGE = 1, 2, 3
PACKET_BYTES = 8 + 22 + 52  # WebSocket, TLS and TCP/IP
SPEECH = read_audio(ASSETS / "default_voice.wav", 24_000)


def frame(kind, body, flags=0):
    return struct.pack("<BBHI", kind, flags, 0, 0) + body


def started(**asked):
    """An protocol that has sent two messages, and what it granted."""
    protocol = OpenBMBProtocol({})
    list(protocol.encode(Admitted(FakeEngine().info)))
    list(protocol.decode(init(extensions={"audio": asked})))
    (created,) = protocol.encode(Started("call", EngineInfo("fake", 1, True, True, True), Usage()))
    return protocol, json.loads(created.data)["extensions"]["audio"]


def opus_packets(samples, rate, frame_ms=40, layout="mono"):
    """As a client would make them, at 24 kbit/s."""
    codec = av.CodecContext.create("libopus", "w")
    codec.sample_rate, codec.layout, codec.format, codec.bit_rate = rate, layout, "flt", 24_000
    codec.options = {"frame_duration": str(frame_ms)}
    sound = av.AudioFrame.from_ndarray(np.repeat(samples, codec.channels)[None], "flt", layout)
    sound.sample_rate = rate
    return [bytes(packet) for each in (sound, None) for packet in codec.encode(each)]


def opus_audio(packets):
    """At 24 kHz."""
    codec = av.CodecContext.create("opus", "r")  # FFmpeg's own, which is not the library that encoded them
    codec.layout = "mono"
    return np.concatenate([each.to_ndarray()[0] for packet in packets for each in codec.decode(av.Packet(packet))])[::2]


def likeness(heard, said):
    return correlate(heard, said).max() / np.linalg.norm(heard) / np.linalg.norm(said)


def spoken(protocol, *outputs):
    return [message.data for output in outputs for message in protocol.encode(Answer(output, Usage()))]


def test_what_cannot_be_had_is_granted_as_pcm16(monkeypatch):
    assert started(input="opus", output="opus", frame_ms=20)[1] == {"input": "opus", "output": "opus", "frame_ms": 20}
    assert started(input="flac", frame_ms=[7])[1] == {"input": "pcm16", "output": "pcm16", "frame_ms": 40}
    monkeypatch.setattr(client_messages, "has_opus", lambda: False)
    assert started(input="opus", output="opus")[1] == {"input": "pcm16", "output": "pcm16", "frame_ms": 40}


def test_pcm16_an_image_and_the_flag_to_listen_reach_the_engine():
    protocol, _ = started()
    interrupt, audio = protocol.decode(frame(PCM16, struct.pack("<3h", -32768, 16384, 0), flags=1))
    assert (interrupt, audio.samples.tolist(), audio.samples.dtype) == (Interrupt(), [-1, 0.5, 0], np.float32)
    assert list(protocol.decode(frame(IMAGE, b"jpeg"))) == [Frames((b"jpeg",))]


@pytest.mark.parametrize(
    ("rate", "frame_ms", "layout"), [(16_000, 40, "mono"), (48_000, 20, "stereo"), (8000, 60, "mono")]
)
def test_opus_of_any_kind_becomes_the_engines_audio(rate, frame_ms, layout):
    protocol, _ = started(input="opus")
    packets = opus_packets(read_audio(ASSETS / "default_voice.wav", rate), rate, frame_ms, layout)
    heard = np.concatenate([audio.samples for packet in packets for audio in protocol.decode(frame(OPUS, packet))])
    assert len(heard) == len(packets) * frame_ms * 16  # or a unit would wait for the next packet
    assert likeness(heard, read_audio(ASSETS / "default_voice.wav")) > 0.85


@pytest.mark.parametrize(
    ("asked", "message", "code"),
    [
        ("pcm16", b"\1\0", "invalid_frame"),
        ("pcm16", frame(9, b"ab"), "invalid_frame"),
        ("pcm16", frame(OPUS, b"\x08"), "invalid_frame"),
        ("pcm16", frame(PCM16, b"abc"), "bad_audio"),
        ("opus", frame(OPUS, b""), "bad_audio"),
        ("opus", frame(OPUS, b"\xff" * 3), "bad_audio"),
    ],
)
def test_a_bad_frame_gets_a_warning_and_the_next_is_decoded(asked, message, code):
    protocol, _ = started(input=asked)
    assert [notice.code for notice in protocol.decode(message)] == [code]
    good = frame(OPUS, opus_packets(SPEECH[:960], 24_000)[0]) if asked == "opus" else frame(PCM16, b"ab")
    assert [type(each) for each in protocol.decode(good)] == [Audio]


def test_a_frame_over_the_limit_ends_the_call():
    with pytest.raises(EndOfCallError, match=str(limits.MESSAGE_BYTES)) as error:
        list(started()[0].decode(frame(PCM16, bytes(limits.MESSAGE_BYTES))))
    assert error.value.cause is Cause.TOO_LARGE


@given(
    st.lists(st.binary(max_size=12) | st.builds(frame, st.integers(0, 4), st.binary(max_size=200), st.integers(0, 3)))
)
def test_any_bytes_give_usable_input_or_a_warning(frames):
    protocol, _ = started(input="opus")
    for request in (request for each in frames for request in protocol.decode(each)):
        assert isinstance(request, Audio | Frames | Interrupt | Notice)
        if isinstance(request, Audio):
            assert request.samples.dtype == np.float32
            assert np.abs(request.samples).max() <= 1


def test_a_units_audio_comes_before_its_deltas_and_every_message_is_counted():
    protocol, _ = started()
    first, text, second, _, closing = spoken(
        protocol,
        unit_with(0, ReplyChunk(2**16 + 7, "Hi", np.float32([1, -1, 0.5]))),
        unit_with(1, ReplyChunk(2**16 + 7, "", np.float32([0]), last=True)),
    )
    assert struct.unpack("<BBHI3h", first) == (PCM16, 0, 7, 3, 32767, -32768, 16384)
    assert struct.unpack("<BBHIh", second) == (PCM16, 0, 7, 5, 0)
    deltas = [json.loads(delta) for delta in (text, closing)]
    assert [(d["kind"], d["reply"], d["unit_done"]) for d in deltas] == [("text", 7, True), ("listen", 7, True)]


@given(st.lists(st.integers(0, 24_000), max_size=5).map(sorted), st.sampled_from([20, 40, 60]))
def test_a_turn_in_opus_is_whole_however_it_is_cut(cuts, frame_ms):
    protocol, _ = started(output="opus", frame_ms=frame_ms)
    tone = np.sin(np.arange(24_000) * 0.1).astype(np.float32) / 2
    chunks = [ReplyChunk(1, "", tone[a:b]) for a, b in pairwise([0, *cuts, len(tone)])]
    for _ in range(2):
        sent = spoken(protocol, *chunks, ReplyChunk(1, last=True, interrupted=True))
        heard = opus_audio([message[8:] for message in sent if isinstance(message, bytes)])
        assert 156 <= len(heard) - len(tone) < 156 + 24 * frame_ms
        assert heard[len(tone) + 100 : len(tone) + 150].std() > 0.2  # its last samples, 6.5 ms late


def test_nonstop_speech_in_opus_takes_under_80_kbit_each_way():
    protocol, _ = started(input="opus", output="opus")
    down = []
    for second in range(6):  # as the CPU engine sends it: five pieces, a clause's text and the unit's own delta
        pieces = np.split(SPEECH[second * 24_000 :][:24_000], 5)
        timings = dict.fromkeys(["recognition", "chat", "synthesis"], 123.45)
        chunks = [ReplyChunk(1, "some words" * (i == 0), piece, timings_ms=timings) for i, piece in enumerate(pieces)]
        down += spoken(protocol, *chunks)
        down += spoken(protocol, UnitResult(second, False, 1))
    up = [frame(OPUS, packet) for packet in opus_packets(SPEECH[: 6 * 24_000], 24_000)]
    assert likeness(opus_audio([each[8:] for each in down if isinstance(each, bytes)]), SPEECH[: 6 * 24_000]) > 0.9
    for messages in (up, down):
        assert 8 * sum(len(message) + PACKET_BYTES for message in messages) / 6 < 80_000


async def test_a_question_in_opus_is_answered_in_opus_by_the_cpu_engine():
    question = np.pad(read_audio(ASSETS / "check_question.wav"), (8000, 10 * 16_000))
    with serve("--engine", "cascade") as server:
        async with dial(server) as caller:
            await caller.start(extensions={"audio": {"input": "opus", "output": "opus"}})
            for packet in opus_packets(question, 16_000):
                await caller.send(frame(OPUS, packet))
            text, packets, delta = "", [], {}
            while not delta.get("end_of_turn"):
                if isinstance(message := await caller.socket.recv(), bytes):
                    packets.append(message[8:])
                else:
                    text += (delta := json.loads(message)).get("text", "")
    assert "Paris" in text
    assert opus_audio(packets).std() > 0.03


@given(st.lists(st.binary(max_size=23), max_size=12))
def test_samples_do_not_depend_on_where_the_bytes_were_cut(pieces):
    data = b"".join(pieces)
    sent = np.frombuffer(data, "<f4", len(data) // 4)
    stream = Float32Stream()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fed = [stream.feed(piece) for piece in [*pieces, b""]]
    expected = [min(1.0, max(-1.0, float(x))) if np.isfinite(x) else 0.0 for x in sent]
    assert np.concatenate([samples for samples, _ in fed]).tolist() == expected
    assert all(finite for _, finite in fed) == np.isfinite(sent).all()


def test_nan_and_infinity_become_silence_and_loud_samples_are_clipped():
    signalling_nan = b"\x01\x00\x80\x7f"
    data = np.array([np.nan, np.inf, -np.inf, 2, -2, 0.5], "<f4").tobytes() + signalling_nan
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        samples, finite = Float32Stream().feed(data)
    assert (samples.tolist(), finite) == ([0, 0, 0, 1, -1, 0.5, 0], False)
    assert samples.dtype == np.float32
