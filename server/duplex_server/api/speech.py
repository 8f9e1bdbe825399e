"""The handler of POST /v1/audio/speech."""

import asyncio
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Literal

from pydantic import Field

from duplex_model.engine import Notice, Usage
from duplex_model.errors import BadInputError
from duplex_model.fairness import FairExecutor
from duplex_model.messages import ChatOutput, ChatRequest, Finished, Piece
from duplex_server import limits
from duplex_server.api.chat_response import warnings_field
from duplex_server.api.endpoint import RequestContext
from duplex_server.api.errors import for_param, invalid
from duplex_server.media.audio_codecs import FileEncoder
from duplex_server.protocols.openai.outbox import unknown_fields
from duplex_server.protocols.settings import CustomVoice
from duplex_server.protocols.validation import Name, OrDefault, Parser, WireModel
from duplex_server.protocols.wire_json import base64_text, json_object
from duplex_server.session.context import ServerContext
from duplex_server.telemetry import logs

_CONTENT_TYPES = {"mp3": "mpeg", "opus": "ogg"}
_PARSER = Parser({"speed:(greater|less)_than_equal": ("invalid_value", "speed must be from 0.25 to 4.")})
_ENCODER = FairExecutor("speech files")


class SpeechRequest(WireModel):
    model: Name | None = None
    input: str = Field(max_length=limits.SPEECH_CHARACTERS)
    voice: OrDefault[Name | CustomVoice] = "default"
    response_format: OrDefault[Literal["mp3", "opus", "aac", "flac", "wav", "pcm"]] = "mp3"
    speed: OrDefault[float] = Field(default=1, ge=0.25, le=4)
    stream_format: OrDefault[Literal["audio", "sse"]] = "audio"


async def speak(server: ServerContext, context: RequestContext) -> None:
    logs.CALL_ID.set(secrets.token_hex(8))
    body = await context.read_body(limits.SMALL_BODY_BYTES)
    request = _PARSER.parse(SpeechRequest, json_object(body.decode(errors="replace")))
    if not request.input.strip():
        raise invalid("input", "is blank.")
    await context.while_connected(_speak(server, context, request))


async def _speak(server: ServerContext, context: RequestContext, request: SpeechRequest) -> None:
    """Nothing is sent before the first audio, so an error until then has a status of its own."""
    speech = _Speech(request)
    with for_param("voice"):
        name = request.voice.id if isinstance(request.voice, CustomVoice) else request.voice
        voice = await server.voices.read(context.owner.name, name)
    async with server.slot(context.owner, logs.CALL_ID.get() or ""):
        chat = server.engine.chat(ChatRequest((), voice=voice, read_aloud=request.input))
        async with aclosing(chat), aclosing(speech.encoded(chat)) as pieces:
            async for data in pieces:
                if request.stream_format == "sse":
                    await context.send_event({"type": "speech.audio.delta", "audio": base64_text(data)})
                else:
                    await context.send_piece(data, speech.headers)
    if request.stream_format == "audio":
        await context.end_pieces()
        return
    tokens = speech.usage.input_text_tokens, speech.usage.output_audio_tokens
    usage = {"input_tokens": tokens[0], "output_tokens": tokens[1], "total_tokens": sum(tokens)}
    await context.send_event({"type": "speech.audio.done", "usage": usage, **warnings_field(speech.warnings)})
    await context.end_events()


class _Speech:
    def __init__(self, request: SpeechRequest) -> None:
        self._request, self.usage = request, Usage()
        self.warnings = unknown_fields([name for name, value in (request.model_extra or {}).items() if value])

    @property
    def headers(self) -> dict[str, str]:
        kind, codes = self._request.response_format, ", ".join(notice.code for notice in self.warnings)
        return {"Content-Type": f"audio/{_CONTENT_TYPES.get(kind, kind)}"} | (
            {"Duplex-Warnings": codes} if codes else {}
        )

    async def encoded(self, outputs: AsyncGenerator[ChatOutput]) -> AsyncGenerator[bytes]:
        """Raises `BadInputError` if the text has nothing to say."""
        run, kind = partial(asyncio.get_running_loop().run_in_executor, _ENCODER), self._request.response_format
        encoder: FileEncoder | None = None
        async for output in outputs:
            match output:
                case Piece(audio=audio) if audio is not None and len(audio):
                    if encoder is None:
                        encoder = await run(FileEncoder, "pcm16" if kind == "pcm" else kind, self._request.speed)
                    assert encoder
                    if data := await run(encoder.encode, audio):
                        yield data
                case Notice():
                    self.warnings.append(output)
                case Finished(usage):
                    self.usage = usage
        if not encoder:
            reasons = (each.message for each in self.warnings if each.code in ("unreadable_text", "speech_failed"))
            raise BadInputError(f"The voice found nothing to say in the input. {next(reasons, '')}".strip())
        if data := await run(encoder.encode, None):
            yield data
