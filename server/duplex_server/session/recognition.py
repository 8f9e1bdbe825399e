"""A call's use of the recogniser and the turn model: transcripts, words over a reply, and verdicts on pauses."""

from collections.abc import Awaitable, Callable
from functools import partial

from duplex_model.engine import AskWords, EngineInfo, Notice, Transcript
from duplex_model.errors import BadInputError
from duplex_model.speech.end_of_turn import CandidateEnd
from duplex_model.speech.partial_transcript import PartialTranscript
from duplex_server.session.context import ServerContext
from duplex_server.session.task_scope import TaskScope
from duplex_server.session.transcriber import Transcriber
from duplex_server.turn_taking.overlap import PartialRequest
from duplex_server.turn_taking.tracker import TurnTracker
from duplex_server.turn_taking.verdicts import Verdicts


class Recognition:
    def __init__(
        self, context: ServerContext, tasks: TaskScope, engine: EngineInfo, tracker: TurnTracker, language: str | None
    ) -> None:
        """Raises `BadInputError`."""
        if context.recogniser and language not in (None, "auto", *context.recogniser.languages):
            raise BadInputError(f"The recogniser has no language {str(language)[:16]!r}. Give a code such as en or zh.")
        self.language = language
        self.transcriber: Transcriber | None = None
        self.verdicts = Verdicts(context.coordinator.end_of_turn_probability, engine_has_words=engine.transcripts)
        self._context, self._tasks, self._engine, self._tracker = context, tasks, engine, tracker
        if context.turn_model:
            tasks.spawn(self.verdicts.run())

    @property
    def is_awaited(self) -> bool:
        """Whether the client, a backend or tools wait for the transcripts."""
        return bool(self.transcriber and self.transcriber.awaited)

    def transcribe(self, send: Callable[[Transcript | Notice], Awaitable[None]], *, awaited: bool) -> bool:
        """Returns whether the call has transcripts from now on."""
        if self._engine.transcripts or not self._context.recogniser:
            return self._engine.transcripts
        if not self.transcriber:
            self.transcriber = Transcriber(self._context.coordinator, self.language)
            self._tracker.emits_utterances = True
            self._tasks.spawn(self.transcriber.run(send))
        self.transcriber.awaited |= awaited
        return True

    def judge(self, pause: CandidateEnd) -> list[AskWords]:
        """Returns what to send to the engine."""
        speech = self._tracker.open_utterance
        return self.verdicts.ask(pause, partial(self.transcriber.words_so_far, speech) if self.transcriber else None)

    async def words_of(self, request: PartialRequest) -> PartialTranscript | str | None:
        """None if the recogniser has failed or has no time."""
        if not request.thorough:
            return await self._context.coordinator.transcribe_partial(request.samples, self.language)
        words = await self._context.coordinator.recognise(request.samples, self.language, False)
        return words.text if words else None
