"""A server's agents, and the choice of one for a call."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime

from duplex_model.cascade.options import HOW_TO_GET_TOOLS
from duplex_model.engine import CallOptions
from duplex_model.errors import BadInputError, StartupError
from duplex_server.agents.file import Agent, read_agents
from duplex_server.agents.signed_http import signing_key
from duplex_server.engine.client import EngineClient
from duplex_server.errors import Cause, EndOfCallError, quoted
from duplex_server.events import Preset
from duplex_server.options import ServerOptions
from duplex_server.options.data_dir import data_folder, stored_secret

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Agents:
    by_name: Mapping[str, Agent] = field(default_factory=dict)
    key: bytes = field(default=b"", repr=False)  # signs their requests, if they make any

    @classmethod
    def load(cls, options: ServerOptions, *, signs: bool = True) -> "Agents":
        """Raises `StartupError`."""
        agents = read_agents(options.agents) if options.agents else {}
        if not (signs and any(agent.webhook or agent.tools for agent in agents.values())):
            return cls(agents)
        return cls(agents, signing_key((options.webhook_secret or "").strip() or _own_secret(options)))

    def choose(self, preset: Preset, asked: str, model: str) -> None:
        """Applies the token's agent, or the one `asked` for, or any that `model` names. Raises `EndOfCallError`."""
        if asked and asked != preset.agent and (preset.agent or preset.locked):
            raise EndOfCallError(Cause.FORBIDDEN, f"The token does not allow the agent {quoted(asked)}.")
        if name := preset.agent or asked:
            self._apply(preset, self.checked(name))
        else:
            self.choose_by_model(preset, model)

    def choose_by_model(self, preset: Preset, model: str) -> None:
        if model in self.by_name and not preset.locked:
            self._apply(preset, model)

    def checked(self, name: str) -> str:
        """Raises `EndOfCallError`."""
        if name not in self.by_name:
            raise EndOfCallError(Cause.BAD_REQUEST, f"There is no agent {quoted(name)}. GET /v1/agents lists them.")
        return name

    def _apply(self, preset: Preset, name: str) -> None:
        agent = self.by_name[name]
        own = agent.dated(agent.instructions, datetime.now(UTC))
        preset.instructions = f"{own}\n\n{preset.instructions}" if preset.instructions else own
        preset.server_tools, preset.voice = agent.declared_tools, preset.voice or agent.voice
        preset.settings = {**({"language": agent.language} if agent.language else {}), **preset.settings}
        preset.agent, preset.locked = name, True

    async def check(self, engine: EngineClient, languages: Collection[str] | None) -> None:
        """Raises `StartupError` for an agent that no call could start with. `languages` are the recogniser's."""
        for name, agent in self.by_name.items():
            if languages and agent.language not in (None, "auto", *languages):
                raise StartupError(f"[{name}] of --agents has a language that the recogniser lacks.", "Correct it.")
            if agent.declared_tools and not engine.info.tools:
                log.warning(
                    "[%s] can neither use its tools nor hang up, since this engine has no tools. %s",
                    name,
                    HOW_TO_GET_TOOLS,
                )
            try:
                await engine.check(
                    CallOptions(agent.dated(agent.instructions, datetime.now(UTC)), tools=agent.declared_tools)
                )
            except BadInputError as error:
                raise StartupError(f"[{name}] of --agents: {error}", "Shorten it, or raise --window-tokens.") from None


def _own_secret(options: ServerOptions) -> str:
    path = data_folder(options.data_dir) / "webhook-secret"
    try:
        secret = stored_secret(path)
    except OSError as error:
        cause = f"Cannot keep a secret for the agents' requests in {path}: {error.strerror}."
        raise StartupError(cause, "Set DUPLEX_WEBHOOK_SECRET, or correct --data-dir.") from None
    log.info("The agents' requests are signed with the secret in %s", path)
    return secret
