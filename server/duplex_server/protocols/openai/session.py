"""The configuration that `session.update` sets, and the call options that follow from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import orjson

from duplex_model.engine import CallOptions, Instruct, Tool, TurnRules
from duplex_server.errors import quoted
from duplex_server.events import IdleTimeout, Preset, Start
from duplex_server.media.audio_codecs import FORMATS, PCM, Format
from duplex_server.protocols.openai.messages import PARSER, FunctionChoice, SessionChanges, ToolChoice, Transcription
from duplex_server.protocols.settings import CustomVoice
from duplex_server.protocols.validation import RefusedError, WireModel
from duplex_server.protocols.wire_json import Json

_MANUAL = TurnRules(detects=False, answers=False, interrupts=False)
# Clients echo the first three from `session.created`. Tracing only concerns OpenAI's dashboard, and not the call.
_WITHOUT_EFFECT = ("session.object", "session.id", "session.model", "session.tracing")
_LOCKED = {  # each field's name on the wire
    "instructions": "instructions",
    "tools": "tools",
    "tool_choice": "tool_choice",
    "voice": "voice",
    "max_tokens": "max_output_tokens",
    "only_transcribes": "type",
}
_DETECTION_DEFAULTS = {"threshold": (0.5,), "prefix_padding_ms": (300,)}  # OpenAI's


@dataclass(frozen=True)
class SessionConfig:
    instructions: str | None = None
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = "auto"
    spoken: bool = True
    max_tokens: int | None = None
    input_format: Format = PCM
    output_format: Format = PCM
    voice: str | None = None
    transcription: Transcription | None = None
    detector: str = "server_vad"
    rules: TurnRules = TurnRules()  # noqa: RUF009
    idle_ms: int | None = None
    only_transcribes: bool = False

    @classmethod
    def of(cls, preset: Preset, *, only_transcribes: bool = False) -> "SessionConfig":
        given = PARSER.parse(SessionChanges, preset.realtime_session)
        session = cls(voice=preset.voice).updated(SessionChanges(type="transcription") if only_transcribes else given)
        return session.updated(given)

    @property
    def idle_timeout(self) -> IdleTimeout:
        return IdleTimeout(self.idle_ms / 1000 if self.idle_ms else None)

    @property
    def instruct(self) -> Instruct:
        return Instruct(self.instructions or None, *chosen_tools(self.tools, self.tool_choice))

    @property
    def language(self) -> str | None:
        """Without its region: the recogniser knows `en`, and not `en-GB`."""
        given = self.transcription and self.transcription.language
        return given.partition("-")[0].lower() if given else None

    @property
    def settings(self) -> dict[str, object]:
        own = {
            "max_turn_tokens": self.max_tokens,
            "generate_audio": None if self.spoken else False,
            "language": self.language,
        }
        return {name: value for name, value in own.items() if value is not None}

    def start(self, other_settings: Mapping[str, object]) -> Start:
        settings = {**other_settings, **self.settings}
        return Start(
            CallOptions(self.instruct.system_prompt, settings=settings, tools=self.instruct.tools, runs_on=True),
            transcripts=self.transcription is not None,
            flushes=True,
            speech_events=True,
            voice_name=self.voice,
            any_voice=True,
            only_transcribes=self.only_transcribes,
        )

    def updated(self, update: SessionChanges, has_tools: bool = True) -> "SessionConfig":
        audio_in, audio_out = update.audio.input, update.audio.output
        changes: Json = {
            "instructions": update.instructions,
            "spoken": update.output_modalities and "audio" in update.output_modalities,
            "input_format": FORMATS[audio_in.format.type] if audio_in.format.model_fields_set else None,
            "output_format": FORMATS[audio_out.format.type] if audio_out.format.model_fields_set else None,
            "voice": audio_out.voice.id if isinstance(audio_out.voice, CustomVoice) else audio_out.voice,
            "tools": update.tools,
        }
        changes = {name: value for name, value in changes.items() if value is not None}
        try:
            changes["tool_choice"] = choice = self.tool_choice if update.tool_choice is None else update.tool_choice
            chosen_tools(changes.get("tools", self.tools), choice, has_tools)
        except RefusedError:
            if update.tool_choice is not None:
                raise
            changes["tool_choice"] = "auto"  # the update has taken away the function that had to be called
        if update.max_output_tokens is not None:
            changes["max_tokens"] = None if update.max_output_tokens == "inf" else update.max_output_tokens
        if "transcription" in audio_in.model_fields_set:
            changes["transcription"] = audio_in.transcription
        if vad := audio_in.turn_detection:
            changes["detector"] = vad.type if "type" in vad.model_fields_set else self.detector
            eagerness = "medium" if vad.eagerness == "auto" else vad.eagerness
            is_set = changes["detector"] == "semantic_vad" or bool({eagerness, self.rules.eagerness} & {"low", "high"})
            changes["rules"] = TurnRules(
                answers=vad.create_response,
                interrupts=vad.interrupt_response,
                end_ms=vad.silence_duration_ms,
                eagerness=eagerness if is_set else None,
            )
            changes["idle_ms"] = vad.idle_timeout_ms
        elif "turn_detection" in audio_in.model_fields_set:
            changes["rules"], changes["idle_ms"] = _MANUAL, None
        if self.only_transcribes or update.type == "transcription":
            changes |= {"only_transcribes": True, "idle_ms": None}
            changes["transcription"] = changes.get("transcription") or self.transcription or Transcription()
        return replace(self, **changes)

    def revert_locked(self, before: "SessionConfig") -> tuple["SessionConfig", list[str]]:
        """Reverts what a locked preset keeps from the caller, and names it."""
        names = [
            name
            for field, name in _LOCKED.items()
            if (getattr(self, field) or None) != (getattr(before, field) or None)
        ]
        return replace(self, **{field: getattr(before, field) for field in _LOCKED}), names

    def revert_fixed(self, first: "SessionConfig") -> tuple["SessionConfig", list[str]]:
        """Reverts the changes that a call which started as `first` cannot make, and names them."""
        reverted = replace(self, voice=first.voice, max_tokens=first.max_tokens, spoken=self.spoken and first.spoken)
        if self.transcription and self.language != first.language:
            transcription = self.transcription.model_copy(update={"language": first.language})
            reverted = replace(reverted, transcription=transcription)
        reverted = replace(reverted, only_transcribes=first.only_transcribes)
        names = {
            "type": self.only_transcribes != reverted.only_transcribes,
            "voice": self.voice != reverted.voice,
            "max_output_tokens": self.max_tokens != reverted.max_tokens,
            "output_modalities": self.spoken != reverted.spoken,
            "the transcription's language": self.language != reverted.language,
        }
        return reverted, [name for name, differs in names.items() if differs]

    def describe(self, session_id: str, model: str) -> Json:
        transcription = None
        if self.transcription:
            transcription = {"model": self.transcription.model or "whisper-1", "language": self.transcription.language}
        detection: Json | None = None
        if self.rules.detects:
            detection = {
                "type": self.detector,
                "create_response": self.rules.answers,
                "interrupt_response": self.rules.interrupts,
            }
            if self.detector == "semantic_vad":
                detection["eagerness"] = self.rules.eagerness
            if self.detector == "server_vad" and self.rules.end_ms is not None:
                detection["silence_duration_ms"] = self.rules.end_ms
            if self.detector == "server_vad" and self.idle_ms:
                detection["idle_timeout_ms"] = self.idle_ms
        audio_in = {
            "format": _describe_format(self.input_format),
            "transcription": transcription,
            "turn_detection": detection,
        }
        if self.only_transcribes:
            kind = {"type": "transcription", "object": "realtime.transcription_session"}
            return {**kind, "id": session_id, "audio": {"input": audio_in}}
        return {
            "type": "realtime",
            "object": "realtime.session",
            "id": session_id,
            "model": model,
            "instructions": self.instructions or "",
            "output_modalities": modalities(self.spoken),
            "max_output_tokens": self.max_tokens or "inf",
            "tools": [
                {"type": "function", "name": tool.name, "description": tool.description, "parameters": tool.parameters}
                for tool in self.tools
            ],
            "tool_choice": choice.model_dump() if isinstance(choice := self.tool_choice, FunctionChoice) else choice,
            "audio": {"input": audio_in, "output": self.describe_output()},
        }

    def describe_output(self) -> Json:
        return {"format": _describe_format(self.output_format), "voice": self.voice or "default"}


def claims_of(session: Json, agent: str, metadata: Mapping[str, str], *, lock: bool) -> bytes:
    return orjson.dumps({"session": session, "agent": agent, "lock": lock, "metadata": metadata})


def preset_of(claims: bytes) -> Preset:
    """From a token's claims, which were checked when it was made."""
    if not claims:
        return Preset()
    fields = orjson.loads(claims)
    instructions = fields["session"].pop("instructions", None)
    session = SessionConfig.of(Preset(realtime_session=fields["session"]))
    return Preset(
        instructions or None,
        session.instruct.tools,
        voice=session.voice,
        settings=session.settings,
        rules=session.rules if session.rules.detects and session.rules != TurnRules() else None,
        idle_s=session.idle_timeout.seconds,
        realtime_session=fields["session"],
        agent=fields["agent"],
        metadata=fields["metadata"],
        locked=fields["lock"],
    )


def chosen_tools(
    tools: tuple[Tool, ...], choice: ToolChoice, has_tools: bool = True, owner: str = "session"
) -> tuple[tuple[Tool, ...], bool]:
    """The tools that `choice` allows, and whether one must be called. LiveKit names a function by a plain string."""
    if choice in ("auto", "none"):
        return tools if choice == "auto" else (), False
    name = choice.name if isinstance(choice, FunctionChoice) else choice
    chosen = tuple(tool for tool in tools if choice == "required" or tool.name == name)
    if not (chosen and has_tools):
        missing = "the session has no tools" if choice == "required" else f"the session has no function {quoted(name)}"
        problem = f"{owner}.tool_choice asks for a call, but {missing if has_tools else 'this engine has no tools'}."
        raise RefusedError("invalid_value", problem, f"{owner}.tool_choice")
    return chosen, True


def _describe_format(audio: Format) -> Json:
    return {"type": audio.name, "rate": audio.rate} if audio is PCM else {"type": audio.name}


def modalities(spoken: bool) -> list[str]:
    return ["audio" if spoken else "text"]


def ignored_fields(update: SessionChanges) -> list[str]:
    """The paths of the fields that ask for something that the server does not do."""
    audio, vad = update.audio, update.audio.input.turn_detection
    ignored = [path for path in extra_fields(update, "session") if path not in _WITHOUT_EFFECT]
    ignored += extra_fields(audio, "session.audio") + extra_fields(audio.input, "session.audio.input")
    ignored += extra_fields(audio.output, "session.audio.output", speed=[1])
    if transcription := audio.input.transcription:
        ignored += extra_fields(transcription, "session.audio.input.transcription", prompt=[""], keywords=[[]])
    if vad:
        ignored += extra_fields(vad, "session.audio.input.turn_detection", **_DETECTION_DEFAULTS)
    return ignored


def extra_fields(model: WireModel, path: str, **harmless: Sequence[object]) -> list[str]:
    """Leaves out the fields that are null or have one of their `harmless` values."""
    extra = model.model_extra or {}
    return [f"{path}.{name}" for name, value in extra.items() if value not in (None, *harmless.get(name, ()))]
