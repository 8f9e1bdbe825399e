"""The handler of POST /v1/chat/completions."""

import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import partial

import numpy as np

from duplex_model.engine import Calls, EngineInfo, Notice
from duplex_model.errors import EngineFaultError
from duplex_model.messages import ChatRequest, Finished, Piece
from duplex_server.api.chat_request import ParsedChat, decode_messages, files_of, parse_chat
from duplex_server.api.chat_response import ChatResponse, StopSequences, StreamedResponse, WholeResponse
from duplex_server.api.endpoint import RequestContext
from duplex_server.api.errors import for_param, invalid
from duplex_server.engine.client import EngineClient
from duplex_server.errors import STOPPING, Cause, EndOfCallError
from duplex_server.media.audio_codecs import encode_file
from duplex_server.media.chat_files import ChatFiles
from duplex_server.media.files import bounds
from duplex_server.protocols.wire_json import Json
from duplex_server.session.context import ServerContext
from duplex_server.telemetry import logs

_QUICK_BODY_BYTES = 2**19  # a few milliseconds of parsing


async def complete(server: ServerContext, context: RequestContext) -> None:
    logs.CALL_ID.set(secrets.token_hex(8))
    await context.while_connected(_complete(server, context, await context.read_body()))


async def _complete(server: ServerContext, context: RequestContext, body: bytes) -> None:
    parse, run = partial(parse_chat, body), server.coordinator.run_media
    chat = parse() if len(body) <= _QUICK_BODY_BYTES else await run(parse, bounds("The request"))
    try:
        async with server.slot(context.owner, logs.CALL_ID.get() or ""):
            engine = server.engine
            request = await _engine_request(server, context.owner.name, chat, engine.info)
            if chat.request.streamed:
                await _stream(context, engine, chat, request)
            else:
                completion = await _whole(server, engine, chat, request)
    except EngineFaultError:
        if server.stopping:
            raise EndOfCallError(Cause.SHUTDOWN, STOPPING) from None
        raise
    await (context.end_events() if chat.request.streamed else context.send_json(completion))  # the slot is free by now


async def _engine_request(server: ServerContext, owner: str, chat: ParsedChat, engine: EngineInfo) -> ChatRequest:
    if not engine.vision and (seen := [file for file in files_of(chat.messages) if file.kind != "audio"]):
        raise invalid(seen[0].param, f"cannot be used: the engine {engine.name} does not see.", "unsupported_parameter")
    with for_param("audio.voice"):
        voice = await server.voices.read(owner, chat.voice) if chat.voice else None
    messages = await decode_messages(chat.messages, ChatFiles(server.coordinator.run_media))
    return replace(chat.request, voice=voice, messages=messages)


async def _whole(server: ServerContext, engine: EngineClient, chat: ParsedChat, request: ChatRequest) -> Json:
    response = WholeResponse(engine.info.name, chat.warnings, spoken=bool(chat.voice))
    pieces = [piece async for piece in _pieces(engine, chat, request, response)]
    speech, audio = [piece.audio for piece in pieces if piece.audio is not None], b""
    if chat.voice and any(map(len, speech)):
        encode = partial(encode_file, np.concatenate(speech), chat.audio_format)
        audio = await server.coordinator.run_media(encode, bounds("The answer"))
    return response.body(pieces, audio)


async def _stream(context: RequestContext, engine: EngineClient, chat: ParsedChat, request: ChatRequest) -> None:
    """Nothing is sent before the first piece, so an error until then has a status of its own."""
    response = StreamedResponse(engine.info.name, chat.warnings, spoken=bool(chat.voice))
    async with aclosing(_pieces(engine, chat, request, response)) as pieces:
        async for piece in pieces:
            for chunk in response.chunks(piece):
                await context.send_event(chunk)
    for chunk in response.final_chunks(with_usage=chat.include_usage):
        await context.send_event(chunk)


async def _pieces(
    engine: EngineClient, chat: ParsedChat, request: ChatRequest, response: ChatResponse
) -> AsyncGenerator[Piece]:
    """Stores every other output in `response`. Usage comes last, so a request for it reads on past a stop sequence."""
    stops = StopSequences(chat.stops)
    async with aclosing(engine.chat(request)) as outputs:
        async for output in outputs:
            match output:
                case Piece() if not stops.stopped:
                    yield replace(output, text=stops.feed(output.text))
                    if stops.stopped and not chat.include_usage:
                        return
                case Calls(calls) if not stops.stopped:
                    response.calls = [*response.calls, *calls][: None if chat.parallel_tool_calls else 1]
                case Notice():
                    response.warnings.append(output)
                case Finished(usage, whole):
                    response.usage, response.hit_token_limit = usage, not (whole or stops.stopped)
    if rest := stops.flush():
        yield Piece(rest, None)
