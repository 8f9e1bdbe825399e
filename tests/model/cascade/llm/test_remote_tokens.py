import pytest

from duplex_model.cascade.engine import CascadeEngine
from duplex_model.cascade.llm import ChatError, Message, ReplyOptions
from duplex_model.engine import CallOptions, Notice, ReplyChunk, Text
from tests.model.cascade.llm.mock_server import refusal, streamed
from tests.model.cascade.stand_ins import StandInParts

RUSSIAN = "Вы помощник службы доставки. Отвечайте вежливо и коротко, уточняйте адрес и время. " * 40


def counting(bytes_per_token):
    def respond(request):
        size = sum(len(message["content"].encode()) for message in request["messages"])
        return streamed("Yes.", prompt_tokens=10 + round(size / bytes_per_token))

    return respond


@pytest.mark.parametrize("bytes_per_token", [2, 6, 9])
async def test_the_servers_counts_set_the_estimate_before_any_call(server, connect, bytes_per_token):
    server.respond = counting(bytes_per_token)
    tokens = len(RUSSIAN.encode()) / bytes_per_token
    assert tokens <= (await connect()).count_tokens(Message("system", RUSSIAN)) <= 1.5 * tokens


@pytest.mark.parametrize("reported", [None, 7])
async def test_russian_fits_without_usable_counts(server, connect, reported):
    server.respond = lambda _: streamed("Yes.", prompt_tokens=reported)
    assert len(RUSSIAN) / 3.5 < (await connect()).count_tokens(Message("system", RUSSIAN)) < len(RUSSIAN) / 2


@pytest.mark.parametrize("counted", [900, 3500])
async def test_a_calls_counts_correct_that_call_alone(server, connect, counted):
    model = await connect()
    message, chat = Message("user", RUSSIAN), model.open()
    before = model.count_tokens(message)
    server.respond = lambda _: streamed("Yes.", prompt_tokens=counted)
    assert [piece async for piece in chat.reply([message], ReplyOptions(20, 0, 0))] == ["Yes."]
    assert counted <= chat.count_tokens(message) <= 1.1 * counted
    assert model.count_tokens(message) == model.open().count_tokens(message) == before


@pytest.mark.parametrize(
    "overflow",
    [
        refusal("request exceeds the available context size", n_prompt_tokens=3000),
        refusal("Too much.", code="context_length_exceeded"),
        (400, b'{"object": "error", "message": "The maximum context length is 2048 tokens."}'),
    ],
    ids=["llama.cpp", "OpenAI", "vLLM"],
)
async def test_an_overflow_is_named_and_raises_the_calls_estimate(server, connect, overflow):
    model = await connect()
    message, chat = Message("user", RUSSIAN), model.open()
    server.respond = lambda _: overflow
    with pytest.raises(ChatError, match=r"longer than the chat server's context.*--window-tokens"):
        await anext(chat.reply([message], ReplyOptions(20, 0, 0)))
    assert chat.count_tokens(message) > 1.2 * model.count_tokens(message)


async def test_a_call_stays_within_a_context_that_the_estimate_would_overflow(server, connect):
    def respond(request):
        tokens = sum(len(message["content"]) for message in request["messages"])  # three times the estimate
        return streamed("Yes.", prompt_tokens=tokens) if tokens < 4000 else refusal("Over the context size.")

    server.respond = respond
    parts = StandInParts(lambda: None, None, await connect(), None, None)
    call = await CascadeEngine(parts, 1, embedded=False, details={}).open(CallOptions("Be brief."))
    outputs, codes = call.outputs(), set()
    for _ in range(12):
        await call.send(Text("zxqv " * 120))
        async for output in outputs:
            codes |= {output.code} if isinstance(output, Notice) else set()
            if "chat_failed" in codes or (isinstance(output, ReplyChunk) and output.last):
                break
    await call.close()
    assert codes == {"context_trimmed"}
