import base64
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openbmb_realtime import RealtimeConfig
from openbmb_realtime.protocol import build_session_init
from openbmb_realtime.types import RealtimeConnectOptions

from duplex_model.engine import (
    Audio,
    EngineInfo,
    Frames,
    Interrupt,
    NoReply,
    Note,
    Notice,
    ReplyChunk,
    Respond,
    Text,
    UnitResult,
    Usage,
)
from duplex_server import limits
from duplex_server.errors import Cause, EndOfCallError, MalformedError
from duplex_server.events import Answer, Ended, Played, Request, Start
from duplex_server.protocols.openbmb.messages import PARSER, InputToolResult
from duplex_server.protocols.openbmb.protocol import OpenBMBProtocol
from tests.server.client import append, b64, init
from tests.server.fakes import unit_with


def decode(message, **query):
    return list(OpenBMBProtocol({"mode": "audio"} | query).decode(message))


def options(query=None, **payload):
    (start,) = decode(init(**payload), **(query or {}))
    return start.options


def encode(event):
    return [json.loads(message.data) for message in OpenBMBProtocol({}).encode(event)]


def test_the_sdks_options_become_the_engines():
    config = RealtimeConfig(1.2, 50, 0.5, 2000, tts_enabled=False, vision_hd=True)
    message = build_session_init(RealtimeConnectOptions("m", "Be brief.", config, b64([0.5]), b64([0.25])))
    (start,) = decode(message)
    assert start.options.system_prompt == "Be brief."
    assert (start.options.voice.tolist(), start.options.speech_voice.tolist()) == ([0.5], [0.25])
    assert start.options.settings == {
        "length_penalty": 1.2,
        "max_turn_tokens": 50,
        "temperature": 0.5,
        "basic_window_high_tokens": 2000,
        "generate_audio": False,
        "max_slice_nums": 4,
    }


def test_the_payload_overrides_the_url_and_own_names_override_the_sdks():
    url = {
        "model": "m",
        "seed": "1",
        "top_k": "5",
        "tts_enabled": "false",
        "vision_hd": "true",
        "barge_in": "0",
    }
    config = {"top_k": 9, "max_turn_tokens": 3, "max_tokens": 4, "max_kv_tokens": None, "barge_in": True}
    assert options(url, config=config, max_slice_nums=2).settings == {
        "seed": "1",
        "top_k": 9,
        "generate_audio": "false",
        "max_turn_tokens": 3,
        "max_slice_nums": 2,
        "barge_in": True,
    }
    assert options({"vision_hd": "false"}).settings == {}


def test_the_default_prompt_of_video_mode_is_for_an_engine_that_sees():
    def prompt(query, vision=True, **payload):
        (start,) = OpenBMBProtocol(query).decode(init(**payload))
        return start.options_for(EngineInfo("e", 1, vision, True, True)).system_prompt

    assert prompt({"mode": "video"}) == prompt({}) == "Streaming Omni Conversation."
    assert prompt({"mode": "audio"}) is prompt({"mode": "video"}, vision=False) is None
    assert prompt({"mode": "video"}, instructions="Look.") == "Look."


def test_a_voice_is_the_default_a_clip_or_none():
    assert options().voice == options(voice={}).voice == options(voice="default").voice == "default"
    assert options(voice=None).voice is None
    assert options(ref_audio_base64=b64([0.5])).voice.tolist() == [0.5]


def test_a_path_on_the_server_is_never_read():
    start, notice = decode(init(voice={"ref_audio_path": "voice.wav"}))
    assert start.options.voice == "default"
    assert notice.code == "unknown_field"
    assert "ref_audio_path" in notice.message


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        ({"config": []}, "config must be an object"),
        ({"system_prompt": 3}, "must be a string"),
        ({"system_prompt": "x" * (limits.PROMPT_CHARACTERS + 1)}, f"limit of {limits.PROMPT_CHARACTERS}"),
        ({"voice": {"ref_audio_base64": "?"}}, "base64"),
        ({"voice": {"ref_audio_base64": b64(b"RIFF0000")}}, "without a file header"),
        ({"voice": {"ref_audio_base64": b64(b"12345")}}, "float32"),
        ({"extensions": ["transcripts"]}, "extensions must be an object"),
        ({"extensions": {"transcripts": "maybe"}}, "true or false"),
        ({"config": {"vision_hd": "maybe"}}, "true or false"),
        ({"config": {str(n): 0 for n in range(limits.SETTINGS + 1)}}, f"limit of {limits.SETTINGS}"),
        ({"config": {"seed": "1" * 2000}}, f"limit of {limits.SETTING_CHARACTERS}"),
        ({"config": {"x" * 200: 1}}, f"limit of {limits.NAME_CHARACTERS}"),
    ],
)
def test_unusable_options_end_the_call(payload, cause):
    with pytest.raises(EndOfCallError, match=cause) as refusal:
        decode(init(**payload))
    assert refusal.value.cause is Cause.BAD_REQUEST


@pytest.mark.parametrize("hinted", [False, True])
def test_an_interrupt_and_frames_come_before_their_audio(hinted):
    controls = {"force_listen": True, "max_slice_nums": [1, 3]}
    fields = {"hints": controls} if hinted else controls
    interrupt, frames, audio = decode(append([0.5], video_frames=[b64(b"a"), b64(b"b")], input_id="i", **fields))
    assert (interrupt, frames) == (Interrupt(), Frames((b"a", b"b"), (1, 3)))
    assert (audio.samples.tolist(), audio.input_id) == ([0.5], "i")


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"video_frames": ["?"]}, "invalid_base64"),
        ({"video_frames": "AAAA"}, "invalid_field"),
        ({"video_frames": ["AAAA"] * (limits.FRAMES_PER_MESSAGE + 1)}, "too_many_frames"),
        ({"video_frames": ["AAAA"], "max_slice_nums": [1, 2]}, "invalid_field"),
        ({"video_frames": ["AAAA"], "max_slice_nums": limits.SLICES_PER_FRAME + 1}, "invalid_field"),
        ({"force_listen": "false"}, "invalid_field"),
        ({"input_id": {}}, "invalid_field"),
        ({"colour": "red"}, "unknown_field"),
    ],
)
def test_a_bad_field_does_not_cost_the_audio_beside_it(fields, code):
    notice, audio = decode(append([0.5], **fields))
    assert (notice.code, audio.samples.tolist(), audio.input_id) == (code, [0.5], None)


@pytest.mark.parametrize(
    ("message", "code"),
    [
        ("{", "invalid_json"),
        ("[]", "invalid_json"),
        (b"{}", "invalid_json"),
        ('{"type": "dance"}', "unknown_event"),
        ('{"type": "input.append"}', "invalid_field"),
        (append("not base64"), "invalid_base64"),
    ],
)
def test_an_unusable_message_is_a_warning(message, code):
    assert [notice.code for notice in decode(message)] == [code]


def typed(contents):
    return decode(json.dumps({"type": "input.standalone", "contents": contents}))


def test_typed_text_is_joined_and_bounded():
    part = {"kind": "text", "text": "x" * (limits.TEXT_CHARACTERS // 2)}
    assert typed([{"kind": "text", "text": "a"}, {"kind": "text", "text": "b"}]) == [Text("a\nb")]
    assert [notice.code for notice in typed([part, part])] == ["bad_text"]
    for contents in (None, "a", [], ["a"], [part | {"text": " "}], [part | {"text": 1}], [part, {"kind": "image"}]):
        assert [notice.code for notice in typed(contents)] == ["invalid_field"]


def test_a_tools_result_may_be_longer_than_typed_text():
    def result(characters):
        contents = [{"kind": "text", "text": "x" * characters}]
        return PARSER.parse(InputToolResult, {"type": "input.tool_result", "tool_call_id": "a", "contents": contents})

    assert len(result(limits.PROMPT_CHARACTERS).contents) == limits.PROMPT_CHARACTERS
    with pytest.raises(MalformedError, match="over the limit of 65536 characters"):
        result(limits.PROMPT_CHARACTERS + 1)


def test_a_sample_may_span_messages():
    protocol = OpenBMBProtocol({})
    data = np.array([0.5, np.nan], "<f4").tobytes()
    got = [list(protocol.decode(append(data[at : at + 1]))) for at in range(8)]
    assert [[type(request) for request in output] for output in got if output] == [[Audio], [Notice, Audio]]
    assert [got[3][0].samples.tolist(), got[7][1].samples.tolist()] == [[0.5], [0]]


_NAMES = """audio video_frames force_listen max_slice_nums hints input_id system_prompt instructions config
    voice ref_audio_base64 tts_ref_audio_base64 vision_hd barge_in max_tokens extensions transcripts
    playback pause resume kind text tools name parameters function type other""".split()  # noqa: SIM905
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.binary().map(b64),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(_NAMES), inner, max_size=4),
    max_leaves=6,
)
_FIELDS = st.dictionaries(st.sampled_from(_NAMES), _VALUES, max_size=5) | _VALUES
_TYPES = st.sampled_from(["session.init", "input.append", "input.standalone", "session.close"]) | _VALUES
_EVENTS = st.builds(
    lambda kind, body: {"type": kind, "input": body, "payload": body, "reason": body, "contents": [body]},
    _TYPES,
    _FIELDS,
)


@settings(max_examples=400)
@given(_EVENTS.map(json.dumps) | st.text() | st.binary())
def test_any_message_gives_valid_requests_or_a_typed_refusal(message):
    try:
        requests = decode(message)
    except EndOfCallError as refusal:
        assert encode(Ended(refusal.cause, str(refusal)))[0]["error"]["code"] == "invalid_request"  # noqa: PT017
        return
    for request in requests:
        assert isinstance(request, Request)
        if isinstance(request, Audio):
            assert np.abs(request.samples).max() <= 1
        if isinstance(request, Notice):
            assert encode(request)[0]["type"] == "session.warning"


def _objects(**fields):
    return st.fixed_dictionaries({}, optional={name: values | _VALUES for name, values in fields.items()})


_PARTS = _objects(
    type=st.sampled_from(["text", "audio", "image", "video"]),
    text=st.text(),
    data=st.binary().map(b64),
    sample_rate=st.none(),
)
_CHATS = _objects(
    messages=st.lists(_objects(role=st.just("user"), content=st.lists(_PARTS, max_size=2)), max_size=2),
    tts=_objects(enabled=st.booleans(), preset=st.just("roleplay"), ref_audio_data=st.binary().map(b64)),
    generation=_FIELDS,
    image=_FIELDS,
    streaming=st.booleans(),
)


@settings(max_examples=200)
@given(_CHATS)
def test_any_chat_becomes_one_request_with_its_messages_or_the_reason_against_it(fields):
    *notices, ask = OpenBMBProtocol({"mode": "chat"}).decode(json.dumps({"type": "input.append", "input": fields}))
    assert all(isinstance(notice, Notice) for notice in notices)
    assert ask.code == "invalid_json" if isinstance(ask, Notice) else bool(ask.messages) != bool(ask.refusal)


_CONTROLS = ["playback.ack", "response.cancel", "session.pause", "session.ack", "session.resume"]
_CONTROL_FIELDS = st.sampled_from(["reply", "played_ms", "seq", "last_seq", "session_id", "resume_token"])


@given(st.sampled_from(_CONTROLS), st.dictionaries(_CONTROL_FIELDS, _VALUES))
def test_any_control_event_gives_one_request_or_one_warning(kind, fields):
    (request,) = decode(json.dumps({"type": kind} | fields))
    assert isinstance(request, Request)
    assert 0 <= (getattr(request, "played_s", 0) or 0) < 1e13


def test_reply_numbers_wrap_on_the_wire_and_not_inside():
    protocol = OpenBMBProtocol({})
    list(protocol.decode(init(extensions={"playback": True})))
    (delta,) = protocol.encode(Answer(unit_with(0, ReplyChunk(2**16 + 1, "a")), Usage()))
    assert json.loads(delta.data)["reply"] == 1
    reports = (json.dumps({"type": "playback.ack", "reply": reply, "played_ms": 250}) for reply in (1, 65_535))
    assert [next(protocol.decode(report)) for report in reports] == [Played(65_537, 0.25), Played(65_535, 0.25)]


SOUND = np.array([0.5, -0.25], np.float32)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (UnitResult(4, True), [("listen", None)]),
        (UnitResult(4, False, 1), [("speak", None)]),
        (unit_with(4, ReplyChunk(1, last=True, interrupted=True)), [("listen", "")]),
        (unit_with(4, ReplyChunk(1)), [("text", "")]),
        (unit_with(4, ReplyChunk(1, audio=SOUND[:0])), [("text", "")]),
        (unit_with(4, ReplyChunk(1, audio=SOUND)), [("audio", None)]),
        (unit_with(4, ReplyChunk(1, "Hi", SOUND)), [("text", "Hi"), ("audio", None)]),
        (unit_with(4, ReplyChunk(1, "Hi", SOUND, last=True)), [("text", "Hi"), ("audio", None), ("listen", "")]),
        (unit_with(4, ReplyChunk(1, last=True)), [("text", ""), ("listen", "")]),
    ],
)
def test_a_units_deltas_are_marked_at_both_ends(output, expected):
    deltas = encode(Answer(output, Usage()))
    assert [(delta["kind"], delta.get("text")) for delta in deltas] == expected
    others = [None] * (len(deltas) - 1)
    assert [delta.get("chunk_index") for delta in deltas] == [4, *others]
    assert [delta.get("unit_done") for delta in deltas] == [*others, True]


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (ReplyChunk(1, "Hi", SOUND), [("text", "Hi"), ("audio", None)]),
        (ReplyChunk(1, audio=SOUND, last=True), [("audio", None), ("listen", "")]),
        (ReplyChunk(1, last=True), [("listen", "")]),
        (ReplyChunk(1, last=True, interrupted=True), [("listen", "")]),
    ],
)
def test_a_piece_of_a_reply_belongs_to_no_unit(output, expected):
    deltas = encode(Answer(output, Usage()))
    assert [(delta["kind"], delta.get("text")) for delta in deltas] == expected
    assert not any({"chunk_index", "unit_done"} & delta.keys() for delta in deltas)


def test_deltas_carry_audio_timings_and_usage():
    timings = {"queue": 1.0, "prefill": np.float32(2), "token2wav": 4.0, "total": 7.0}
    output = UnitResult(0, False, 1, ReplyChunk(1, "Hi", SOUND), Usage(1, 2, 0, 3, 4), timings, 53, input_id="i")
    text, audio = encode(Answer(output, Usage(10, 20, 30, 40, 50)))
    assert base64.b64decode(audio["audio"], validate=True) == SOUND.tobytes()
    for delta in (text, audio):
        assert delta["input_id"] == "i"
        assert delta["metrics"] == {
            "kv_cache_length": 53,
            "queue_ms": 1,
            "prefill_ms": 2,
            "token2wav_ms": 4,
            "total_ms": 7,
            "wall_clock_ms": 7,
        }
        assert delta["usage"] == {
            "input_tokens": 60,
            "output_tokens": 90,
            "total_tokens": 150,
            "input_token_details": {"text_tokens": 10, "audio_tokens": 20, "vision_tokens": 30},
            "output_token_details": {"text_tokens": 40, "audio_tokens": 50},
        }
    assert text["chunk_usage"]["total_tokens"] == 10


@pytest.mark.parametrize("cause", Cause)
def test_every_ending_says_session_closed(cause):
    assert encode(Ended(cause))[-1]["type"] == "session.closed"


def test_a_history_becomes_notes_after_the_start():
    history = [{"role": role, "content": f"Said by {role}."} for role in ("system", "user", "assistant")]
    start, notice, *notes = decode(init(history=[*history[:2], history[2] | {"name": "Ada"}]))
    assert isinstance(start, Start)
    assert (notice.code, "'history[2].name'" in notice.message) == ("unknown_field", True)
    assert notes == [Note(message["role"], message["content"]) for message in history]
    assert len(decode(init(history=None))) == 1
    assert len(decode(init(history=[{"role": "user", "content": "x" * 2048}] * 512))) == 513


HELLO = {"role": "user", "content": "Hello."}


@pytest.mark.parametrize(
    ("history", "problem"),
    [
        ("Hello.", "payload.history must be a list."),
        ([HELLO, "Hello."], "payload.history[1] must be an object."),
        ([HELLO | {"role": "tool"}], "payload.history[0].role must be system or user or assistant, not 'tool'."),
        ([HELLO, {"role": "user"}], "payload.history[1].content is missing."),
        ([HELLO | {"content": [HELLO]}], "payload.history[0].content must be a string."),
        ([HELLO | {"content": " "}], "payload.history[0].content is blank."),
        ([HELLO] * 513, "payload.history has 513 messages, over the limit of 512."),
        ([HELLO, HELLO | {"content": "x" * 2**20}], "payload.history is over the limit of 1048576 characters."),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_a_bad_history_is_refused_by_its_place(history, problem):
    with pytest.raises(EndOfCallError) as caught:
        decode(init(history=history))
    assert (caught.value.cause, str(caught.value)) == (Cause.BAD_REQUEST, problem)


def test_chat_mode_refuses_a_history():
    with pytest.raises(EndOfCallError, match="in each chat's messages"):
        decode(init(history=[HELLO]), mode="chat")


def test_only_a_clients_own_request_is_told_that_it_gets_no_reply():
    def create(**fields):
        (request,) = decode(json.dumps({"type": "response.create", **fields}))
        return request

    assert (create().instructions, create(instructions=None).instructions) == ("", "")
    assert create(instructions="Greet Ada.") == Respond("Greet Ada.", create().number)
    assert create(instructions=1) == Notice("invalid_field", "instructions must be a string.")
    assert create(instructions="x" * 4097) == Notice("bad_text", "instructions is over the limit of 4096 characters.")
    assert [event["code"] for event in encode(NoReply(create().number))] == ["no_reply"]
    assert encode(NoReply(Respond().number)) == []


@pytest.mark.parametrize("at_limit", [True, False])
def test_the_final_delta_of_a_reply_that_met_its_limit_says_so(at_limit):
    chunk = ReplyChunk(1, "and then", np.zeros(9, np.float32), last=True, at_limit=at_limit)
    for output in (chunk, unit_with(0, chunk)):
        marks = [delta.get("incomplete", "absent") for delta in encode(Answer(output, Usage()))]
        assert marks == ["absent", "absent", True if at_limit else "absent"]
