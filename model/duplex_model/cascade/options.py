"""The CPU engine's options. Importing this module imports none of the engine's libraries."""

from dataclasses import dataclass, field
from typing import Annotated

from duplex_model.options import EngineOptions, Option

DEFAULT_LLM = "HuggingFaceTB/SmolLM2-360M-Instruct"


@dataclass(frozen=True)
class CascadeOptions(EngineOptions):
    asr_model: Annotated[str, Option("The recogniser: a Whisper model's folder or hub name.", any_engine=True)] = (
        "openai/whisper-base"
    )
    asr_language: Annotated[
        str, Option("The code of the callers' language.", "auto, or en with the CPU engine", any_engine=True)
    ] = "en"
    tts_voice: Annotated[str, Option("A Piper voice's name, or its .onnx file.")] = "en_US-ljspeech-medium"
    llm_model: Annotated[str | None, Option("The chat model.", f"{DEFAULT_LLM}, or the first at --llm-url")] = None
    llm_url: Annotated[str | None, Option("An OpenAI-compatible server that replaces the embedded chat model.")] = None
    llm_api_key: Annotated[str | None, Option("The key for --llm-url.")] = field(default=None, repr=False)
