"""The events that a client of OpenAI's Live protocol sends. A null counts as an absent field."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from duplex_server import limits
from duplex_server.media.audio_codecs import FORMATS, PCM, Format
from duplex_server.protocols.openai.messages import EVENT_ID_CHARACTERS, FunctionCallOutput, ToolChoice
from duplex_server.protocols.settings import CustomVoice, Tools
from duplex_server.protocols.validation import List, Name, OrDefault, Parser, Prompt, WireModel

PARSER = Parser(
    {
        r"(?P<param>.*\.tool_choice).*": ("invalid_value", "{param} must be auto, none, required or a function."),
        r".*:too_long": ("invalid_value", "{param} is over the limit of {max_length} entries."),
        r".*\.type:literal_error": ("unsupported_value", "{param} {value} is not supported. Use one of {choices}."),
    }
)


def _refuse(value: object) -> object:
    if value:
        raise ValueError("is not supported by this server")
    return value


Unsupported = Annotated[Any, AfterValidator(_refuse)]


class ClientEvent(WireModel):
    event_id: str | None = Field(default=None, max_length=EVENT_ID_CHARACTERS)
    type: Name


class AudioFormat(WireModel):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int | None = None

    @model_validator(mode="after")
    def _check_rate(self) -> Self:
        rates = (16_000, PCM.rate) if self.type == PCM.name else (FORMATS[self.type].rate,)
        if self.rate not in (None, *rates):
            raise ValueError(f"must have the rate {' or '.join(map(str, rates))}")
        return self

    @property
    def stream(self) -> Format:
        return FORMATS[self.type]._replace(rate=self.rate or FORMATS[self.type].rate)


class AudioOutput(WireModel):
    voice: Name | CustomVoice | None = None


class AudioConfig(WireModel):
    format: OrDefault[AudioFormat] = AudioFormat()
    output: OrDefault[AudioOutput] = AudioOutput()


class TextPart(WireModel):
    type: Literal["input_text", "output_text", "text"] | None = None
    text: Prompt


class TextMessage(WireModel):
    type: Literal["message"] = "message"
    role: Literal["developer", "system", "user", "assistant"]
    content: Prompt | Annotated[List[TextPart], Field(max_length=16)]

    @property
    def text(self) -> str:
        return (self.content if isinstance(self.content, str) else "\n".join(p.text for p in self.content)).strip()


class Backend(WireModel):
    """The call's own model does the backend's work, so `model` is only echoed."""

    model: Name | None = None
    instructions: Prompt | None = None
    tools: Tools | None = None
    tool_choice: ToolChoice | None = None


class Delegation(WireModel):
    type: Literal["client", "responses"] = "client"
    responses: OrDefault[Backend] = Backend()


class SessionConfig(WireModel):
    model: Name = ""
    instructions: Prompt | None = None
    input: OrDefault[List[TextMessage]] = Field(default=[], max_length=limits.HISTORY_ITEMS)
    audio: OrDefault[AudioConfig] = AudioConfig()
    delegation: OrDefault[Delegation] = Delegation()
    speech_eagerness: OrDefault[Literal["low", "medium", "high"]] = "medium"
    safety_identifier: Any = None
    store: Unsupported = None
    triggers: Unsupported = None
    client: Unsupported = None

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if sum(len(message.text) for message in self.input) > limits.HISTORY_CHARACTERS:
            raise ValueError(f"has an input over the limit of {limits.HISTORY_CHARACTERS} characters")
        return self


class SessionStart(ClientEvent):
    type: Literal["session.start"]
    session: SessionConfig


class SessionChanges(WireModel):
    delegation: Delegation | None = None
    triggers: Unsupported = None


class SessionUpdate(ClientEvent):
    type: Literal["session.update"]
    session: SessionChanges


class AudioAppend(ClientEvent):
    type: Literal["session.input_audio.append"]  # the audio path skips pydantic


class Mute(ClientEvent):
    type: Literal["session.input_audio.mute", "session.input_audio.unmute"]


class Append(ClientEvent):
    type: Literal["session.instructions.append", "session.thinking.append", "session.commentary.append"]
    content: str = Field(max_length=limits.TEXT_CHARACTERS)
    delegation_id: Name | None = None


class ItemCreate(ClientEvent):
    type: Literal["response.item.create"]
    item: FunctionCallOutput | TextMessage = Field(discriminator="type")

    @model_validator(mode="before")
    @classmethod
    def _default_type(cls, event: dict[str, Any]) -> dict[str, Any]:
        item = event.get("item")
        return event | {"item": item | {"type": item.get("type") or "message"}} if isinstance(item, dict) else event


class ResponseCreate(ClientEvent):
    type: Literal["response.create"]


class SessionClose(ClientEvent):
    type: Literal["session.close"]


CLIENT_MESSAGES = tuple(ClientEvent.__subclasses__())
