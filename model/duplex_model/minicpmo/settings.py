"""The settings of each mode. The defaults are the official server's (SPEC 10.1), except for the window."""

from typing import Literal, Self

from pydantic import Field, model_validator

from duplex_model.dialogue.responder import DialogueSettings
from duplex_model.minicpmo.cache.context import Window
from duplex_model.minicpmo.nn.sampling import CodeParams, Rules, TextParams
from duplex_model.minicpmo.processing.images import MAX_SLICES
from duplex_model.minicpmo.runtime.llm import MAX_HISTORY_TOKENS
from duplex_model.minicpmo.runtime.tts import CONDITION_ROWS
from duplex_model.settings import MAX_ANSWER_TOKENS, CallSettings

_GREEDY_BELOW = 1e-3


class ModelSettings(CallSettings):
    """The settings that all modes share, with the defaults of full duplex."""

    decode_mode: Literal["sampling", "greedy"] = "sampling"
    temperature: float = Field(default=0.7, ge=0, le=100)
    top_k: int = Field(default=20, ge=0, le=2**24)
    top_p: float = Field(default=0.8, ge=0, le=1)
    text_repetition_penalty: float = Field(default=1.05, ge=0.01, le=100)
    length_penalty: float = Field(default=1.1, ge=0.01, le=100)
    tts_temperature: float = Field(default=0.8, ge=0, le=100)
    tts_repetition_penalty: float = Field(default=1.05, ge=0.1, le=10)
    max_slice_nums: int = Field(default=1, ge=1, le=MAX_SLICES)

    @property
    def text_params(self) -> TextParams:
        greedy = self.decode_mode == "greedy" or self.temperature < _GREEDY_BELOW
        return TextParams(
            temperature=0 if greedy else self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            repetition_penalty=self.text_repetition_penalty,
            length_penalty=self.length_penalty,
        )

    @property
    def code_params(self) -> CodeParams:
        return CodeParams(self.tts_temperature, self.tts_repetition_penalty)


class DuplexSettings(ModelSettings):
    force_listen_count: int = Field(default=3, ge=0)
    max_new_speak_tokens_per_chunk: int = Field(default=20, ge=2, le=CONDITION_ROWS)

    text_repetition_window_size: int = Field(default=512, ge=0, le=MAX_HISTORY_TOKENS)
    listen_prob_scale: float = Field(default=1.0, ge=0.01, le=100)
    listen_top_k: int | None = Field(default=None, ge=0, le=2**24)

    sliding_window_mode: Literal["basic", "context", "off"] = "basic"
    basic_window_low_tokens: int | None = Field(default=None, ge=0)
    context_max_units: int = Field(default=24, ge=1)
    context_previous_max_tokens: int = Field(default=500, ge=0)
    context_previous_marker: str = Field(default="\n\nprevious: ", max_length=32)

    @model_validator(mode="after")
    def _low_is_under_high(self) -> Self:
        high, low = self.basic_window_high_tokens, self.basic_window_low_tokens
        if high is not None and low is not None and low > high:
            raise ValueError("basic_window_low_tokens may not exceed basic_window_high_tokens")
        return self

    @property
    def params(self) -> TextParams:
        return self.text_params._replace(listen_scale=self.listen_prob_scale, listen_top_k=self.listen_top_k or 0)

    def window(self, limit_tokens: int) -> Window:
        """In every mode the server's limit holds: a call may lower its window and not raise it."""
        if self.sliding_window_mode != "basic":
            window = limit_tokens, limit_tokens * 7 // 8
            if self.sliding_window_mode == "off":
                return Window(*window)
            return Window(*window, self.context_max_units, min(self.context_previous_max_tokens, limit_tokens // 4))
        high, low = self.window_tokens(limit_tokens), self.basic_window_low_tokens
        return Window(high, high * 7 // 8 if low is None or low > high else low)


class AnswerSettings(ModelSettings):
    max_turn_tokens: int = Field(default=256, ge=1, le=MAX_ANSWER_TOKENS)
    top_k: int = Field(default=100, ge=0, le=2**24)
    text_repetition_penalty: float = Field(default=1.02, ge=0.01, le=100)

    def params(self, *, spoken: bool) -> TextParams:
        return self.text_params._replace(rules=Rules.SPOKEN_TURN if spoken else Rules.WRITTEN_TURN)

    @property
    def code_params(self) -> CodeParams:
        return super().code_params._replace(top_p=0.85, top_k=25)


class HalfDuplexSettings(AnswerSettings, DialogueSettings):
    pass


class ChatSettings(AnswerSettings):
    generate_audio: bool = False
    enable_thinking: bool = False
    max_slice_nums: int = Field(default=MAX_SLICES, ge=1, le=MAX_SLICES)
