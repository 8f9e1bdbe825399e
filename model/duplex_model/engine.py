"""The contract between the server and an engine. Everything here is plain data that can be pickled."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from duplex_model.messages import ChatOutput, ChatRequest
    from duplex_model.speech.whisper import Decoded, WhisperRequest

INPUT_RATE = 16_000
OUTPUT_RATE = 24_000

Samples = NDArray[np.float32]
"""Mono, finite, within ±1."""

Eagerness = Literal["low", "medium", "high"]


@dataclass(frozen=True)
class Tool:
    """A function that the application offers to the model."""

    name: str
    description: str = ""
    parameters: Mapping[str, object] = field(default_factory=dict)  # a JSON schema


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON, as the model wrote it


@dataclass(frozen=True)
class Audio:
    """The caller's audio at `INPUT_RATE`, of any length.

    `speech` has the speech probability of each 512-sample frame that these samples complete, counting frames from the
    call's first sample. Without it, a turn-based conversation runs its own voice detector.
    """

    samples: Samples
    input_id: str | None = None
    speech: tuple[float, ...] | None = None


@dataclass(frozen=True)
class Frames:
    """JPEG or PNG files for the unit that gets the next sample. They replace any that it already has."""

    images: tuple[bytes, ...]
    max_slices: int | tuple[int, ...] | None = None  # for all the images, or for each


@dataclass(frozen=True)
class Text:
    """Typed text, which forms a unit or a turn of its own."""

    text: str
    label: str = "tool_result"
    item: str = field(default="", compare=False)  # its id in the call's history


@dataclass(frozen=True)
class Interrupt:
    """Stops the reply. With MiniCPM-o, the unit that gets the next sample is forced to listen."""

    reply: int | None = None  # a reply's id; None: whichever is under way or asked for
    played_s: float | None = None  # how much of its audio the caller heard; with a `reply`, `Heard` follows


@dataclass(frozen=True)
class Truncate:
    """The caller heard only this much of a reply, which may have ended or been stopped already."""

    reply: int
    played_s: float


@dataclass(frozen=True)
class Backchannel:
    """What the caller has just said over the reply, such as "mm-hm", needs no answer. A turn that has ended stays."""


@dataclass(frozen=True)
class AudioStalled:
    """The network holds the caller's audio up, so the time without it is no silence. It is repeated each second."""


@dataclass(frozen=True)
class Hold:
    """While `held`, audio starts no reply, and a turn-based engine sends no more of one."""

    held: bool


@dataclass(frozen=True)
class EndOfInput:
    """Pads an unfinished unit with silence. The outputs end once every unit has been answered."""


@dataclass(frozen=True)
class Note:
    """Adds text to the context without asking for a reply. With the role `tool` it is the result of `call`.

    With the role `assistant` and a `call`, it is that call, from an earlier conversation.
    """

    role: Literal["system", "user", "assistant", "tool"]
    text: str
    call: ToolCall | None = None
    item: str = field(default="", compare=False)  # its id in the call's history


@dataclass(frozen=True)
class Place:
    """Gives an item its place in the history. A `Text`, a `Note` or the caller's speech brings its words."""

    item: str
    after: str | None  # None: first


@dataclass(frozen=True)
class Remove:
    item: str
    forgotten: bool = False  # the history was full; otherwise it is as if the item had never been


@dataclass(frozen=True)
class StartOfTurn:
    """The caller's next spoken turn is this item. Otherwise the engine chooses an id."""

    item: str


Edit = Place | Remove | StartOfTurn
"""Only an engine that is `turn_based` takes these."""


@dataclass(frozen=True)
class Respond:
    """Asks for a reply now, even without audio. Unless it is cancelled, the result is a reply or `NoReply`.

    It gets `NoReply` while another request is pending, or during a reply if no `Note` has come since that began.
    """

    instructions: str = ""  # for this reply
    number: int = 0  # repeated in `ReplyChunk.answers` or `NoReply.number`
    tools: tuple[Tool, ...] | None = None  # for this reply; None: the call's, and its `must_call`
    must_call: bool = False  # with `tools`
    text: str = ""  # its exact words, for an engine that can dictate them. Any other follows `instructions`

    @classmethod
    def saying(cls, text: str) -> "Respond":
        return cls(f"Say exactly this, and nothing else: {text}", text=text)


@dataclass(frozen=True)
class EndOfTurn:
    """The caller has finished speaking, so there is no need to wait for silence."""


@dataclass(frozen=True)
class EndOfSpeech:
    """The caller's silence has been long enough. A turn-based engine does what it would when its own timer ran out."""


@dataclass(frozen=True)
class AskWords:
    """Asks a turn-based engine for `Words`, while the caller pauses."""

    number: int


@dataclass(frozen=True)
class TurnRules:
    """Sets how turns are taken from now on."""

    detects: bool = True  # silence ends the caller's turn; otherwise only `EndOfTurn` does
    answers: bool = True  # replies start automatically; otherwise only after `Respond`
    interrupts: bool = True  # speech over a reply may stop it
    end_ms: int | None = None  # the silence that ends a turn; None: unchanged
    eagerness: Eagerness | None = None  # without `end_ms`, it hands the decision back to the server's turn model


@dataclass(frozen=True)
class Instruct:
    """Replaces the system prompt and the tools, and keeps the conversation."""

    system_prompt: str | None
    tools: tuple[Tool, ...] = ()
    must_call: bool = False  # every reply is a call of one of them


Input = (
    Audio
    | Frames
    | Text
    | Note
    | Edit
    | Interrupt
    | Truncate
    | Backchannel
    | AudioStalled
    | Hold
    | Respond
    | EndOfTurn
    | EndOfSpeech
    | AskWords
    | TurnRules
    | Instruct
    | EndOfInput
)


@dataclass(frozen=True)
class Usage:
    input_text_tokens: int = 0
    input_audio_tokens: int = 0
    input_vision_tokens: int = 0
    output_text_tokens: int = 0
    output_audio_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))


@dataclass(frozen=True)
class ReplyChunk:
    """A piece of a reply. It may have no text, and it has no audio when speech is off."""

    reply: int  # the reply's id, which the engine assigns from 1
    text: str = ""
    audio: Samples | None = None  # at OUTPUT_RATE
    last: bool = False
    interrupted: bool = False  # with `last`: the reply was cut off, and this chunk is empty
    at_limit: bool = False  # with `last`: the token limit ended the reply, perhaps in mid-sentence
    answers: int = 0  # the number of the `Respond` that asked for the reply; at least its first chunk has it
    usage: Usage = Usage()  # inside a `UnitResult`, usage and timings are on the unit only
    timings_ms: Mapping[str, float] = field(default_factory=dict)
    context_tokens: int = 0
    heard_s: float = 0  # how much of the caller's audio the engine had received


@dataclass(frozen=True)
class UnitResult:
    """The result of one unit: a second of input, or with MiniCPM-o a text.

    Full-duplex MiniCPM-o puts what it said during the unit in `chunk`. A turn-based conversation outputs its
    `ReplyChunk`s separately, so its units have no chunk.
    """

    index: int
    listening: bool
    reply: int | None = None  # the reply under way, once any of it has been output
    chunk: ReplyChunk | None = None
    usage: Usage = Usage()  # of this unit alone
    timings_ms: Mapping[str, float] = field(default_factory=dict)  # by stage, including the wait for its batch
    context_tokens: int = 0
    input_id: str | None = None  # of the latest audio in the unit that had one
    heard_s: float = 0  # how much of the caller's audio the engine had received


@dataclass(frozen=True)
class Transcript:
    """What the caller said in one turn. It comes before the reply."""

    text: str
    turn: int  # from 1
    heard_s: float = field(default=0, compare=False)  # where these words ended in the caller's audio
    last: bool = field(default=True, compare=False)  # False: a long turn continues under the next number
    item: str = field(default="", compare=False)  # the id of its item in the call's history, if it has one
    began_s: float = field(default=0, compare=False)  # where they began, which decides the item's place


@dataclass(frozen=True)
class Heard:
    """The part of an interrupted reply that the caller heard."""

    reply: int
    text: str
    played_s: float


@dataclass(frozen=True)
class Notice:
    """Something was ignored or changed, and the conversation goes on."""

    code: str
    message: str
    item: str = field(default="", compare=False)  # the id of a `Text` or `Note` that was refused


SPEECH_FAILED = Notice("speech_failed", "The voice failed, so a part of this reply is silent. Its text is whole.")


@dataclass(frozen=True)
class Calls:
    """Tool calls for the application to run. If they belong to a reply, they come before its last chunk."""

    calls: tuple[ToolCall, ...]
    heard_s: float = field(default=0, compare=False)  # how much of the caller's audio the engine had received


@dataclass(frozen=True)
class NoReply:
    """A `Respond` produced no reply."""

    number: int = 0


@dataclass(frozen=True)
class Recognised:
    text: str = ""
    doubtful_end: bool = False  # the last word is in doubt. Whisper completes "Can I get a" as "Can I get it?"

    @classmethod
    def joined(cls, pieces: Sequence["Recognised"]) -> "Recognised":
        text = " ".join(piece.text for piece in pieces if piece.text)
        return cls(text, bool(pieces) and pieces[-1].doubtful_end)


@dataclass(frozen=True)
class Words:
    """What the caller has said so far in an open turn. It is empty if the engine cannot tell.

    It does not come if they go on first, or another is asked for.
    """

    number: int  # of the `AskWords`
    so_far: Recognised


Output = UnitResult | ReplyChunk | Transcript | Words | Heard | Calls | NoReply | Notice


@dataclass(frozen=True)
class CallOptions:
    system_prompt: str | None = None  # None: the engine's default
    voice: Samples | Literal["default"] | None = "default"  # at INPUT_RATE; None: a prompt without a clip
    speech_voice: Samples | None = None  # the voice to speak in, where it is not `voice`
    settings: Mapping[str, object] = field(default_factory=dict)  # the engine checks them; values may be text
    half_duplex: bool = False  # turn by turn; some engines always are
    tools: tuple[Tool, ...] = ()
    runs_on: bool = False  # if the caller's audio stops, a due reply is still generated in full
    language: str | None = None  # the caller's, for an engine that recognises speech; None: the engine's own


@dataclass(frozen=True)
class WhisperInfo:
    name: str
    languages: tuple[str, ...]


@dataclass(frozen=True)
class EngineInfo:
    name: str
    max_calls: int
    vision: bool
    speech: bool
    voice_cloning: bool
    transcripts: bool = False
    half_duplex: bool = False  # available as a second mode
    tools: bool = False
    calls_tools_itself: bool = False  # in a call; otherwise the server runs a separate chat for tools
    languages: tuple[str, ...] = ("en",)  # that it speaks
    whole_units: bool = False  # it processes audio only at the end of each second
    playback_buffer_ms: int = 250  # how long a player should buffer a reply's start to avoid gaps
    scripted: bool = False  # a script decides when to speak, because the weights are random
    details: Mapping[str, str | int | float | bool] = field(default_factory=dict)  # what a benchmark should state
    turn_based: bool = False  # every call goes turn by turn, on a context that can be edited
    initial_calls: int | None = None  # calls to admit before the server has measured any load; None: all
    whisper: WhisperInfo | None = None  # the server's recogniser, if this is a `WhisperEngine`


class Conversation(Protocol):
    @property
    def prompt_usage(self) -> Usage: ...

    async def send(self, item: Input) -> None:
        """Waits while the engine is behind, so that input faster than real time is never dropped."""

    def outputs(self) -> AsyncIterator[Output]:
        """For one reader. Raises `EngineFaultError` if the conversation breaks."""

    async def close(self) -> None:
        """Stops at once and returns the call's memory. Closing twice is harmless."""


class Engine(Protocol):
    @property
    def info(self) -> EngineInfo: ...

    def vitals(self) -> Mapping[str, float]:
        """Gauges for a benchmark or an operator, read once a second. An error here means that the engine is broken."""

    def take_batches(self) -> Mapping[str, Mapping[int, int]]:
        """For each stage, how many batches of each size it has run since the last time."""

    async def open(self, options: CallOptions) -> Conversation:
        """Raises `BadInputError` or `EngineFullError`."""

    async def check(self, options: CallOptions) -> None:
        """Raises `BadInputError` if a call could not have this system prompt and these tools."""

    def chat(self, request: "ChatRequest") -> "AsyncGenerator[ChatOutput]":
        """One answer. Raises `BadInputError` before its first output, or `EngineFaultError`. Closing stops the work."""

    async def close(self) -> None: ...


class WhisperEngine(Protocol):
    """An engine that also runs the server's recogniser, on its own device."""

    async def run_whisper(self, request: "WhisperRequest") -> "Decoded": ...
