"""The spoken part of a call: its conversation with the engine, the floor between the two, and its tools."""

import secrets
from dataclasses import replace

from duplex_model.engine import Conversation, Input, Instruct, Notice, ReplyChunk, Transcript, UnitResult, Usage
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.events import Answer, Cancel, Event, Observer, Played, Start, Truncate
from duplex_server.session.context import Services
from duplex_server.session.tools import ToolPass
from duplex_server.turn_taking.floor import Caller, Floor
from duplex_server.turn_taking.settings import TurnSettings

_NO_TOOLS = Notice("unsupported", "This engine cannot call tools. The CPU engine can with --llm-url.")
_NO_TRANSCRIPTS = Notice("unsupported", "This server has no recogniser, and gives no transcripts.")
_DEAF_TOOLS = Notice("unsupported", "This server has no recogniser, so only typed text can lead to a tool call.")
_SEED_BITS = 53  # what every reader of JSON keeps exactly


class SpokenCall:
    floor: Floor

    def __init__(self, services: Services, start: Start) -> None:
        self._services, self._start = services, start
        self._engine = start.engine_for(services.engine.info)
        self.info = services.shared.ears.describe(self._engine)
        self.usage = Usage()
        self._conversation: Conversation | None = None
        self._tool_pass: ToolPass | None = None
        self._recorder: Observer | None = None

    async def open(self) -> list[Notice]:
        """Raises `BadInputError`. Nothing is told before `run`."""
        services, start, engine = self._services, self._start, self._engine
        options, notices = await services.options_of(start)
        if services.shared.recordings.on and options.settings.get("seed") is None:  # a replay needs to know it
            options = replace(options, settings={**options.settings, "seed": secrets.randbits(_SEED_BITS)})
        self._start = replace(start, options=options)
        settings = TurnSettings.parse(options.settings)
        services.shared.ears.check_language(settings.language)
        others = {name: value for name, value in options.settings.items() if name not in TurnSettings.model_fields}
        conversation = self._conversation = await services.engine.open(replace(options, settings=others))
        self.usage = conversation.prompt_usage
        caller = Caller(self._tell, services.spawn, start.flushes, start.ducks, start.marks_speech)
        self.floor = Floor(conversation, engine, services.shared.ears, settings, caller)
        if start.transcripts:
            self.floor.transcribe()
            notices += [] if self.info.transcripts else [_NO_TRANSCRIPTS]
        return notices + self._offer_tools(Instruct(options.system_prompt, options.tools))

    def record(self, call_id: str) -> list[Observer]:
        """After `open`. Gives the call's recorder, if the server records."""
        recordings = self._services.shared.recordings
        if not recordings.on:
            return []
        self._recorder = recordings.begin(call_id, self._services.owner, self.info, self._start)
        self.floor.transcribe()
        return [self._recorder]

    async def run(self) -> None:
        assert self._conversation
        async for output in self._conversation.outputs():
            if isinstance(output, UnitResult | ReplyChunk):
                self.usage += output.usage
                await self._tell(self.floor.pass_on(Answer(output, self.usage)))
            else:
                await self._tell(output)
        raise EndOfCallError(Cause.HUNG_UP)

    async def take(self, request: Input | Played | Cancel | Truncate) -> None:
        if self._tool_pass:
            self._tool_pass.take(request)
        elif isinstance(request, Instruct):
            for notice in self._offer_tools(request):
                await self._tell(notice)
        await self.floor.take(request)

    async def close(self) -> None:
        if self._conversation:
            self.floor.close()
            await self._conversation.close()

    def _offer_tools(self, instruct: Instruct) -> list[Notice]:
        if instruct.tools and not self._engine.tools:
            return [_NO_TOOLS]
        if not instruct.tools or self._engine.calls_tools_itself:
            return []
        self._tool_pass = ToolPass(self._services.engine, self._services.shared.tool_passes, instruct, self._tell)
        self._services.spawn(self._tool_pass.run())
        self.floor.transcribe()
        return [] if self.info.transcripts else [_DEAF_TOOLS]

    async def _tell(self, event: Event) -> None:
        if self._tool_pass:
            self._tool_pass.pass_on(event)
        if self._recorder and self._is_only_for_the_record(event):
            self._recorder.pass_on(event)
        else:
            await self._services.tell(event)

    def _is_only_for_the_record(self, event: Event) -> bool:
        if self._start.transcripts or self._engine.transcripts or self._tool_pass:
            return False
        return isinstance(event, Transcript) or (isinstance(event, Notice) and event.code == "transcript_lost")
