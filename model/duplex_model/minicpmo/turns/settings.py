"""What a half-duplex call or a chat may choose. The defaults are the official server's (SPEC 10.1)."""

from typing import Literal

from pydantic import Field

from duplex_model.dialogue.responder import DialogueSettings
from duplex_model.minicpmo.images import MAX_SLICES
from duplex_model.minicpmo.nn.sampling import GREEDY_BELOW, CodeControls, Rules, TextControls
from duplex_model.settings import CallSettings

MAX_ANSWER_TOKENS = 2048


class AnswerSettings(CallSettings):
    max_turn_tokens: int = Field(default=256, ge=1, le=MAX_ANSWER_TOKENS)
    decode_mode: Literal["sampling", "greedy"] = "sampling"
    temperature: float = Field(default=0.7, ge=0, le=100)
    top_k: int = Field(default=100, ge=0, le=2**24)
    top_p: float = Field(default=0.8, ge=0, le=1)
    text_repetition_penalty: float = Field(default=1.02, ge=0.01, le=100)
    length_penalty: float = Field(default=1.1, ge=0.01, le=100)
    tts_temperature: float = Field(default=0.8, ge=0, le=100)
    tts_repetition_penalty: float = Field(default=1.05, ge=0.1, le=10)
    max_slice_nums: int = Field(default=1, ge=1, le=MAX_SLICES)

    def controls(self, *, spoken: bool) -> TextControls:
        greedy = self.decode_mode == "greedy" or self.temperature < GREEDY_BELOW
        return TextControls(
            temperature=0 if greedy else self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            repetition_penalty=self.text_repetition_penalty,
            length_penalty=self.length_penalty,
            rules=Rules.SPOKEN_TURN if spoken else Rules.WRITTEN_TURN,
        )

    @property
    def code_controls(self) -> CodeControls:
        return CodeControls(self.tts_temperature, self.tts_repetition_penalty, top_p=0.85, top_k=25)


class HalfDuplexSettings(AnswerSettings, DialogueSettings):
    pass


class ChatSettings(AnswerSettings):
    generate_audio: bool = False
    enable_thinking: bool = False
    max_slice_nums: int = Field(default=MAX_SLICES, ge=1, le=MAX_SLICES)
