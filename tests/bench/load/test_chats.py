import json
from dataclasses import replace

import httpx
import pytest

from duplex_bench.client.address import Address
from duplex_bench.errors import BenchError
from duplex_bench.load import chats
from duplex_bench.load.chats import ChatLoad
from duplex_bench.results.report import Chat, Chats
from duplex_bench.simulation.plan import Plan
from duplex_bench.suites.table import ROWS
from tests.bench.results.test_storage import report_of

PLAN = Plan(calls=1, seconds=3, warmup_s=2, chunk_ms=40, chat_tokens=8000)
ROLE, WORD = ({"choices": [{"delta": delta}]} for delta in ({"role": "assistant", "content": ""}, {"content": "a"}))


def stream(*chunks, end="data: [DONE]\n\n"):
    return httpx.Response(200, text="".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + end)


def usage(tokens):
    return {"choices": [], "usage": {"prompt_tokens": tokens}}


def sized(monkeypatch, answer):
    """On a fake clock, by which each request takes a second."""
    now_s = [0.0]

    def sleep(seconds):
        now_s[0] += seconds

    def handle(request):
        sleep(1)
        return answer(json.loads(request.content)["messages"][0]["content"])

    monkeypatch.setattr(chats, "clock", lambda: now_s[0])
    monkeypatch.setattr(chats, "sleep", sleep)
    transport = httpx.MockTransport(handle)
    monkeypatch.setattr(ChatLoad, "_client", lambda _: httpx.Client(base_url="http://127.0.0.1", transport=transport))
    return ChatLoad(Address.parse("http://127.0.0.1"), PLAN)


@pytest.mark.parametrize("count", [len, lambda text: len(text.split())], ids=["bytes", "words"])
def test_prompts_just_reach_the_size_and_follow_each_other_for_the_measured_time(monkeypatch, count):
    prompts = []
    chat_load = sized(monkeypatch, lambda text: prompts.append(text) or stream(ROLE, WORD, usage(24 + count(text))))
    chat_load.run(10)
    result = Chats.of(chat_load.requests)
    assert [chat.sent_s for chat in result.requests] == [2, 3, 4]
    assert (result.completed, result.failed, result.first_token_ms.max) == (3, 0, 1000)
    assert 8000 <= result.prompt_tokens.min <= result.prompt_tokens.max <= 8001
    assert len({prompt[:8] for prompt in prompts}) == 5


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (httpx.Response(429, text="Full."), "HTTP 429: Full."),
        (stream(WORD, {"error": {"message": "It broke."}}), "It broke."),
        (stream(WORD, usage(9), end=""), "broke off"),
        (stream(ROLE, usage(9)), "no text or no usage"),
        (stream(WORD), "no text or no usage"),
        (stream([]), "malformed"),
        (stream(WORD, usage(9)), "does not grow"),
    ],
)
def test_a_chat_that_goes_wrong_has_its_cause(monkeypatch, response, cause):
    with pytest.raises(BenchError, match=cause):
        sized(monkeypatch, lambda text: response)


def test_the_row_needs_a_long_chat_that_completed_no_failed_one_and_no_miss():
    def judged(*requests, slow=0):
        report = report_of(32, 100, slow=slow)
        return ROWS["chat"].judge(replace(report, runs=[replace(report.runs[0], chats=Chats.of(list(requests)))]))

    good = Chat(0, 8000, 400, 500)
    assert judged(good)[0]
    assert judged(good)[1].endswith(
        "1 chat completed, 0 failed; 8000 prompt tokens; first token p50 400.0 ms (worst 400.0)"
    )
    assert not judged()[0]
    assert not judged(good, slow=1)[0]
    assert not judged(good, Chat(1, failure="HTTP 429"))[0]
    assert not judged(good, replace(good, prompt_tokens=7999))[0]
