"""The parts of server messages that every wire format shares."""

import binascii

from duplex_model.engine import Usage
from duplex_server.protocols.decoding import Json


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
