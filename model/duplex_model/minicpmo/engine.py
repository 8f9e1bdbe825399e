"""MiniCPM-o behind the `Engine` contract."""

import io
from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image

from duplex_model.engine import INPUT_RATE, CallOptions, EngineInfo, Notice
from duplex_model.errors import EngineFullError
from duplex_model.minicpmo.conversation import DuplexConversation
from duplex_model.minicpmo.duplex import DEFAULT_PROMPT, DuplexCapability, Steer
from duplex_model.minicpmo.model import MiniCPMO
from duplex_model.minicpmo.options import ModelOptions
from duplex_model.minicpmo.settings import DuplexSettings
from duplex_model.minicpmo.vocabulary import Vocabulary
from duplex_model.minicpmo.voices import MAX_VOICE_SECONDS

Script = Callable[[Vocabulary, int, str], Steer]
"""Makes the steering for one call from the vocabulary, the call's seed and its system prompt."""


class MiniCPMOEngine:
    def __init__(self, model: MiniCPMO, script: Script | None = None) -> None:
        self._model, self._script = model, script
        self._conversations: set[DuplexConversation] = set()
        self._opening = 0
        speech = model.voices is not None
        self._info = EngineInfo(
            "minicpmo",
            model.max_calls,
            vision=True,
            speech=speech,
            voice_cloning=speech,
            languages=("en", "zh"),
            whole_units=True,
            scripted=script is not None,
            details=model.details,
        )

    @classmethod
    async def load(cls, options: ModelOptions, script: Script | None = None) -> "MiniCPMOEngine":
        """`script` is used only if the weights are random."""
        model = MiniCPMO.load(options)
        await _warm_up(model)
        return cls(model, script if model.details["weights"] == "random" else None)

    @property
    def info(self) -> EngineInfo:
        return self._info

    @property
    def free_calls(self) -> int:
        return self._model.max_calls - len(self._conversations) - self._opening

    def vitals(self) -> dict[str, float]:
        return self._model.runtime.vitals()

    async def open(self, options: CallOptions) -> DuplexConversation:
        settings = DuplexSettings.parse(options.settings)
        if self.free_calls <= 0:
            raise EngineFullError(f"All {self._model.max_calls} calls are taken.")
        prompt = DEFAULT_PROMPT if options.system_prompt is None else options.system_prompt
        steer = self._script(self._model.vocabulary, settings.seed, prompt) if self._script else None
        call = DuplexCapability(self._model, settings, steer=steer)
        self._opening += 1
        try:
            await call.prepare(prompt, options.voice, options.speech_voice)
        except BaseException:
            call.close()
            raise
        finally:
            self._opening -= 1
        conversation = DuplexConversation(
            self._model,
            call,
            settings.max_slice_nums,
            self._notices(options, settings),
            self._conversations.discard,
        )
        self._conversations.add(conversation)
        return conversation

    async def close(self) -> None:
        for conversation in list(self._conversations):
            await conversation.close()
        await self._model.runtime.scheduler.idle()

    def _notices(self, options: CallOptions, settings: DuplexSettings) -> Iterator[Notice]:
        yield from settings.notices(options.settings, self._model.options.window_tokens)
        clips = [clip for clip in (options.voice, options.speech_voice) if isinstance(clip, np.ndarray)]
        if any(len(clip) > MAX_VOICE_SECONDS * INPUT_RATE for clip in clips):
            yield Notice("voice_cut", f"Only the first {MAX_VOICE_SECONDS} s of the voice clip are used.")


async def _warm_up(model: MiniCPMO) -> None:
    """Caches the default voice, and runs once what is outside the graphs, so that no caller pays for a first time."""
    vocabulary, image = model.vocabulary, io.BytesIO()
    Image.new("RGB", (64, 48)).save(image, "JPEG")
    said = (vocabulary.speak, vocabulary.turn_eos, vocabulary.chunk_eos)
    settings = DuplexSettings(force_listen_count=0, basic_window_high_tokens=1)
    with DuplexCapability(model, settings, steer=lambda unit, slot, picked: said[slot]) as call:
        await call.prepare("")
        await call.prefill(model.default_voice[:INPUT_RATE], [await model.frame(image.getvalue())])
        await call.generate()
        await call.finalize()
