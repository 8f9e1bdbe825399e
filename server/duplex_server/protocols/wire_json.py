"""The JSON that every wire format shares: bounded parsing of client messages, base64 fields and token usage."""

import binascii
import re
from typing import Any

import orjson

from duplex_model.engine import Usage
from duplex_server import limits
from duplex_server.errors import Cause, EndOfCallError, MalformedError

# The closing quote is optional, so that an unfinished string is scanned once and not from each quote in it.
_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{},]', re.DOTALL)

Json = dict[str, Any]


def check_size(size: int) -> None:
    if size > limits.MESSAGE_BYTES:
        raise EndOfCallError(
            Cause.TOO_LARGE, f"A message of {size} bytes is over the limit of {limits.MESSAGE_BYTES} bytes."
        )


def json_object(message: str | bytes) -> Json:
    check_size(len(message) if message.isascii() or isinstance(message, bytes) else len(message.encode()))
    if isinstance(message, bytes):
        raise MalformedError("invalid_json", "Send JSON in text frames. A binary frame was ignored.")
    _check_structure(message)
    try:
        value = orjson.loads(message)
    except orjson.JSONDecodeError as error:
        raise MalformedError("invalid_json", f"The message is not JSON: {error}.") from None
    if not isinstance(value, dict):
        raise MalformedError("invalid_json", "The message must be a JSON object.")
    return value


def _check_structure(text: str) -> None:
    """Runs before parsing, since a few megabytes of `[],` would stall every call while they are built."""
    depth, commas = limits.JSON_DEPTH, limits.JSON_TOKENS // 4
    if _count(text, "[", depth) + _count(text, "{", depth) <= depth and _count(text, ",", commas) <= commas:
        return
    if text.count("\\") > limits.JSON_ESCAPES:
        raise MalformedError("invalid_json", f"JSON is over the limit of {limits.JSON_ESCAPES} backslashes.")
    depth = 0
    for count, token in enumerate(_JSON_TOKEN.finditer(text), start=1):
        first = text[token.start()]
        depth += (first in "[{") - (first in "]}")
        if depth > limits.JSON_DEPTH:
            raise MalformedError("invalid_json", f"JSON is nested past the limit of {limits.JSON_DEPTH} levels.")
        if count > limits.JSON_TOKENS:
            problem = f"JSON is over the limit of {limits.JSON_TOKENS} strings, brackets and commas."
            raise MalformedError("invalid_json", problem)


def _count(text: str, character: str, limit: int) -> int:
    """Stops just past `limit`. `find` skips base64 many times faster than `count` does."""
    count = at = 0
    while count <= limit and (at := text.find(character, at) + 1):
        count += 1
    return count


def base64_bytes(value: object, field: str) -> bytes:
    if not isinstance(value, str):
        raise MalformedError("invalid_field", f"{field} must be a base64 string.")
    try:
        return binascii.a2b_base64(value, strict_mode=True)
    except ValueError:
        raise MalformedError(
            "invalid_base64", f"{field} is not standard, padded base64 without a prefix or line breaks."
        ) from None


def base64_text(data: bytes) -> str:
    return binascii.b2a_base64(data, newline=False).decode()


def usage_object(usage: Usage, image_field: str = "vision_tokens", **more_inputs: int) -> Json:
    inputs = {
        "text_tokens": usage.input_text_tokens,
        "audio_tokens": usage.input_audio_tokens,
        image_field: usage.input_vision_tokens,
    }
    input_tokens, output_tokens = sum(inputs.values()), usage.output_text_tokens + usage.output_audio_tokens
    return {
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
        "input_token_details": inputs | more_inputs,
        "output_token_details": {"text_tokens": usage.output_text_tokens, "audio_tokens": usage.output_audio_tokens},
    }
