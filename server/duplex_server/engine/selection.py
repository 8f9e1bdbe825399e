"""Selects and loads the engine. Only the engine's process imports the engine's code."""

import logging
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from typing import TYPE_CHECKING

from duplex_model.cascade.options import CascadeOptions
from duplex_model.errors import StartupError
from duplex_model.minicpmo.options import ModelOptions
from duplex_server.engine import gpu

if TYPE_CHECKING:
    from duplex_model.engine import Engine, EngineInfo
    from duplex_server.engine.client import EngineFactory

log = logging.getLogger(__name__)


class EngineName(StrEnum):
    AUTO = "auto"
    MINICPMO = "minicpmo"
    CASCADE = "cascade"


TITLES = {EngineName.MINICPMO: "MiniCPM-o", EngineName.CASCADE: "the CPU engine"}


@dataclass(frozen=True)
class EngineChoice:
    """The engine that the flags ask for, with the options of both engines, since `auto` may select either."""

    name: EngineName
    reason: str
    minicpmo: ModelOptions
    cascade: CascadeOptions
    asr_model: str | None = None  # None: not given
    asr_language: str | None = None
    turn_model: str | None = None

    def decided(self) -> "EngineChoice":
        """Resolves `auto` to an engine. With an NVIDIA driver this takes a few seconds."""
        if self.name is not EngineName.AUTO:
            return self
        if problem := gpu.why_unusable(self.minicpmo):
            return replace(self, name=EngineName.CASCADE, reason=f"MiniCPM-o cannot run here. {problem}")
        return replace(self, name=EngineName.MINICPMO, reason="It fits the GPU.")

    def like(self, running: "EngineInfo") -> "EngineChoice":
        """For a restart. A GPU that has failed or is partly taken must not quietly give a lesser model."""
        if running.name not in tuple(EngineName):
            return self
        options, form = self.minicpmo, running.details.get("quantize", "none")
        if options.quantize == "auto" and form in ("none", "fp8"):
            options = replace(options, quantize="fp8" if form == "fp8" else "none")
        return replace(self, name=EngineName(running.name), reason="It ran before.", minicpmo=options)

    def recognising(self, wanted: bool) -> "EngineChoice":
        """Says whether MiniCPM-o may run the server's recogniser on its GPU."""
        return replace(self, minicpmo=replace(self.minicpmo, recognises=wanted, recogniser=self.asr_model))


def engine_factory(choice: EngineChoice) -> "EngineFactory":
    return partial(_load, choice)


async def _load(choice: EngineChoice) -> "Engine":
    choice = choice.decided()
    log.info("Using %s. %s", TITLES[choice.name], choice.reason)
    if choice.name is EngineName.MINICPMO:
        return await _load_minicpmo(choice.minicpmo)
    from duplex_model.cascade.engine import CascadeEngine

    return await CascadeEngine.load(choice.cascade)


async def _load_minicpmo(options: ModelOptions) -> "Engine":
    from duplex_model.minicpmo.engine import MiniCPMOEngine
    from duplex_model.minicpmo.loading.devices import open_device
    from duplex_model.synthetic.script import Scripted

    try:
        open_device(options.device)
    except StartupError as error:
        raise StartupError(error.cause, f"{error.fix} --engine cascade, a small fallback, needs no GPU.") from None
    return await MiniCPMOEngine.load(options, script=Scripted())
