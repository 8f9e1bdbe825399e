"""The embedded chat model. It generates in short jobs on the thread that the engine's models share."""

import asyncio
import contextlib
import hashlib
import os
import re
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import Executor
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from duplex_model import hub
from duplex_model.cascade.llm import ChatError, Message, ReplyOptions
from duplex_model.cascade.llm.embedded.decoder import Decoder, KVCache
from duplex_model.cascade.llm.embedded.template import ChatTemplate, convert_template
from duplex_model.errors import StartupError
from duplex_model.tokenising import tokenise

_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "model*.safetensors",
    "model.safetensors.index.json",
)
_RECIPE = "chat-q8-1"
_TOP_K = 40
_LOOP_TOKENS = 20  # shorter repeats occur in long numbers and in ordinary speech
_BARE_WORDS = 5
_SENTENCES = re.compile(r".*(?:[.!?][^\w\s]{0,2}(?=\s|$)|[\u3002\uff01\uff1f]\W?)", re.DOTALL)


def _convert(source: Path, target: Path) -> None:
    from duplex_model.cascade.llm.embedded.onnx_graph import convert_network

    convert_network(source, target)
    convert_template(source, target)


def is_looping(tokens: Sequence[int]) -> bool:
    """Whether the tokens end in a long stretch that is one phrase, said at least twice."""
    for period in range(1, len(tokens) // 2 + 1):
        span = max(2 * period, _LOOP_TOKENS)
        if span <= len(tokens) and tokens[-span:-period] == tokens[period - span :]:
            return True
    return False


def _choose(logits: NDArray[np.float32], temperature: float, random: np.random.Generator) -> int:
    if temperature < 1e-4:
        return int(logits.argmax())
    best = np.sort(np.argpartition(logits, -_TOP_K)[-_TOP_K:])
    return int(best[np.argmax(logits[best] / temperature + random.gumbel(size=_TOP_K))])


def _warm_keys(decoder: Decoder, tokens: list[int], folder: Path) -> NDArray[np.float32]:
    """The KV cache of `tokens`. It takes seconds to compute, so the latest is stored beside the model."""
    cache = KVCache(decoder)
    path = folder / f"keys-{hashlib.sha256(repr(tokens).encode()).hexdigest()[:16]}.npy"
    with contextlib.suppress(OSError, ValueError, EOFError):
        cache.restore(tokens, np.load(path))
    found = cache.holds(tokens)
    while cache.advance(tokens) is None:  # runs at least once, so no caller pays for the runtime's first run
        pass
    keys = cache.save()
    if not found:
        with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
            for stale in folder.glob("keys-*"):
                stale.unlink()
            draft = path.with_suffix(f".{os.getpid()}.npy")
            np.save(draft, keys)
            draft.replace(path)
    return keys


class EmbeddedChatModel:
    takes_tools = False  # a model this small calls them at random

    def __init__(
        self, name: str, folder: Path, window_tokens: int, threads: int, worker: Executor, warm: Sequence[Message]
    ) -> None:
        self.name = name
        self.worker = worker
        self.template = ChatTemplate(folder)
        self._decoder = Decoder(folder, window_tokens, threads)
        self.window_tokens = self._decoder.window_tokens
        self._warm_tokens = self.template.before_user(warm)[: self.window_tokens]
        self._warm_keys = _warm_keys(self._decoder, self._warm_tokens, folder)

    @classmethod
    def load(
        cls, model: str, window_tokens: int, threads: int, worker: Executor, warm: Sequence[Message]
    ) -> "EmbeddedChatModel":
        """Blocks, without using `worker`, which must have one thread. Every chat starts with `warm` prefilled."""
        folder = hub.converted(model, _FILES, _RECIPE, _convert)
        try:
            return cls(model, folder, window_tokens, threads, worker, warm)
        except StartupError as error:
            raise StartupError(error.cause, f"{error.fix} If its cached form is damaged, delete {folder}.") from None
        except Exception as error:  # the errors of ONNX Runtime and of the tokenizer have no narrower base
            raise hub.damaged(model, folder, error) from error

    def count_tokens(self, message: Message) -> int:
        return self.template.count(message)

    def open(self) -> "EmbeddedChat":
        return EmbeddedChat(self)

    def new_cache(self) -> KVCache:
        cache = KVCache(self._decoder)
        cache.restore(self._warm_tokens, self._warm_keys)
        return cache

    async def close(self) -> None:
        """The worker belongs to the engine, and the rest is memory."""


class EmbeddedChat:
    """Each job carries its full token list, so it is correct whichever earlier jobs ran or were cancelled."""

    def __init__(self, model: EmbeddedChatModel) -> None:
        self._model = model
        self._cache: KVCache | None = None
        self._closed = self.hit_limit = False
        self._lock = asyncio.Lock()  # interleaved requests could undo each other's cache for ever

    def count_tokens(self, message: Message) -> int:
        return self._model.count_tokens(message)

    async def prepare(self, messages: Sequence[Message]) -> None:
        prefix = await tokenise(partial(self._model.template.before_user, without_unfinished(messages)))
        tokens = prefix[: self._model.window_tokens]
        async with self._lock:
            while not await asyncio.wrap_future(self._model.worker.submit(self._prefill, tokens)):
                pass

    async def reply(self, messages: Sequence[Message], options: ReplyOptions) -> AsyncGenerator[str]:
        template, window = self._model.template, self._model.window_tokens
        request = await tokenise(partial(template.request, without_unfinished(messages)))
        if len(request) >= window:
            raise ChatError(f"The conversation has {len(request)} tokens, and the chat model's window holds {window}.")
        random = np.random.default_rng(options.seed % 2**64)
        answer: list[int] = []
        sent, text, self.hit_limit = 0, "", False
        previous = next((each for each in reversed(messages) if each.role == "assistant"), messages[0])
        must_finish = is_unfinished(previous)
        while len(answer) < min(options.max_tokens, window - len(request)) and not is_looping(answer):
            logits = await self._logits(request + answer)
            if must_finish and not is_complete(text):
                logits = logits.copy()
                logits[list(template.stops)] = -np.inf
            token = _choose(logits, options.temperature, random)
            if token in template.stops:
                return
            answer.append(token)
            text = template.text(answer).rstrip("\ufffd")  # a token can end inside a character
            if piece := text[sent:]:
                sent = len(text)
                yield piece
        self.hit_limit = not is_looping(answer)

    def close(self) -> None:
        self._closed = True
        self._cache = None  # a job that is running has its own reference

    async def _logits(self, tokens: list[int]) -> NDArray[np.float32]:
        async with self._lock:
            while True:
                logits = await asyncio.wrap_future(self._model.worker.submit(lambda: self._kv_cache().advance(tokens)))
                if logits is not None:
                    return logits

    def _prefill(self, tokens: list[int]) -> bool:
        if self._closed:
            return True
        cache = self._kv_cache()
        return cache.holds(tokens) or cache.advance(tokens) is not None

    def _kv_cache(self) -> KVCache:
        if self._closed:
            raise ChatError("The chat is closed.")
        cache = self._cache = self._cache or self._model.new_cache()
        return cache


def _sentences(text: str) -> str:
    return found[0] if (found := _SENTENCES.match(text)) else ""


def is_complete(text: str) -> bool:
    return bool(text.strip()) and _sentences(text).strip() == text.strip()


def is_unfinished(message: Message) -> bool:
    """A bare "4" is a complete answer. A longer one without a sentence end has hit the token limit."""
    unfinished = message.cut_off or len(message.text.split()) > _BARE_WORDS
    return message.role == "assistant" and unfinished and not is_complete(message.text)


def without_unfinished(messages: Sequence[Message]) -> list[Message]:
    """Hides interrupted answers from a small model, which would otherwise learn to break off its own.

    Every answer but the last keeps only its complete sentences. If it has none, the questions around it are joined.
    """
    last = max((index for index, message in enumerate(messages) if message.role == "assistant"), default=0)
    kept: list[Message] = []
    for index, message in enumerate(messages):
        if index < last and is_unfinished(message):
            kept += [Message("assistant", text) for text in [_sentences(message.text)] if text]
        elif message.role == "user" and kept and kept[-1].role == "user":
            kept[-1] = Message("user", f"{kept[-1].text}\n{message.text}")
        else:
            kept.append(message)
    return kept
