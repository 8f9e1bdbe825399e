import random
import sys
from contextlib import suppress

import av
import numpy as np
import orjson
import pytest

from duplex_server.errors import MalformedError
from duplex_server.media import opus
from duplex_server.media.opus import OpusDecoder, OpusEncoder


def tone(rate, hertz=440):
    return (0.3 * np.sin(2 * np.pi * hertz * np.arange(rate * 6 // 10) / rate)).astype(np.float32)


def pitch_and_level(samples, rate):
    steady = samples[rate // 10 :][: rate // 4]
    return 4 * int(np.abs(np.fft.rfft(steady)).argmax()), round(float(steady.std()) * 2**0.5, 1)


def ffmpeg_packets(samples, packet_ms):
    codec = av.AudioCodecContext.create("libopus", "w")
    codec.sample_rate, codec.layout, codec.format, codec.bit_rate = 48_000, "stereo", "flt", 96_000
    codec.options = {"frame_duration": str(packet_ms)}
    frame = av.AudioFrame.from_ndarray(samples.repeat(2)[None], "flt", "stereo")
    frame.sample_rate = 48_000
    return [bytes(packet) for packet in codec.encode(frame)]


@pytest.mark.parametrize("packet_ms", [2.5, 20, 120])
@pytest.mark.parametrize("rate", [16_000, 24_000])
def test_stereo_packets_of_any_length_are_decoded_and_what_is_too_high_does_not_fold_back(rate, packet_ms):
    packets = ffmpeg_packets(tone(48_000) + tone(48_000, 15_000), packet_ms)
    decoded = np.concatenate(list(map(OpusDecoder(rate).decode, packets)))
    assert (len(decoded), *pitch_and_level(decoded, rate)) == (rate * 6 // 10, 440, 0.3)


def test_ffmpeg_decodes_a_reply_that_came_in_uneven_pieces():
    encoder, codec = OpusEncoder(40), av.AudioCodecContext.create("libopus", "r")
    codec.layout = "mono"
    pieces = np.split(tone(24_000), [1, 700, 9000])
    packets = [packet for piece in pieces for packet in encoder.encode(piece, last=piece is pieces[-1])]
    decoded = np.concatenate([codec.decode(av.Packet(packet))[0].to_ndarray()[0] for packet in packets]) / 2**15
    assert (len(packets), *pitch_and_level(decoded, 48_000)) == (16, 440, 0.3)


@pytest.mark.parametrize("module", [None, orjson.orjson])
def test_opus_is_not_offered_without_pyav_or_where_it_links_to_no_libopus(monkeypatch, module):
    assert opus.has_opus()
    monkeypatch.setitem(sys.modules, "av.codec.codec", module)
    monkeypatch.setattr(opus, "_libopus", opus._libopus.__wrapped__)
    assert not opus.has_opus()


def test_any_bytes_are_refused_or_give_at_most_a_packet_of_valid_samples():
    rng, decoder, lengths = random.Random(0), OpusDecoder(), []
    for size in [0, 1, 2, 100_000, *(rng.randrange(300) for _ in range(300))]:
        with suppress(MalformedError):
            samples = decoder.decode(rng.randbytes(size))
            assert np.abs(samples).max() <= 1
            lengths.append(len(samples))
    assert 50 < len(lengths) < 300
    assert max(lengths) <= 1920
