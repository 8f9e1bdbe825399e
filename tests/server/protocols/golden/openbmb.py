"""Scripted calls in the OpenBMB protocol. Each public coroutine is one golden trace."""

import asyncio
import itertools
import struct

import av
import numpy as np

from duplex_model.engine import Calls, ToolCall, Usage
from duplex_model.errors import BadInputError
from duplex_model.messages import Finished, Piece
from tests.server.fakes import FakeEngine
from tests.server.protocols.golden.harness import b64, cpu_engine, speech

_CLOSE = {"type": "session.close"}
_PLAYBACK = {"playback": True, "transcripts": True}
_TOOL = {"name": "count", "description": "Counts.", "parameters": {"type": "object"}}
_NAN = b64(np.full(4, np.nan, "<f4"))


def _floats(samples):
    return b64((samples / 2**15).astype("<f4"))


def _append(**fields):
    return {"type": "input.append", "input": fields}


def _text(text, kind="input.standalone", **fields):
    return {"type": kind, "contents": [{"kind": "text", "text": text}], **fields}


def _frame(kind, body, flags=0, seq=0):
    return struct.pack("<BBHI", kind, flags, 0, seq) + bytes(body)


def _opus_encoder():
    codec = av.AudioCodecContext.create("libopus", "w")
    codec.sample_rate, codec.layout, codec.format, codec.bit_rate = 16_000, "mono", "s16", 64_000
    codec.options = {"frame_duration": "40"}

    def encode(samples):
        frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
        frame.sample_rate = 16_000
        return _frame(2, b"".join(map(bytes, codec.encode(frame))))

    return encode


async def _call(scene, query="mode=audio", **payload):
    client = await scene.connect(query)
    client.encode_audio = lambda samples: _append(audio=_floats(samples))
    await client.send({"type": "session.init", "payload": {"system_prompt": "Be brief.", **payload}}, wait_s=0.2)
    return client


async def _replying(scene, **payload):
    """A call with the CPU engine, about a second into its first reply."""
    scene.serve(cpu_engine())
    client = await _call(scene, **payload)
    await client.say("hello there", 0.6)
    await client.silence(1.8)
    return client


async def plain_call(scene):
    client = await _replying(scene)
    await client.silence(4)
    await client.send(_CLOSE | {"reason": "done"})


async def plain_interruption(scene):
    client = await _replying(scene)
    await client.say("wait stop", 0.6)
    await client.silence(2)
    await client.send(_append(force_listen=True))
    await client.silence(1)
    await client.send(_CLOSE)


async def units(scene):
    scene.serve(FakeEngine())
    client = await _call(scene, "mode=video&speech_s=0.5", config={"barge_in": False})
    await client.silence(1)
    await client.send(_append(video_frames=[b64(b"one"), b64(b"two")], max_slice_nums=[1, 2]))
    await client.say("hello there", 2)
    await client.silence(1)
    await client.send(_append(audio=_floats(speech("two", 1)), input_id="in-1"))
    await client.send(_append(audio=_floats(speech("two", 1)), hints={"force_listen": True}))
    await client.send(_text("Typed."))
    await client.send(_CLOSE)


async def units_with_extensions(scene):
    scene.serve(FakeEngine())
    client = await _call(scene, extensions={"audio": True, "pause": True, "resume": True, **_PLAYBACK})
    client.encode_audio = lambda samples: _frame(1, samples)
    await client.send(_frame(3, b"image"))
    await client.say("hello there", 1)
    await client.silence(0.4)
    await client.say("wait stop", 1.6)
    await client.silence(2)
    await client.send(_frame(1, speech("two", 1), flags=1))
    await client.send(_CLOSE)


async def server_transcripts(scene):
    engine = FakeEngine()
    engine.info = type(engine.info)(**vars(engine.info) | {"transcripts": False})
    scene.serve(engine)
    client = await _call(scene, "mode=audio&transcripts=1", extensions={"transcripts": True}, config={"barge_in": 0})
    await client.say("hello there", 0.8)
    await client.silence(1.2)
    await client.say("two", 0.4)
    await asyncio.sleep(3)  # the microphone stops in mid-phrase
    await client.send(_CLOSE)
    scene.serve(engine, recognises=False)
    await _call(scene, extensions={"transcripts": True}, tools=[_TOOL])


async def pcm16(scene):
    scene.serve(cpu_engine())
    client = await _call(
        scene, "mode=audio&transcripts=true", extensions={"audio": {"input": "pcm16", "output": "mp3"}}
    )
    client.encode_audio = lambda samples: _frame(1, samples)
    await client.say("hello there", 0.6)
    await client.silence(6)
    await client.send(_CLOSE)


async def opus(scene):
    scene.serve(cpu_engine())
    formats = {"input": "opus", "output": "opus", "frame_ms": 60}
    client = await _call(scene, extensions={"audio": formats, "pause": True, "resume": True, **_PLAYBACK})
    client.encode_audio = _opus_encoder()
    await client.say("hello there", 0.6)
    await client.silence(1.8)
    await client.say("wait stop", 0.6)
    await client.silence(6)
    await client.send(_CLOSE)


async def backchannel(scene):
    client = await _replying(scene, extensions=_PLAYBACK)
    await client.say("mm-hmm", 0.32)
    await client.silence(4)
    await client.send(_CLOSE)


async def interruption_by_words(scene):
    client = await _replying(scene, extensions=_PLAYBACK)
    await client.send({"type": "playback.ack", "reply": 1, "played_ms": 610.5})
    await client.say("wait stop", 0.8)
    await client.silence(2)
    await client.send(_CLOSE)


async def interruption_by_length(scene):
    client = await _replying(scene, extensions=_PLAYBACK)
    await client.say("", 1.6)
    await client.silence(2)
    await client.send(_CLOSE)


async def interruption_without_recogniser(scene):
    scene.serve(cpu_engine(), recognises=False)
    client = await _call(scene, extensions=_PLAYBACK, config={"barge_in_sensitivity": "high"})
    await client.say("hello there", 0.6)
    await client.silence(1.4)
    await client.say("wait stop", 0.4)
    await client.silence(0.6)
    await client.say("wait stop", 1)
    await client.silence(1.2)


async def barge_in_off(scene):
    client = await _replying(scene, extensions=_PLAYBACK, config={"barge_in": False})
    await client.say("wait stop", 0.8)
    await client.silence(2)


async def typed_text_over_a_reply(scene):
    client = await _replying(scene, extensions=_PLAYBACK)
    await client.send(_text("three"))
    await client.silence(1.2)
    await client.send(_CLOSE)


async def cancel(scene):
    client = await _replying(scene, extensions=_PLAYBACK)
    await client.send({"type": "response.cancel", "reply": 7})
    await client.send({"type": "response.cancel", "reply": 1, "played_ms": 650})
    await client.silence(0.4)
    await client.send(_text("one"))
    await client.silence(1)
    await client.send({"type": "response.cancel"})
    await client.silence(0.4)
    await client.send(_text("one"))
    await client.send({"type": "response.cancel", "reply": None, "played_ms": None})  # before the reply begins
    await client.silence(1)
    await client.send(_CLOSE)


async def pause(scene):
    client = await _replying(scene, extensions={"pause": True, **_PLAYBACK})
    await client.send({"type": "session.pause"})
    await client.say("wait stop", 1)
    await client.send({"type": "session.unpause"})
    await client.silence(0.8)
    await client.send({"type": "session.pause"}, wait_s=1)
    await client.send(_text("one"), wait_s=0.8)
    await client.send({"type": "session.pause"}, wait_s=301)


async def microphone_stops(scene):
    client = await _replying(scene, extensions=_PLAYBACK)
    await client.say("mm-hmm", 0.2)
    await asyncio.sleep(5)
    await client.say("hello there", 0.6)
    await asyncio.sleep(3)
    await client.send(_CLOSE)


async def half_duplex(scene):
    scene.serve(cpu_engine())
    client = await _call(scene, "mode=half_duplex", config={"tts_enabled": False, "max_tokens": 4})
    await client.say("hello there", 0.6)
    await client.silence(2)
    await client.send(_CLOSE)


async def resume(scene):
    scene.serve(cpu_engine())
    first = await _call(scene, extensions={"audio": True, "resume": True, **_PLAYBACK})
    numbers, created = itertools.count(1), first.latest("session.created")

    async def reconnect(token, last_seq):
        client = await scene.connect("resume=1")
        client.encode_audio = first.encode_audio
        ids = {"session_id": created["session_id"], "resume_token": token}
        await client.send({"type": "session.resume", **ids, "last_seq": last_seq})
        return client

    first.encode_audio = lambda samples: _frame(1, samples, seq=next(numbers))
    await first.say("hello there", 0.6)
    await first.silence(1.2)
    await first.send({"type": "session.ack", "seq": first.last_seq})
    await first.send(_text("A repeat, which is dropped.", seq=3))
    first.offline = True
    await asyncio.sleep(3.3)
    await reconnect("wrong", 0)
    second = await reconnect(created["resume_token"], first.last_seq)
    await second.send({"type": "session.ack", "seq": first.last_seq})
    await reconnect(created["resume_token"], 0)
    await second.silence(0.6)
    second.disconnect()
    await asyncio.sleep(2.1)
    third = await reconnect(second.latest("session.resumed")["resume_token"], second.last_seq)
    await third.silence(1.2)
    third.disconnect()
    await asyncio.sleep(31)
    await reconnect(third.latest("session.resumed")["resume_token"], third.last_seq)


async def tools(scene):
    scene.serve(cpu_engine())
    client = await _call(scene, tools=[{"type": "function", "function": _TOOL}], extensions=_PLAYBACK)
    await client.say("two", 0.6)
    await client.silence(1.4)
    call_id = client.latest("response.tool_call")["tool_call_id"]
    await client.send(_text("three", "input.tool_result", tool_call_id="other"))
    await client.send({"type": "input.tool_result", "tool_call_id": call_id, "contents": []})
    await client.send(_text("three", "input.tool_result", tool_call_id=call_id))
    await client.send(_text("three", "input.tool_result", tool_call_id=call_id))
    await client.silence(1)
    await client.send(_CLOSE)


async def tools_found_by_the_server(scene):
    engine = FakeEngine()
    engine.info = type(engine.info)(**vars(engine.info) | {"transcripts": False, "tools": True})
    engine.script = [Calls((ToolCall("call_1", "count", "{}"),)), Finished(Usage(), True)]
    scene.serve(engine)
    client = await _call(scene, tools=[_TOOL])
    await client.say("two", 0.6)
    await client.silence(1.4)
    await client.send(_text("three", "input.tool_result", tool_call_id="call_1"))
    await client.silence(1)


async def chat_mode(scene):
    scene.serve(engine := FakeEngine())
    client = await _call(scene, "mode=chat", extensions={"resume": True})
    messages = [{"role": "user", "content": "one two three"}]
    parts = [{"type": "text", "text": "a b"}, {"type": "audio", "data": _floats(speech("two", 0.2))}]
    await client.send(_append(messages=messages))
    await client.send(_append(messages=messages, streaming=False, tts={"enabled": True}))
    await client.send(_append(messages=messages, tts={"enabled": True}, generation={"max_new_tokens": 2}, colour=1))
    await client.send(_append(messages=[{"role": "user", "content": parts}], omni_mode=True, streaming="false"))
    await client.send(_text("Typed."))
    engine.script = [Piece("", None, thought="Hm."), asyncio.Event()]
    await client.send(_append(messages=messages, enable_thinking=True))
    await client.send(_append(messages=messages))
    await client.send({"type": "response.cancel"})
    engine.script = [BadInputError("The chat is too long.")]
    await client.send(_append(messages=messages))
    await client.send(_CLOSE)


async def queue(scene):
    scene.serve(FakeEngine(max_calls=1), max_queue=3)
    first, second, third, _, _ = [await _call(scene) for _ in range(5)]
    await asyncio.sleep(3)
    await third.send(_CLOSE, wait_s=0.5)
    await second.send(_text("Sent while waiting."))
    await first.send(_CLOSE, wait_s=121)


async def refusals(scene):
    scene.serve(None)
    await scene.connect("mode=audio")
    scene.serve(FakeEngine(), api_key="a-key-of-this-test")
    await scene.connect("mode=audio")
    await scene.connect("mode=audio", headers={"authorization": "Bearer wrong"})
    await (await scene.connect("", subprotocols=["map.realtime", "bearer.a-key-of-this-test"])).send(_CLOSE)
    scene.serve(FakeEngine())
    await scene.connect("mode=audio", headers={"origin": "https://elsewhere.example"})
    await scene.connect("mode=opera")
    await _call(scene, "mode=audio&transcripts=maybe")
    await _call(scene, config={"refuse": True})
    await (await _call(scene)).send("x" * (16 * 2**20 + 1))
    await (await scene.connect("resume=1")).send({"type": "session.init"})
    await (await scene.connect("resume=1")).send({"type": "session.resume", "session_id": 1})
    await (await _call(scene, config={"fail_at": 0})).silence(1)
    await scene.connect("mode=audio")
    await scene.connect("resume=1")
    await asyncio.sleep(31)


async def time_limits_and_shutdown(scene):
    scene.serve(FakeEngine(), idle_seconds=4)
    await _call(scene)
    await asyncio.sleep(5)
    scene.serve(FakeEngine(), max_call_seconds=3)
    await _call(scene)
    await asyncio.sleep(5)
    scene.serve(FakeEngine(max_calls=1))
    await _call(scene)
    await _call(scene)
    await scene.server.drain(2)
    await scene.connect("mode=audio")
    scene.server.stop()


async def malformed_messages(scene):
    scene.serve(FakeEngine())
    client = await scene.connect("mode=video")
    await client.send(_text("Too early."))
    await client.send({"type": "session.init"})
    resume = {"type": "session.resume", "session_id": "a", "resume_token": "b", "last_seq": 0}
    image = b64(b"image")
    for message in [
        *["", "{", "[]", "null", '{"type": NaN}', "[" * 17, "[" + "0," * 10_001 + "0]", b"binary"],
        *[{"type": kind} for kind in (None, 5, [], {}, "", "x" * 99, "playback.ack", "session.ack", "input.append")],
        {},
        {"type": "session.init", "payload": 5},
        *[{"type": "input.append", "input": value} for value in (None, [], "audio", {})],
        *[_append(audio=value) for value in (5, [], "", "@@@@", "AAA", "data:audio/wav;base64,AAAA", _NAN)],
        *[_append(force_listen=value) for value in ("yes", 2, [], 0, None)],
        *[_append(input_id=value, audio="AAAAAA==") for value in (5, "x" * 129, None)],
        *[_append(video_frames=value) for value in (image, {}, [], [5], ["@"], [image] * 9)],
        *[_append(video_frames=[image], max_slice_nums=value) for value in (0, 10, True, 1.0, "2", [1, 2], [0], [9])],
        _append(hints={"force_listen": "no", "max_slice_nums": 0}, video_frames=[image]),
        _append(hints=5, max_slice_nums="unused"),
        _append(force_listen="x", video_frames=5, input_id=5, audio=5),
        _append(colour="red", size=2),
        _append(shape="round"),
        *[{"type": "input.standalone", "contents": value} for value in (None, "text", [], ["text"], [{"text": "a"}])],
        {"type": "input.standalone", "contents": [{"kind": "text", "text": "a"}, {"kind": "image", "text": "b"}]},
        {"type": "input.standalone"},
        *[_text(value) for value in (5, None, " \n", "x" * 4097)],
        *[_text("a", "input.tool_result", tool_call_id=value) for value in (None, 5, [], "none")],
        {"type": "input.tool_result"},
        *[{"type": "playback.ack", "reply": 1, "played_ms": value} for value in (None, -1, "5", True, 1e16, [], 0.5)],
        *[{"type": "playback.ack", "reply": value, "played_ms": 1} for value in (None, -1, "1", False, 1.5, 2**53)],
        *[{"type": "response.cancel", name: value} for name in ("reply", "played_ms") for value in (-1, "1", True)],
        *[{"type": "session.ack", "seq": value} for value in (-1, "1", None, 1.5)],
        *[resume | change for change in ({}, {"session_id": 5}, {"resume_token": None}, {"last_seq": "0"})],
        {"type": "session.resume"},
        {"type": "session.unpause", "seq": "x", "unknown": 1},
        _CLOSE | {"reason": "r" * 200},
    ]:
        await client.send(message)
    client = await _call(scene, extensions={"audio": {"input": "opus"}})
    for frame in [b"short", _frame(9, b""), _frame(1, b"odd"), _frame(1, b""), _frame(2, b""), _frame(2, b"\xff" * 3)]:
        await client.send(frame)
    await client.send(_CLOSE | {"reason": 5})
    await (await _call(scene, extensions={"audio": True})).send(_frame(2, b"opus"))


async def malformed_options(scene):
    scene.serve(cpu_engine())
    for payload in [
        *[5, [], "", None],
        *[{name: 5} for name in ("system_prompt", "instructions", "config", "voice", "tools", "extensions")],
        {"system_prompt": "x" * 65_537},
        {"system_prompt": "Wins.", "instructions": 5},
        *[{"voice": value} for value in ("nobody", "../x", None, [], {"ref_audio_base64": 5})],
        *[{"ref_audio_base64": value} for value in ("", "@", "AAAA", b64(b"RIFF1234"), _NAN)],
        {"tts_ref_audio_base64": []},
        {"colour": 1, "voice": {"pitch": 2}, "extensions": {"video": True, "pause": "true", "resume": 0}},
        {f"field{number}": number for number in range(10)},
        *[{"extensions": value} for value in ({}, {"playback": "maybe"}, {"pause": None}, {"resume": 2}, False)],
        *[{"extensions": {"audio": value}} for value in (5, "opus", False, None, {}, {"input": [], "frame_ms": "20"})],
        {"extensions": {"audio": {"output": "opus", "frame_ms": 20.0, "colour": 1}}},
        *[{"config": value} for value in ({"x" * 129: 1}, {"seed": "1" * 1025}, dict.fromkeys(map(str, range(65))))],
        *[{"config": value} for value in ({"vision_hd": "maybe"}, {"temperature": 9}, {"barge_in": "maybe"})],
        *[{"config": value} for value in ({"language": "xx"}, {"colour": 1, "max_kv_tokens": 9999})],
        {"max_slice_nums": 2},
        *[{"tools": value} for value in ({}, [], [5], [{}], [_TOOL] * 2, [_TOOL] * 65, [{"function": 5}])],
        *[{"tools": [_TOOL | change]} for change in ({"type": "web"}, {"name": "a b"}, {"name": 5})],
        *[{"tools": [_TOOL | {name: value}]} for name in ("description", "parameters") for value in (5, None)],
        {"tools": [_TOOL | {"description": "x" * 65_536}]},
    ]:
        client = await scene.connect("mode=audio")
        await client.send({"type": "session.init", "payload": payload}, wait_s=0.15)
        client.disconnect()


async def malformed_chats(scene):
    scene.serve(FakeEngine())
    client = await _call(scene, "mode=chat")
    good = {"messages": [{"role": "user", "content": "one"}]}
    parts = [5, None, {}, {"type": "text"}, {"type": "text", "text": 5}, {"type": "file", "data": "AAAA"}]
    parts += [{"type": "image", "data": value} for value in (None, "", 5, "@")]
    parts += [{"type": "audio", "data": "AAAA"}, {"type": "audio", "data": _NAN}]
    parts += [{"type": "audio", "data": "AAAAAA==", "sample_rate": 8000}]
    for fields in [
        *[5, None, {}],
        *[{"messages": value} for value in ([], "one", [5], [None], [{"role": "tool"}], [{"content": "one"}])],
        *[{"messages": [{"role": "user", "content": value}]} for value in (None, 5, {})],
        *[{"messages": [{"role": "user", "content": [part]}]} for part in parts],
        *[good | {name: 5} for name in ("tts", "generation", "image", "streaming")],
        *[good | {"tts": value} for value in ({"preset": "opera"}, {"preset": None}, {"ref_audio_data": "AAAA"})],
        *[good | change for change in ({"streaming": None}, {"generation": {"vision_hd": 5}}, {"tts": None})],
        {"colour": 1},
    ]:
        await client.send({"type": "input.append", "input": fields})
