"""Applies a call's `Preset` to its requests and events, whatever the protocol."""

from dataclasses import replace

from duplex_model.engine import CallOptions, Calls, Instruct, Note, Respond, Tool
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.events import Check, Event, IdleTimeout, Preset, Request, Start


def from_caller(preset: Preset, request: Request, *, has_preset: bool) -> list[Request]:
    """What takes the place of a caller's own request. Raises `EndOfCallError`.

    With `has_preset`, the protocol has itself applied the preset to the session's tools, voice, settings and rules.
    """
    if isinstance(request, Start) and not has_preset:
        return _start(preset, request)
    if not preset.locked:
        return [request]
    match request:
        case Note("system", item=item):
            return [preset.refusal("a system message", item)]
        case Note(call=call, item=item) if call and any(tool.name == call.name for tool in preset.server_tools):
            return [preset.refusal("a call or result of the agent's tool", item)]
        case Respond(instructions):
            refused = [preset.refusal("a reply's instructions")] * bool(instructions.strip())
            return [*refused, Respond(number=request.number)]
        case Instruct() if not has_preset:
            return [preset.refusal("a change of the prompt or the tools")]
    return [request]


def for_engine(preset: Preset, request: Request) -> Request:
    """Adds what the caller must not see."""
    match request:
        case Start(options) | Check(options):
            return replace(request, options=_completed(preset, options))
        case Instruct(prompt, tools):
            return replace(request, system_prompt=_prompt(preset, prompt), tools=_tools(preset, tools))
    return request


def for_client(preset: Preset, event: Event) -> Event | None:
    """Without the calls that the server runs itself."""
    if not (isinstance(event, Calls) and preset.server_tools):
        return event
    own = {tool.name for tool in preset.server_tools}
    calls = tuple(call for call in event.calls if call.name not in own)
    return replace(event, calls=calls) if calls else None


def _start(preset: Preset, start: Start) -> list[Request]:
    options, refused = start.options, False
    if preset.locked:
        if start.chats or preset.realtime_session.get("type") == "transcription":
            raise EndOfCallError(Cause.FORBIDDEN, "The call's token or agent does not allow this kind of session.")
        has_clip = not isinstance(options.voice, str | None) or options.speech_voice is not None
        refused = bool(options.system_prompt or options.tools or has_clip)
        settings = {**options.settings, **preset.settings}
        options = replace(options, system_prompt=None, voice="default", speech_voice=None, tools=(), settings=settings)
        start = replace(start, voice_name=None)
    options = replace(options, tools=options.tools or preset.tools, settings={**preset.settings, **options.settings})
    if preset.voice and start.voice_name is None and isinstance(options.voice, str | None):
        start = replace(start, voice_name=preset.voice, any_voice=True)
    turns = [] if start.chats else [preset.rules, IdleTimeout(preset.idle_s) if preset.idle_s else None]
    warnings = [preset.refusal("the call's own prompt, tools and voice")] * refused
    return [replace(start, options=options), *warnings, *filter(None, turns)]


def _completed(preset: Preset, options: CallOptions) -> CallOptions:
    return replace(options, system_prompt=_prompt(preset, options.system_prompt), tools=_tools(preset, options.tools))


def _prompt(preset: Preset, own: str | None) -> str | None:
    return own or preset.instructions or own


def _tools(preset: Preset, own: tuple[Tool, ...]) -> tuple[Tool, ...]:
    taken = {tool.name for tool in preset.server_tools}
    return *preset.server_tools, *(tool for tool in own if tool.name not in taken)
