"""What a half-duplex call or a chat may choose. The defaults are the official server's (SPEC 10.1)."""

from pydantic import Field

from duplex_model.dialogue.responder import DialogueSettings
from duplex_model.minicpmo.images import MAX_SLICES
from duplex_model.minicpmo.nn.sampling import CodeControls, Rules, TextControls
from duplex_model.minicpmo.settings import ModelSettings
from duplex_model.settings import MAX_ANSWER_TOKENS


class AnswerSettings(ModelSettings):
    max_turn_tokens: int = Field(default=256, ge=1, le=MAX_ANSWER_TOKENS)
    top_k: int = Field(default=100, ge=0, le=2**24)
    text_repetition_penalty: float = Field(default=1.02, ge=0.01, le=100)

    def controls(self, *, spoken: bool) -> TextControls:
        return self.text_controls._replace(rules=Rules.SPOKEN_TURN if spoken else Rules.WRITTEN_TURN)

    @property
    def code_controls(self) -> CodeControls:
        return super().code_controls._replace(top_p=0.85, top_k=25)


class HalfDuplexSettings(AnswerSettings, DialogueSettings):
    pass


class ChatSettings(AnswerSettings):
    generate_audio: bool = False
    enable_thinking: bool = False
    max_slice_nums: int = Field(default=MAX_SLICES, ge=1, le=MAX_SLICES)
