"""What a call that has been admitted works with."""

from asyncio import Task
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from typing import Any

from duplex_model.engine import CallOptions, Engine, Notice
from duplex_model.errors import BadInputError
from duplex_server.events import Event, Start
from duplex_server.media import Media
from duplex_server.turn_taking.ears import Ears
from duplex_server.voices import Voices


@dataclass(frozen=True)
class Services:
    engine: Engine
    ears: Ears
    media: Media
    voices: Voices
    owner: str
    tell: Callable[[Event], Coroutine[Any, Any, None]]
    spawn: Callable[[Coroutine[Any, Any, None]], Task[None]]  # the task ends with the call, and its error ends that

    async def options_of(self, start: Start) -> tuple[CallOptions, list[Notice]]:
        """With the stored voice that it names. Raises `BadInputError`."""
        options = start.options_for(self.engine.info)
        try:
            voice = None if start.voice_name is None else await self.voices.read(self.owner, start.voice_name)
        except BadInputError as error:
            if not start.any_voice:
                raise
            return options, [Notice("unknown_voice", f"{error} The call has the default voice.")]
        return options if voice is None else replace(options, voice=voice), []
