"""An engine's unit result or reply chunk as the OpenBMB protocol's deltas."""

import binascii
import time
from typing import Any

from duplex_model.engine import Usage
from duplex_server.events import Answer
from duplex_server.protocols.openbmb.control import REPLY_NUMBERS

Json = dict[str, Any]


def deltas_of(answer: Answer, session_id: str | None, *, numbered: bool) -> list[Json]:
    output, unit, chunk = answer.output, answer.unit, answer.chunk
    usage = usage_object(answer.usage)
    deltas: list[Json] = []
    if chunk and not chunk.interrupted:
        audio = b"" if chunk.audio is None else chunk.audio.astype("<f4", copy=False).tobytes()
        if chunk.text or (unit and not audio):
            deltas.append({"kind": "text", "text": chunk.text, "end_of_turn": chunk.last})
        if audio:
            # The SDK reads usage from audio deltas alone.
            encoded = binascii.b2a_base64(audio, newline=False).decode()
            deltas.append({"kind": "audio", "audio": encoded, "usage": usage})
    if chunk and chunk.last:
        # The SDK completes a turn on any `listen` that has a text.
        deltas.append({"kind": "listen", "text": "", "end_of_turn": True})
    elif not deltas:
        # The SDK passes over a delta without a text. An empty text would put it back in its speaking state.
        deltas.append({"kind": "listen" if unit and unit.listening else "speak"})
    deltas[0] |= {"usage": usage, "chunk_usage": usage_object(output.usage)}
    if unit:
        deltas[0]["chunk_index"] = unit.index
        deltas[-1]["unit_done"] = True

    stages = {f"{stage}_ms": round(float(ms), 2) for stage, ms in output.timings_ms.items()}
    metrics = {
        "kv_cache_length": output.context_tokens,
        **stages,
        "prefill_ms": stages.get("prefill_ms", 0.0),
        "wall_clock_ms": stages.get("total_ms", 0.0),
    }
    common = {
        "type": "response.output.delta",
        "session_id": session_id,
        "response_id": None if answer.reply is None else f"{session_id}-{answer.reply}",
        "server_send_ts": time.time(),
        "metrics": metrics,
    }
    if numbered:
        common["reply"] = None if answer.reply is None else answer.reply % REPLY_NUMBERS
    if unit and unit.input_id is not None:
        common["input_id"] = unit.input_id
    return [common | delta for delta in deltas]


def usage_object(usage: Usage) -> Json:
    heard = {
        "text_tokens": usage.input_text_tokens,
        "audio_tokens": usage.input_audio_tokens,
        "vision_tokens": usage.input_vision_tokens,
    }
    said = {"text_tokens": usage.output_text_tokens, "audio_tokens": usage.output_audio_tokens}
    input_tokens, output_tokens = sum(heard.values()), sum(said.values())
    return {
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
        "input_token_details": heard,
        "output_token_details": said,
    }
