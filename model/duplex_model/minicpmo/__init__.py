"""MiniCPM-o 4.5 with shared weights, explicit call state and every stage batched across calls.

The names below are the public Python API (docs/python.md). They load on first use, so that importing this package
does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from duplex_model.messages import Piece
    from duplex_model.minicpmo.duplex import DuplexCapability, Snapshot
    from duplex_model.minicpmo.model import MiniCPMO
    from duplex_model.minicpmo.options import ModelOptions
    from duplex_model.minicpmo.settings import DuplexSettings
    from duplex_model.minicpmo.turns.chat import Chat, voice_message
    from duplex_model.minicpmo.turns.settings import ChatSettings
    from duplex_model.minicpmo.units import Unit

__all__ = [
    "Chat",
    "ChatSettings",
    "DuplexCapability",
    "DuplexSettings",
    "MiniCPMO",
    "ModelOptions",
    "Piece",
    "Snapshot",
    "Unit",
    "voice_message",
]
_MODULES = {
    "Chat": "turns.chat",
    "ChatSettings": "turns.settings",
    "Piece": ".messages",
    "voice_message": "turns.chat",
    "DuplexCapability": "duplex",
    "DuplexSettings": "settings",
    "MiniCPMO": "model",
    "ModelOptions": "options",
    "Snapshot": "duplex",
    "Unit": "units",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
