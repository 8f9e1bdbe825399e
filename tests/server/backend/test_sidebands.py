"""A backend beside a call: its socket, the list, the transcript and hanging up."""

import asyncio

import pytest

from duplex_server import limits
from duplex_server.auth.keys import Owner
from duplex_server.errors import EndOfCallError
from tests.clock import simulated
from tests.server.backend.calls import PROTOCOLS, SECRET, claims, site
from tests.server.history.calls import TOOLS, WORD

each_protocol = pytest.mark.parametrize("kind", PROTOCOLS)


@each_protocol
@simulated
async def test_a_sideband_follows_and_steers_any_call_and_its_instructions_stay_its_own(kind):
    async with site() as here:
        caller = await here.call(kind, claims(lock=True))
        backend = await here.attach(caller)
        assert backend.of("session.created")[0]["session"]["id"] == caller.id
        backend.send("session.update", session={"instructions": SECRET, "tools": TOOLS[:1]})
        backend.write("rule1 swordfish", "system")
        here.model.plan = "call"
        await caller.say(1, 2)
        assert (backend.transcripts, here.prompt.split("\n")[0]) == (["spoken1"], SECRET)
        assert backend.of("session.updated")[-1]["session"]["instructions"] == SECRET
        backend.answer(backend.calls[0], "result1 swordfish")
        backend.send("response.create")
        await caller.stay(4)
        assert WORD.findall(" ".join(each.text for each in here.model.requests[-1])) == ["rule1", "spoken1", "result1"]
        assert backend.said.strip() == caller.said.strip() != ""
        assert (backend.errors, backend.of("response.output_audio.delta")) == ([], [])
        assert "swordfish" not in caller.seen


@simulated
async def test_both_sides_of_a_realtime_call_see_the_same_ids_and_only_their_own_errors():
    async with site() as here:
        caller = await here.call("openai")
        backend = await here.attach(caller)
        backend.write("rule1", "system", id="rule")
        backend.send("input_audio_buffer.commit")
        await caller.say(1, 4)
        caller.send("conversation.item.delete", item_id="rule")
        await asyncio.sleep(0.1)
        assert (backend.items, backend.responses) == (caller.items, caller.responses)
        assert (backend.errors, caller.errors) == (["invalid_event"], ["item_delete_invalid_item_id"])
        assert (await caller.texts())[0] == ""
        assert (await backend.texts())[0] == "rule1"


@simulated
async def test_a_sideband_of_a_native_call_sees_typed_text():
    async with site() as here:
        caller = await here.call("openbmb")
        backend = await here.attach(caller)
        caller.send("input.standalone", contents=[{"kind": "text", "text": "typed1"}])
        await caller.stay(4)
        assert await backend.texts() == ["typed1", caller.said.strip()]


@simulated
async def test_a_sideband_of_live_hears_both_sides_and_can_close_the_session():
    async with site() as here:
        caller = await here.call("live")
        backend = await here.attach(caller, "live")
        backend.send("session.commentary.append", content=SECRET, delegation_id=None, event_id="e1")
        await caller.stay(4)
        assert "swordfish" in here.model.requests[-1][0].text
        assert backend.of("session.commentary.appended")[0]["client_event_id"] == "e1"
        assert backend.said == caller.said != ""
        assert caller.data.endswith(backend.data)
        assert len(backend.of("session.input_audio.append")) == 40
        backend.send("session.close")
        await asyncio.sleep(0.1)
        assert [each.events[-1].get("reason") for each in (caller, backend)] == ["close_requested"] * 2
        assert "swordfish" not in caller.seen


@pytest.mark.parametrize("fault", ["stalls", "floods", "too large", "leaves"])
@simulated
async def test_a_faulty_sideband_is_closed_and_the_call_goes_on(fault, monkeypatch):
    monkeypatch.setattr(limits, "SIDEBAND_BYTES", 5000)
    monkeypatch.setattr(limits, "MESSAGE_BYTES", 20_000)
    async with site() as here:
        caller = await here.call("openai")
        backend = await here.attach(caller)
        if fault == "stalls":
            backend.wire.send = lambda _: asyncio.Event().wait()
        for _ in range(2000 * (fault == "floods")):
            backend.send("response.cancel")
        if fault == "too large":
            backend.wire.put("é" * 15_000)
        elif fault == "leaves":
            backend.wire.reset()
        for number in (1, 2):
            await caller.say(number, 4)
        assert (backend.call.done(), caller.call.done(), len(caller.responses)) == (True, False, 2)


@simulated
async def test_a_call_takes_a_few_sidebands_and_live_ones_only_if_it_is_live():
    async with site() as here:
        caller = await here.call("openai")
        assert "no Live session" in str((await here.attach(caller, "live")).call.exception())
        backends = [await here.attach(caller) for _ in range(limits.SIDEBANDS + 1)]
        assert [each.call.done() for each in backends[:-1]] == [False] * limits.SIDEBANDS
        assert "limit of 4" in str(backends[-1].call.exception())


@each_protocol
@simulated
async def test_a_key_reaches_only_its_own_calls_and_their_transcripts_last_a_few_minutes(kind):
    async with site() as here:
        caller = await here.call(kind, owner=Owner("a"))
        await caller.say(1, 4)
        await caller.say(2, 1.6)
        calls = here.coordinator
        assert [(call["id"], call["protocol"]) for call in await calls.live_calls("a")] == [(caller.id, kind)]
        assert await calls.live_calls("b") == []
        assert isinstance((await here.attach(caller, owner=Owner("b"))).call.exception(), EndOfCallError)
        for action in (calls.transcript, calls.hang_up):
            with pytest.raises(EndOfCallError, match="no call with that id"):
                await action("b", caller.id)
        assert (await here.transcript(caller, "a"))["status"] == "live"

        await calls.hang_up("a", caller.id)
        await caller.call
        await asyncio.sleep(limits.TRANSCRIPT_SECONDS - 1)
        assert (caller.wire.close_code, caller.of("error"), await calls.live_calls("a")) == (1000, [], [])
        ended = await here.transcript(caller, "a")
        assert (ended["status"], ended["cause"], ended["format"]) == ("ended", "server_hung_up", 1)
        assert [(item["role"], item.get("interrupted")) for item in ended["items"]] == [
            *[("user", None), ("assistant", None)],
            *[("user", None), ("assistant", True)],
        ]
        assert [item["text"] for item in ended["items"][::2]] == ["spoken1", "spoken2"]
        for owner, wait_s in (("b", 0), ("a", 2)):
            await asyncio.sleep(wait_s)
            with pytest.raises(EndOfCallError):
                await here.transcript(caller, owner)


@simulated
async def test_a_transcript_marks_what_a_client_has_put_in_the_assistants_mouth():
    async with site() as here:
        caller = await here.call("openai")
        caller.write("reply99", "assistant")
        await caller.say(1, 4)
        assert [item.get("from_client") for item in (await here.transcript(caller))["items"]] == [True, None, None]


@simulated
async def test_one_keys_transcripts_do_not_push_out_anothers(monkeypatch):
    monkeypatch.setattr(limits, "TRANSCRIPT_BYTES", 10_000)
    async with site() as here:
        here.coordinator.on_call_ended("quiet", "first", b"kept", None)
        for number in range(50):
            here.coordinator.on_call_ended("busy", str(number), bytes(1000), None)
        assert await here.coordinator.transcript("quiet", "first") == b"kept"
        assert await here.coordinator.transcript("busy", "49") == bytes(1000)
        with pytest.raises(EndOfCallError):
            await here.coordinator.transcript("busy", "40")
