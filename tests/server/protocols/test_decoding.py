import json
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_server import limits
from duplex_server.errors import Cause, EndOfCallError, MalformedError, quoted
from duplex_server.protocols.decoding import Float32Stream, base64_bytes, json_object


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


def nested(depth):
    return '{"a":' + "[" * (depth - 1) + "]" * (depth - 1) + "}"


def test_nesting_is_allowed_up_to_the_limit():
    assert json_object(nested(limits.JSON_DEPTH))
    with pytest.raises(MalformedError, match=f"limit of {limits.JSON_DEPTH} levels"):
        json_object(nested(limits.JSON_DEPTH + 1))


@pytest.mark.parametrize("item", ["0", "[]"])
def test_a_flood_of_values_is_refused(item):
    with pytest.raises(MalformedError, match=f"limit of {limits.JSON_TOKENS} "):
        json_object('{"a":[' + ",".join([item] * limits.JSON_TOKENS) + "]}")


@given(st.text('[]{},"\\a\n', min_size=1))
def test_punctuation_inside_a_string_is_not_structure(text):
    value = {"prompt": text * 4000, "after": [text]}
    assert json_object(json.dumps(value)) == value


def test_size_is_counted_in_bytes(monkeypatch):
    monkeypatch.setattr(limits, "MESSAGE_BYTES", 14)
    assert json_object('{"a":"天天"}')
    with pytest.raises(EndOfCallError, match="15 bytes is over the limit of 14") as refusal:
        json_object('{"a":"天天a"}')
    assert refusal.value.cause is Cause.TOO_LARGE


@pytest.mark.parametrize("text", ["AAA", "AA-_", "AAAA\nAAAA", "data:image/png;base64,AAAA", "天天天天"])
def test_only_standard_base64_is_accepted(text):
    with pytest.raises(MalformedError) as error:
        base64_bytes(text, "audio")
    assert error.value.notice.code == "invalid_base64"


def test_a_quoted_value_is_short_and_cannot_forge_a_line():
    assert quoted("a\n\x1b[0m") == r"'a\n\x1b[0m'"
    assert len(quoted("x" * 1000)) < 50
