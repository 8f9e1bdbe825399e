"""The requests and events that pass between a wire protocol and a session. No wire format appears here."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, runtime_checkable

from duplex_model.dialogue.responder import PLAYBACK_BUFFER_MS
from duplex_model.engine import (
    CallOptions,
    Calls,
    EngineInfo,
    Heard,
    Input,
    NoReply,
    Notice,
    ReplyChunk,
    Samples,
    Tool,
    Transcript,
    TurnRules,
    UnitResult,
    Usage,
)
from duplex_model.history import History, Item
from duplex_model.messages import ChatRequest, Finished, Part, Piece, Role
from duplex_server.errors import Cause

_VIDEO_PROMPT = "Streaming Omni Conversation."


ProtocolName = Literal["openbmb", "openai", "live", "telephone"]
Audience = Literal["all", "caller", "sideband"]


@dataclass
class Preset:
    """The part of a call's set-up that its backend owns. It comes from a token, an agent or a sideband.

    The session adds `instructions` and `server_tools` on the way to the engine, so the caller's side never has them.
    """

    instructions: str | None = None
    tools: tuple[Tool, ...] = ()  # that the client or a sideband runs
    server_tools: tuple[Tool, ...] = ()
    voice: str | None = None
    settings: Mapping[str, object] = field(default_factory=dict)
    rules: TurnRules | None = None
    idle_s: float | None = None
    realtime_session: Mapping[str, Any] = field(default_factory=dict)  # a token's, without its instructions
    agent: str = ""
    metadata: Mapping[str, str] = field(default_factory=dict)
    locked: bool = False  # the caller may not change the prompt, the tools or the voice

    def refusal(self, what: str, item: str = "") -> Notice:
        return Notice("locked", f"The call's {'agent' if self.agent else 'token'} does not allow this: {what}.", item)


@dataclass(frozen=True)
class Start:
    options: CallOptions
    video: bool = False
    transcripts: bool = False
    flushes: bool = False  # the caller's player drops a reply when told to
    ducks: bool = False
    resumable: bool = False
    speech_events: bool = False  # the caller wants `Speech` events
    voice_name: str | None = None  # a stored voice, which replaces that of `options`
    any_voice: bool = False  # if there is none of that name, the call goes on in the default voice
    chats: bool = False  # `ChatInput` requests follow, and no audio
    only_transcribes: bool = False
    paced: bool = False  # the caller plays whatever comes, so speech leaves as `PacedAudio`
    leads: bool = False  # the caller's player follows `Lead` events
    model: str = ""  # as the caller named it, which may be an agent's name

    def engine_for(self, engine: EngineInfo) -> EngineInfo:
        return replace(engine, playback_buffer_ms=PLAYBACK_BUFFER_MS) if self.options.half_duplex else engine

    def options_for(self, engine: EngineInfo) -> CallOptions:
        """A video call has a default prompt of its own, which would only puzzle an engine that cannot see."""
        if self.video and engine.vision and self.options.system_prompt is None:
            return replace(self.options, system_prompt=_VIDEO_PROMPT)
        return self.options


@dataclass(frozen=True)
class File:
    """A part of a message that is yet to be decoded."""

    kind: Literal["audio", "picture", "video"]
    data: bytes
    param: str = ""  # where the request had it
    max_slices: int | None = None


@dataclass(frozen=True)
class ChatInput:
    """A chat, whose request is yet to get these messages."""

    messages: list[tuple[Role, list[Part | File]]]
    request: ChatRequest
    refusal: str = ""  # why the protocol could not read it


@dataclass(frozen=True)
class HangUp:
    reason: str


@dataclass(frozen=True)
class Played:
    reply: int
    played_s: float


@dataclass(frozen=True)
class Cancel:
    """The caller has stopped a reply, and flushed their player."""

    reply: int | None = None
    played_s: float | None = None


@dataclass(frozen=True)
class Check:
    """Asks whether the engine would take these options. `Checked` follows before the next request is read."""

    options: CallOptions


@dataclass(frozen=True)
class Checked:
    refusal: str = ""


@dataclass(frozen=True)
class IdleTimeout:
    """From now on, this much silence after a reply gives `Silence`, and then a reply that asks for the caller."""

    seconds: float | None


@dataclass(frozen=True)
class OutOfBand:
    """Asks for a text that stays outside the conversation. `OutOfBandOutput` events follow."""

    id: str
    instructions: str = ""
    items: list[Item] | None = None  # None: the call's history
    tools: tuple[Tool, ...] = ()
    must_call: bool = False
    max_tokens: int | None = None


@dataclass(frozen=True)
class CancelOutOfBand:
    id: str


@dataclass(frozen=True)
class ProtocolOutput:
    """Both a request and an event: the protocol has messages of its own, which leave with the next `encode`."""


@dataclass(frozen=True)
class Pause:
    """Both the request and its answer."""

    paused: bool


@dataclass(frozen=True)
class AudioLost:
    """The client had to drop some of the caller's audio at this point."""

    PAUSE_S: ClassVar = 0.16  # of silence takes its place: long enough to end speech


@dataclass(frozen=True)
class BufferedAudio:
    """Audio that the protocol keeps until the caller commits it. It then comes again, as `Audio`."""

    samples: Samples
    rate: int


@dataclass(frozen=True)
class Acknowledged:
    seq: int


@dataclass(frozen=True)
class Resume:
    call_id: str
    token: str = field(repr=False)
    last_seq: int


_Control = Played | Cancel | Check | Pause | Acknowledged | Resume | IdleTimeout | OutOfBand | CancelOutOfBand
Request = Start | HangUp | ChatInput | Input | AudioLost | BufferedAudio | _Control | ProtocolOutput | Notice
"""A `Notice` here is the protocol's complaint about a message, for the session to send back."""


@dataclass(frozen=True)
class Queued:
    position: int  # from 1
    length: int
    wait_s: float  # a guess from the length of recent calls


@dataclass(frozen=True)
class Admitted:
    """The call has a slot and may start."""

    engine: EngineInfo
    recording: bool = False  # unless it turns out to be a chat
    call_id: str = ""
    longest_s: float = 0  # the limit on the call's length, if there is one


def queue_fields(queued: Queued) -> dict[str, object]:
    return {"position": queued.position, "queue_length": queued.length, "estimated_wait_s": queued.wait_s}


def public_facts(engine: EngineInfo) -> dict[str, object]:
    private = ("whole_units", "calls_tools_itself", "turn_based", "initial_calls", "whisper")
    return {name: value for name, value in asdict(engine).items() if name not in private}


@dataclass(frozen=True)
class Started:
    call_id: str
    engine: EngineInfo
    usage: Usage
    resume_token: str | None = None


@dataclass(frozen=True)
class Answer:
    output: UnitResult | ReplyChunk
    usage: Usage  # of the call so far

    @property
    def unit(self) -> UnitResult | None:
        return self.output if isinstance(self.output, UnitResult) else None

    @property
    def chunk(self) -> ReplyChunk | None:
        return self.output.chunk if isinstance(self.output, UnitResult) else self.output

    @property
    def reply(self) -> int | None:
        return self.output.reply

    def with_chunk(self, chunk: ReplyChunk) -> "Answer":
        return replace(self, output=replace(self.unit, chunk=chunk) if self.unit else chunk)


@dataclass(frozen=True)
class Speech:
    """The caller has begun or stopped speaking. Over a reply, speech begins only once it has cut that off."""

    started: bool
    at_s: float  # in the caller's audio


@dataclass(frozen=True)
class Silence:
    """Nobody has spoken between these positions in the caller's audio."""

    began_s: float
    ended_s: float


@dataclass(frozen=True)
class PacedAudio:
    """The next frame of an unbroken stream of speech and silence, with the words that end in it."""

    samples: Samples
    text: str
    at_s: float  # in that stream


@dataclass(frozen=True)
class OutOfBandOutput:
    id: str
    output: Piece | Calls | Finished | Notice  # the last is `Finished`, or a notice of why it failed


@dataclass(frozen=True)
class Lead:
    """The player should hold this reply's first audio, which comes next, for so long."""

    reply: int
    lead_ms: int
    queued_ms: int = 0  # of that, what earlier speech will still fill


@dataclass(frozen=True)
class Duck:
    reply: int
    ducked: bool


@dataclass(frozen=True)
class Flush:
    reply: int


@dataclass(frozen=True)
class Acknowledge:
    """Reports which of the client's messages have arrived."""


@dataclass(frozen=True)
class Resumed:
    resume_token: str


@dataclass(frozen=True)
class Ended:
    cause: Cause
    message: str = ""
    usage: Usage = Usage()
    retry_after_s: int | None = None


Event = (
    Queued
    | Admitted
    | Started
    | Checked
    | Answer
    | Transcript
    | Heard
    | Calls
    | NoReply
    | Piece
    | Finished
    | Speech
    | Silence
    | PacedAudio
    | OutOfBandOutput
    | Lead
    | Duck
    | Flush
    | Pause
    | Acknowledge
    | Resumed
    | ProtocolOutput
    | Notice
    | Ended
)


class Message(NamedTuple):
    data: str | bytes
    seq: int = 0  # 0: never repeated after a resume
    speech_s: float = 0
    to: Audience = "all"


class WireProtocol(Protocol):
    """One connection's wire format."""

    @property
    def name(self) -> ProtocolName: ...

    @property
    def starts_promptly(self) -> bool:
        """Whether the protocol has the caller start the call at once. Otherwise it starts with the first input."""

    def attach(self, history: History, preset: Preset) -> None:
        """Gives the protocol its call's preset and history, which is up to date whenever an event is encoded."""

    def check_url(self) -> None:
        """Raises `EndOfCallError` if the upgrade request asked for something impossible."""

    def hangs_up(self, message: str | bytes) -> bool:
        """Whether a message that will be decoded later, if at all, ends the call."""

    def decode(self, message: str | bytes) -> Iterable[Request]:
        """Raises `EndOfCallError` for a message that the call cannot go on from."""

    def start_now(self) -> Iterable[Request]:
        """Starts the call without waiting for its first input, if the protocol allows that."""

    def encode(self, event: Event) -> Iterable[Message]: ...

    def close_code(self, cause: Cause) -> int: ...


@runtime_checkable
class SidebandProtocol(WireProtocol, Protocol):
    """A format in which a backend can also follow and steer the call."""

    def greet_sideband(self) -> Iterable[Message]:
        """The first messages for one that has just attached."""

    def decode_sideband(self, message: str | bytes) -> Iterable[Request]: ...


class Observer(Protocol):
    """Sees all that passes through a session, on the event loop. It neither waits nor raises."""

    def on_request(self, request: Request) -> None: ...

    def on_event(self, event: Event) -> None:
        """The last is `Ended`."""


class Socket(Protocol):
    """`receive` and `send` raise `EndOfCallError` once the peer has gone."""

    async def receive(self) -> str | bytes: ...

    async def send(self, message: str | bytes) -> None: ...

    async def close(self, code: int) -> None: ...
