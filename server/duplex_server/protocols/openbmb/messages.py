"""The JSON messages that a client of the OpenBMB protocol sends."""

from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, GetPydanticSchema, ValidationInfo, field_validator

from duplex_model.messages import Preset
from duplex_server import limits
from duplex_server.errors import MalformedError
from duplex_server.media.opus import has_opus
from duplex_server.protocols.settings import Switch, Tools, translate_settings
from duplex_server.protocols.validation import List, Name, OrDefault, Parser, Prompt, WireModel

REPLY_NUMBERS = 2**16  # reply numbers wrap around on the wire
UNKNOWN_TOOL_CALL = "No tool call {value} is waiting for a result."

_MESSAGE = r"input\.messages\[\d+\]"
_WORDING = {
    r"(reply|played_ms|seq|last_seq):.*": "{param} of {root[type]} must be a number, 0 or more.",
    r"(session_id|resume_token):.*": "session_id and resume_token must be strings.",
    r"contents.*": 'contents must be a list of {{"kind": "text", "text": ...}}, not blank.',
    r"payload\.(system_prompt|instructions):.*": "The system prompt {problem}.",
    r"payload\.extensions\.audio:.*": "extensions.audio must be an object.",
    r"payload\.history:too_long": "payload.history has {actual_length} messages, over the limit of {max_length}.",
    r"(payload\.)?(?P<param>.*):bool_type": "{param} must be true or false, not {value}.",
    r".*\.(?P<param>\w+_base64):.*|.*\.ref_audio_data:.*": "{param} must be a base64 string.",
    r"video_frames:.*": "input.video_frames must be a list.",
    r"video_frames\[.*": "A frame of input.video_frames must be a base64 string.",
    r"max_slice_nums.*": f"input.max_slice_nums must be a whole number from 1 to {limits.SLICES_PER_FRAME}, "
    "or a list with one for each frame.",
    r"input:missing|input\.messages:.*": "input.messages must be a list of at least one message.",
    r"input\.tts\.preset:.*": f"{{param}} is one of {', '.join(get_args(Preset))}, not {{value}}.",
    rf"{_MESSAGE}:dict_type": "A message must be an object.",
    rf"{_MESSAGE}(\.role)?:.*": "A message's role is system, user or assistant, not {value}.",
    rf"{_MESSAGE}\.content:.*": "A message's content is a string or a list of parts.",
    rf"{_MESSAGE}\.content\[\d+\]:dict_type": "A part must be an object.",
    rf"{_MESSAGE}.*": 'A part is {{"type": "text", "text": ...}}, '
    "or has the type image, audio or video and base64 data.",
    r".*": "{param} {problem}.",
}
PARSER = Parser(
    {
        "tool_call_id:.*": ("unknown_tool_call", UNKNOWN_TOOL_CALL),
        "instructions:string_too_long": ("bad_text", "instructions {problem}."),
        "video_frames:too_long": (
            "too_many_frames",
            "{actual_length} frames are over the limit of {max_length} in a message.",
        ),
        **{pattern: ("invalid_field", message) for pattern, message in _WORDING.items()},
    }
)

Number = Annotated[float, Field(ge=0, le=2**53)]
Settings = Annotated[dict[str, Any], AfterValidator(translate_settings)]
Slices = Annotated[int, Field(ge=1, le=limits.SLICES_PER_FRAME)]
Codec = Annotated[
    Literal["pcm16", "opus"], BeforeValidator(lambda name: name if name == "opus" and has_opus() else "pcm16")
]
FrameMs = Annotated[Literal[20, 40, 60], BeforeValidator(lambda ms: int(ms) if ms in (20, 60) else 40)]


class ClientMessage(WireModel):
    """With the `resume` extension, each also has a `seq`, except for `session.resume`."""


class AudioFormats(WireModel, extra="ignore"):
    """The codecs of binary frames. A value that the server cannot serve becomes the default."""

    input: Codec = "pcm16"
    output: Codec = "pcm16"
    frame_ms: FrameMs = Field(default=40, description="The length of the server's Opus packets.")


class Extensions(WireModel):
    audio: AudioFormats | bool | None = Field(default=None, description="Binary frames. true uses the defaults.")
    transcripts: Switch = Field(default=False, description="The server sends the caller's words.")
    playback: Switch = Field(default=False, description="The server ducks and flushes the client's player.")
    lead: Switch = Field(default=False, description="The server says how long to hold each reply's first audio.")
    pause: Switch = Field(default=False, description="The client may pause the call.")
    resume: Switch = Field(default=False, description="Messages are numbered, and the call outlives its connection.")


class VoiceClips(WireModel):
    ref_audio_base64: str | None = Field(default=None, description="The voice to clone: float32 samples at 16 kHz.")
    tts_ref_audio_base64: str | None = Field(default=None, description="Another clip for speech synthesis alone.")


class HistoryMessage(WireModel):
    role: Literal["system", "user", "assistant"]
    content: str = Field(description="Text that is not blank.")

    @field_validator("content")
    @classmethod
    def _check_content(cls, content: str) -> str:
        if not content.strip():
            raise ValueError("is blank")
        return content


class InitPayload(VoiceClips):
    system_prompt: Prompt | None = None
    instructions: Prompt | None = Field(default=None, description="Another name for system_prompt, which wins.")
    voice: VoiceClips | str | None = Field(default=VoiceClips(), description="Clips, a stored voice's name, or null.")
    config: OrDefault[Settings] = Field(default={}, description="The call's settings.")
    max_slice_nums: Any = Field(default=None, description="Overrides the setting of that name.")
    tools: Tools = ()
    history: OrDefault[List[HistoryMessage]] = Field(
        default=[], max_length=limits.HISTORY_ITEMS, description="An earlier conversation, oldest message first."
    )
    extensions: Extensions | None = None

    @field_validator("history")
    @classmethod
    def _check_size(cls, history: list[HistoryMessage]) -> list[HistoryMessage]:
        if sum(len(message.content) for message in history) > limits.HISTORY_CHARACTERS:
            raise ValueError(f"is over the limit of {limits.HISTORY_CHARACTERS} characters")
        return history

    @field_validator("instructions", mode="before")
    @classmethod
    def _use_system_prompt(cls, value: object, info: ValidationInfo) -> object:
        return value if info.data.get("system_prompt") is None else None


class SessionInit(ClientMessage):
    """Starts the call. The server answers with `session.created`."""

    type: Literal["session.init"]
    payload: OrDefault[InitPayload] = Field(default_factory=InitPayload)


class VideoFrames(WireModel):
    video_frames: List[str] = Field(
        default=[], max_length=limits.FRAMES_PER_MESSAGE, description="JPEG or PNG images in base64."
    )
    max_slice_nums: Slices | List[Slices] | None = Field(default=None, description="For all frames, or for each.")

    @field_validator("max_slice_nums")
    @classmethod
    def _check_length(cls, slices: object, info: ValidationInfo) -> object:
        if isinstance(slices, list) and len(slices) != len(info.data.get("video_frames", ())):
            raise ValueError("must have one number for each frame")
        return slices


class MediaInput(VideoFrames):
    audio: str | None = Field(default=None, description="Mono float32 samples at 16 kHz in base64, of any length.")
    force_listen: bool | None = Field(default=None, description="Makes the next unit listen, which ends a reply.")
    input_id: Name | None = Field(default=None, description="Echoed in the deltas of the unit that this audio is in.")
    hints: dict[str, Any] | None = Field(default=None, description="Another place for force_listen and max_slice_nums.")


class InputAppend(ClientMessage):
    """Sends microphone audio and video frames. An invalid field gets a warning, and the others are still used."""

    type: Literal["input.append"]
    input: MediaInput  # this is the audio path, so `JsonMedia` gives only the video frames to pydantic


class TextContent(WireModel):
    kind: Literal["text"]
    text: str


def _join_text(contents: list[TextContent]) -> str:
    if not (text := "\n".join(part.text for part in contents)).strip():
        raise ValueError("is blank")
    return text


def _at_most(characters: int) -> AfterValidator:
    def check(text: str) -> str:
        if len(text) > characters:
            raise MalformedError("bad_text", f"The text is over the limit of {characters} characters.")
        return text

    return AfterValidator(check)


JoinedText = Annotated[
    str, GetPydanticSchema(lambda _, schema_of: schema_of(List[TextContent])), AfterValidator(_join_text)
]


class InputStandalone(ClientMessage):
    """Sends typed text as a turn of the caller's."""

    type: Literal["input.standalone"]
    contents: Annotated[JoinedText, _at_most(limits.TEXT_CHARACTERS)] = Field(
        description="The texts are joined with line breaks."
    )


class InputToolResult(ClientMessage):
    """Gives the result of a `response.tool_call`. Only the first result for a call counts."""

    type: Literal["input.tool_result"]
    tool_call_id: str
    contents: Annotated[JoinedText, _at_most(limits.PROMPT_CHARACTERS)]


class InputLost(ClientMessage):
    """Says that the client has dropped audio at this point. The speech around the gap is not answered."""

    type: Literal["input.lost"]


class InputStalled(ClientMessage):
    """Says that the microphone is on, but its audio is held up. Send it each second, and an open turn waits."""

    type: Literal["input.stalled"]


class ResponseCreate(ClientMessage):
    """Asks for a reply now, such as a greeting. If none will come, the server warns with `no_reply`."""

    type: Literal["response.create"]
    instructions: OrDefault[str] = Field(
        default="",
        max_length=limits.TEXT_CHARACTERS,
        description="For this reply only. They are not the caller's words.",
    )


class PlaybackAck(ClientMessage):
    """Reports how much of a reply has been played. Send it every 250 ms while playing, and at the end."""

    type: Literal["playback.ack"]
    reply: Number
    played_ms: Number = Field(description="From the reply's start.")


class ResponseCancel(ClientMessage):
    """Stops a reply. The client flushes its own player at once."""

    type: Literal["response.cancel"]
    played_ms: Number | None = Field(default=None, description="How much of the reply was heard.")
    reply: Number | None = Field(default=None, description="Without it, a reply that is not yet audible stops too.")


class SessionPause(ClientMessage):
    """Stops the model and keeps the call's slot. The server ignores audio and frames during the pause."""

    type: Literal["session.pause"]


class SessionUnpause(ClientMessage):
    """Ends a pause."""

    type: Literal["session.unpause"]


class SessionAck(ClientMessage):
    """Acknowledges the server's messages. With the `resume` extension, send it every second."""

    type: Literal["session.ack"]
    seq: Number = Field(description="The last sequence number received.")


class SessionResume(ClientMessage):
    """Resumes a call. It is the first message on a connection that was opened with `resume=1`."""

    type: Literal["session.resume"]
    session_id: str
    resume_token: str = Field(repr=False, description="The latest token that you received.")
    last_seq: Number = Field(description="The last sequence number received.")


class SessionClose(ClientMessage):
    """Ends the call without waiting for unanswered units."""

    type: Literal["session.close"]
    reason: Any = Field(default=None, description="A string, which `session.closed` echoes.")


class TextPart(WireModel):
    type: Literal["text"]
    text: str


class MediaPart(WireModel):
    type: Literal["image", "audio", "video"]
    data: str = Field(min_length=1, description="A file in base64. Audio may also be float32 samples at 16 kHz.")
    format: Any = Field(default=None, description="Marks audio as a file. An mp3 without a tag needs it.")
    sample_rate: Any = Field(default=None, description="16000, if it is given for raw samples.")


class ChatMessage(WireModel):
    role: Literal["system", "user", "assistant"]
    content: str | List[Annotated[TextPart | MediaPart, Field(discriminator="type")]]


class SpeechOptions(WireModel):
    enabled: Any = Field(default=None, description="true asks for a spoken answer.")
    preset: Preset = "assistant"
    ref_audio_data: str | None = Field(default=None, description="The voice to clone: float32 samples at 16 kHz.")


class ImageOptions(WireModel):
    max_slice_nums: Any = Field(default=None, description="The most slices that an image is cut into.")


class ChatInput(WireModel):
    messages: List[ChatMessage] = Field(min_length=1)
    streaming: Switch = True
    generation: OrDefault[Settings] = Field(default={}, description="max_new_tokens and the sampling settings.")
    tts: OrDefault[SpeechOptions] = SpeechOptions()
    image: OrDefault[ImageOptions] = ImageOptions()
    enable_thinking: Any = Field(default=None, description="true streams the model's reasoning first.")
    omni_mode: Any = Field(default=None, description="Ignored, since the messages decide this.")
    use_tts_template: Any = Field(default=None, description="Ignored, since the messages decide this.")


class ChatAppend(ClientMessage):
    """With `mode=chat`, sends a whole conversation to answer. Wait for `response.done` before the next."""

    type: Literal["input.append"]
    input: ChatInput


CLIENT_MESSAGES = tuple(ClientMessage.__subclasses__())
