"""The events that a client of OpenAI's Realtime protocol sends. A null counts as an absent field, unless stated."""

from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator

from duplex_server.media.audio_codecs import FORMATS
from duplex_server.protocols.settings import CustomVoice, Tools
from duplex_server.protocols.validation import List, Name, OrDefault, Parser, Prompt, WireModel, between

EVENT_ID_CHARACTERS = 512

_WORDING = {
    r"(?P<param>\w+\.output_modalities)(\[.*|:too_short)": '{param} must be ["audio"] or ["text"].',
    r"(?P<param>item\.content)\[\d+\]:.*": "{param} must be a list of objects.",
    r"(?P<param>\w+\.tool_choice).*": '{param} must be auto, none, required or {{"type": "function", "name": ...}}.',
    r"item\.content:too_long": "{param} is over the limit of {max_length} parts.",
    r"(?P<param>response\.metadata)(:too_long|\..{129,}:\w+)": "{param} is over the limit of 16 pairs "
    "with names of 128 characters.",
}
PARSER = Parser({pattern: ("invalid_value", message) for pattern, message in _WORDING.items()})

Modalities = Annotated[List[Literal["audio", "text"]], Field(min_length=1)]


class ClientEvent(WireModel):
    event_id: str | None = Field(default=None, max_length=EVENT_ID_CHARACTERS, description="Echoed in an error.")
    type: Name


class AudioFormat(WireModel):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int | None = Field(default=None, description="24000 for PCM and 8000 for G.711, if it is given.")

    @field_validator("rate")
    @classmethod
    def _check_rate(cls, rate: int | None, info: ValidationInfo) -> int | None:
        if (name := info.data.get("type")) and rate not in (None, FORMATS[name].rate):
            raise ValueError(f"must be {FORMATS[name].rate} for {name}")
        return rate


class Transcription(WireModel):
    model: Name | None = Field(default=None, description="Echoed. The server uses its own recogniser.")
    language: Name | None = None


class TurnDetection(WireModel):
    type: Literal["server_vad", "semantic_vad"] = Field(default="server_vad", description="Both use the turn model.")
    eagerness: OrDefault[Literal["auto", "low", "medium", "high"]] = "auto"
    create_response: OrDefault[bool] = True
    interrupt_response: OrDefault[bool] = True
    silence_duration_ms: Annotated[int, between(0, 10_000)] | None = Field(
        default=None, description="Up to 10000. A timer then decides."
    )
    idle_timeout_ms: Annotated[int, between(1000, 600_000)] | None = None


class AudioInput(WireModel):
    format: OrDefault[AudioFormat] = AudioFormat()
    transcription: Transcription | None = Field(default=None, description="null turns transcripts off.")
    turn_detection: TurnDetection | None = Field(default=None, description="null lets the client commit each turn.")


class AudioOutput(WireModel):
    format: OrDefault[AudioFormat] = AudioFormat()
    voice: Name | CustomVoice | None = Field(default=None, description="A stored voice, or one of OpenAI's names.")


class AudioConfig(WireModel):
    input: OrDefault[AudioInput] = AudioInput()
    output: OrDefault[AudioOutput] = AudioOutput()


class FunctionChoice(WireModel, extra="ignore"):
    type: Literal["function"]
    name: Name


ToolChoice = Name | FunctionChoice


class SessionChanges(WireModel):
    type: Literal["realtime", "transcription"] | None = None
    instructions: Prompt | None = None
    output_modalities: Modalities | None = None
    audio: OrDefault[AudioConfig] = AudioConfig()
    tools: Tools | None = None
    tool_choice: ToolChoice | None = Field(default=None, description="auto, none, required, or a function to call.")
    max_output_tokens: Annotated[int, between(1, 2**20)] | Literal["inf"] | None = None


class SessionUpdate(ClientEvent):
    """Changes the fields that it names. The voice, language and token limit are fixed once the call has started."""

    type: Literal["session.update"]
    session: SessionChanges


class AudioAppend(ClientEvent):
    """Sends microphone audio. With turn detection off, the server buffers it until a commit."""

    type: Literal["input_audio_buffer.append"]
    audio: str = Field(description="Base64, in the session's input format.")  # the audio path skips pydantic


class AudioCommit(ClientEvent):
    """Ends the caller's turn, and makes an item of its audio."""

    type: Literal["input_audio_buffer.commit"]


class AudioClear(ClientEvent):
    """Drops the audio that has not been committed."""

    type: Literal["input_audio_buffer.clear"]


class InputText(WireModel):
    type: Literal["input_text"]
    text: Prompt


class InputAudio(WireModel):
    type: Literal["input_audio"]
    audio: Any = Field(default=None, description="Base64, in the session's input format.")
    transcript: Prompt = Field(description="Not needed, and ignored, if there is audio.")

    @model_validator(mode="before")
    @classmethod
    def _ignore_transcript(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {"transcript": ""} if fields.get("audio") else fields


class InputImage(WireModel):
    type: Literal["input_image"]
    image_url: str = Field(description="A base64 data URL.")

    @field_validator("image_url")
    @classmethod
    def _check_data_url(cls, url: str) -> str:
        if not (url.startswith("data:") and url.partition(",")[0].endswith(";base64")):
            raise ValueError("must be a base64 data URL, since the server fetches nothing")
        return url


class OutputText(WireModel):
    type: Literal["output_text"]
    text: Prompt


class OutputAudio(WireModel):
    type: Literal["output_audio"]
    transcript: Prompt


class NewItem(WireModel):
    id: Name | None = None


class SystemMessage(NewItem):
    type: Literal["message"]
    role: Literal["system"]
    content: List[InputText] = Field(max_length=64)


class UserMessage(NewItem):
    type: Literal["message"]
    role: Literal["user"]
    content: List[Annotated[InputText | InputAudio | InputImage, Field(discriminator="type")]] = Field(max_length=64)


class AssistantMessage(NewItem):
    type: Literal["message"]
    role: Literal["assistant"]
    content: List[Annotated[OutputText | OutputAudio, Field(discriminator="type")]] = Field(max_length=64)


class FunctionCall(NewItem):
    type: Literal["function_call"]
    name: Name
    arguments: Prompt
    call_id: Name | None = None


class FunctionCallOutput(NewItem):
    type: Literal["function_call_output"]
    call_id: Name
    output: Prompt


MessageItem = Annotated[SystemMessage | UserMessage | AssistantMessage, Field(discriminator="role")]


class ItemCreate(ClientEvent):
    """Adds a message, an earlier function call or a function's result to the conversation."""

    type: Literal["conversation.item.create"]
    previous_item_id: Name | None = Field(default=None, description="root puts the item first. By default it is last.")
    item: MessageItem | FunctionCall | FunctionCallOutput = Field(discriminator="type")


class ItemRetrieve(ClientEvent):
    """Asks for an item, which comes without its audio or images."""

    type: Literal["conversation.item.retrieve"]
    item_id: Name


class ItemDelete(ClientEvent):
    """Removes an item from the conversation."""

    type: Literal["conversation.item.delete"]
    item_id: Name


class ItemTruncate(ClientEvent):
    """Reports how much of a reply the caller heard, and stops the reply if it is still active."""

    type: Literal["conversation.item.truncate"]
    item_id: Name
    content_index: OrDefault[Annotated[int, between(0, 0)]] = Field(default=0, description="Always 0.")
    audio_end_ms: Annotated[int, between(0, 2**31)]


class ItemReference(WireModel):
    type: Literal["item_reference"]
    id: Name


ContextItem = Annotated[MessageItem | FunctionCall | FunctionCallOutput | ItemReference, Field(discriminator="type")]


class ResponseOptions(WireModel):
    conversation: Literal["auto", "none"] | None = None
    instructions: OrDefault[Prompt] = Field(default="", description="For this response alone.")
    output_modalities: Modalities | None = None
    tool_choice: ToolChoice | None = Field(default=None, description="For this response alone.")
    metadata: dict[Name, Annotated[str, Field(max_length=512)]] | None = Field(default=None, max_length=16)


class OutOfBandOptions(ResponseOptions):
    input: List[ContextItem] | None = Field(default=None, description="In place of the conversation.")
    tools: Tools | None = None
    max_output_tokens: Annotated[int, between(1, 2**20)] | Literal["inf"] | None = None


class OutOfBandCreate(WireModel):
    response: OutOfBandOptions


class ResponseCreate(ClientEvent):
    """Asks for a response. Only one is active in the conversation at a time."""

    type: Literal["response.create"]
    response: OrDefault[ResponseOptions] = ResponseOptions()


class ResponseCancel(ClientEvent):
    """Stops the active response."""

    type: Literal["response.cancel"]
    response_id: Name | None = None


CLIENT_MESSAGES = tuple(ClientEvent.__subclasses__())
