"""What a front end's calls and HTTP requests work with."""

import asyncio
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from functools import partial

from duplex_model.engine import CallOptions, EngineInfo, Notice
from duplex_model.errors import BadInputError
from duplex_server.agents.catalogue import Agents
from duplex_server.agents.signed_http import SignedClient
from duplex_server.auth.keys import Owner
from duplex_server.coordinator.admission import OnQueued
from duplex_server.coordinator.coordinator import Coordinator, RemoteCoordinator
from duplex_server.coordinator.recognisers import RecogniserInfo
from duplex_server.engine.client import EngineClient
from duplex_server.events import Start
from duplex_server.media.voices import Voices
from duplex_server.options import ServerOptions
from duplex_server.recording.recorder import Recordings
from duplex_server.telemetry.loop_monitor import LoopMonitor
from duplex_server.telemetry.playout import RecentLags
from duplex_server.transports.rate_limiter import KeyBudgets
from duplex_server.turn_taking.audio_input import AudioModels


class ServerContext:
    engine: EngineClient  # from before the first slot is given out

    def __init__(
        self, options: ServerOptions, coordinator: Coordinator | RemoteCoordinator, number: int = 0, count: int = 1
    ) -> None:
        """This is front end `number` of `count`. Number 0 is in the main process."""
        self.options, self.coordinator, self.number = options, coordinator, number
        self.name = f"frontend{number}" if number else "server"
        self.front_ends = count  # each has an equal share of the limit on uploads
        self.stopping = False
        self.agents, self.key_budgets = Agents(), KeyBudgets()
        self.agents_client: SignedClient | None = None  # if they make requests
        self.audio_models = AudioModels()
        self.recogniser: RecogniserInfo | None = None
        self.turn_model: str | None = None  # its name
        self.monitor = LoopMonitor(self.name)
        self.lags = RecentLags()  # of the whole server, as of the last second
        self.voices = Voices(options.data_dir)
        count_failure = partial(coordinator.count, "recording_failures")
        self.recordings = Recordings(options, partial(asyncio.get_running_loop().call_soon_threadsafe, count_failure))

    def slot(self, owner: Owner, call_id: str, on_queued: OnQueued | None = None) -> AbstractAsyncContextManager[None]:
        """Raises `EndOfCallError`."""
        return self.coordinator.slot(owner, call_id, self.number, on_queued)

    def use_agents(self, agents: Agents) -> None:
        self.agents, self.agents_client = agents, SignedClient(agents.key) if agents.key else None

    def describe(self, engine: EngineInfo) -> EngineInfo:
        """What a caller gets from that engine on this server."""
        if self.turn_model:
            engine = replace(engine, details={"turn_model": self.turn_model, **engine.details})
        if not self.recogniser:
            return engine
        return replace(engine, transcripts=True, details={"recogniser": self.recogniser.name, **engine.details})

    async def call_options(self, start: Start, owner: Owner) -> tuple[CallOptions, list[Notice]]:
        """With the stored voice that `start` names. Raises `BadInputError`."""
        options = start.options_for(self.engine.info)
        try:
            voice = None if start.voice_name is None else await self.voices.read(owner.name, start.voice_name)
        except BadInputError as error:
            if not start.any_voice:
                raise
            return options, [Notice("unknown_voice", f"{error} The call has the default voice.")]
        return options if voice is None else replace(options, voice=voice), []
