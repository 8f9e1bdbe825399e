"""A network that is cut in mid-question: each protocol in simulated time, and a real peer's part in it."""

import asyncio
import math
from dataclasses import replace

import numpy as np
import pytest

from duplex_model.engine import Audio, AudioStalled, Note
from duplex_server.transports.webrtc.ice import UdpAddress
from duplex_server.transports.webrtc.peer import Offer, Peer
from tests.clock import simulated
from tests.server.backend.calls import PROTOCOLS, claims, site
from tests.server.fakes import FakeEngine
from tests.server.history.calls import WORD
from tests.server.transports.webrtc.caller import caller_with
from tests.serving import until


async def stall(caller, seconds):
    """At the pace of a `Peer`."""
    await asyncio.sleep(0.25)
    for _ in range(round(seconds / 0.75)):
        await asyncio.sleep(0.75)
        caller.send("input.stalled")


def heard(here):
    return WORD.findall(" ".join(message.text for message in here.model.requests[-1]))


@pytest.mark.parametrize("kind", PROTOCOLS)
@simulated
async def test_a_turn_waits_for_delayed_audio_and_gets_one_answer(kind):
    async with site() as here:
        caller = await here.call(kind)
        await caller.say(1)
        await stall(caller, 20)
        assert not caller.said
        await caller.say(2, 4)
        assert (heard(here), len(caller.said.split())) == (["spoken1", "spoken2"], 6)


@pytest.mark.parametrize("kind", PROTOCOLS)
@pytest.mark.parametrize("pause_s", [0, 0.5], ids=["in a word", "in a pause"])
@simulated
async def test_neither_half_of_a_question_with_a_gap_is_answered_and_its_repeat_is(kind, pause_s):
    async with site() as here:
        caller = await here.call(kind)
        await caller.say(1, pause_s)
        await stall(caller, 4)
        caller.send("input.lost")
        await caller.say(2, 3)
        assert not caller.said
        await caller.say(3, 4)
        assert (heard(here), len(caller.said.split())) == (["spoken3"], 6)
        if kind == "openai":
            assert (len(caller.of("input_audio_buffer.cleared")), (await caller.texts())[0]) == (1, "spoken3")


@simulated
async def test_no_reminder_begins_while_a_turn_waits():
    session = {"audio": {"input": {"turn_detection": {"type": "server_vad", "idle_timeout_ms": 5000}}}}
    async with site() as here:
        caller = await here.call("openai", claims(session))
        await caller.say(1)
        await stall(caller, 20)
        assert not caller.of("response.created")


@simulated
async def test_a_client_that_commits_its_own_turns_keeps_their_audio():
    async with site() as here:
        caller = await here.call("openai", claims({"audio": {"input": {"turn_detection": None}}}))
        caller.send("response.create")
        await caller.say(1, 4)
        caller.send("input.lost")
        await caller.say(2)
        caller.send("input_audio_buffer.commit")
        await caller.ask()
        assert heard(here)[-2:] == ["spoken1", "spoken2"]


@pytest.mark.parametrize("kind", PROTOCOLS)
@simulated
async def test_a_full_duplex_model_is_told_to_ask_again_and_does_not_hear_the_rest(kind):
    engine = FakeEngine()
    engine.info = replace(engine.info, whole_units=True, transcripts=False)
    async with site() as here:
        here.server.in_process.use_engine(engine)
        caller = await here.call(kind)
        await caller.say(1)
        await stall(caller, 4)
        caller.send("input.lost")
        await caller.say(2, 1)
        received = engine.conversations[0].received
        (at,) = [at for at, item in enumerate(received) if isinstance(item, Note)]
        assert (AudioStalled() in received[:at], received[at].role, caller.of("error")) == (True, "system", [])
        assert not np.concatenate([item.samples for item in received[at:] if isinstance(item, Audio)]).any()


async def test_a_peer_tells_a_cut_from_a_microphone_that_has_stopped():
    async with caller_with([]) as caller, asyncio.timeout(60):
        peer, packets, stalls = Peer(Offer.parse(await caller.offer())), [], []
        peer.on_audio, peer.on_stall = packets.append, lambda: stalls.append(None)
        peer.on_outage = peer.on_text = peer.on_key_frame = lambda _: None
        await caller.accept(await peer.answer(UdpAddress("127.0.0.1", "127.0.0.1")))
        watching, dtls = asyncio.create_task(peer.watch()), caller.connection.getSenders()[0].transport
        (socket,) = dtls.transport._connection._protocols
        try:
            await until(lambda: packets)
            stalls.clear()
            send, socket.transport.sendto = socket.transport.sendto, lambda *_: None
            await until(lambda: len(stalls) >= 2)

            dtls._send_rtp, socket.transport.sendto = lambda *_, **__: asyncio.sleep(0), send
            await until(lambda: peer._audio_at == math.inf)  # so it checks and reports no more
        finally:
            watching.cancel()
            await peer.close()


@pytest.mark.parametrize("kind", PROTOCOLS)
@simulated
async def test_a_repeat_is_heard_when_the_microphone_stopped_right_after_the_fragment(kind):
    async with site() as here:
        caller = await here.call(kind)
        await caller.say(1)
        caller.send("input.lost")
        await caller.say(2)
        await asyncio.sleep(8)
        await caller.say(3, 4)
        assert heard(here) == ["spoken3"]


@simulated
async def test_a_transcription_session_keeps_the_words_on_both_sides_of_a_gap():
    async with site() as here:
        caller = await here.call("openai", claims({"type": "transcription"}))
        await caller.say(1)
        caller.send("input.lost")
        await caller.say(2, 4)
        done = caller.of("conversation.item.input_audio_transcription.completed")
        assert WORD.findall(" ".join(event["transcript"] for event in done)) == ["spoken1", "spoken2"]
