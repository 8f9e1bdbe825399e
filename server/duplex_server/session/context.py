"""What calls work with: the server's shared parts, and one call's view of them."""

from asyncio import Semaphore, Task
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, replace
from typing import Any

from duplex_model.engine import CallOptions, Engine, Notice
from duplex_model.errors import BadInputError
from duplex_server import limits
from duplex_server.coordinator.admission import Admission
from duplex_server.events import Event, Start
from duplex_server.media.pool import MediaPool
from duplex_server.media.voices import Voices
from duplex_server.options import ServerOptions
from duplex_server.recording.store import Recordings
from duplex_server.telemetry.metrics import Levels, Metrics
from duplex_server.turn_taking.ears import Ears


class Facilities:
    def __init__(self, options: ServerOptions | None = None) -> None:
        self.options = options = options or ServerOptions()
        self.metrics = Metrics(self.levels)
        self.admission = Admission(options.max_queue, self.metrics.queue_wait.observe)
        self.ears = Ears()  # replaced once the engine has loaded
        self.engine: Engine | None = None  # also while the server drains
        self.media = MediaPool()
        self.tool_passes = Semaphore(limits.TOOL_PASSES)
        self.voices = Voices(options.data_dir)
        self.recordings = Recordings(options, self.metrics.recording_failures.inc)
        self.vitals: Mapping[str, float] = {}  # of this process

    def levels(self) -> Levels:
        admission, engine = self.admission, self.engine
        slots, vitals = (engine.info.max_calls, engine.vitals()) if engine else (0, {})
        return Levels(
            admission.engine is not None, admission.calls, slots, admission.waiting, {**self.vitals, **vitals}
        )


@dataclass(frozen=True)
class Services:
    engine: Engine
    shared: Facilities
    owner: str
    tell: Callable[[Event], Coroutine[Any, Any, None]]
    spawn: Callable[[Coroutine[Any, Any, None]], Task[None]]  # the task ends with the call, and its error ends that

    async def options_of(self, start: Start) -> tuple[CallOptions, list[Notice]]:
        """With the stored voice that it names. Raises `BadInputError`."""
        options = start.options_for(self.engine.info)
        try:
            voice = None if start.voice_name is None else await self.shared.voices.read(self.owner, start.voice_name)
        except BadInputError as error:
            if not start.any_voice:
                raise
            return options, [Notice("unknown_voice", f"{error} The call has the default voice.")]
        return options if voice is None else replace(options, voice=voice), []
