import asyncio
import itertools

import pytest

from duplex_model.cascade.llm import ChatError, Message, ReplyOptions
from duplex_model.cascade.llm.remote import RemoteChatModel
from duplex_model.cascade.llm.remote.client import ServerError
from duplex_model.cascade.llm.remote.request import Dialect
from duplex_model.cascade.llm.remote.startup import Profile
from tests.clock import simulated


class Client:
    """Raises each of `errors`, and then sends a delta every `gap_s`."""

    def __init__(self, deltas, gap_s, errors=()):
        self.deltas, self.gap_s, self.errors = deltas, gap_s, list(errors)

    async def stream(self, body, private):
        if self.errors:
            raise self.errors.pop(0)
        for delta in self.deltas:
            await asyncio.sleep(self.gap_s)
            yield [{"choices": [{"delta": delta}]}]


async def said(client, pause_s=0, load_s=0, timeout_s=None):
    model, text = RemoteChatModel(client, Profile("m", Dialect(), load_s=load_s), 4000, timeout_s), ""
    async for piece in model.open().reply([Message("user", "Well?")], ReplyOptions(500, 0, 0)):
        text += piece
        await asyncio.sleep(pause_s)
    return text


def now_s():
    return asyncio.get_running_loop().time()


@pytest.mark.parametrize(
    ("delta", "gap_s", "cause"),
    [
        ({"content": "a"}, 5, "too slow"),
        ({"tool_calls": [{"function": {"arguments": "a"}}]}, 5, "too slow"),
        ({"content": "Late."}, 600, "no text"),
        ({}, 1, "no text"),
        ({"content": "\n"}, 0.1, "no text"),
        ({"reasoning": "Let me see."}, 0.1, "no text"),
        ({"content": "<think>Let me see."}, 0.1, "no text"),
    ],
)
@simulated
async def test_silence_thoughts_and_trickles_run_out_of_time(delta, gap_s, cause, caplog):
    with pytest.raises(ChatError, match=cause):
        await said(Client(itertools.repeat(delta), gap_s))
    assert 14.9 < now_s() < 16
    assert cause in caplog.text


@pytest.mark.parametrize(("gap_s", "pause_s"), [(0.8, 0), (0.1, 60)], ids=["a slow server", "a slow reader"])
@simulated
async def test_a_steady_reply_may_take_any_time(gap_s, pause_s):
    assert await said(Client([{"content": "word "}] * 200, gap_s), pause_s) == "word " * 200


@pytest.mark.parametrize("options", [{"load_s": 20}, {"timeout_s": 40}])
@simulated
async def test_a_model_that_was_slow_to_load_or_the_flag_allows_longer(options):
    assert await said(Client([{"content": "Yes."}], 30), **options) == "Yes."


@simulated
async def test_retries_wait_as_long_as_the_server_asks_and_are_logged(caplog):
    errors = [ServerError("Down.", transient=True), ServerError("Busy.", 429, transient=True, retry_after_s=3)]
    assert await said(Client([{"content": "Yes."}], 0, errors)) == "Yes."
    assert now_s() == pytest.approx(3.25)
    assert caplog.messages == ["Down. Trying again in 0.25 s.", "Busy. Trying again in 3 s."]
