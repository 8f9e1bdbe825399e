"""The protocol alone: events in, requests and events out."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter

from duplex_model.engine import (
    Audio,
    Backchannel,
    Calls,
    EndOfTurn,
    EngineInfo,
    Frames,
    Heard,
    Instruct,
    NoReply,
    Note,
    Notice,
    ReplyChunk,
    Respond,
    Tool,
    ToolCall,
    Transcript,
    Truncate,
    TurnRules,
    UnitResult,
    Usage,
)
from duplex_model.history import HISTORY_FIXED, MOST_ITEMS
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.events import (
    Admitted,
    Answer,
    Cancel,
    Check,
    Checked,
    Ended,
    Flush,
    Preset,
    ProtocolOutput,
    Queued,
    Speech,
    Start,
)
from duplex_server.protocols.openai.input_audio import BUFFER_S
from duplex_server.protocols.openai.protocol import OpenAIProtocol
from duplex_server.protocols.selection import select_protocol
from duplex_server.session.history import HistoryWriter
from tests.server.protocols.openai.record import Record, audio_input, b64, message, words_of

CALL = ToolCall("call_1", "weather", '{"city": "Oslo"}')
RESULT = {"type": "function_call_output", "call_id": "call_1", "output": "Rain."}
PCMU = {"type": "audio/pcmu"}


class Peer(Record):
    """Both the client and the call."""

    def __init__(self, session=None, *, turn_based=True, **query):
        super().__init__()
        self.protocol, self.writer = OpenAIProtocol({"model": "any"} | query), HistoryWriter()
        self.protocol.attach(self.writer.history, Preset())
        self.protocol.check_url()
        self.emit(
            Admitted(
                EngineInfo("fake", 1, vision=True, speech=True, voice_cloning=False, tools=True, turn_based=turn_based)
            )
        )
        if session is not None:
            self.send("session.update", session=session)

    def emit(self, *events):
        for event in events:
            self.writer.on_event(event)
            for each in self.protocol.encode(event):
                self.add(each.data)

    def send_raw(self, text):
        requests = []
        for request in self.protocol.decode(text):
            if isinstance(request, ProtocolOutput | Check):
                self.emit(Checked() if isinstance(request, Check) else request)
            else:
                requests.append(self.writer.on_request(request))
        assert not self.protocol.encode(ProtocolOutput())
        return requests

    def speaks(self, at_s):
        """Returns the history's id for the turn."""
        self.emit(Speech(True, at_s))
        return self.writer.history.turn.id

    def send(self, kind, **fields):
        return self.send_raw(json.dumps({"type": kind} | fields))

    def append(self, seconds):
        return self.send("input_audio_buffer.append", audio=b64(bytes(round(48_000 * seconds))))

    def create(self, item, **fields):
        return [each for each in self.send("conversation.item.create", item=item, **fields) if type(each) is not Start]


def says(text, reply=1, *, last=False, cut=False, tokens=0):
    chunk = ReplyChunk(reply, text, np.full(2400, 0.5, np.float32) if text else None, last or cut, cut)
    return Answer(chunk, Usage(output_text_tokens=tokens))


def samples_in(requests):
    return sum(len(request.samples) for request in requests if isinstance(request, Audio))


@pytest.mark.parametrize(
    ("query", "offered", "is_openai", "echoed"),
    [
        ({"model": "m"}, [], True, None),
        ({}, ["realtime", "openai-insecure-api-key.k"], True, "realtime"),
        ({"model": "m", "mode": "audio"}, [], False, None),
        ({"model": "m"}, ["realtime", "map.realtime"], False, "map.realtime"),
        ({"model": "m", "resume": "1"}, [], False, None),
        ({}, [], False, None),
    ],
)
def test_the_upgrade_request_chooses_the_protocol(query, offered, is_openai, echoed):
    selection = select_protocol(query, offered)
    assert (isinstance(selection.protocol, OpenAIProtocol), selection.subprotocol) == (is_openai, echoed)


@pytest.mark.parametrize(
    ("user_agent", "query", "is_strict"),
    [
        ("Agents/Python 0.30.0", {}, True),
        ("Agents/Python 0.30.0", {"strict": "0"}, False),
        ("OpenAI/Python 3.76.1", {}, False),
        ("", {"strict": "1"}, True),
    ],
)
def test_a_strict_client_gets_our_own_events_inside_one_that_openais_types_have(user_agent, query, is_strict):
    protocol = select_protocol({"model": "m"} | query, [], user_agent).protocol
    protocol.check_url()
    events = [json.loads(protocol.encode(each)[0].data) for each in (Queued(2, 3, 9), Notice("idle_ending", "Soon."))]
    if is_strict:
        assert all(TypeAdapter(RealtimeServerEvent).validate_python(each).rate_limits == [] for each in events)
        events = [each["duplex_event"] for each in events]
    queued, warning = events
    assert (queued["type"], queued["position"]) == ("session.queued", 2)
    assert (warning["type"], warning["code"], warning["message"]) == ("session.warning", "idle_ending", "Soon.")


@pytest.mark.parametrize(
    ("session", "named"),
    [
        ({"tracing": "auto"}, []),
        ({"tracing": {"workflow_name": "Support"}}, []),
        (audio_input(transcription={"model": "gpt-live-transcribe", "prompt": "", "keywords": []}), []),
        (audio_input(turn_detection={"threshold": 0.5, "prefix_padding_ms": 300, "eagerness": "medium"}), []),
        (audio_input(transcription={"prompt": "Pizza.", "keywords": ["calzone"]}), ["prompt", "keywords"]),
        (audio_input(turn_detection={"threshold": 0.9, "eagerness": "low"}), ["threshold"]),
    ],
)
def test_a_field_that_would_change_the_call_is_warned_of_and_a_default_is_not(session, named):
    peer = Peer(session)
    assert (peer.errors, peer.warnings) == ([], ["unknown_field"] * bool(named))
    assert all(f".{name}'" in peer.of("session.warning")[0]["message"] for name in named)


def test_partial_updates_add_up_to_the_start_which_waits_for_input():
    peer = Peer({"instructions": "Be brief.", "max_output_tokens": 50, "output_modalities": ["text"]}, seed="7")
    audio = {"input": {"transcription": {"language": "en-GB"}, "turn_detection": None}, "output": {"voice": "ash"}}
    assert peer.send("session.update", session={"audio": audio, "tools": [{"type": "function", "name": "f"}]}) == []
    start, rules, respond = peer.send("response.create", response={"instructions": "Greet.", "tool_choice": "auto"})
    assert (start.options.system_prompt, start.options.tools) == ("Be brief.", (Tool("f"),))
    assert start.options.settings == {"seed": "7", "max_turn_tokens": 50, "generate_audio": False, "language": "en"}
    assert (start.voice_name, start.transcripts) == ("ash", True)
    assert (rules, respond) == (TurnRules(False, False, False), Respond("Greet.", 1, (Tool("f"),)))
    assert peer.of("session.updated")[-1]["session"]["instructions"] == "Be brief."
    assert peer.warnings == []


def test_early_audio_waits_half_a_second_for_its_format_and_instructions():
    peer = Peer()
    assert peer.send("input_audio_buffer.append", audio=b64(bytes(800))) == []
    peer.send("session.update", session={"instructions": "Late."} | audio_input(format=PCMU))
    start, *sound = peer.send("input_audio_buffer.append", audio=b64(bytes(800)))
    assert (start.options.system_prompt, samples_in(sound)) == ("Late.", 3200)
    peer = Peer()
    assert [samples_in(peer.append(0.3)) for _ in range(3)] == [0, 9600, 4800]


def test_after_the_start_some_things_change_and_the_rest_get_a_warning():
    peer = Peer({"tools": [{"name": "f"}]})
    peer.append(0.1)
    detection = {"type": "server_vad", "silence_duration_ms": 900, "interrupt_response": False}
    changes = {"instructions": "New.", "tool_choice": "none"} | audio_input(turn_detection=detection)
    assert peer.send("session.update", session=changes) == [Instruct("New."), TurnRules(interrupts=False, end_ms=900)]
    assert peer.send("session.update", session=changes) == peer.warnings == []
    assert peer.send("session.update", session={"audio": {"output": {"voice": "ash", "speed": 1.5}}}) == []
    assert peer.warnings == ["unknown_field", "already_started"]
    assert peer.of("session.updated")[-1]["session"]["audio"]["output"]["voice"] == "default"


def test_manual_turns_hold_the_audio_until_a_commit_within_a_limit():
    peer = Peer(audio_input(turn_detection=None, format=PCMU))
    assert samples_in(peer.send("input_audio_buffer.append", audio=b64(bytes(8000 * BUFFER_S)))) == 0
    peer.send("input_audio_buffer.append", audio=b64(bytes(1)))
    assert f"{BUFFER_S} s" in peer.events[-1]["error"]["message"]
    assert peer.send("input_audio_buffer.clear") == peer.send("input_audio_buffer.commit") == []
    peer.send("input_audio_buffer.append", audio=b64(bytes(12_000)))
    *sound, end = peer.send("input_audio_buffer.commit")
    assert (samples_in(sound), end) == (24_000, EndOfTurn())
    assert peer.errors == ["input_audio_buffer_full", "input_audio_buffer_commit_empty"]
    assert peer.kinds[-3:] == ["input_audio_buffer.committed", "conversation.item.added", "conversation.item.done"]


def test_a_sample_may_be_split_between_appends():
    data, whole, split = np.arange(0, 30_000, 50, dtype="<i2").tobytes(), Peer({}), Peer({})
    pieces = [split.send("input_audio_buffer.append", audio=b64(piece))[-1] for piece in (data[:301], data[301:])]
    expected = whole.send("input_audio_buffer.append", audio=b64(data))[-1].samples
    np.testing.assert_allclose(np.concatenate([piece.samples for piece in pieces]), expected, atol=1e-6)


def test_with_a_detector_the_client_may_still_commit_and_clear():
    peer = Peer({})
    peer.append(1)
    assert peer.send("input_audio_buffer.commit") == [EndOfTurn()]
    peer.emit(Speech(True, 0.1), Speech(False, 1))  # late news of the same sound
    peer.append(1)
    peer.emit(Speech(True, 1.2))
    assert peer.send("input_audio_buffer.clear") == [Backchannel()]
    kinds = [kind.partition(".")[2] for kind in peer.kinds if kind.startswith("input_audio_buffer")]
    assert kinds == ["committed", "speech_started", "speech_stopped", "cleared"]


def test_transcripts_find_their_items_whether_early_late_or_in_pieces():
    peer = Peer(audio_input(transcription={}))
    peer.append(9)
    peer.emit(Transcript("What is", 1, 1, item=peer.speaks(0)), Speech(False, 1))
    second = peer.speaks(2)
    peer.emit(Speech(False, 3))
    third = peer.speaks(4)
    peer.emit(Transcript("the time?", 2, 3, item=second))
    peer.emit(Transcript("A long", 3, 5, False, third), Transcript("speech.", 4, 6, False, third), Speech(False, 7))
    peer.emit(Transcript("", 5, 7, item=third), Transcript("Unannounced.", 6, 9.5))
    assert [item.text for item in peer.writer.history] == peer.transcripts
    assert peer.transcripts == ["What is", "the time?", "A long speech.", "Unannounced."]
    transcribed = [event["item_id"] for event in peer.of("conversation.item.input_audio_transcription.completed")]
    assert transcribed == [event["item_id"] for event in peer.of("input_audio_buffer.committed")]
    assert transcribed[:3] == [event["item_id"] for event in peer.of("input_audio_buffer.speech_started")]


def test_a_reply_closes_the_users_turn_and_has_the_protocols_events_and_its_own_usage():
    peer = Peer({})
    peer.append(1)
    peer.emit(Transcript("Not asked for.", 1, 1, False, peer.speaks(0)))
    peer.emit(says("Hello.", last=True, tokens=3), Speech(False, 1))
    assert [kind.partition(".")[2] for kind in peer.kinds[2:]] == [
        *("speech_started", "speech_stopped", "committed", "item.added", "item.done"),
        *("created", "output_item.added", "item.added", "content_part.added"),
        *("output_audio_transcript.delta", "output_audio.delta", "output_audio.done", "output_audio_transcript.done"),
        *("content_part.done", "item.done", "output_item.done", "done"),
    ]
    peer.emit(Answer(UnitResult(0, False, 2), Usage()), says("Again.", 2, last=True, tokens=8))
    assert [response["usage"]["output_tokens"] for response in peer.responses] == [3, 5]
    assert peer.sound(peer.responses[0]) == b"\x00\x40" * 2400


def test_a_cancelled_reply_is_dropped_and_its_item_keeps_what_was_heard():
    peer = Peer({})
    peer.emit(says("One two three."))
    assert peer.send("response.cancel") == [Cancel()]
    peer.send("response.create", response={"output_modalities": ["text"]})
    peer.emit(says(" Four."), Flush(1), says("", cut=True), says("Next.", 2, last=True))
    first, second = peer.responses
    assert (first["status_details"]["reason"], words_of(first)) == ("client_cancelled", "One two three.")
    assert second["output"][0]["content"] == [{"type": "output_text", "text": "Next."}]
    assert peer.sound(second) == b""
    item = {"item_id": first["output"][0]["id"]}
    assert peer.send("conversation.item.truncate", **item, content_index=0, audio_end_ms=50) == [Truncate(1, 0.05)]
    peer.emit(Heard(1, "One", 0.05))
    peer.send("conversation.item.retrieve", **item)
    assert peer.events[-1]["item"]["content"][0]["transcript"] == "One"
    assert peer.send("conversation.item.delete", **item) == []
    assert peer.send("conversation.item.delete", item_id=second["output"][0]["id"]) == [Truncate(2, 0)]
    assert list(peer.writer.history) == []


def test_a_result_during_a_reply_earns_the_next_response_and_a_repeated_one_does_nothing():
    peer = Peer({}, turn_based=False)
    peer.emit(says("Let me look."), Calls((CALL,)))
    assert peer.send("response.create") == []
    assert peer.create(RESULT) == [Note("tool", "Rain.", CALL)]
    assert peer.send("response.create", response={"metadata": {"mine": "yes"}}) == [Respond(number=1)]
    assert peer.create(RESULT) == []
    peer.emit(says("", last=True), says("Rain.", 2, last=True))
    first, second = peer.responses
    assert [item["type"] for item in first["output"]] == ["message", "function_call"]
    assert (second["metadata"], words_of(second)) == ({"mine": "yes"}, "Rain.")
    assert peer.errors == ["conversation_already_has_active_response"]


def test_a_cancel_also_closes_the_response_that_was_waiting():
    peer = Peer({})
    peer.emit(says("Let me look."), Calls((CALL,)))
    peer.create(RESULT)
    peer.send("response.create")
    peer.send("response.cancel")
    assert [response["status"] for response in peer.responses] == ["cancelled"] * 2


def test_a_response_may_hold_only_calls_or_nothing():
    peer = Peer({})
    peer.emit(Calls((CALL,)), NoReply())
    peer.send("response.create")
    peer.emit(NoReply(1))
    assert [[item["arguments"] for item in each["output"]] for each in peer.responses] == [[CALL.arguments], []]


def test_items_of_every_kind_reach_the_engine_and_keep_their_order():
    peer = Peer({})
    assert peer.create(message("Hello.", "assistant", id="a")) == [Note("assistant", "Hello.")]
    assert peer.create(message("Be brief.", "system", id="s"), previous_item_id="root") == [Note("system", "Be brief.")]
    made = peer.create({"type": "function_call", "call_id": CALL.id, "name": CALL.name, "arguments": "{}"})
    assert made == [Note("assistant", "", ToolCall(CALL.id, CALL.name, "{}"))]
    assert peer.create(RESULT, previous_item_id="s") == [Note("tool", "Rain.", ToolCall(CALL.id, CALL.name, "{}"))]
    assert [event["previous_item_id"] for event in peer.of("conversation.item.added")] == [None, None, "a", "s"]
    item = message("What is this?")
    item["content"] += [
        {"type": "input_image", "image_url": f"data:image/png;base64,{b64(b'picture')}"},
        {"type": "input_audio", "audio": b64(bytes(4800))},
    ]
    frames, note, sound, end = peer.create(item)
    assert (frames, note, end) == (Frames((b"picture",)), Note("user", "What is this?"), EndOfTurn())
    assert len(sound.samples) == 1600


def test_items_and_calls_that_were_forgotten_cause_no_error():
    peer = Peer({})
    peer.emit(Calls((CALL,)))
    for number in range(MOST_ITEMS + 1):
        peer.create(message("Hello.", id=str(number)))
    assert peer.create(RESULT, previous_item_id="0") == peer.send("conversation.item.delete", item_id="0") == []
    assert (peer.errors, peer.warnings) == ([], ["unknown_tool_call"])
    peer.send("conversation.item.retrieve", item_id="0")
    assert peer.errors == ["item_retrieve_invalid_item_id"]


def test_an_engine_that_cannot_edit_its_context_warns_of_each_edit():
    peer = Peer({}, turn_based=False)
    assert peer.create(message("One.", id="a")) == [Note("user", "One.")]
    assert peer.create(message("Two."), previous_item_id="a") == [Note("user", "Two.")]
    assert peer.create(message("None."), previous_item_id="root") == [HISTORY_FIXED, Note("user", "None.")]
    assert peer.send("conversation.item.delete", item_id="a") == [HISTORY_FIXED]


def test_a_reply_that_has_begun_goes_after_the_turn_that_it_closes():
    peer = Peer({}, turn_based=False)
    peer.append(1)
    turn = peer.speaks(0)
    peer.emit(says("Yes?"), Transcript("Hello", 1, 1, item=turn))
    assert [item.text for item in peer.writer.history] == ["Hello", "Yes?"]


@pytest.mark.parametrize(
    ("kind", "fields", "reported"),
    [
        ("session.update", {"session": {"tool_choice": "required"}}, "the session has no tools"),
        ("response.create", {"response": {"tool_choice": {"type": "function", "name": "f"}}}, "no function 'f'"),
        ("response.create", {"response": {"tool_choice": {"type": "mcp"}}}, "must be auto, none, required or"),
        ("session.update", {"session": {"instructions": "x" * 65_537}}, "65536 characters"),
        ("session.update", {"session": audio_input(format={"type": "audio/pcm", "rate": 16_000})}, "must be 24000"),
        ("session.update", {"session": {"type": "translation"}}, "session.type"),
        ("session.update", {"session": {"tools": [{"type": "mcp"}]}}, "Only functions"),
        ("input_audio_buffer.append", {"audio": "not base64"}, "base64"),
        ("response.create", {"response": {"conversation": "other"}}, "conversation"),
        ("response.cancel", {}, "Cancellation failed"),
        ("conversation.item.create", {"item": RESULT}, "no call 'call_1'"),
        ("conversation.item.create", {"item": message("Hi."), "previous_item_id": "gone"}, "no item 'gone'"),
        (
            "conversation.item.create",
            {"item": message("") | {"content": [{"type": "input_image", "image_url": "picture.png"}]}},
            "data URL",
        ),
        ("conversation.item.truncate", {"item_id": "gone", "audio_end_ms": 0}, "no item 'gone'"),
        ("output_audio_buffer.clear", {}, "not supported"),
    ],
)
def test_a_mistake_gets_one_error_that_names_it_and_changes_nothing(kind, fields, reported):
    peer = Peer()
    assert peer.send(kind, event_id="mine", **fields) == []
    (_, event) = peer.events
    assert event["error"]["event_id"] == "mine"
    assert reported in event["error"]["message"]


@pytest.mark.parametrize("cause", Cause)
def test_every_failure_is_sent_before_the_close(cause):
    peer = Peer()
    peer.emit(Ended(cause, "Why."))
    orderly = cause in (Cause.HUNG_UP, Cause.SERVER_HUNG_UP, Cause.DISCONNECTED)
    assert [event["error"]["message"] for event in peer.of("error")] == ([] if orderly else ["Why."])
    assert (peer.protocol.close_code(cause) == 1000) == orderly


def test_an_oversized_message_or_url_setting_ends_the_call():
    with pytest.raises(EndOfCallError, match="limit"):
        Peer().send_raw(" " * (2**24 + 1))
    with pytest.raises(EndOfCallError, match="limit"):
        Peer(seed="1" * 2000)


def test_an_item_with_audio_ends_an_open_turn_and_says_so_at_once():
    peer = Peer(audio_input(turn_detection=DETECTION))
    peer.emit(Speech(True, 0))
    peer.send("conversation.item.create", item=message("") | {"content": SOUND[:1]})
    assert len(peer.of("input_audio_buffer.speech_stopped")) == 1


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "id"]), inner),
    max_leaves=3,
)
DETECTION = {"type": "server_vad", "silence_duration_ms": 300, "create_response": False}
OUTPUT = {"audio": {"output": {"format": PCMU, "voice": {"id": "v"}}}}
SOUND = [{"type": "input_audio", "audio": b64(bytes(99))}, {"type": "input_image", "image_url": "data:;base64,AAAA"}]
CLIENT_EVENTS = [
    {
        "type": "session.update",
        "session": audio_input(turn_detection=None, transcription={"language": "en"}, format=PCMU),
    },
    {
        "type": "session.update",
        "session": audio_input(turn_detection=DETECTION, transcription={}) | {"tool_choice": "none"},
    },
    {"type": "session.update", "session": OUTPUT | {"tools": [{"name": "f"}], "max_output_tokens": 5}},
    {"type": "input_audio_buffer.append", "audio": b64(bytes(30_001)), "event_id": "e"},
    {"type": "input_audio_buffer.commit"},
    {"type": "input_audio_buffer.clear"},
    {"type": "response.create", "response": {"metadata": {"a": "b"}, "output_modalities": ["text"]}},
    {"type": "response.cancel", "response_id": None},
    {"type": "conversation.item.create", "item": message("Hi.", id="mine"), "previous_item_id": "root"},
    {"type": "conversation.item.create", "item": message("") | {"content": SOUND}},
    {"type": "conversation.item.create", "item": RESULT},
    {"type": "conversation.item.truncate", "item_id": "LATEST", "content_index": 0, "audio_end_ms": 5},
    {"type": "conversation.item.delete", "item_id": "LATEST"},
    {"type": "conversation.item.retrieve", "item_id": "LATEST"},
]


@st.composite
def spoilt(draw, value):
    """With one value, at any depth, replaced by junk."""
    if not value or not isinstance(value, dict | list) or draw(st.integers(0, 5)) == 5:
        return draw(JUNK)
    copy = value.copy()
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy[key] = draw(spoilt(value[key]))
    return copy


REPLIES, TIMES = st.integers(1, 3), st.floats(0, 3)
STEPS = st.one_of(
    st.sampled_from(CLIENT_EVENTS).map(json.dumps),
    st.sampled_from(CLIENT_EVENTS).flatmap(spoilt).map(json.dumps),
    st.builds(says, st.sampled_from(["", "Hi."]), REPLIES, last=st.booleans(), cut=st.booleans()),
    st.builds(Speech, st.booleans(), TIMES),
    st.builds(Transcript, st.sampled_from(["", "a", "a b"]), st.just(0), TIMES, st.booleans()),
    st.builds(Flush, REPLIES) | st.builds(Heard, REPLIES, st.just("Hi"), TIMES),
    st.sampled_from([Calls(()), NoReply(), Notice("a", "b"), b"binary", "{", object()]),
)


@settings(max_examples=100)
@given(st.lists(STEPS, min_size=15, max_size=40))
def test_any_events_in_any_order_give_valid_events_in_a_valid_order_and_one_start_before_input(steps):
    peer, requests = Peer(), []
    for number, step in enumerate(steps, 1):
        if isinstance(step, Transcript):
            step = replace(step, turn=number)
        elif isinstance(step, Calls):
            step = Calls((replace(CALL, id=f"call_{len(peer.of('response.function_call_arguments.done')) + 1}"),))
        if isinstance(step, str):
            latest = [event["item"]["id"] for event in peer.of("conversation.item.added")] or ["none"]
            step = step.replace('"LATEST"', json.dumps(latest[-1]))
        if isinstance(step, str | bytes):
            requests += peer.send_raw(step)
        else:
            peer.emit(step)
    kinds = [type(request) for request in requests if not isinstance(request, Cancel | Truncate | Backchannel)]
    assert [index for index, kind in enumerate(kinds) if kind is Start] == ([0] if kinds else [])
