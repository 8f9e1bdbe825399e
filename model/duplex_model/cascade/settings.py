"""What a call with the CPU engine may choose."""

from pydantic import Field

from duplex_model.cascade.chat import MAX_REPLY_TOKENS
from duplex_model.dialogue.responder import DialogueSettings


class CascadeSettings(DialogueSettings):
    temperature: float = Field(default=0, ge=0, le=2)

    @property
    def reply_tokens(self) -> int:
        return min(self.max_turn_tokens or MAX_REPLY_TOKENS, MAX_REPLY_TOKENS)
