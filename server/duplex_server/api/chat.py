"""POST /v1/chat/completions."""

import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from duplex_model.engine import Calls, Engine, EngineInfo, Notice
from duplex_model.errors import EngineFaultError
from duplex_model.messages import ChatRequest, Finished, Piece
from duplex_server.api.answers import Answer, Chunks, Completion, Json, speech_of
from duplex_server.api.asking import Asked, read_request
from duplex_server.api.errors import ApiError, about, invalid
from duplex_server.api.exchange import Exchange
from duplex_server.api.messages import decode_messages, files_of
from duplex_server.api.stops import Stopper
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.session.manager import SessionManager
from duplex_server.telemetry import logs

_QUICK_BODY_BYTES = 2**19  # a few milliseconds of parsing


async def complete(sessions: SessionManager, exchange: Exchange) -> None:
    logs.CALL_ID.set(secrets.token_hex(8))
    await exchange.while_connected(_complete(sessions, exchange, await exchange.body()))


async def _complete(sessions: SessionManager, exchange: Exchange, body: bytes) -> None:
    read = partial(read_request, body)
    if len(body) <= _QUICK_BODY_BYTES:
        asked = read()
    else:
        async with exchange.heavy_work():
            asked = await sessions.media.run(read, ApiError)
    try:
        async with sessions.admission.slot(exchange.owner) as engine:
            request = await _request(sessions, exchange.owner.name, asked, engine.info)
            if asked.streamed:
                await _stream(exchange, engine, asked, request)
            else:
                completion = await _whole(sessions, engine, asked, request)
    except EngineFaultError:
        if sessions.closed:
            raise EndOfCallError(Cause.SHUTDOWN, "The server is stopping.") from None
        raise
    await (exchange.end_events() if asked.streamed else exchange.reply(completion))  # the slot is free by now


async def _request(sessions: SessionManager, owner: str, asked: Asked, engine: EngineInfo) -> ChatRequest:
    if not engine.vision and (seen := [file for file in files_of(asked.drafts) if file.kind != "sound"]):
        raise invalid(seen[0].param, f"cannot be used: the engine {engine.name} does not see.", "unsupported_parameter")
    request = ChatRequest((), asked.settings, asked.streamed, tools=asked.tools, must_call=asked.must_call)
    if asked.speech:
        with about("audio.voice"):
            voice = await sessions.voices.read(owner, asked.speech.voice)
        request = replace(request, voice=voice, preset=asked.speech.preset)
    return replace(request, messages=await decode_messages(asked.drafts, sessions.media))


async def _whole(sessions: SessionManager, engine: Engine, asked: Asked, request: ChatRequest) -> Json:
    answer = Completion(engine.info.name, asked.warnings, spoken=bool(asked.speech))
    pieces = [piece async for piece in _pieces(engine, asked, request, answer)]
    audio = b""
    if asked.speech and len(speech := speech_of(pieces)):
        audio = await sessions.media.speech(speech, asked.speech.format)
    return answer.body(pieces, audio)


async def _stream(exchange: Exchange, engine: Engine, asked: Asked, request: ChatRequest) -> None:
    """Nothing is sent before the first piece, so an error until then has a status of its own."""
    answer = Chunks(engine.info.name, asked.warnings, spoken=bool(asked.speech))
    async with aclosing(_pieces(engine, asked, request, answer)) as pieces:
        async for piece in pieces:
            for chunk in answer.of(piece):
                await exchange.event(chunk)
    for chunk in answer.ending(with_usage=asked.wants_usage):
        await exchange.event(chunk)


async def _pieces(engine: Engine, asked: Asked, request: ChatRequest, answer: Answer) -> AsyncGenerator[Piece]:
    """Leaves every other output in `answer`. The usage comes last, so whoever wants it waits past a stop sequence."""
    stopper = Stopper(asked.stops)
    async with aclosing(engine.chat(request)) as outputs:
        async for output in outputs:
            match output:
                case Piece() if not stopper.stopped:
                    yield replace(output, text=stopper.feed(output.text))
                    if stopper.stopped and not asked.wants_usage:
                        return
                case Calls(calls) if not stopper.stopped:
                    answer.calls = [*answer.calls, *calls][: 1 if asked.one_call else None]
                case Notice():
                    answer.warnings.append(output)
                case Finished(usage, whole):
                    answer.usage, answer.cut_short = usage, not (whole or stopper.stopped)
    if rest := stopper.flush():
        yield Piece(rest, None)
