import json

from hypothesis import given, settings
from hypothesis import strategies as st

from duplex_server.api.chat_request import parse_chat
from duplex_server.api.chat_response import StopSequences
from duplex_server.api.errors import ApiError
from tests.server.api.api import audio_part, file_part, spoken

CALL = {"id": "a", "function": {"name": "f", "arguments": "{}"}}
FULL = {
    "model": "any",
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "a"}, audio_part(b"a"), file_part(b"a")]},
        {"role": "assistant", "audio": {"transcript": "a"}, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "a", "content": "a"},
    ],
    **spoken(voice={"id": "a"}, preset="roleplay"),
    "tools": [{"function": {"name": "f"}}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "stream_options": {"include_usage": True},
    "chat_template_kwargs": {"enable_thinking": True},
    "response_format": {"type": "text"},
    "stop": [""],
    "seed": 1,
    "max_tokens": 1,
}
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@settings(max_examples=25)
@given(VALUES)
def test_any_value_anywhere_is_accepted_or_refused(value):
    assert parse_chat(json.dumps(FULL).encode()).request.must_call
    request, statuses = json.loads(json.dumps(FULL)), set()
    for holder, key in list(places(request)):
        before, holder[key] = holder[key], value
        try:
            parse_chat(json.dumps(request).encode())
        except ApiError as error:
            statuses.add(error.status)
        holder[key] = before
    assert statuses == {400}


@given(st.lists(st.text("abc", max_size=5), max_size=6), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_a_stop_does_not_depend_on_how_the_text_is_cut(pieces, stops):
    text = expected = "".join(pieces)
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(lengths)]
            break
    stopper = StopSequences(stops)
    assert "".join(map(stopper.feed, pieces)) + stopper.flush() == expected
    assert stopper.stopped == (expected != text)
