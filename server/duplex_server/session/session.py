"""One call from the queue to its end, whatever the transport, the protocol or the engine."""

import asyncio
import secrets
from collections.abc import Callable, Coroutine, Iterable
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

from duplex_model.cascade.options import HOW_TO_GET_TOOLS
from duplex_model.engine import (
    INPUT_RATE,
    Audio,
    AudioStalled,
    CallOptions,
    Conversation,
    Edit,
    EndOfTurn,
    EngineInfo,
    Frames,
    Hold,
    Instruct,
    Interrupt,
    Note,
    Notice,
    ReplyChunk,
    Respond,
    Text,
    Tool,
    Transcript,
    UnitResult,
    Usage,
    Words,
)
from duplex_model.errors import BadInputError
from duplex_model.fairness import CALLER, Caller
from duplex_model.speech.activity import FRAME_SAMPLES
from duplex_model.speech.end_of_turn import CandidateEnd
from duplex_server import limits
from duplex_server.auth.keys import Owner
from duplex_server.errors import Cause, EndOfCallError, no_such_call
from duplex_server.events import (
    Acknowledge,
    Acknowledged,
    Admitted,
    Answer,
    AudioLost,
    BufferedAudio,
    CancelOutOfBand,
    ChatInput,
    Check,
    Checked,
    Duck,
    Ended,
    Event,
    Flush,
    HangUp,
    IdleTimeout,
    Lead,
    Observer,
    OutOfBand,
    Pause,
    Played,
    Preset,
    ProtocolName,
    ProtocolOutput,
    Queued,
    Request,
    Resume,
    Socket,
    Speech,
    Start,
    Started,
    WireProtocol,
)
from duplex_server.protocols.openai.messages import Transcription
from duplex_server.protocols.openai.protocol import OpenAIProtocol
from duplex_server.protocols.openai.session import SessionConfig
from duplex_server.protocols.wire_json import Json
from duplex_server.session import timeouts, transcriber
from duplex_server.session.agent import AgentRunner
from duplex_server.session.chat_mode import ChatHandler
from duplex_server.session.context import ServerContext
from duplex_server.session.history import HistoryWriter
from duplex_server.session.last_words import LastWords
from duplex_server.session.out_of_band import OutOfBandResponses
from duplex_server.session.outage import AUDIO_STOPPED_S, Outage
from duplex_server.session.pacer import Pacer
from duplex_server.session.preset import for_client, for_engine, from_caller
from duplex_server.session.recognition import Recognition
from duplex_server.session.sidebands import Sidebands
from duplex_server.session.silence import SilenceWatch
from duplex_server.session.task_scope import TaskScope
from duplex_server.session.tools import ToolPass
from duplex_server.session.transcript import CallTranscript
from duplex_server.telemetry import logs
from duplex_server.telemetry.latency import AudioClock, LatencyObserver
from duplex_server.telemetry.playout import CallLead
from duplex_server.transports.early_messages import EarlyMessages
from duplex_server.transports.rate_limiter import RateLimiter
from duplex_server.transports.resumable import ResumableConnection
from duplex_server.turn_taking.controller import (
    Action,
    AwaitVerdict,
    TurnController,
    TurnSettings,
    without_turn_settings,
)
from duplex_server.turn_taking.overlap import PartialRequest
from duplex_server.turn_taking.tracker import Utterance

_NO_TOOLS = Notice("unsupported", f"This engine cannot call tools. {HOW_TO_GET_TOOLS}")
_NO_TRANSCRIPTS = Notice("unsupported", "This server has no recogniser, and gives no transcripts.")
_ONLY_TYPED_TOOLS = Notice("unsupported", "This server has no recogniser, so only typed text can lead to a tool call.")
_STRAY_RESUME = Notice("unknown_event", "A request to resume belongs on a connection opened for that.")
_SEED_BITS = 53  # what every reader of JSON keeps exactly
_LEAST_AUDIO_SAMPLES = INPUT_RATE // 500  # a message with less counts as any other event
_LEAST_AUDIO_BYTES = 100
_ACKNOWLEDGE_S = 1.0
_SILENT_FRAMES = 8
_GREETING_WAIT_S = 0.5  # for a client to say which audio it wants, if its protocol has no start of its own


class Session:
    """One task reads the client and one reads the engine. The first error or `end` stops every task."""

    _engine: EngineInfo
    _turns: TurnController  # once there is a conversation
    _recognition: Recognition  # likewise
    _latency: LatencyObserver  # likewise

    def __init__(
        self, context: ServerContext, socket: Socket, protocol: WireProtocol, owner: Owner, preset: Preset
    ) -> None:
        self.id, self.owner, self._preset = secrets.token_hex(8), owner, preset
        self._context, self._protocol, self._clock = context, protocol, asyncio.get_running_loop().time
        self._writer = HistoryWriter()
        self._transcript = CallTranscript(context, self._writer, self.id, owner.name, protocol.name, preset)
        protocol.attach(self._writer.history, preset)
        self._sidebands = Sidebands(protocol)
        self._connection = ResumableConnection(socket, protocol, self._sidebands.on_encoded)
        self._input = asyncio.Lock()  # held for each message of the caller's or a backend's
        self._callers = Instruct(None)  # the prompt and the tools, without the preset's own
        self._early = EarlyMessages(self._connection.receive, protocol)
        self._tasks = TaskScope(self.id)
        self._observers: list[Observer] = []
        self._audio_clock = AudioClock(self._clock)
        self._usage = Usage()
        self._started = False
        self._chat: ChatHandler | None = None
        self._conversation: Conversation | None = None
        self._tool_pass: ToolPass | None = None
        self._runs_tool_pass = False  # from when the call first has tools
        self._recorder: Observer | None = None
        self._pacer: Pacer | None = None
        self._lead: CallLead | None = None
        self._pause: asyncio.Task[None] | None = None
        self._outage = Outage(self._clock, context.audio_models.new_detector)
        self._held = False  # by a pause or an outage
        self._audio_timer: asyncio.TimerHandle | None = None

    async def run(self, on_admitted: Callable[[], None]) -> None:
        logs.CALL_ID.set(self.id)
        CALLER.set(Caller(self.owner.name, self.id))
        began = self._clock()
        async with AsyncExitStack() as held:
            self.spawn(self._serve(held, on_admitted))
            try:
                await self._tasks.wait()
            finally:
                end = await self._tasks.close() or EndOfCallError(Cause.SHUTDOWN)  # if this task was cancelled
                self._expect_audio(None)
                if self._conversation:
                    await self._conversation.close()
                    self._conversation = None
                    await self._writer.send_edits(self._send_edit, self._observe)  # for the recording
                    await self._transcript.finish(end.cause, self._turns.playback, self._recognition.language)
                usage = self._chat.usage if self._chat else self._usage
                self._observe(ended := Ended(end.cause, str(end), usage, end.retry_after_s))
                self._observers = []  # some refer back to the session
        # The slot is free by now, so a caller who redials at once gets it.
        cause, seconds = end.cause.name.lower(), round(self._clock() - began, 1)
        self._context.coordinator.count("calls_ended", cause)
        logs.calls.info("Call ended", extra=logs.fields(cause=cause, seconds=seconds, key=self.owner.name))
        await self._connection.close(ended, end.cause)

    def end(self, cause: Cause, message: str = "", retry_after_s: int | None = None) -> None:
        self._tasks.end(EndOfCallError(cause, message, retry_after_s))

    def warn(self, notice: Notice) -> None:
        if self._observers:  # it has a slot
            self._send_soon(notice)

    async def resume(self, socket: Socket, request: Resume) -> bool:
        """False if the token is refused. Otherwise this returns when the call has done with `socket`."""
        if self._tasks.over or not self._conversation or not self._connection.accept_token(request.token):
            return False
        logs.CALL_ID.set(self.id)
        logs.calls.info("Call resumed")
        try:
            await self._connection.take_over(socket, request.last_seq, self._turns.playback.repeat)
        except EndOfCallError as error:
            self.end(error.cause, str(error))
        await self._connection.until_released(socket)
        return True

    # For the call's backend, and for the parts that act as one

    @property
    def is_live(self) -> bool:
        """Whether it has a slot, and is no chat."""
        return bool(self._observers) and not (self._chat or self._tasks.over)

    @property
    def key_name(self) -> str:
        return self.owner.name

    @property
    def is_playing(self) -> bool:
        return self._turns.playback.under_way

    @property
    def is_quiet(self) -> bool:
        return self._turns.is_quiet and not self._held

    def describe(self) -> Json:
        return self._transcript.call

    def transcript(self) -> bytes:
        if self._conversation:  # whoever asks once will want the rest
            self._transcribe(awaited=False)
        return self._transcript.json()

    async def attach(self, socket: Socket, name: ProtocolName) -> None:
        """Returns when the sideband has closed. Raises `EndOfCallError` if the call does not take it."""
        if not self.is_live:
            raise no_such_call()
        if not (self._conversation or name == self._protocol.name):
            raise EndOfCallError(Cause.NO_SUCH_CALL, "The call has not started yet. Try again shortly.")
        protocol, limiter = self._sidebands.protocol_for(name, self._new_view), self._new_limiter()
        if self._conversation:
            self._transcribe(awaited=True)
        logs.CALL_ID.set(self.id)
        CALLER.set(Caller(self.owner.name, self.id))
        await self._sidebands.serve(socket, protocol, self._from_sideband, limiter)

    async def request(self, *requests: Request) -> None:
        await self._from_backend(lambda: requests)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        return self._tasks.spawn(work)

    async def _from_sideband(self, decode: Callable[[], Iterable[Request]]) -> None:
        """In a task of the call's, so that a sideband that closes leaves nothing half done."""
        await asyncio.wait([self.spawn(self._from_backend(decode))])

    async def _from_backend(self, decode: Callable[[], Iterable[Request]]) -> None:
        async with self._input:
            for request in decode():
                await self._on_request(request, from_backend=True)

    def _new_view(self) -> OpenAIProtocol:
        session = SessionConfig(self._callers.system_prompt, self._callers.tools, transcription=Transcription())
        return OpenAIProtocol.view(self.id, self._engine, self._writer.history, self._preset, session)

    # From the client

    async def _serve(self, held: AsyncExitStack, on_admitted: Callable[[], None]) -> None:
        context = self._context
        await held.enter_async_context(context.slot(self.owner, self.id, self._on_queued))
        on_admitted()
        if context.engine.info.whole_units:
            self._early.start(self.spawn)
            await context.coordinator.stagger()
        await self._early.stop()
        self._observers = [timeouts.TimeLimits(context.options, context.audio_models, self.warn, self.spawn)]
        if self._protocol.starts_promptly:
            self.spawn(timeouts.limit_start(lambda: self._started))
        engine = context.describe(context.engine.info)
        await self.send(Admitted(engine, context.recordings.on, self.id, context.options.max_call_seconds))
        if self._preset.agent:
            self.spawn(self._start_for_agent())
        await self._read_client()

    async def _start_for_agent(self) -> None:
        await asyncio.sleep(_GREETING_WAIT_S)
        await self._from_backend(self._protocol.start_now)

    def _new_limiter(self) -> RateLimiter:
        return RateLimiter(self._context.key_budgets.of(self.owner.name))

    def _on_queued(self, queued: Queued) -> None:
        self._early.start(self.spawn)
        self._send_soon(queued)

    async def _read_client(self) -> None:
        limiter, monitor = self._new_limiter(), self._context.monitor
        while True:
            asked_at = self._clock()
            message = await self._early.receive()
            self._audio_clock.on_message(self._clock() - asked_at, monitor.stall_s)
            self._outage.on_message(self._clock() - asked_at)
            if self._held or self._outage.active:
                await self._update_hold()
            await limiter.wait_if_large(len(message))
            requests = samples = frames = 0
            async with self._input:
                for request in self._protocol.decode(message):
                    requests, frames = requests + 1, frames + isinstance(request, Frames)
                    samples += len(request.samples) if isinstance(request, Audio | BufferedAudio) else 0
                    await self._from_caller(request)
            buffered = not requests and len(message) >= _LEAST_AUDIO_BYTES  # by the protocol, for a later commit
            is_audio = buffered or samples >= _LEAST_AUDIO_SAMPLES
            await limiter.spend(len(message), is_audio=is_audio, has_frames=frames > 0)

    async def _from_caller(self, request: Request) -> None:
        if isinstance(request, Start) and not self._started:
            self._context.agents.choose_by_model(self._preset, request.model)
        for allowed in from_caller(self._preset, request, has_preset=self._protocol.name == "openai"):
            for each in self._outage.filter(allowed):
                await self._on_request(each)

    async def _on_request(self, request: Request, *, from_backend: bool = False) -> None:
        if self._pause and isinstance(request, Audio | AudioStalled | Frames | Interrupt | Played):
            return
        if isinstance(request, Instruct):
            self._callers = request
        elif isinstance(request, Start) and not self._started:
            self._callers = Instruct(request.options.system_prompt, request.options.tools)
        request = given = for_engine(self._preset, request)
        if self._conversation:
            request = self._writer.on_request(request, from_backend=from_backend)
            if request is not given and isinstance(request, Text | Note):
                self._sidebands.on_item(self._writer.history.find(request.item))
            await self._writer.send_edits(self._send_edit, self._send_soon)
        for observer in self._observers:
            observer.on_request(request)
        match request:
            case Audio() | AudioStalled() if self._conversation:
                self._expect_audio(None)
                await self._perform(self._turns.on_request(request))
                self._expect_audio(AUDIO_STOPPED_S)
            case HangUp(reason):
                raise EndOfCallError(Cause.HUNG_UP, reason)
            case Start():
                await self._start(request)
            case IdleTimeout() if self._conversation:
                self._turns.always_detects = True
            case BufferedAudio() | OutOfBand() | CancelOutOfBand():
                pass  # these are only for the observers
            case Notice() | ProtocolOutput():
                await self.send(request)
            case Check(options):
                await self._check(options)
            case Resume():
                await self.send(_STRAY_RESUME)
            case _ if self._chat:
                await self._chat.on_request(request, self.send, self._tasks)
            case _ if not self._conversation:
                await self.send(Notice("not_started", "Input before the call's start is ignored."))
            case Acknowledged(seq):
                self._connection.acknowledge(seq)
            case Pause(paused):
                await self._set_pause(paused)
            case _:
                assert not isinstance(request, ChatInput | AudioLost | IdleTimeout)
                if isinstance(request, Instruct | Respond):
                    await self._send_all(self._offer_tools(request.tools))
                if self._tool_pass:
                    self._tool_pass.on_request(request)
                if self._pause and isinstance(request, Text):
                    await self._set_pause(False)
                await self._perform(self._turns.on_request(request))
        if isinstance(request, Pause | Text) and self._conversation:
            await self._update_hold()

    async def _check(self, options: CallOptions) -> None:
        try:
            await self._context.engine.check(without_turn_settings(options))
        except BadInputError as error:
            await self.send(Checked(str(error)))
        else:
            await self.send(Checked())

    # The start

    async def _start(self, start: Start) -> None:
        if self._started:
            await self.send(Notice("already_started", "The call has started, and keeps its first options."))
            return
        self._started, context = True, self._context
        self._engine = start.engine_for(context.engine.info)
        if start.only_transcribes:
            if not context.recogniser:
                raise BadInputError("This server has no recogniser, so it has no transcription sessions.")
            self._engine = replace(self._engine, transcripts=False, turn_based=False, whole_units=False, tools=False)
        options, notices = await context.call_options(start, self.owner)
        if start.chats:
            self._chat = ChatHandler(context, options)
        else:
            if context.recordings.on and options.settings.get("seed") is None:  # a replay needs to know it
                options = replace(options, settings={**options.settings, "seed": secrets.randbits(_SEED_BITS)})
            notices += await self._open_conversation(replace(start, options=options))
        logs.calls.info("Call started", extra=logs.fields(key=self.owner.name))
        resume_token = self._connection.make_resumable() if start.resumable else None
        await self._send_all([Started(self.id, context.describe(self._engine), self._usage, resume_token), *notices])
        if self._conversation:
            self.spawn(self._read_engine(self._conversation))
            self._start_observers(start, options)
        self._outage.full_duplex = self._engine.whole_units and not options.half_duplex
        if self._conversation and start.resumable:
            self._observers.append(self._outage)
            self.spawn(self._watch_connection())
            self.spawn(self._acknowledge_regularly())

    async def _open_conversation(self, start: Start) -> list[Notice]:
        """Raises `BadInputError`."""
        context, options, engine = self._context, start.options, self._engine
        settings = TurnSettings.parse(options.settings)
        models = {"has_recogniser": context.recogniser is not None, "has_turn_model": context.turn_model is not None}
        self._turns = TurnController(start, settings, engine, context.audio_models, self._clock, **models)
        self._turns.is_busy = context.monitor.is_busy
        self._recognition = Recognition(context, self._tasks, engine, self._turns.tracker, settings.language)
        if start.only_transcribes:
            self._conversation = transcriber.NoConversation()
        else:
            self._conversation = await context.engine.open(without_turn_settings(options))
        self._latency = LatencyObserver(self.id, self._audio_clock, context.coordinator.on_timing, self.key_name)
        self._observers.append(self._latency)
        if start.leads and engine.whole_units and not options.half_duplex:  # other speech comes ahead of its time
            self._lead = CallLead(engine.playback_buffer_ms, self.key_name)
        self._usage, notices = self._conversation.prompt_usage, []
        if start.transcripts and not self._transcribe(awaited=True):
            notices.append(_NO_TRANSCRIPTS)
        if self._preset != Preset() or self._sidebands.any_attached:  # a backend will want the transcript
            self._transcribe(awaited=True)
        if engine.tools and not engine.calls_tools_itself:
            self._tool_pass = ToolPass(context, self._writer.history, Instruct(options.system_prompt, options.tools))
        notices += self._offer_tools(options.tools)
        if context.recordings.on:
            self._recorder = context.recordings.begin(
                self.id, self.owner.name, self._protocol.name, context.describe(engine), start
            )
            self._observers.append(self._recorder)
            self._transcribe(awaited=False)
        self._transcript.has_all_speech = engine.transcripts or self._recognition.transcriber is not None
        return notices

    def _start_observers(self, start: Start, options: CallOptions) -> None:
        context, history = self._context, self._writer.history
        silence = SilenceWatch(self, history)
        self._observers += [silence, OutOfBandResponses(context, self, history, options.system_prompt)]
        if self._preset != Preset() and context.recogniser:
            self._turns.always_detects, self._transcript.last_words = True, LastWords(self._turns.tracker)
            self._observers.append(self._transcript.last_words)
        if start.paced:
            self._pacer = Pacer(self._engine.playback_buffer_ms)
            self._observers.append(self._pacer)
            self.spawn(self._pacer.run(self.send, self._turns.playback.report))
        if (agent := context.agents.by_name.get(self._preset.agent)) and not start.only_transcribes:
            self._turns.always_detects = True
            self._observers.append(runner := AgentRunner(self, agent, self._preset, context.agents_client))
            if agent.reminder:
                silence.remind(agent.reminder_seconds, runner.saying(agent.reminder), limits.REMINDERS)

    def _offer_tools(self, tools: tuple[Tool, ...] | None) -> list[Notice]:
        if tools and not self._engine.tools:
            return [_NO_TOOLS]
        if not tools or not self._tool_pass or self._runs_tool_pass:
            return []
        self._runs_tool_pass, transcribed = True, self._transcribe(awaited=True)
        self.spawn(self._tool_pass.run(self.send, self._recognition.transcriber))
        return [] if transcribed else [_ONLY_TYPED_TOOLS]

    def _transcribe(self, *, awaited: bool) -> bool:
        return self._recognition.transcribe(self._send_transcript, awaited=awaited)

    # Turn-taking

    async def _perform(self, actions: Iterable[Action]) -> None:
        assert self._conversation
        pieces = 0
        for action in actions:
            match action:
                case Duck() | Flush() | Speech() | Notice():
                    self._send_soon(action)
                case PartialRequest():
                    self.spawn(self._recognise_overlap(action))
                case Utterance():
                    assert self._recognition.transcriber
                    await self._recognition.transcriber.add(action, self._writer.item_of(action))
                case CandidateEnd():
                    for question in self._recognition.judge(action):
                        await self._conversation.send(question)
                case AwaitVerdict(seconds):
                    await self._recognition.verdicts.wait(seconds)
                case _:
                    await self._writer.send_edits(self._send_edit, self._send_soon)
                    if isinstance(action, EndOfTurn):
                        self._writer.history.turn = None
                    await self._conversation.send(action)
                    pieces += isinstance(action, Audio)
                    if pieces > 1:  # a long message must not keep the event loop from other calls
                        await asyncio.sleep(0)

    async def _send_edit(self, edit: Edit) -> None:
        if self._conversation and self._engine.turn_based:
            await self._conversation.send(edit)
        if self._recorder:
            self._recorder.on_request(edit)

    async def _recognise_overlap(self, request: PartialRequest) -> None:
        await self._perform(self._turns.on_partial(request, await self._recognition.words_of(request)))

    def _expect_audio(self, within_s: float | None) -> None:
        if self._audio_timer:
            self._audio_timer.cancel()
            self._audio_timer = None
        if within_s and self._turns.tracker.awaits_audio:
            loop, heard_s = asyncio.get_running_loop(), self._writer.history.now_s
            self._audio_timer = loop.call_later(within_s, lambda: self.spawn(self._assume_silence(heard_s)))

    async def _assume_silence(self, heard_s: float) -> None:
        if self._writer.history.now_s > heard_s:  # audio has come at the last moment
            return
        if not self._outage.active and self._connection.silent_s <= _ACKNOWLEDGE_S:  # or the rest may still come
            await self._perform(self._turns.on_silence(_SILENT_FRAMES))
        self._expect_audio(_SILENT_FRAMES * FRAME_SAMPLES / INPUT_RATE)

    # Pauses and lost connections

    async def _set_pause(self, paused: bool) -> None:
        if paused and not self._pause:
            self._pause = self.spawn(timeouts.limit_pause(self.warn))
        elif self._pause and not paused:
            self._pause.cancel()
            self._pause = None
        self._turns.playback.hold(paused)
        await self.send(Pause(paused))

    async def _update_hold(self) -> None:
        """Keeps the reply from going on while nobody hears it, and lets it go on afterwards."""
        self._outage.update(unreachable=self._connection.unreachable, waiting_s=self._connection.waiting_s)
        self._turns.playback.in_outage = self._outage.active
        if (held := self._pause is not None or self._outage.active) != self._held:
            self._held = held
            self._audio_clock.hold(held)
            # Only a pause ends the caller's turn. After an outage, the rest of it arrives.
            await self._perform(self._turns.on_request(Hold(held)) if self._pause else [Hold(held)])

    async def _watch_connection(self) -> None:
        while True:
            await self._update_hold()
            await self._connection.next_check()

    async def _acknowledge_regularly(self) -> None:
        sending = None  # in a task, since a send can be stuck for as long as the client is away
        while self._connection.silent_s <= limits.RESUME_TIMEOUT_S:
            await asyncio.sleep(_ACKNOWLEDGE_S)
            if sending is None or sending.done():
                sending = self.spawn(self.send(Acknowledge()))
        raise EndOfCallError(Cause.DISCONNECTED)

    # To the client

    async def _read_engine(self, conversation: Conversation) -> None:
        async for output in conversation.outputs():
            if isinstance(output, UnitResult | ReplyChunk):
                self._usage += output.usage
                for speech in self._turns.before_answer(answer := Answer(output, self._usage)):
                    self._send_soon(speech)
                if self._lead and answer.unit:
                    self._announce_lead(self._lead, answer.unit)
                await self.send(self._turns.on_answer(answer))
                if self._pacer:
                    await self._pacer.wait_for_room()
            elif isinstance(output, Words):
                self._recognition.verdicts.on_words(output)
            else:
                await self.send(output)
        raise EndOfCallError(Cause.HUNG_UP)

    def _announce_lead(self, lead: CallLead, unit: UnitResult) -> None:
        lead_ms = lead.on_unit(unit, self._latency.arrival_of(unit), self._clock(), self._context.lags)
        if unit.chunk and lead_ms is not None:
            self._turns.playback.lead_ms = lead_ms
            self._queue(Lead(unit.chunk.reply, lead_ms, self._turns.playback.queued_ms))

    async def _send_transcript(self, event: Transcript | Notice) -> None:
        if self._recognition.is_awaited:
            await self.send(event)
        else:
            self._writer.on_event(event)
            if self._recorder:
                self._recorder.on_event(event)

    async def send(self, event: Event) -> None:
        self._queue(event)
        await self._connection.flush()

    async def _send_all(self, events: Iterable[Event]) -> None:
        for event in events:
            await self.send(event)

    def _send_soon(self, event: Event) -> None:
        """A congested connection must hold up neither the caller's audio nor the engine."""
        self._queue(event)
        self.spawn(self._connection.flush())

    def _queue(self, event: Event) -> None:
        self._observe(event)
        if shown := for_client(self._preset, event):
            self._connection.queue(shown)

    def _observe(self, event: Event) -> None:
        self._writer.on_event(event)
        for observer in self._observers:
            observer.on_event(event)
        if self._tool_pass:
            self._tool_pass.on_event(event)
        if isinstance(event, Notice):
            self._context.coordinator.count("warnings", event.code)
