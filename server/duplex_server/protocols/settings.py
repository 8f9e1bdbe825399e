"""Reads a call's settings, for any wire format. The engine judges the values."""

from collections.abc import Mapping
from typing import Any

from duplex_server import limits
from duplex_server.errors import MalformedError, quoted

_SDK_NAMES = {
    "tts_enabled": "generate_audio",
    "max_kv_tokens": "basic_window_high_tokens",
    "max_tokens": "max_turn_tokens",
    "max_new_tokens": "max_turn_tokens",
}
_HD_SLICES = 4
_SWITCH_WORDS = {"true": True, "1": True, "false": False, "0": False}


def read_settings(given: Mapping[str, Any]) -> dict[str, object]:
    """Translates the names of OpenBMB's SDK. Where a setting has both, the engine's own name wins."""
    if len(given) > limits.SETTINGS:
        raise _invalid(f"There are more settings than the limit of {limits.SETTINGS}.")
    own: dict[str, object] = {}
    translated: dict[str, object] = {}
    for name, value in given.items():
        if len(name) > limits.NAME_CHARACTERS:
            raise _invalid(f"A setting's name is over the limit of {limits.NAME_CHARACTERS} characters.")
        if len(str(value)) > limits.SETTING_CHARACTERS:
            raise _invalid(f"{quoted(name)} is over the limit of {limits.SETTING_CHARACTERS} characters.")
        if name == "vision_hd":
            if switch(value, name):
                translated["max_slice_nums"] = _HD_SLICES
        elif name not in _SDK_NAMES:
            own[name] = value
        elif value is not None:
            translated[_SDK_NAMES[name]] = value
    return translated | own


def switch(value: object, name: str) -> bool:
    state = False if value is None else _SWITCH_WORDS.get(str(value).lower())
    if state is None:
        raise _invalid(f"{name} must be true or false, not {quoted(value)}.")
    return state


def _invalid(message: str) -> MalformedError:
    return MalformedError("invalid_field", message)
