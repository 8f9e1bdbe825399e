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
from duplex_model.cascade.llm.embedded import tool_pass
from duplex_model.cascade.llm.embedded.decoder import MAX_POSITIONS, SLICE_TOKENS, Decoder, KVCache, common_length
from duplex_model.cascade.llm.embedded.template import ChatTemplate, convert_template
from duplex_model.cascade.options import TOOLS_LLM
from duplex_model.engine import Tool, ToolCall
from duplex_model.errors import StartupError
from duplex_model.fairness import as_bulk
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
_RECIPE = "chat-q8-2"
_MAX_WINDOW_TOKENS = 1024  # a longer context slows every token, and small models make little use of it
_TOOL_PASS_TOKENS = 512  # beyond the window: the tool pass has a longer prompt, and repeats the calls
_TOOLS_WINDOW_TOKENS = MAX_POSITIONS - _TOOL_PASS_TOKENS
_TURN_TOKENS = 3 * SLICE_TOKENS  # more than a spoken turn adds to a chat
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
    def __init__(
        self, name: str, folder: Path, window_tokens: int, threads: int, worker: Executor, warm: Sequence[Message]
    ) -> None:
        self.name = name
        self.worker = worker
        self.template = ChatTemplate(folder)
        self.takes_tools = Path(name).name == Path(TOOLS_LLM).name  # a smaller model calls them at random
        window_tokens = min(window_tokens, _TOOLS_WINDOW_TOKENS if self.takes_tools else _MAX_WINDOW_TOKENS)
        self.decoder = Decoder(folder, window_tokens + _TOOL_PASS_TOKENS * self.takes_tools, threads)
        self.window_tokens = min(window_tokens, self.decoder.window_tokens)
        self.warm_tokens = self.template.before_user(warm)[: self.window_tokens]
        self._warm_keys = _warm_keys(self.decoder, self.warm_tokens, folder)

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
        cache = KVCache(self.decoder)
        cache.restore(self.warm_tokens, self._warm_keys)
        return cache

    async def close(self) -> None:
        """The worker belongs to the engine, and the rest is memory."""


class _Sequence:
    """A KV cache. Each job carries all its tokens, so it is correct whichever earlier jobs ran or were cancelled."""

    def __init__(self, model: EmbeddedChatModel) -> None:
        self._model = model
        self._cache: KVCache | None = None
        self._closed = False
        self._lock = asyncio.Lock()  # interleaved requests could undo each other's cache for ever

    async def prefill(self, messages: Sequence[Message]) -> None:
        prefix = await tokenise(partial(self._model.template.before_user, messages))
        tokens = prefix[: self._model.decoder.window_tokens]
        async with self._lock:
            with as_bulk(self._is_long(tokens)):
                while not await asyncio.wrap_future(self._model.worker.submit(self._prefill, tokens)):
                    pass

    async def logits(self, tokens: list[int]) -> NDArray[np.float32]:
        async with self._lock:
            with as_bulk(self._is_long(tokens)):
                while (logits := await asyncio.wrap_future(self._model.worker.submit(self._advance, tokens))) is None:
                    pass
        return logits

    def close(self) -> None:
        self._closed = True
        self._cache = None  # a job that is running has its own reference

    def _is_long(self, tokens: list[int]) -> bool:
        cached = self._cache.tokens if self._cache else self._model.warm_tokens
        return len(tokens) - common_length(cached, tokens) > _TURN_TOKENS

    def _advance(self, tokens: list[int]) -> NDArray[np.float32] | None:
        return self._kv_cache().advance(tokens)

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


class EmbeddedChat:
    def __init__(self, model: EmbeddedChatModel) -> None:
        self._model, self._speech, self._tools = model, _Sequence(model), _Sequence(model)
        self.hit_limit = False

    def count_tokens(self, message: Message) -> int:
        return self._model.count_tokens(message)

    async def prepare(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> None:
        if tools:
            await self._tools.prefill(await tokenise(partial(self._tool_messages, messages, tools)))
        await self._speech.prefill(without_unfinished(tool_pass.results_as_notes(messages)))

    async def reply(self, messages: Sequence[Message], options: ReplyOptions) -> AsyncGenerator[str | ToolCall]:
        self.hit_limit = False
        may_call = options.tools and (options.must_call or not messages[-1].call)  # after a result it would call again
        if may_call and (call := await self._call(messages, options)):
            yield call
            return
        template, window = self._model.template, self._model.window_tokens
        request = await tokenise(partial(template.request, without_unfinished(tool_pass.results_as_notes(messages))))
        if len(request) >= window:
            raise ChatError(f"The conversation has {len(request)} tokens, and the chat model's window holds {window}.")
        random = np.random.default_rng(options.seed % 2**64)
        answer: list[int] = []
        sent, text = 0, ""
        previous = next((each for each in reversed(messages) if each.role == "assistant"), messages[0])
        must_finish = is_unfinished(previous)
        while len(answer) < min(options.max_tokens, window - len(request)) and not is_looping(answer):
            logits = await self._speech.logits(request + answer)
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
        self._speech.close()
        self._tools.close()

    def _tool_messages(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
        limit = self._model.decoder.window_tokens - tool_pass.CALL_TOKENS
        return tool_pass.within(tool_pass.tool_messages(messages, tools), self.count_tokens, limit)

    async def _call(self, messages: Sequence[Message], options: ReplyOptions) -> ToolCall | None:
        template, tools, must_call = self._model.template, options.tools, options.must_call
        request = await tokenise(lambda: template.request(self._tool_messages(messages, tools)))
        if len(request) + tool_pass.CALL_TOKENS > self._model.decoder.window_tokens:
            raise ChatError(f"The conversation and its tools have {len(request)} tokens, too many for the chat model.")
        if not (chosen := await tool_pass.choose_call(template, self._tools.logits, request, tools, must_call)):
            return None
        arguments = chosen[1] if must_call else tool_pass.grounded(*chosen, messages)
        return None if arguments is None else tool_pass.as_call(chosen[0], arguments)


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
