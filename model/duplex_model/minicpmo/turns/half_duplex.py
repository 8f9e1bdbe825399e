"""One half-duplex call: the caller's turn is fed as it comes, and then answered (SPEC 9.2 and 9.3)."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from duplex_model.engine import Samples, Usage
from duplex_model.messages import Piece
from duplex_model.minicpmo.cache.context import Context, KeptUnit, Window
from duplex_model.minicpmo.model import MiniCPMO
from duplex_model.minicpmo.processing.images import Frame
from duplex_model.minicpmo.processing.mel import FIRST_TURN_SAMPLES, MelStream
from duplex_model.minicpmo.processing.prompt import MAX_INPUT_TOKENS, Page, input_usage
from duplex_model.minicpmo.runtime.audio_stream import Hearing, hear_at_once
from duplex_model.minicpmo.runtime.memory import MAX_UNIT_TOKENS, PROMPT_COPY_TOKENS
from duplex_model.minicpmo.runtime.speech_stream import Speaking
from duplex_model.minicpmo.runtime.stages import PROMPT_SECONDS, Job
from duplex_model.minicpmo.settings import AnswerSettings
from duplex_model.minicpmo.turns.answer import Answering, SteerAnswer
from duplex_model.speech.clips import checked_samples

Content = Sequence[str | Samples | Frame]


@dataclass
class TurnState:
    """All that the call remembers. A fork is a snapshot, and copies no tensor.

    The context's units are rounds: a caller's turn and its answer. An answer's random stream is seeded by its number.
    """

    context: Context
    hearing: Hearing
    in_turn: bool = False
    has_sound: bool = False  # in this turn
    answers: int = 0
    answer_tokens: int = 0  # at the context's end
    turn_usage: Usage = Usage()  # of the latest turn's input

    def fork(self) -> "TurnState":
        return replace(self, context=self.context.fork(), hearing=self.hearing.fork())

    def clear(self) -> None:
        self.context.clear()
        self.hearing.pages.clear()


class HalfDuplex:
    """One step runs at a time. After one that failed or was cancelled, `restore` a snapshot or `close`."""

    def __init__(self, model: MiniCPMO, settings: AnswerSettings, *, steer: SteerAnswer | None = None) -> None:
        self._model, self._settings, self._steer = model, settings, steer
        pool, audio = model.runtime.llm.pool, model.config.audio
        hearing = Hearing(audio, MelStream.of_turn(audio.mel_bins), model.runtime.audio.pool.new())
        self.state = TurnState(Context(pool.new(), pool.new()), hearing)
        self._speaking: Speaking | None = None
        self._window = Window(0, 0)
        self.prompt_usage = Usage()
        self.job = Job(model.runtime)  # the latest step's
        self.answering: Answering | None = None  # the latest

    async def prepare(self, system: Content, speech_voice: Samples) -> None:
        model, context = self._model, self.state.context
        self.job = Job(model.runtime, PROMPT_SECONDS)
        page = Page(model.vocabulary, model.options.window_tokens // 2, "The system prompt")
        page.open_message("system")
        embeddings = await self._add(page, system)
        page.close_message()
        if self._settings.generate_audio and model.voices:
            self._speaking = await model.open_speech(self.job, speech_voice, self._settings.code_controls)
        self.job.keep(hidden=(await self.job.feed(context.prompt, 0, page.tokens, embeddings)).hidden)
        context.pages, self.prompt_usage = context.prompt.fork(), input_usage(page.tokens)
        # After an eviction the prompt is held twice. A long one pays for that out of its own window.
        excess = max(0, len(context.prompt) - PROMPT_COPY_TOKENS)
        high = self._settings.window_tokens(model.options.window_tokens - excess)
        self._window = Window(high, high * 3 // 4)

    async def prefill(self, content: Content) -> None:
        """Adds to the caller's turn. Sound is a whole utterance, each part of which hears all the others."""
        state, page = self.state, self._open_piece()
        parts = list(content)
        for index, part in enumerate(parts):
            if isinstance(part, np.ndarray) and not state.has_sound:
                parts[index], state.has_sound = np.pad(part, (max(0, FIRST_TURN_SAMPLES - len(part)), 0)), True
        await self._feed_piece(page, await self._add(page, parts))

    async def prefill_second(self, second: Samples) -> None:
        """Adds exactly one second to the caller's turn. It hears only the seconds before it."""
        page = self._open_piece()
        with self.job.timed("audio"):
            embeddings = await self.state.hearing.hear(self.job, second, trim=False)
        self.state.has_sound = True
        page.add_sound(len(embeddings))
        await self._feed_piece(page, [embeddings])

    async def generate(self) -> AsyncGenerator[Piece]:
        """Ends the caller's turn and answers it. If it is stopped early, `cut_answer` keeps the part so far."""
        model, state = self._model, self.state
        context, page = state.context, Page(model.vocabulary, MAX_INPUT_TOKENS, "The answer's opening")
        if not state.in_turn:
            raise RuntimeError("There is no turn to answer.")
        self.job = Job(model.runtime)
        state.hearing.pages.clear()
        state.hearing.stream = MelStream.of_turn(model.config.audio.mel_bins)
        page.close_message()
        page.open_answer(thinking=False, spoken=True)
        rng = np.random.default_rng([self._settings.seed, state.answers])
        self.answering = answering = Answering(
            self.job, model.vocabulary, context.pages, context.offset, self._settings, rng, self._speaking, self._steer
        )
        start = len(context.pages) + len(page.tokens)
        try:
            async with aclosing(answering.stream(page.tokens)) as pieces:
                async for piece in pieces:
                    yield piece
        finally:
            if self._speaking:
                self._speaking.end_turn()
            if answering.picks:  # the opening was fed
                context.pages.truncate(start + len(answering.tokens))
                self._close_round(len(page.tokens), answering)

    def cut_answer(self, tokens: int) -> None:
        """Keeps only the first `tokens` of the answer that the context ends with."""
        state, dropped = self.state, max(0, self.state.answer_tokens - tokens)
        state.context.pages.truncate(len(state.context.pages) - dropped)
        state.answer_tokens -= dropped
        self._count(-dropped)

    def restore(self, snapshot: TurnState) -> None:
        """`snapshot` is a fork of `state`. It stays its holder's, who must clear it."""
        self.state.clear()
        self.state = snapshot.fork()

    def close(self) -> None:
        self.state.clear()
        if self._speaking:
            self._speaking.clear()

    def _open_piece(self) -> Page:
        self.job = Job(self._model.runtime)
        page = Page(self._model.vocabulary, MAX_UNIT_TOKENS, "The input")
        if not self.state.in_turn:
            page.open_message("user")
        return page

    async def _add(self, page: Page, content: Content) -> list[Tensor]:
        config, embeddings = self._model.config, []
        for part in content:
            if isinstance(part, str):
                page.write(part)
            elif isinstance(part, Frame):
                page.add_picture(part, config.vision.queries)
                embeddings += await self.job.encode_frames([part])
            else:
                with self.job.timed("audio"):
                    heard = await hear_at_once(self.job, checked_samples(part, "The audio"), config.audio)
                page.add_sound(sum(map(len, heard)))
                embeddings += heard
        return embeddings

    async def _feed_piece(self, page: Page, embeddings: list[Tensor]) -> None:
        state, context, tokens = self.state, self.state.context, page.tokens
        await self._slide()
        with self.job.timed("prefill"):
            fed = await self.job.feed(context.pages, context.offset, [*context.owed, *tokens], embeddings)
        self.job.keep(hidden=fed.hidden)
        # A round is dropped whole, unless it alone would crowd the window.
        if not state.in_turn or not context.units or context.units[-1].tokens > self._window.high_tokens // 4:
            context.units += (KeptUnit(0, ()),)
        state.turn_usage = (state.turn_usage if state.in_turn else Usage()) + input_usage(tokens)
        context.owed, state.in_turn, state.answer_tokens = (), True, 0
        self._count(len(tokens))
        await self._slide()

    def _close_round(self, opening_tokens: int, answering: Answering) -> None:
        state, vocabulary = self.state, self._model.vocabulary
        state.context.owed = (vocabulary.tts_eos, vocabulary.im_end, *vocabulary.encode("\n"))
        state.in_turn = state.has_sound = False
        state.answers, state.answer_tokens = state.answers + 1, len(answering.tokens)
        self._count(opening_tokens + state.answer_tokens + len(state.context.owed))

    def _count(self, tokens: int) -> None:
        context = self.state.context
        *earlier, latest = context.units
        context.units = (*earlier, KeptUnit(latest.tokens + tokens, ()))

    async def _slide(self) -> None:
        """The round that is open stays."""
        context = self.state.context
        eviction = context.due(self._window)
        if eviction and (units := min(eviction.units, len(context.units) - self.state.in_turn)):
            await Job(self._model.runtime).evict(context, replace(eviction, units=units))
            self._model.runtime.trims["half_duplex_window"] += 1
