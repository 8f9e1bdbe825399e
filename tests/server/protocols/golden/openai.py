"""Scripted calls in OpenAI's Realtime protocol. Each public coroutine is one golden trace."""

import asyncio

from duplex_server.media.audio_codecs import A_LAW, MU_LAW
from tests.server.fakes import FakeEngine
from tests.server.protocols.golden.harness import b64, cpu_engine, speech

_COMMIT, _CLEAR = {"type": "input_audio_buffer.commit"}, {"type": "input_audio_buffer.clear"}
_CREATE, _CANCEL = {"type": "response.create"}, {"type": "response.cancel"}
_TRANSCRIBE = {"transcription": {"model": "whisper-1", "language": "en-GB"}}
_TOOL = {"type": "function", "name": "count", "description": "Counts.", "parameters": {"type": "object"}}


def _append(data):
    return {"type": "input_audio_buffer.append", "audio": b64(data)}


def _update(**session):
    return {"type": "session.update", "session": session}


def _input(**fields):
    return _update(audio={"input": fields})


def _item(item, **fields):
    return {"type": "conversation.item.create", "item": item, **fields}


def _message(*content, role="user", **fields):
    return {"type": "message", "role": role, "content": list(content), **fields}


def _text(text, **fields):
    return _message({"type": "input_text", "text": text}, **fields)


def _about(verb, item_id, **fields):
    return {"type": f"conversation.item.{verb}", "item_id": item_id, **fields}


def _reply_id(client):
    return client.latest("response.output_item.added")["item"]["id"]


async def _call(scene, update=None, **options):
    client = await scene.connect("model=any", **options)
    client.rate, client.encode_audio = 24_000, _append
    if update:
        await client.send(update)
    return client


async def _replying(scene, **fields):
    """A call with the CPU engine, about a second into its first reply."""
    scene.serve(cpu_engine())
    client = await _call(scene, _input(**_TRANSCRIBE, **fields))
    await client.say("hello there", 0.6)
    await client.silence(1.8)
    return client


async def server_vad(scene):
    scene.serve(cpu_engine())
    client = await _call(scene, subprotocols=["realtime"])
    await client.silence(0.4)
    await client.say("hello there", 0.6)
    await client.silence(6)


async def backchannel(scene):
    client = await _replying(scene)
    await client.say("mm-hmm", 0.32)
    await client.silence(4)


async def interruption_by_words(scene):
    client = await _replying(scene)
    item_id = _reply_id(client)
    await client.say("wait stop", 0.6)
    await client.send(_about("truncate", item_id, content_index=0, audio_end_ms=700))
    await client.silence(1.6)
    await client.send(_about("retrieve", item_id))


async def interruption_by_length(scene):
    client = await _replying(scene)
    await client.say("", 1.6)
    await client.silence(2)


async def vad_without_responses(scene):
    rules = {"type": "server_vad", "create_response": False, "interrupt_response": False, "silence_duration_ms": 300}
    client = await _replying(scene, turn_detection=rules)
    await client.send(_CREATE)
    await client.silence(0.8)
    await client.say("wait stop", 0.6)
    await client.silence(1)
    await client.send(_input(turn_detection={"type": "semantic_vad"}))
    await client.say("wait stop", 0.6)
    await client.silence(1.2)


async def cancel_and_truncate(scene):
    client = await _replying(scene)
    first = _reply_id(client)
    await client.send(_CREATE | {"event_id": "too-soon"})
    await client.send(_CANCEL | {"response_id": "other"})
    await client.send(_CANCEL | {"response_id": client.latest("response.created")["response"]["id"]})
    await client.send(_about("truncate", first, content_index=0, audio_end_ms=400))
    await client.silence(0.4)
    await client.send(_about("retrieve", first))
    await client.send(_CREATE)
    await client.send(_CANCEL)
    await client.silence(0.6)
    await client.send(_item(_text("one")))
    await client.send(_CREATE)
    await client.silence(1)
    await client.send(_about("truncate", _reply_id(client), audio_end_ms=99_000))
    await client.silence(0.4)
    await client.send(_about("delete", _reply_id(client)))
    await client.silence(0.4)


async def microphone_stops(scene):
    scene.serve(cpu_engine())
    client = await _call(scene, _input(**_TRANSCRIBE))
    await client.say("hello there", 0.6)
    await asyncio.sleep(3)


async def manual_turns(scene):
    scene.serve(cpu_engine())
    client = await _call(scene, _input(turn_detection=None, **_TRANSCRIBE))
    await client.send(_COMMIT)
    await client.say("two", 0.4)
    await client.send(_CLEAR)
    await client.send(_append(speech("hello there", 2.5, 24_000)), wait_s=1)
    await client.send(_COMMIT, wait_s=1)
    await client.send(_CREATE | {"response": {"instructions": "Be brief.", "metadata": {"topic": "x"}}}, wait_s=5)
    await client.send(_CREATE | {"response": {"output_modalities": ["text"]}}, wait_s=5)


async def commit_and_clear_with_vad(scene):
    scene.serve(cpu_engine())
    client = await _call(scene, _update(output_modalities=["text"], max_output_tokens=4, audio={"input": _TRANSCRIBE}))
    await client.say("two", 0.6)
    await client.send(_CLEAR)
    await client.silence(1.2)
    await client.say("hello there", 0.6)
    await client.send(_COMMIT)
    await client.silence(2)
    await client.send(_CREATE | {"response": {"output_modalities": ["audio"]}}, wait_s=2)


async def g711(scene):
    scene.serve(cpu_engine())
    for name, law in (("audio/pcmu", MU_LAW), ("audio/pcma", A_LAW)):
        formats = {"input": {"format": {"type": name}, **_TRANSCRIBE}, "output": {"format": {"type": name}}}
        client = await _call(scene, _update(audio=formats, max_output_tokens=4), exact=False)
        client.rate, client.encode_audio = 8000, lambda samples, law=law: _append(law.encode(samples / 2**15))
        await client.say("hello there", 0.6)
        await client.silence(2.8)
        client.disconnect()


async def items(scene):
    scene.serve(cpu_engine())
    client = await _call(scene, _update(instructions="Be brief.", max_output_tokens=4, audio={"input": _TRANSCRIBE}))
    spoken = {"type": "input_audio", "audio": b64(speech("hello there", 0.6, 24_000))}
    for message in [
        _item(_text("one", id="a")),
        _item(_text("Rules.", role="system", id="b"), previous_item_id="root"),
        _item(_message({"type": "output_text", "text": "Yes."}, role="assistant"), previous_item_id="b"),
        _item(_message({"type": "output_audio", "transcript": "No."}, role="assistant")),
        _item(_message({"type": "input_audio", "transcript": "three"})),
        _item(_message({"type": "input_image", "image_url": "data:image/png;base64,AAAA"})),
        _item({"type": "function_call", "name": "count", "arguments": "{}", "call_id": "c"}),
        _item({"type": "function_call_output", "call_id": "c", "output": "3"}),
        _about("retrieve", "a"),
        _about("delete", "a"),
        _about("retrieve", "a"),
    ]:
        await client.send(message)
    await client.send(_CREATE, wait_s=2.5)
    await client.send(_item(_message({"type": "input_text", "text": "Listen."}, spoken)), wait_s=2.5)
    await client.send(_update(instructions="New.", max_output_tokens="inf", audio={"output": {"voice": "other"}}))
    await client.send(_input(transcription={"language": "zh"}))


async def tools(scene):
    scene.serve(cpu_engine())
    client = await _call(scene, _update(tools=[_TOOL], tool_choice="auto", max_output_tokens=4))
    await client.say("two", 0.6)
    await client.silence(1.4)
    call_id = client.latest("response.function_call_arguments.done")["call_id"]
    await client.send(_item({"type": "function_call_output", "call_id": call_id, "output": "three"}))
    await client.send(_CREATE)
    await client.silence(2)
    await client.send(_update(tool_choice="none"))
    await client.send(_item(_text("two")))
    await client.send(_CREATE, wait_s=2)
    await client.send(_item(_text("fail")))
    await client.send(_CREATE, wait_s=2)


async def units_with_server_transcripts(scene):
    engine = FakeEngine()
    engine.info = type(engine.info)(**vars(engine.info) | {"transcripts": False})
    scene.serve(engine)
    client = await _call(scene, _update(audio={"input": _TRANSCRIBE, "output": {"voice": "alloy"}}), exact=False)
    await client.say("hello there", 0.8)
    await client.silence(2.2)
    await client.say("two", 0.8)
    await client.silence(0.6)
    await client.say("wait stop", 1.2)
    await client.silence(2)


async def queue_and_refusals(scene):
    scene.serve(None)
    await _call(scene)
    scene.serve(FakeEngine(), api_key="a-key-of-this-test")
    await _call(scene)
    (await _call(scene, subprotocols=["realtime", "openai-insecure-api-key.a-key-of-this-test"])).disconnect()
    scene.serve(FakeEngine(), idle_seconds=4)
    await scene.connect("model=any&vision_hd=maybe")
    await (await scene.connect("model=any&refuse=1")).send(_CREATE)
    await (await _call(scene)).send("x" * (16 * 2**20 + 1))
    await _call(scene)
    await asyncio.sleep(5)
    scene.serve(FakeEngine(max_calls=1), max_queue=1)
    first, _, _ = [await _call(scene, _update(instructions="Wait.")) for _ in range(3)]
    await asyncio.sleep(3.5)
    first.disconnect()
    await asyncio.sleep(0.5)
    await scene.server.drain(2)
    scene.server.stop()


async def malformed_sessions(scene):
    scene.serve(FakeEngine())
    client = await _call(scene)
    formats = [5, {}, {"type": None}, {"type": "audio/opus"}, {"rate": 16_000}, {"rate": "24000"}, {"rate": 24_000}]
    formats += [{"type": "audio/pcmu", "rate": 24_000}, {"type": 5}]
    detections = [5, {}, {"type": None}, {"type": "magic"}, {"create_response": 1}, {"interrupt_response": "no"}]
    detections += [{"silence_duration_ms": value} for value in (-1, 10_001, 1.5, True, None)]
    detections += [{"idle_timeout_ms": 5, "threshold": 0.5}]
    voices = [5, "x" * 129, {}, {"id": 5}, {"id": "x" * 129}, {"id": "mine"}, None]
    for message in [
        *[{"type": "session.update", "session": value} for value in (None, 5, [], {})],
        {"type": "session.update", "event_id": "mine"},
        *[_update(type=value) for value in ("translation", 5, None, "x" * 129)],
        *[_update(instructions=value) for value in (5, "x" * 65_537, "", None)],
        *[_update(output_modalities=value) for value in ("audio", [], ["video"], [5], ["text", "audio"])],
        *[_update(max_output_tokens=value) for value in (0, 2**20 + 1, "many", 1.0, True, 5, None, "inf")],
        *[_update(tools=value) for value in (5, [5], [{"type": "mcp"}], [{"name": "a b"}], [_TOOL] * 2)],
        *[_update(tool_choice=value) for value in ("required", {"type": "function", "name": "count"}, 5)],
        *[_update(audio=value) for value in (5, {"input": 5}, {"output": []}, {"input": None})],
        *[_input(format=value) for value in formats],
        _update(audio={"output": {"format": {"type": "audio/opus"}}}),
        *[_input(transcription=value) for value in (5, {"model": 5}, {"language": "x" * 129}, {"prompt": 5}, None)],
        *[_input(turn_detection=value) for value in detections],
        *[_update(audio={"output": {"voice": value}}) for value in voices],
        *[_update(audio={"output": {"speed": value}}) for value in (1, 1.0, 1.5)],
        _update(colour=1, tracing=None, id=5, audio={"size": 2, "input": {"noise_reduction": {}}, "output": {"x": 0}}),
        _update(**{f"field{number}" * 20: number for number in range(10)}),
    ]:
        await client.send(message)


async def malformed_messages(scene):
    scene.serve(FakeEngine())
    client = await _call(scene, _input(turn_detection=None))
    await client.send(_item(_text("one", id="a")))
    text, image = {"type": "input_text", "text": "a"}, {"type": "input_image", "image_url": "data:;base64,AAAA"}
    parts = [{}, {"type": 5}, {"type": "output_text", "text": "a"}, {"type": "input_text"}, text | {"text": 5}]
    parts += [text | {"text": "x" * 65_537}, {"type": "input_audio"}, {"type": "input_image"}]
    parts += [{"type": "input_audio", "audio": value} for value in (5, "@", "")]
    parts += [image | {"image_url": value} for value in (5, "picture.png", "data:;base64,@")]
    call = {"type": "function_call", "name": "count", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "c", "output": "3"}
    responses = [5, {"conversation": "none"}, {"input": [{}]}, {"instructions": 5}, {"output_modalities": []}]
    responses += [{"metadata": value} for value in (5, {"a": 5}, {"a": None}, {"a": "x" * 513}, {"x" * 129: "a"})]
    responses += [{"metadata": dict.fromkeys("abcdefghijklmnopq", "a")}]
    for message in [
        *["", "{", "[]", "[" * 17, b"binary", {}],
        *[{"type": value} for value in (None, 5, "", "x" * 129, "output_audio_buffer.clear")],
        *[_CLEAR | {"event_id": value} for value in (5, "x" * 513, None)],
        {"type": "magic", "event_id": "mine"},
        *[{"type": "input_audio_buffer.append", "audio": value, "event_id": "e"} for value in (None, 5, "@", "")],
        {"type": "input_audio_buffer.append", "audio": "", "event_id": 5},
        _append(bytes(301 * 24_000)),
        _append(bytes(301 * 24_000)),
        _CLEAR,
        *[_item(value) for value in (None, 5, {}, {"type": 5}, {"type": "mcp_call"}, {"type": "message"})],
        *[_item(_text("a"), previous_item_id=value) for value in (5, "none", "x" * 129)],
        *[_item(_text("a", id=value)) for value in (5, "a", "x" * 129)],
        *[_item(_text("a", role=value)) for value in (None, 5, "tool", "assistant")],
        *[_item(_message() | {"content": value}) for value in (None, "a", [5], [text, None], [], [text] * 65)],
        *[_item(_message(text, part)) for part in parts],
        _item(_message(image, role="system")),
        _item(_message({"type": "output_audio"}, role="assistant")),
        _item(_message(*[image] * 9)),
        _item(_message(*[text | {"text": "x" * 40_000}] * 2)),
        *[_item(call | {name: value}) for name in ("name", "arguments", "call_id") for value in (None, 5)],
        *[_item(result | {name: value}) for name in ("call_id", "output") for value in (None, 5)],
        _item(result),
        *[_about(verb, value) for verb in ("retrieve", "delete") for value in (None, 5, "none", "x" * 129)],
        *[_about("truncate", value, audio_end_ms=1) for value in (None, 5, "none", "a")],
        *[_about("truncate", "a", audio_end_ms=value) for value in (None, -1, 1.5, "1", 2**31 + 1)],
        *[_about("truncate", "a", audio_end_ms=1, content_index=value) for value in (1, "0", None)],
        *[_CREATE | {"response": value} for value in responses],
        _CANCEL,
        _CREATE | {"response": {"conversation": "auto", "input": [], "tool_choice": "auto", "colour": 1, "x": None}},
        _CANCEL | {"response_id": 5},
        _CANCEL,
        _CREATE | {"response": {"tool_choice": "none", "metadata": {}}},
        _input(**_TRANSCRIBE),
    ]:
        await client.send(message, wait_s=1 if len(str(message)) > 2**20 else 0.0053)
