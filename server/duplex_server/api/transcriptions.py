"""The handler of POST /v1/audio/transcriptions."""

import secrets
from collections.abc import AsyncIterator
from functools import partial
from typing import Literal

from duplex_model.engine import INPUT_RATE, Samples
from duplex_model.errors import EngineFaultError
from duplex_model.speech.clips import cut_at_gaps
from duplex_model.speech.media import read_audio
from duplex_server import limits
from duplex_server.api.chat_response import warnings_field
from duplex_server.api.endpoint import RequestContext
from duplex_server.api.errors import ApiError, api_error, for_param, invalid
from duplex_server.api.forms import form_parts
from duplex_server.errors import quoted
from duplex_server.media.files import bounds
from duplex_server.protocols.openai.outbox import unknown_fields
from duplex_server.protocols.settings import Switch
from duplex_server.protocols.validation import Name, Parser, RefusedError, WireModel
from duplex_server.session.context import ServerContext
from duplex_server.telemetry import logs

_HOW_TO_SEND = "Send a multipart form: curl -F file=@speech.wav URL/v1/audio/transcriptions"
_PARSER = Parser({})


class TranscriptionForm(WireModel):
    model: Name = ""
    language: Name = ""
    response_format: Literal["json", "text", "verbose_json"] = "json"
    stream: Switch = False


async def transcribe(server: ServerContext, context: RequestContext) -> None:
    logs.CALL_ID.set(secrets.token_hex(8))
    if not context.request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError(415, "unsupported_media_type", _HOW_TO_SEND)
    await context.while_connected(_transcribe(server, context, await context.read_body()))


async def _transcribe(server: ServerContext, context: RequestContext, body: bytes) -> None:
    async with server.slot(context.owner, logs.CALL_ID.get() or ""):
        if not (recogniser := server.recogniser):
            raise ApiError(400, "unsupported", "This server has no recogniser, so it cannot transcribe.")
        read = partial(read_form, context.request.headers["content-type"], body)
        form, samples = await server.coordinator.run_media(read, bounds())
        language = form.language.replace("_", "-").partition("-")[0].lower() or None
        if language not in (None, "auto", *recogniser.languages):
            raise invalid(
                "language", f"{quoted(form.language)} is not one of the recogniser's. Give a code such as en."
            )
        text = ""
        async for words in _words(server, samples, language):
            text += (delta := f" {words}" if text else words)
            if form.stream:
                await context.send_event({"type": "transcript.text.delta", "delta": delta})
    ignored = [name for name, value in (form.model_extra or {}).items() if value not in ("", "0", "0.0")]
    answer, seconds = {"text": text, **warnings_field(unknown_fields(ignored))}, round(len(samples) / INPUT_RATE, 2)
    if form.stream:
        await context.send_event({"type": "transcript.text.done", **answer})
        await context.end_events()
    elif form.response_format == "text":
        await context.send(f"{text}\n".encode(), 200, {"Content-Type": "text/plain; charset=utf-8"})
    else:
        verbose = {"duration": seconds, "language": language or ""} if form.response_format == "verbose_json" else {}
        await context.send_json({**answer, **verbose, "usage": {"type": "duration", "seconds": seconds}})


async def _words(server: ServerContext, samples: Samples, language: str | None) -> AsyncIterator[str]:
    for piece in cut_at_gaps(samples):
        if (words := await server.coordinator.transcribe_upload(piece, language)) is None:
            raise EngineFaultError("The recogniser has failed. Try again.")
        if words:
            yield words


def read_form(content_type: str, body: bytes) -> tuple[TranscriptionForm, Samples]:
    """Runs in a media worker."""
    parts = form_parts(content_type, body, _HOW_TO_SEND)
    files = [part for part in parts if part.is_file]
    fields = {part.name: part.data.decode(errors="replace").strip() for part in parts if not part.is_file}
    if [part.name for part in files] != ["file"]:
        raise invalid("file", f"must be the form's one file. {_HOW_TO_SEND}", "missing_required_parameter")
    try:
        form = _PARSER.parse(TranscriptionForm, fields)
    except RefusedError as error:
        raise api_error(error) from None  # which can leave the worker
    with for_param("file"):
        return form, read_audio(files[0].data, max_seconds=limits.MEDIA_SECONDS)
