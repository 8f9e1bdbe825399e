import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_server import limits
from duplex_server.errors import Cause, EndOfCallError, MalformedError, quoted
from duplex_server.protocols.wire_json import base64_bytes, json_object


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
