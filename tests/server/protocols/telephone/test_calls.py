import asyncio
import base64
import json
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pipecat.frames.frames import InterruptionFrame, OutputAudioRawFrame
from pipecat.serializers.twilio import TwilioFrameSerializer

from duplex_server import limits
from duplex_server.coordinator.stream_tokens import StreamTokens
from duplex_server.errors import EndOfCallError
from duplex_server.protocols.openai.session import preset_of
from duplex_server.protocols.telephone.protocol import TelephoneProtocol
from tests.clock import simulate, simulated
from tests.model.cascade.stand_ins import SPOKEN_WORD_S
from tests.server import fakes
from tests.server.backend.calls import claims, site
from tests.server.history.calls import tone
from tests.server.phone import Wire
from tests.server.protocols.telephone.line import AUTH_TOKEN, STREAM, TwilioLine, ring, stream_url
from tests.serving import serve

AGENT = {"instructions": "Be brief.", "greeting": "One two three four five six seven eight nine ten eleven twelve."}


async def dial(here):
    async def send(text):
        line.wire.put(text)

    line, preset = TwilioLine(send), preset_of(claims(agent="booking"))
    line.wire = Wire(line.receive, 0.03)
    here.sessions.context.agents.choose(preset, "", "")
    line.call = here._run(line, here.sessions.connect(line.wire, TelephoneProtocol("twilio"), preset=preset))
    await line.start()
    await line.stay(0.1)
    line.id = list(here.sessions._sessions)[-1]
    return line


@simulated
async def test_an_interruption_clears_the_line_and_only_what_was_played_is_kept():
    async with site(booking=AGENT | {"greeting": " ".join(f"w{at}" for at in range(60))}) as here:
        line = await dial(here)
        await line.stay(1.5)
        await line.say(tone(1, 1, 8000))
        heard_s = len(line.played) / 8000
        await line.stay(5)
        greeting, question, answer = (await here.transcript(line))["items"]
        assert (line.clears, greeting["interrupted"], question["text"]) == (1, True, "spoken1")
        assert len(greeting["text"].split()) == pytest.approx(heard_s / SPOKEN_WORD_S, abs=1)
        assert "interrupted" not in answer


@simulated
async def test_keys_are_one_text_until_a_hash_a_pause_or_the_end():
    async with site(booking=AGENT) as here:
        line = await dial(here)
        for keys, then_s in (("12#", 0), ("*<4", 6), ("9", 0)):
            for key in keys:
                await line.send("dtmf", digit=key)
                await line.stay(0.8)
            await line.stay(then_s)
        await line.send("stop")
        await line.call
        texts = [item["text"] for item in (await here.transcript(line))["items"] if item["role"] == "user"]
        assert (texts, line.wire.close_code) == ([f"[Keys pressed: {keys}]" for keys in ("12#", "*4", "9")], 1000)


async def test_the_messages_are_those_of_pipecats_serializer():
    async def converse():
        async with site(booking=AGENT) as here:
            line = await dial(here)
            await line.stay(0.5)
            await line.send("dtmf", digit="#")
            await line.stay(0.2)
        return line

    line = await asyncio.to_thread(simulate, converse())
    theirs = TwilioFrameSerializer(STREAM, params=TwilioFrameSerializer.InputParams(auto_hang_up=False))
    await theirs.setup(SimpleNamespace(audio_in_sample_rate=8000))
    media = next(each for each in line.received if each["event"] == "media")
    sound = np.rint(line.played[: len(base64.b64decode(media["media"]["payload"]))] * 32768).astype("<i2").tobytes()
    expected = json.loads(await theirs.serialize(OutputAudioRawFrame(sound, 8000, 1)))
    for message in (expected, media):  # zero has two codes
        message["media"]["payload"] = base64.b64decode(message["media"]["payload"]).replace(b"\x7f", b"\xff")
    assert expected == media
    assert json.loads(await theirs.serialize(InterruptionFrame())) in line.received
    frames = {type(frame).__name__ for text in line.sent if (frame := await theirs.deserialize(text))}
    assert frames == {"InputAudioRawFrame", "InputDTMFFrame"}


_VALUES = st.recursive(
    st.none() | st.integers(-9, 9) | st.sampled_from(["", "1", "#", "AAAA", "A", "media", "mark", "dtmf", "start"]),
    lambda inner: st.dictionaries(
        st.sampled_from(["event", "media", "payload", "mark", "name", "dtmf", "digit", "start", "streamSid"]), inner
    ),
)


@given(st.sampled_from(["media", "mark", "dtmf", "start", "stop", "other"]), _VALUES)
def test_any_message_is_read_warned_of_or_ends_the_call(kind, fields):
    try:
        requests = list(TelephoneProtocol("twilio").decode(json.dumps({"event": kind, kind: fields})))
    except EndOfCallError:
        requests = []
    assert len(requests) <= 1


@simulated
async def test_a_token_promises_a_slot_until_it_is_used_or_expires():
    tokens = StreamTokens()
    first, second = tokens.issue("a", b"A", 2), tokens.issue("b", b"B", 2)
    assert (tokens.issue("c", b"C", 2), tokens.issue("a", b"A", 0), tokens.redeem(first)) == (None, first, b"A")
    await asyncio.sleep(limits.STREAM_TOKEN_SECONDS + 1)
    for token in (first, second):
        with pytest.raises(EndOfCallError):
            tokens.redeem(token)
    assert tokens.issue("c", b"C", 1)


async def test_a_full_server_is_busy_and_the_stream_has_the_address_that_twilio_used(tmp_path):
    (agents := tmp_path / "agents.toml").write_text('[booking]\ninstructions = "Be brief."')
    flags, env = ("--agents", agents, "--max-calls", 2), {"DUPLEX_TWILIO_AUTH_TOKEN": AUTH_TOKEN}
    with serve(*flags, env=env, program=fakes.PROGRAM) as server:
        for public, headers, root in (
            ("https://a.test:443", {"Host": "a.test"}, "wss://a.test"),
            (
                "https://a.test/in",
                {"X-Forwarded-Host": "a.test:8443", "X-Forwarded-Prefix": "/in"},
                "wss://a.test:8443/in",
            ),
        ):
            url = stream_url(await ring(server.url, "booking", public=public, headers=headers))
            assert url.rpartition("/")[0] == f"{root}/v1/telephony/twilio/streams"
        assert '<Reject reason="busy"/>' in (await ring(server.url, "booking")).text
