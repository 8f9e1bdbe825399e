"""Finds out, with real requests, what a chat server accepts and how its model behaves."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from duplex_model.cascade.llm import ChatError, Message, ReplyOptions
from duplex_model.cascade.llm.remote.client import BAD_KEY, ApiClient, ServerError
from duplex_model.cascade.llm.remote.completion import Completion, Deadline
from duplex_model.cascade.llm.remote.request import Dialect
from duplex_model.cascade.llm.remote.stream_parsers import count_at, field_at, text_at
from duplex_model.cascade.llm.remote.tokens import SCRIPTS, TokenEstimator
from duplex_model.engine import Tool, ToolCall
from duplex_model.errors import StartupError
from duplex_model.tokenising import BYTES_PER_TOKEN

LOAD_TIMEOUT_S = 300.0  # Ollama loads a model during its first request, and llama.cpp answers 503 until it has
LOAD_POLL_S = 1.0
_LIST_TIMEOUT_S = 10.0
_OPTIONAL_TIMEOUT_S = 60.0
_SHORT_TOKENS = 16
_LONG_TOKENS = 1024  # for a model to finish a thought
_REFUSALS = (200, 400, 422, 500, 501)  # some servers report a template's error with 500, or inside the stream

_TOOLS = (Tool("status", "Checks the line."),)
_CONVERSATION = (  # every form of message that a call can have
    Message("system", "Answer in one word."),
    Message("user", "Check the line twice."),
    Message("assistant", "Checking."),
    Message("tool", "good", call=ToolCall("first", "status", "{}")),
    Message("tool", "good", call=ToolCall("second", "status", "{}")),
    Message("assistant", "Good."),
    Message("user", "What is the capital of France?"),
)
_PLAINEST = Dialect(system_role=False, tools=False, usage=False, reasoning_effort=None, temperature=False, seed=False)
_FEATURES: Sequence[Sequence[Mapping[str, Any]]] = (  # each with its forms, the best first
    [{"system_role": True}],
    [{"usage": True}],
    [{"reasoning_effort": effort} for effort in ("none", "minimal", "low")],
    [{"tools": True}, {"tools": True, "no_text": None}, {"tools": True, "text_with_calls": False}],
    [{"temperature": True}],  # after the effort, on which OpenAI makes it depend
    [{"seed": True}],
)

logger = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass
class Profile:
    """What startup learnt. Callers' requests never change it."""

    name: str
    dialect: Dialect
    context_tokens: int = 0  # if the server states it
    load_s: float = 0.0  # how long the first reply took
    thinks: bool = False  # although asked not to
    opens_thoughts: bool = False  # the template ends with an opening tag
    may_open_thoughts: bool = False  # the reply that would have shown it did not finish
    tokens: TokenEstimator = field(default_factory=TokenEstimator)


async def examine(client: ApiClient, model: str | None, extra: Mapping[str, object]) -> Profile:
    """Raises StartupError unless the server has answered a real request."""
    entry = await _choose_model(client, model)
    context = count_at(entry, "max_model_len") or count_at(entry, "meta", "n_ctx")  # vLLM's, and llama.cpp's
    profile = Profile(model or entry["id"], Dialect(extra=extra), context)
    # llama.cpp silently drops the tools if the template has no place for them.
    properties = await _optional(client, "../props") if entry.get("owned_by") == "llamacpp" else None
    if field_at(properties, "chat_template_caps", "supports_tools") is False:
        profile.dialect = replace(profile.dialect, tools=False)
    probe = _Probe(client, profile)
    try:
        await probe.find_thoughts(await probe.negotiate())
    except ChatError as error:
        fix = f"Check that {profile.name} is a chat model that works at {client.address}"
        raise _startup_error(client, error, f"{fix}{', and check --llm-extra-body' if extra else ''}.") from None
    with contextlib.suppress(ChatError, TimeoutError):  # the default rates will do
        async with asyncio.timeout(_OPTIONAL_TIMEOUT_S):
            await probe.calibrate()
    if not context and ":" in entry["id"]:  # Ollama silently drops what its context cannot hold
        profile.context_tokens = _loaded_context(await _optional(client, "../api/ps"), entry["id"])
    if not profile.dialect.tools:
        logger.info("The chat server takes no tools for %s, so the prompt will describe them.", profile.name)
    if profile.thinks:
        logger.warning("%s thinks before it answers, although asked not to. That delays every reply.", profile.name)
    return profile


class _Probe:
    def __init__(self, client: ApiClient, profile: Profile) -> None:
        self._client, self._profile = client, profile
        self._refusals: list[ServerError] = []
        self._reports_usage = False

    async def negotiate(self) -> Completion:
        """Servers word refusals in many ways, so none is read. After one, features are added one at a time."""
        preferred = self._profile.dialect
        if completion := await self._adopt(preferred):
            return completion
        plainest = replace(_PLAINEST, extra=preferred.extra)
        completion = await self._adopt(plainest) or await self._adopt(
            replace(plainest, limit_field="max_completion_tokens")
        )
        if not completion:
            causes = dict.fromkeys(map(str, self._refusals[1:]))
            raise ChatError(" ".join(causes))
        for forms in _FEATURES:
            for form in forms if preferred.tools or "tools" not in forms[0] else ():
                if accepted := await self._adopt(replace(self._profile.dialect, **form)):
                    completion = accepted
                    break
        return completion

    async def find_thoughts(self, completion: Completion) -> None:
        profile = self._profile
        if completion.hit_limit and not completion.thoughts.thought:  # a closing tag may yet come
            limit = min(_LONG_TOKENS, profile.context_tokens // 2 or _LONG_TOKENS)
            try:
                async with asyncio.timeout(_OPTIONAL_TIMEOUT_S):
                    completion = await self._ask(profile.dialect, _CONVERSATION, limit, _TOOLS)
            except (ChatError, TimeoutError):
                profile.may_open_thoughts = True
        if not (completion.has_text or completion.tried_to_call or completion.thoughts.thought):
            logger.warning("%s gave an empty answer to a test question. Check its chat template.", profile.name)
        profile.thinks, profile.opens_thoughts = completion.thoughts.thought, completion.thoughts.was_open
        if profile.thinks:
            dialect = profile.dialect
            switched = await self._adopt(replace(dialect, template_switch=True))
            if switched and not (switched.thoughts.thought or switched.hit_limit):
                profile.thinks = profile.opens_thoughts = False
            else:
                profile.dialect = dialect

    async def calibrate(self) -> None:
        async def count(text: str) -> int:
            limit = 1 if dialect.limit_field == "max_tokens" else _SHORT_TOKENS
            return (await self._ask(dialect, [Message("user", f"Say yes.\n{text}")], limit)).prompt_tokens

        dialect = self._profile.dialect
        if self._reports_usage and (one_token := await count("a")):
            for script in SCRIPTS:
                self._profile.tokens.calibrate(script, await count(script.sample) - one_token + 1)

    async def _adopt(self, dialect: Dialect) -> Completion | None:
        """Makes `dialect` the profile's, unless the server refuses it."""
        clock = asyncio.get_running_loop().time
        start, limit = clock(), _LONG_TOKENS if dialect.hides_thoughts else _SHORT_TOKENS
        try:
            completion = await self._ask(dialect, _CONVERSATION, limit, _TOOLS)
        except ServerError as error:
            if error.status not in _REFUSALS:
                raise
            self._refusals.append(error)
            return None
        finally:
            self._profile.load_s = max(self._profile.load_s, clock() - start)
        self._profile.dialect, self._reports_usage = dialect, completion.prompt_tokens > 0
        return completion

    async def _ask(
        self, dialect: Dialect, messages: Sequence[Message], limit: int, tools: Sequence[Tool] = ()
    ) -> Completion:
        body = dialect.body(self._profile.name, messages, ReplyOptions(limit, 0, 0, tools))

        async def attempt(deadline: Deadline) -> Completion:
            completion = Completion(tools, _LONG_TOKENS * BYTES_PER_TOKEN)
            async for _ in completion.read(self._client.stream(body, private=False), deadline):
                pass
            return completion

        return await _patiently(attempt)


async def _patiently(attempt: Callable[[Deadline], Awaitable[T]]) -> T:
    """Retries as a reply does, and also waits for a server that says that it is loading its model."""
    deadline, waiting = Deadline(LOAD_TIMEOUT_S), False
    try:
        async with asyncio.timeout(LOAD_TIMEOUT_S):
            while True:
                try:
                    return await attempt(deadline)
                except ServerError as error:
                    if error.status != 503 or "loading" not in str(error).lower():
                        await deadline.before_retry(error)
                        continue
                if not waiting:
                    logger.info("Waiting for the chat server to load its model.")
                waiting = True
                await asyncio.sleep(LOAD_POLL_S)
    except TimeoutError:
        raise ChatError(f"The chat server did not finish a reply in {LOAD_TIMEOUT_S:g} s.") from None


async def _get(client: ApiClient, path: str) -> Any:
    try:
        async with asyncio.timeout(_LIST_TIMEOUT_S):
            return await client.get(path)
    except TimeoutError:
        raise ServerError("The chat server did not answer in time.") from None


async def _optional(client: ApiClient, path: str) -> Any:
    try:
        return await _get(client, path)
    except ServerError:
        return None


def _loaded_context(listing: Any, name: str) -> int:
    """Ollama lists a model under another's name if they share their weights."""
    loaded = models if isinstance(models := field_at(listing, "models"), list) else []
    named = [each for each in loaded if text_at(each, "name") == name]
    return min((count_at(each, "context_length") for each in named or loaded), default=0)


async def _choose_model(client: ApiClient, name: str | None) -> dict[str, Any]:
    """The model's entry in the server's list."""
    check_url = f"Check that {client.address} is the address of an OpenAI-compatible API."
    try:
        listing = await _patiently(lambda _: _get(client, "models"))
    except ChatError as error:
        raise _startup_error(client, error, check_url) from None
    if not isinstance(listing, dict) or not isinstance(entries := listing.get("data", 0) or [], list):
        raise StartupError("The chat server did not answer with a list of models.", check_url)
    models: dict[str, dict[str, Any]] = {entry["id"]: entry for entry in entries if text_at(entry, "id")}
    if not models:
        raise StartupError(f"The chat server at {client.address} lists no models.", "Load one, as with `ollama pull`.")
    name = name or next(iter(models))
    if entry := models.get(name) or models.get(f"{name}:latest"):  # Ollama's default tag
        return entry
    raise StartupError(
        f"The chat server at {client.address} has no model {name}.",
        f"Load it there, or choose one that it lists: {client.printable(', '.join(models))}.",
    )


def _startup_error(client: ApiClient, error: ChatError, otherwise: str) -> StartupError:
    fixes = {
        0: f"Start the server at {client.address}, or correct --llm-url.",
        429: "Check the account's limits, or wait.",
        503: "Wait until it is ready.",
    } | dict.fromkeys(BAD_KEY, f"Give an API key that {client.address} accepts.")
    return StartupError(str(error), fixes.get(error.status, otherwise) if isinstance(error, ServerError) else otherwise)
