"""MiniCPM-o 4.5 with shared weights, explicit call state and every stage batched across calls.

The names below are the public Python API (docs/reference/python-api.md). They load on first use, so that importing this
package does not import torch. In this package, "SPEC 5.2" means that section of docs/internals/specification.md.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from duplex_model.messages import Piece
    from duplex_model.minicpmo.duplex.call import DuplexCapability
    from duplex_model.minicpmo.duplex.state import Snapshot, Unit
    from duplex_model.minicpmo.model import MiniCPMO
    from duplex_model.minicpmo.options import ModelOptions
    from duplex_model.minicpmo.settings import ChatSettings, DuplexSettings
    from duplex_model.minicpmo.turns.chat import Chat, voice_message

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
    ".messages": ("Piece",),
    "duplex.call": ("DuplexCapability",),
    "duplex.state": ("Snapshot", "Unit"),
    "model": ("MiniCPMO",),
    "options": ("ModelOptions",),
    "settings": ("ChatSettings", "DuplexSettings"),
    "turns.chat": ("Chat", "voice_message"),
}


def __getattr__(name: str) -> object:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
