"""What a token's session does in a call, in each protocol."""

import asyncio

import pytest

from duplex_server.errors import EndOfCallError
from tests.clock import simulated
from tests.server.backend.calls import PROTOCOLS, SECRET, claims, site
from tests.server.history.calls import TOOLS

SESSION = {"instructions": SECRET, "tools": TOOLS[:1], "max_output_tokens": 4}
each_protocol = pytest.mark.parametrize("kind", PROTOCOLS)


@each_protocol
@simulated
async def test_the_model_gets_the_tokens_session_and_the_caller_never_sees_its_prompt(kind):
    async with site() as here:
        caller = await here.call(kind, claims(SESSION, metadata={"user": "7"}))
        await caller.say(1, 4)
        assert (here.prompt, here.tool_names, here.model.options[-1].max_tokens) == (SECRET, ["look"], 4)
        assert "reply" in caller.said
        assert "swordfish" not in caller.seen
        assert (await here.transcript(caller))["metadata"] == {"user": "7"}


@each_protocol
@pytest.mark.parametrize(("lock", "prompt", "tools"), [(False, "Mine.", ["book"]), (True, SECRET, ["look"])])
@simulated
async def test_a_caller_may_bring_its_own_unless_the_token_is_locked(kind, lock, prompt, tools):
    async with site() as here:
        caller = await here.dial(kind, claims(SESSION, lock=lock))
        caller.start("Mine.", TOOLS[1:])
        await caller.say(1, 4)
        assert (here.prompt, here.tool_names, caller.warnings) == (prompt, tools, ["locked"] * lock)


@each_protocol
@simulated
async def test_a_locked_caller_has_no_other_way_to_instruct_the_model(kind):
    async with site() as here:
        caller = await here.dial(kind, claims(SESSION, lock=True))
        if kind == "openbmb":
            caller.start(history=[{"role": "system", "content": "rule1"}, {"role": "user", "content": "typed1"}])
            caller.send("response.create", instructions="rule2")
        elif kind == "openai":
            caller.write("rule1", "system")
            caller.write("typed1")
            caller.send("session.update", session={"instructions": "rule2", "tools": [], "type": "transcription"})
            caller.send("response.create", response={"conversation": "none", "instructions": "rule3"})
            caller.send("response.create", response={"instructions": "rule4"})
        else:
            said = [
                {"role": role, "content": [{"text": text}]}
                for role, text in [("developer", "rule1"), ("user", "typed1")]
            ]
            caller.start(input=said, delegation={"type": "responses", "responses": {"instructions": "rule2"}})
            caller.send(
                "session.update", session={"delegation": {"type": "responses", "responses": {"instructions": "rule3"}}}
            )
            caller.send("session.commentary.append", content="rule4")
        await caller.stay(4)
        assert (here.prompt, here.tool_names) == (SECRET, ["look"])
        assert "typed1" in str(here.model.requests)
        assert "rule" not in str(here.model.requests) + str(await here.transcript(caller))
        assert "locked" in caller.warnings


@simulated
async def test_a_locked_token_allows_neither_a_chat_nor_an_agent():
    async with site(booking={"instructions": "Book."}) as here:
        caller = await here.dial("openbmb", token := claims(SESSION, lock=True), mode="chat")
        caller.start()
        await caller.call
        await asyncio.sleep(0.1)
        assert caller.of("error")[0]["error"]["code"] == "forbidden"
        with pytest.raises(EndOfCallError, match="does not allow the agent"):
            await here.dial("openai", token, agent="booking")
        caller = await here.call("openai", token, model="booking")
        await caller.say(1, 2)
        assert here.prompt == SECRET


@simulated
async def test_a_realtime_session_begins_as_its_token_says():
    heard = {"format": {"type": "audio/pcmu"}, "transcription": {}, "turn_detection": {"silence_duration_ms": 900}}
    async with site() as here:
        caller = await here.dial("openai", claims(SESSION | {"audio": {"input": heard}}))
        session = caller.of("session.created")[0]["session"]
        given = session["audio"]["input"]
        assert (given["format"], given["turn_detection"]["silence_duration_ms"]) == (heard["format"], 900)
        assert (session["instructions"], session["tools"][0]["name"]) == ("", "look")
