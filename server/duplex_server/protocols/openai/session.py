"""What `session.update` sets, and what that means for the call."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from duplex_model.engine import CallOptions, Instruct, Tool, TurnRules
from duplex_server import limits
from duplex_server.events import Start
from duplex_server.protocols.openai.formats import PCM, Format, read_format
from duplex_server.protocols.openai.wire import Fields, Json
from duplex_server.protocols.tools import read_tools

_MANUAL = TurnRules(detects=False, answers=False, interrupts=False)
_LONGEST_SILENCE_MS = 10_000
_MOST_TOKENS = 2**20
_SESSION_FIELDS = ("type", "object", "id", "model", "instructions", "output_modalities", "max_output_tokens", "audio")


@dataclass(frozen=True)
class Transcription:
    model: str | None
    language: str | None


@dataclass(frozen=True)
class Session:
    instructions: str | None = None
    tools: tuple[Tool, ...] = ()
    tool_choice: str = "auto"
    spoken: bool = True
    max_tokens: int | None = None
    input_format: Format = PCM
    output_format: Format = PCM
    voice: str | None = None
    transcription: Transcription | None = None
    detector: str = "server_vad"
    rules: TurnRules = TurnRules()  # noqa: RUF009

    @property
    def instruct(self) -> Instruct:
        return Instruct(self.instructions or None, () if self.tool_choice == "none" else self.tools)

    @property
    def language(self) -> str | None:
        """Without its region: the recogniser knows `en`, and not `en-GB`."""
        given = self.transcription and self.transcription.language
        return given.partition("-")[0].lower() if given else None

    def start(self, url_settings: Mapping[str, object]) -> Start:
        own = {
            "max_turn_tokens": self.max_tokens,
            "generate_audio": None if self.spoken else False,
            "language": self.language,
        }
        settings = {**url_settings, **{name: value for name, value in own.items() if value is not None}}
        return Start(
            CallOptions(self.instruct.system_prompt, settings=settings, tools=self.instruct.tools, runs_on=True),
            transcripts=self.transcription is not None,
            flushes=True,
            speech_events=True,
            voice_name=self.voice,
            any_voice=True,
        )

    def updated(self, fields: Fields) -> tuple["Session", list[str]]:
        """Also returns the fields that were ignored."""
        if fields.values.get("type") is not None:
            fields.choice("type", ["realtime"])
        audio = fields.child("audio")
        heard, said = audio.child("input"), audio.child("output")
        ignored = fields.others(*_SESSION_FIELDS, "tools", "tool_choice") + audio.others("input", "output")
        ignored += heard.others("format", "transcription", "turn_detection")
        ignored += said.others("format", "voice", *["speed"] * (said.values.get("speed") == 1))
        changes: dict[str, Any] = {
            "instructions": fields.text("instructions", limits.PROMPT_CHARACTERS),
            "spoken": read_spoken(fields),
            "input_format": read_format(heard),
            "output_format": read_format(said),
            "voice": _voice(said),
        }
        changes = {name: value for name, value in changes.items() if value is not None}
        if fields.values.get("tools") is not None:
            changes["tools"] = read_tools(fields.values["tools"])
        if (choice := fields.values.get("tool_choice")) is not None:
            changes["tool_choice"] = "none" if choice == "none" else "auto"
            ignored += ["session.tool_choice"] * (choice not in ("auto", "none"))
        if (tokens := fields.values.get("max_output_tokens")) is not None:
            changes["max_tokens"] = None if tokens == "inf" else fields.number("max_output_tokens", 1, _MOST_TOKENS)
        if "transcription" in heard:
            asked = heard.child("transcription")
            wanted = heard.values["transcription"] is not None
            changes["transcription"] = Transcription(asked.text("model"), asked.text("language")) if wanted else None
        if "turn_detection" in heard and heard.values["turn_detection"] is None:
            changes["rules"] = _MANUAL
        elif "turn_detection" in heard:
            detection = heard.child("turn_detection")
            changes["rules"] = _rules(detection)
            if "type" in detection:
                changes["detector"] = detection.choice("type", ["server_vad", "semantic_vad"])
            if detection.values.get("idle_timeout_ms") is not None:
                ignored.append("session.audio.input.turn_detection.idle_timeout_ms")
        return replace(self, **changes), ignored

    def held_to(self, first: "Session") -> tuple["Session", list[str]]:
        """Takes back, and names, what cannot change in a call that started as `first`."""
        held = replace(self, voice=first.voice, max_tokens=first.max_tokens, spoken=self.spoken and first.spoken)
        if self.transcription and self.language != first.language:
            held = replace(held, transcription=replace(self.transcription, language=first.language))
        names = {
            "voice": self.voice != held.voice,
            "max_output_tokens": self.max_tokens != held.max_tokens,
            "output_modalities": self.spoken != held.spoken,
            "the transcription's language": self.language != held.language,
        }
        return held, [name for name, differs in names.items() if differs]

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
            if self.detector == "server_vad" and self.rules.end_ms is not None:
                detection["silence_duration_ms"] = self.rules.end_ms
        heard = {"format": self.input_format.describe(), "transcription": transcription, "turn_detection": detection}
        said = {"format": self.output_format.describe(), "voice": self.voice or "default"}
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
            "tool_choice": self.tool_choice,
            "audio": {"input": heard, "output": said},
        }


def modalities(spoken: bool) -> list[str]:
    return ["audio" if spoken else "text"]


def read_spoken(fields: Fields) -> bool | None:
    asked = fields.get("output_modalities", list)
    if asked is not None and not (asked and all(each in ("audio", "text") for each in asked)):
        raise fields.invalid("output_modalities", 'must be ["audio"] or ["text"]')
    return None if asked is None else "audio" in asked


def _voice(output: Fields) -> str | None:
    custom = isinstance(output.values.get("voice"), dict)
    return output.child("voice").needed_text("id") if custom else output.text("voice")


def _rules(detection: Fields) -> TurnRules:
    return TurnRules(
        answers=detection.get("create_response", bool) is not False,
        interrupts=detection.get("interrupt_response", bool) is not False,
        end_ms=detection.number("silence_duration_ms", 0, _LONGEST_SILENCE_MS),
    )
