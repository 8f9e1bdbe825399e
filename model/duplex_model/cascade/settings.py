"""What a call or a chat with the CPU engine may choose."""

from pydantic import Field

from duplex_model.cascade.chat import MAX_REPLY_TOKENS
from duplex_model.dialogue.responder import DialogueSettings
from duplex_model.settings import MAX_ANSWER_TOKENS, CallSettings


class CascadeSettings(DialogueSettings):
    temperature: float = Field(default=0, ge=0, le=2)

    @property
    def reply_tokens(self) -> int:
        return min(self.max_turn_tokens or MAX_REPLY_TOKENS, MAX_REPLY_TOKENS)


class CascadeChatSettings(CallSettings):
    generate_audio: bool = False
    temperature: float = Field(default=0, ge=0, le=2)
    max_turn_tokens: int = Field(default=256, ge=1, le=MAX_ANSWER_TOKENS)
