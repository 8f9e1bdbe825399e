"""MiniCPM-o as an `Engine`."""

import io
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from importlib.util import find_spec
from typing import Protocol

from PIL import Image

from duplex_model.dialogue.conversation import DialogueConversation
from duplex_model.engine import INPUT_RATE, CallOptions, Conversation, EngineInfo, Instruct, Notice, Samples
from duplex_model.errors import BadInputError, EngineFullError
from duplex_model.messages import ChatOutput, ChatRequest
from duplex_model.minicpmo.duplex.call import DuplexCapability, Steer, prompt_tokens
from duplex_model.minicpmo.duplex.conversation import DuplexConversation, prompt_of
from duplex_model.minicpmo.model import MiniCPMO
from duplex_model.minicpmo.options import ModelOptions
from duplex_model.minicpmo.processing.tokenizer import Vocabulary
from duplex_model.minicpmo.settings import DuplexSettings, HalfDuplexSettings
from duplex_model.minicpmo.turns.answer import SteerAnswer
from duplex_model.minicpmo.turns.chat import COPY_THE_VOICE, answer_chat
from duplex_model.minicpmo.turns.half_duplex import HalfDuplex
from duplex_model.minicpmo.turns.read_aloud import read_aloud
from duplex_model.minicpmo.turns.responder import HalfDuplexResponder
from duplex_model.settings import CallSettings
from duplex_model.speech.activity import VoiceActivity
from duplex_model.speech.clips import VOICE_CUT, is_cut
from duplex_model.speech.whisper import Decoded, WhisperRequest

_INITIAL_CALLS = 64


class Script(Protocol):
    """Replaces the model's decisions when its weights are random."""

    def units(self, vocabulary: Vocabulary, seed: int, prompt: str) -> Steer: ...

    def answer(self, vocabulary: Vocabulary) -> SteerAnswer | None: ...


Activity = Callable[[], Callable[[Samples], float]]
"""Makes one call's voice detector."""


class MiniCPMOEngine:
    def __init__(self, model: MiniCPMO, script: Script | None = None, activity: Activity | None = None) -> None:
        self._model, self._script, self._activity = model, script, activity
        self._conversations: set[Conversation] = set()
        self._opening = 0
        speech = model.voices is not None
        self.info = EngineInfo(
            "minicpmo",
            model.max_calls,
            vision=True,
            speech=speech,
            voice_cloning=speech,
            languages=("en", "zh"),
            half_duplex=activity is not None,
            whole_units=True,
            tools=True,
            scripted=script is not None,
            details=model.details,
            initial_calls=_INITIAL_CALLS,
            whisper=model.whisper,
        )

    @classmethod
    async def load(cls, options: ModelOptions, script: Script | None = None) -> "MiniCPMOEngine":
        """`script` is used only if the weights are random."""
        model = MiniCPMO.load(options)
        await _warm_up(model)
        activity = VoiceActivity.load().stream if find_spec("silero_vad") else None
        return cls(model, script if model.details["weights"] == "random" else None, activity)

    @property
    def free_calls(self) -> int:
        return self._model.max_calls - len(self._conversations) - self._opening

    def vitals(self) -> dict[str, float]:
        return self._model.runtime.vitals()

    def take_batches(self) -> Mapping[str, Mapping[int, int]]:
        return self._model.runtime.scheduler.take_batches()

    async def open(self, options: CallOptions) -> Conversation:
        if self.free_calls <= 0:
            raise EngineFullError(f"All {self._model.max_calls} calls are taken.")
        prompt = prompt_of(Instruct(options.system_prompt, options.tools))
        self._opening += 1
        try:
            conversation = await (self._open_half_duplex if options.half_duplex else self._open_duplex)(options, prompt)
        finally:
            self._opening -= 1
        self._conversations.add(conversation)
        return conversation

    async def check(self, options: CallOptions) -> None:
        DuplexSettings.parse(options.settings)
        await prompt_tokens(self._model, prompt_of(Instruct(options.system_prompt, options.tools)))

    def chat(self, request: ChatRequest) -> AsyncGenerator[ChatOutput]:
        if request.read_aloud:
            return read_aloud(self._model, request)
        return answer_chat(self._model, request, self._steer_answer())

    async def run_whisper(self, request: WhisperRequest) -> Decoded:
        runtime = self._model.runtime
        assert runtime.whisper
        return await runtime.whisper.run(runtime.scheduler, request)

    async def close(self) -> None:
        for conversation in list(self._conversations):
            await conversation.close()
        await self._model.runtime.scheduler.idle()

    async def _open_duplex(self, options: CallOptions, prompt: str) -> Conversation:
        settings = DuplexSettings.parse(options.settings)
        steer = self._script.units(self._model.vocabulary, settings.seed, prompt) if self._script else None
        call = DuplexCapability(self._model, settings, steer=steer)
        try:
            await call.prepare(prompt, options.voice, options.speech_voice)
        except BaseException:
            call.close()
            raise
        notices = self._notices(options, settings)
        return DuplexConversation(
            self._model, call, options, settings.max_slice_nums, notices, self._conversations.discard
        )

    async def _open_half_duplex(self, options: CallOptions, prompt: str) -> Conversation:
        if not self._activity:
            raise BadInputError("This server has no half-duplex mode, since the package silero-vad is missing.")
        model, settings = self._model, HalfDuplexSettings.parse(options.settings)
        clip, speech_voice = model.choose_voices(options.voice, options.speech_voice)
        call = HalfDuplex(model, settings, steer=self._steer_answer())
        try:
            await call.prepare([prompt] if clip is None else [COPY_THE_VOICE, clip, prompt], speech_voice)
        except BaseException:
            call.close()
            raise
        responder, notices = HalfDuplexResponder(model, call, settings.max_slice_nums), self._notices(options, settings)
        return DialogueConversation(responder, self._activity(), settings, notices, self._conversations.discard)

    def _steer_answer(self) -> SteerAnswer | None:
        return self._script.answer(self._model.vocabulary) if self._script else None

    def _notices(self, options: CallOptions, settings: CallSettings) -> Iterator[Notice]:
        yield from settings.notices(options.settings, self._model.options.window_tokens)
        if is_cut(options.voice) or is_cut(options.speech_voice):
            yield VOICE_CUT


async def _warm_up(model: MiniCPMO) -> None:
    """Caches the default voice and runs one unit, so that no caller pays for first-run costs."""
    vocabulary, image = model.vocabulary, io.BytesIO()
    Image.new("RGB", (64, 48)).save(image, "JPEG")
    said = (vocabulary.speak, vocabulary.turn_eos, vocabulary.chunk_eos)
    settings = DuplexSettings(force_listen_count=0, basic_window_high_tokens=1)
    with DuplexCapability(model, settings, steer=lambda unit, slot, picked: said[slot]) as call:
        await call.prepare("")
        await call.prefill(model.default_voice[:INPUT_RATE], [await model.frame(image.getvalue())])
        await call.generate()
        await call.finalize()
