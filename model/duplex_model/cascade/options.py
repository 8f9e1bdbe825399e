"""The CPU engine's options. Importing this module imports none of the engine's libraries."""

import json
from dataclasses import dataclass, field
from typing import Annotated

from duplex_model.errors import StartupError
from duplex_model.options import DEFAULT_RECOGNISER, EngineOptions, Option

DEFAULT_LLM = "HuggingFaceTB/SmolLM2-360M-Instruct"
TOOLS_LLM = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
HOW_TO_GET_TOOLS = f"Start the server with --llm-model {TOOLS_LLM}, or with --llm-url."
LLM_TIMEOUT_S = 15.0
_OWN_FIELDS = ("model", "messages", "stream", "tools", "tool_choice")


@dataclass(frozen=True)
class CascadeOptions(EngineOptions):
    asr_model: Annotated[str, Option("The recogniser: a Whisper model's folder or hub name.", any_engine=True)] = (
        DEFAULT_RECOGNISER
    )
    asr_language: Annotated[
        str, Option("The code of the callers' language.", "auto, or en with the CPU engine", any_engine=True)
    ] = "en"
    tts_voice: Annotated[str, Option("A Piper voice's name, or its .onnx file.")] = "en_US-ljspeech-medium"
    llm_model: Annotated[str | None, Option("The chat model.", f"{DEFAULT_LLM}, or the first at --llm-url")] = None
    llm_url: Annotated[str | None, Option("An OpenAI-compatible server that replaces the embedded chat model.")] = None
    llm_api_key: Annotated[str | None, Option("The key for --llm-url.")] = field(default=None, repr=False)
    llm_extra_body: Annotated[
        str | None,
        Option("A JSON object of fields to add to each request to --llm-url. A null removes a field.", metavar="JSON"),
    ] = field(default=None, repr=False)
    llm_timeout: Annotated[
        float | None,
        Option(
            "Seconds that a reply may wait for --llm-url.",
            f"{LLM_TIMEOUT_S:g}, plus the time that its model took to load",
            positive=True,
        ),
    ] = None

    def extra_body(self) -> dict[str, object]:
        """Errors do not quote the value, which may hold a key."""
        example = """Give one in single quotes, such as --llm-extra-body '{"top_p": 0.9, "seed": null}'."""
        try:
            fields = json.loads((self.llm_extra_body or "").strip() or "{}")
            json.dumps(fields, allow_nan=False)
        except (ValueError, RecursionError) as error:
            raise StartupError(f"--llm-extra-body is not a JSON object: {error}.", example) from None
        if not isinstance(fields, dict):
            raise StartupError("--llm-extra-body is not a JSON object.", example)
        if own := [name for name in _OWN_FIELDS if name in fields]:
            raise StartupError(f"--llm-extra-body cannot set {', '.join(own)}.", "Leave that to the server.")
        if fields and not self.llm_url:
            raise StartupError("--llm-extra-body is for a chat server.", "Add --llm-url, or leave it out.")
        return fields
