"""Long requests to `/v1/chat/completions`, one after another beside a run's calls."""

import math
import random
from time import sleep

import httpx
import orjson

from duplex_bench.client.address import Address
from duplex_bench.errors import BenchError
from duplex_bench.load.call_setup import RETRY_S, clock
from duplex_bench.results.report import Chat
from duplex_bench.simulation.plan import Plan

_TIMEOUT_S = 60.0  # for each part of an answer
_ANSWER_TOKENS = 32
_PROBE_WORDS = 100
_REASON_CHARACTERS = 200


class ChatLoad:
    """A prompt is one word over and over, after a random number that keeps a server from reusing the last."""

    def __init__(self, address: Address, plan: Plan) -> None:
        """Only the server knows its tokenizer, so two short chats find what a word takes."""
        self._address, self._plan, self._rng = address, plan, random.Random(f"{plan.seed}/chats")
        self.requests: list[Chat] = []
        with self._client() as client:
            short, long = (self._probe(client, words) for words in (1, 1 + _PROBE_WORDS))
        if long <= short:
            raise BenchError("The server's count of prompt tokens does not grow with the prompt.")
        self._words = 1 + max(0, math.ceil((plan.chat_tokens - short) * _PROBE_WORDS / (long - short)))

    def run(self, start_s: float) -> None:
        """Blocks until the run's measured time is over."""
        with self._client() as client:
            sleep(max(0.0, start_s + self._plan.warmup_s - clock()))
            while clock() < start_s + self._plan.units:
                self.requests.append(chat := self._ask(client, self._words, start_s))
                if chat.failure:
                    sleep(RETRY_S)

    def _client(self) -> httpx.Client:
        address = self._address
        return httpx.Client(
            base_url=address.http_url, headers=address.headers, timeout=_TIMEOUT_S, trust_env=not address.loopback
        )

    def _probe(self, client: httpx.Client, words: int) -> int:
        chat = self._ask(client, words, clock())
        if chat.failure or chat.prompt_tokens is None:
            raise BenchError(f"The server did not answer a short chat: {chat.failure}")
        return chat.prompt_tokens

    def _ask(self, client: httpx.Client, words: int, start_s: float) -> Chat:
        request = {
            "model": "duplex-server",
            "messages": [{"role": "user", "content": str(self._rng.randrange(10**7, 10**8)) + " a" * words}],
            "max_tokens": _ANSWER_TOKENS,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        sent_s = clock()
        chat = Chat(round(sent_s - start_s, 6))
        try:
            with client.stream("POST", "/v1/chat/completions", json=request) as response:
                failure = _read(response, chat, sent_s)
        except httpx.HTTPError as error:
            failure = f"{type(error).__name__}: {error}"
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            failure = f"a malformed answer: {error!r}"
        chat.failure, chat.total_ms = failure[:_REASON_CHARACTERS], round(1000 * (clock() - sent_s), 2)
        return chat


def _read(response: httpx.Response, chat: Chat, sent_s: float) -> str:
    """Fills in `chat`, and returns what went wrong, if anything did."""
    if not response.is_success:
        return f"HTTP {response.status_code}: {response.read().decode(errors='replace')}"
    ended = False
    for line in response.iter_lines():
        data = line.removeprefix("data:").strip()
        ended |= data == "[DONE]"
        if ended or not line.startswith("data:"):
            continue
        if "error" in (chunk := orjson.loads(data)):
            return str(chunk["error"]["message"]) or "an error without a message"
        if chat.first_token_ms is None and any(choice["delta"].get("content") for choice in chunk["choices"]):
            chat.first_token_ms = round(1000 * (clock() - sent_s), 2)
        if usage := chunk.get("usage"):
            chat.prompt_tokens = int(usage["prompt_tokens"])
    if not ended:
        return "the answer broke off"
    return "the answer had no text or no usage" if None in (chat.first_token_ms, chat.prompt_tokens) else ""
