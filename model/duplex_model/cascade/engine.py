"""The CPU models as an `Engine`."""

import os
from collections.abc import AsyncGenerator, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

import numpy as np
import psutil

from duplex_model.cascade.chat import NO_CLONING, answer_chat, read_aloud
from duplex_model.cascade.context import MIN_ROOM_TOKENS, ChatContext
from duplex_model.cascade.llm import ChatModel, check_text
from duplex_model.cascade.llm.embedded.model import EmbeddedChatModel
from duplex_model.cascade.llm.remote import RemoteChatModel
from duplex_model.cascade.models import CascadeSettings, ModelThread, Parts
from duplex_model.cascade.options import DEFAULT_LLM, CascadeOptions
from duplex_model.cascade.prompt import Prompt, prompt_for
from duplex_model.cascade.responder import CascadeResponder
from duplex_model.cascade.tts.synthesis import Synthesiser
from duplex_model.cascade.utterance import CallRecogniser
from duplex_model.dialogue.conversation import DialogueConversation
from duplex_model.dialogue.responder import PLAYBACK_BUFFER_MS
from duplex_model.engine import CallOptions, EngineInfo, Instruct, Notice
from duplex_model.errors import BadInputError, EngineFullError, StartupError
from duplex_model.messages import ChatOutput, ChatRequest
from duplex_model.resources import usable_cores
from duplex_model.speech.activity import VoiceActivity
from duplex_model.speech.recognition import Recogniser, load_and_transcribe

_MAX_THREADS = 8  # models this small gain nothing from more
_HUNG_S = 120


class CascadeEngine:
    def __init__(
        self, parts: Parts, max_calls: int, *, embedded: bool, details: Mapping[str, str | int], language: str = "en"
    ) -> None:
        self._parts, self._embedded = parts, embedded
        self._conversations: set[DialogueConversation] = set()
        self._probe: Future[None] | None = None
        self._probe_s = 0
        self.info = EngineInfo(
            "cascade",
            max_calls,
            vision=False,
            speech=parts.speak is not None,
            voice_cloning=False,
            transcripts=True,
            tools=parts.chat.takes_tools,
            calls_tools_itself=True,
            languages=(language,),
            playback_buffer_ms=PLAYBACK_BUFFER_MS,
            details=details,
            turn_based=True,
            initial_calls=_default_calls(),
        )

    @classmethod
    async def load(cls, options: CascadeOptions) -> "CascadeEngine":
        threads, worker = _threads(), ModelThread()
        chat: ChatModel
        extra_body = options.extra_body()
        if options.llm_url:
            chat = await RemoteChatModel.connect(
                options.llm_url,
                options.llm_model,
                options.llm_api_key,
                options.window_tokens,
                extra_body,
                options.llm_timeout,
            )
        else:
            model, warm = options.llm_model or DEFAULT_LLM, prompt_for(None, embedded=True).opening
            chat = EmbeddedChatModel.load(model, options.window_tokens, threads, worker, warm)
        recogniser = Recogniser.load(options.asr_model, options.asr_language, threads)
        voice = Synthesiser.load(options.tts_voice, threads) if options.speech else None
        speak = voice.pieces if voice else None
        apart = partial(load_and_transcribe, options.asr_model, options.asr_language)
        parts = Parts(VoiceActivity.load().stream, recogniser.recognise, chat, speak, worker, apart)

        details: dict[str, str | int] = {"device": "CPU", "threads": threads, "window_tokens": chat.window_tokens}
        named = {"recogniser": options.asr_model, "chat": chat.name, "voice": options.tts_voice if speak else "none"}
        details |= {part: os.path.basename(name.rstrip("/")) for part, name in named.items()}  # noqa: PTH119
        calls, language = options.max_calls or _default_calls(), voice.language if voice else "en"
        engine = cls(parts, calls, embedded=not options.llm_url, details=details, language=language)
        try:
            await engine._context(CascadeSettings(), Instruct(None))
        except BadInputError as error:
            raise StartupError(str(error), "Raise --window-tokens.") from None
        # The first run allocates memory and selects kernels. No caller should wait for that.
        hello = await parts.run(voice.speak, "Hello.") if voice else np.zeros(8000, np.float32)
        await parts.run(parts.transcribe, hello)
        worker.busy_ratio()  # so that the first reading leaves out the warm-up
        return engine

    @property
    def free_calls(self) -> int:
        return self.info.max_calls - len(self._conversations)

    def vitals(self) -> dict[str, float]:
        """Raises if the model thread has hung, which it detects with an empty job that never finishes."""
        if self._probe is None or self._probe.done():
            self._probe, self._probe_s = self._parts.worker.submit(lambda: None), 0
        self._probe_s += 1
        if self._probe_s > _HUNG_S:
            raise TimeoutError(f"The models have finished nothing that they were given {_HUNG_S} s ago.")
        return {"models_busy_ratio": self._parts.worker.busy_ratio()}

    def take_batches(self) -> dict[str, dict[int, int]]:
        return {}

    async def open(self, options: CallOptions) -> DialogueConversation:
        settings = CascadeSettings.parse(options.settings)
        first = await self._context(settings, Instruct(options.system_prompt, options.tools))
        if self.free_calls <= 0:
            raise EngineFullError(f"All {self.info.max_calls} calls are taken.")
        recogniser = CallRecogniser(self._parts, options.language, lambda: len(self._conversations) <= 1)
        conversation = DialogueConversation(
            CascadeResponder(self._parts, partial(self._context, settings), first, settings, recogniser),
            self._parts.activity(),
            settings,
            self._notices(options, settings),
            self._conversations.discard,
        )
        self._conversations.add(conversation)
        return conversation

    async def check(self, options: CallOptions) -> None:
        await self._context(CascadeSettings.parse(options.settings), Instruct(options.system_prompt, options.tools))

    def chat(self, request: ChatRequest) -> AsyncGenerator[ChatOutput]:
        if request.read_aloud:
            return read_aloud(self._parts, request)
        return answer_chat(self._parts, request, prompt_for(None, embedded=True) if self._embedded else Prompt())

    async def close(self) -> None:
        for conversation in list(self._conversations):
            await conversation.close()
        await self._parts.chat.close()

    async def _context(self, settings: CascadeSettings, instruct: Instruct) -> ChatContext:
        return await self._parts.tokenise(partial(self._new_context, settings, instruct))

    def _new_context(self, settings: CascadeSettings, instruct: Instruct) -> ChatContext:
        chat = self._parts.chat
        check_text(instruct.system_prompt or "", "The system prompt", chat.count_tokens, chat.window_tokens)
        window, tools = settings.window_tokens(chat.window_tokens), instruct.tools if chat.takes_tools else ()
        prompt = prompt_for(instruct.system_prompt, embedded=self._embedded, tools=bool(tools))
        reserved = settings.reserved_tokens
        context = ChatContext(prompt, chat.count_tokens, window - reserved, replace(instruct, tools=tools))
        if context.room_tokens < MIN_ROOM_TOKENS:
            raise BadInputError(
                f"The system prompt is too long for a window of {window} tokens. "
                f"It takes {context.opening_tokens}{' with the tools' if tools else ''}, "
                f"and a question and its answer need {MIN_ROOM_TOKENS + reserved}."
            )
        return context

    def _notices(self, options: CallOptions, settings: CascadeSettings) -> Iterator[Notice]:
        yield from settings.notices(options.settings, self._parts.chat.window_tokens)
        if isinstance(options.voice, np.ndarray) or options.speech_voice is not None:
            yield NO_CLONING
        speaks = self._parts.speak and settings.generate_audio
        if speaks and options.language not in (None, "auto", *self.info.languages):
            problem = f"The caller is understood in their language, but the voice speaks {self.info.languages[0]}."
            yield Notice("unsupported", problem)


def _default_calls() -> int:
    return max(2, _threads() // 2)


def _threads() -> int:
    """The physical cores that this process may use, up to a limit. A small virtual machine's count as physical."""
    return min(usable_cores(), max(2, psutil.cpu_count(logical=False) or usable_cores()), _MAX_THREADS)
