"""Runs an agent in a call: its greeting, its tools and its hanging up."""

import asyncio
import logging
from collections.abc import Sequence
from datetime import UTC, datetime

import orjson

from duplex_model.engine import Calls, Note, Notice, Respond, Text, ToolCall, Transcript
from duplex_server import limits
from duplex_server.agents.file import HANG_UP, Agent, HttpTool
from duplex_server.agents.signed_http import RequestFailedError, SignedClient
from duplex_server.errors import Cause
from duplex_server.events import Answer, Event, Flush, Preset, Request
from duplex_server.session.control import CallControl
from duplex_server.telemetry import logs

log = logging.getLogger(__name__)

_CHECK_S = 0.05
_GOODBYE_DUE_S = 10.0
_ARRIVAL_S = 0.5  # for the goodbye's last samples to cross the network and leave the loudspeaker
_FAILED = Notice("tool_failed", "One of the agent's tools failed. The server's log has the cause.")
_NOT_YET = "The call goes on, since the caller has yet to hear the other result."
_ENDING = "The call ends after the goodbye, unless the caller speaks again."


class AgentRunner:
    """An `Observer`. Nothing here holds up the call's audio."""

    def __init__(self, call: CallControl, agent: Agent, preset: Preset, http: SignedClient | None) -> None:
        self._call, self._agent, self._preset, self._http = call, agent, preset, http
        self._rounds = 0  # of tools, since the caller's latest words
        self._requests = self._reply = 0
        self._caller_spoke = False  # since the model asked to hang up
        if agent.greeting:
            call.spawn(call.request(self.saying(agent.greeting)))

    def saying(self, text: str) -> Respond:
        return Respond.saying(self._agent.dated(text, datetime.now(UTC)))

    def on_request(self, request: Request) -> None:
        if isinstance(request, Text) or (isinstance(request, Note) and request.role == "user"):
            self._rounds, self._caller_spoke = 0, True

    def on_event(self, event: Event) -> None:
        match event:
            case Transcript(text) if text:
                self._rounds, self._caller_spoke = 0, True
            case Flush():
                self._caller_spoke = True
            case Answer(reply=int(reply)):
                self._reply = reply
            case Calls(calls):
                names = {tool.name for tool in self._preset.server_tools}
                if own := [call for call in calls if call.name in names]:
                    self._caller_spoke = False
                    only_hangs_up = all(self._hangs_up(call) for call in calls)
                    self._call.spawn(self._hang_up(own) if only_hangs_up else self._answer(own))

    def _hangs_up(self, call: ToolCall) -> bool:
        return self._agent.can_hang_up and call.name == HANG_UP.name

    async def _answer(self, calls: Sequence[ToolCall]) -> None:
        self._rounds += 1
        results = await asyncio.gather(*map(self._result, calls))
        notes = (Note("tool", result, call) for call, result in zip(calls, results, strict=True))
        await self._call.request(*notes, Respond(tools=None if self._rounds < limits.TOOL_ROUNDS else ()))

    async def _result(self, call: ToolCall) -> str:
        if self._hangs_up(call):
            return _NOT_YET
        tool = next(tool for tool in self._agent.tools if tool.name == call.name)
        try:
            arguments = orjson.loads(call.arguments or "{}")
        except orjson.JSONDecodeError:
            arguments = None
        if not isinstance(arguments, dict):
            return "The function was not run, since its arguments must be a JSON object."
        if missing := [name for name in tool.required if arguments.get(name) in (None, "")]:
            return f"The function was not run. Ask the caller for this first: {', '.join(missing)}."
        try:
            return await self._post(tool, arguments)
        except RequestFailedError as error:
            log.warning("A tool failed. %s", error, extra=logs.fields(agent=self._preset.agent, tool=tool.name))
            await self._call.send(_FAILED)
            return f"The function failed. {error} Tell the caller that you could not confirm it."

    async def _post(self, tool: HttpTool, arguments: object) -> str:
        assert self._http
        self._requests += 1
        call, preset = self._call, self._preset
        about = {"call_id": call.id, "key": call.key_name, "agent": preset.agent, "metadata": preset.metadata}
        body = orjson.dumps({"type": "tool.call", **about, "name": tool.name, "arguments": arguments})
        message_id = f"tool_{self._call.id}_{self._requests}"
        answer = await self._http.post(tool.url, message_id, body, tool.timeout_seconds, limits.TOOL_RESULT_BYTES)
        return answer.decode(errors="replace").strip() or "Done."

    async def _hang_up(self, calls: Sequence[ToolCall]) -> None:
        """A reply that is playing is the goodbye. A caller who speaks before its end keeps the call."""
        clock, before = asyncio.get_running_loop().time, self._reply
        goodbye = [] if self._call.is_playing else [self.saying(self._agent.goodbye)]
        await self._call.request(*(Note("tool", _ENDING, call) for call in calls), *goodbye)
        due_at, quiet_at = clock() + _GOODBYE_DUE_S, clock()
        while clock() - quiet_at < _ARRIVAL_S:
            await asyncio.sleep(_CHECK_S)
            if self._caller_spoke:
                return
            if not self._call.is_quiet or (goodbye and self._reply == before and clock() < due_at):
                quiet_at = clock()
        self._call.end(Cause.SERVER_HUNG_UP, "The agent has hung up.")
