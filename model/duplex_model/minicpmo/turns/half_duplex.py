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
from duplex_model.minicpmo.processing.prompt import MAX_INPUT_TOKENS, PromptBuilder, input_usage
from duplex_model.minicpmo.runtime.audio_stream import AudioStream, encode_whole
from duplex_model.minicpmo.runtime.memory import MAX_UNIT_TOKENS, PROMPT_COPY_TOKENS
from duplex_model.minicpmo.runtime.speech_stream import SpeechStream
from duplex_model.minicpmo.runtime.stages import PROMPT_SECONDS, Job
from duplex_model.minicpmo.settings import AnswerSettings
from duplex_model.minicpmo.turns.answer import AnswerGenerator, SteerAnswer
from duplex_model.speech.clips import checked_samples

Content = Sequence[str | Samples | Frame]


@dataclass
class TurnState:
    """A half-duplex call's state. A fork is a snapshot, and copies no tensor.

    The context's units are rounds: a caller's turn and its answer. Each answer's generator is seeded from its number.
    """

    context: Context
    audio: AudioStream
    in_turn: bool = False
    has_audio: bool = False  # in this turn
    answers: int = 0
    answer_tokens: int = 0  # at the context's end
    turn_usage: Usage = Usage()  # of the latest turn's input

    def fork(self) -> "TurnState":
        return replace(self, context=self.context.fork(), audio=self.audio.fork())

    def clear(self) -> None:
        self.context.clear()
        self.audio.pages.clear()


class HalfDuplex:
    """One step runs at a time. After one that failed or was cancelled, `restore` a snapshot or `close`."""

    def __init__(self, model: MiniCPMO, settings: AnswerSettings, *, steer: SteerAnswer | None = None) -> None:
        self._model, self._settings, self._steer = model, settings, steer
        pool, config = model.runtime.llm.pool, model.config.audio
        audio = AudioStream(config, MelStream.of_turn(config.mel_bins), model.runtime.audio.pool.new())
        self.state = TurnState(Context(pool.new(), pool.new()), audio)
        self._speech: SpeechStream | None = None
        self._window = Window(0, 0)
        self.prompt_usage = Usage()
        self.job = Job(model.runtime)  # the latest step's
        self.generator: AnswerGenerator | None = None  # the latest
        self.has_evicted = False

    async def prepare(self, system: Content, speech_voice: Samples) -> None:
        model, context = self._model, self.state.context
        self.job = Job(model.runtime, PROMPT_SECONDS)
        builder = PromptBuilder(model.vocabulary, model.options.window_tokens // 2, "The system prompt")
        builder.open_message("system")
        embeddings = await self._add(builder, system)
        builder.close_message()
        if self._settings.generate_audio and model.voices:
            self._speech = await model.open_speech(self.job, speech_voice, self._settings.code_params)
        self.job.record(hidden=(await self.job.feed(context.prompt, 0, builder.tokens, embeddings)).hidden)
        context.pages, self.prompt_usage = context.prompt.fork(), input_usage(builder.tokens)
        # After an eviction the prompt is stored twice, so a long prompt shrinks the call's window.
        excess = max(0, len(context.prompt) - PROMPT_COPY_TOKENS)
        high = self._settings.window_tokens(model.options.window_tokens - excess)
        self._window = Window(high, high * 3 // 4)

    async def prefill(self, content: Content) -> None:
        """Adds to the caller's turn. Audio is encoded as a whole utterance, with full attention."""
        state, builder = self.state, self._open_piece()
        parts = list(content)
        for index, part in enumerate(parts):
            if isinstance(part, np.ndarray) and not state.has_audio:
                parts[index], state.has_audio = np.pad(part, (max(0, FIRST_TURN_SAMPLES - len(part)), 0)), True
        await self._feed_piece(builder, await self._add(builder, parts))

    async def prefill_second(self, second: Samples) -> None:
        """Adds exactly one second to the caller's turn. It attends only to the seconds before it."""
        builder = self._open_piece()
        with self.job.timed("audio"):
            embeddings = await self.state.audio.encode(self.job, second, trim=False)
        self.state.has_audio = True
        builder.add_audio(len(embeddings))
        await self._feed_piece(builder, [embeddings])

    async def generate(self) -> AsyncGenerator[Piece]:
        """Ends the caller's turn and answers it. If it is stopped early, `cut_answer` keeps the part so far."""
        model, state = self._model, self.state
        context, builder = state.context, PromptBuilder(model.vocabulary, MAX_INPUT_TOKENS, "The answer's opening")
        if not state.in_turn:
            raise RuntimeError("There is no turn to answer.")
        self.job = Job(model.runtime)
        state.audio.pages.clear()
        state.audio.stream = MelStream.of_turn(model.config.audio.mel_bins)
        builder.close_message()
        builder.open_answer(thinking=False, spoken=True)
        rng = np.random.default_rng([self._settings.seed, state.answers])
        self.generator = generator = AnswerGenerator(
            self.job, model.vocabulary, context.pages, context.offset, self._settings, rng, self._speech, self._steer
        )
        start = len(context.pages) + len(builder.tokens)
        try:
            async with aclosing(generator.stream(builder.tokens)) as pieces:
                async for piece in pieces:
                    yield piece
        finally:
            if self._speech:
                self._speech.end_turn()
            if generator.picks:  # the opening was fed
                context.pages.truncate(start + len(generator.tokens))
                self._close_round(len(builder.tokens), generator)

    def cut_answer(self, tokens: int) -> None:
        """Keeps only the first `tokens` of the answer that the context ends with."""
        state, dropped = self.state, max(0, self.state.answer_tokens - tokens)
        state.context.pages.truncate(len(state.context.pages) - dropped)
        state.answer_tokens -= dropped
        self._count(-dropped)

    def restore(self, snapshot: TurnState) -> None:
        """`snapshot` is a fork of `state`. The caller keeps it, and must clear it."""
        self.state.clear()
        self.state = snapshot.fork()

    def close(self) -> None:
        self.state.clear()
        if self._speech:
            self._speech.clear()

    def _open_piece(self) -> PromptBuilder:
        self.job = Job(self._model.runtime)
        builder = PromptBuilder(self._model.vocabulary, MAX_UNIT_TOKENS, "The input")
        if not self.state.in_turn:
            builder.open_message("user")
        return builder

    async def _add(self, builder: PromptBuilder, content: Content) -> list[Tensor]:
        config, embeddings = self._model.config, []
        for part in content:
            if isinstance(part, str):
                builder.write(part)
            elif isinstance(part, Frame):
                builder.add_picture(part, config.vision.queries)
                embeddings += await self.job.encode_frames([part])
            else:
                with self.job.timed("audio"):
                    encoded = await encode_whole(self.job, checked_samples(part, "The audio"), config.audio)
                builder.add_audio(sum(map(len, encoded)))
                embeddings += encoded
        await builder.add_written()
        return embeddings

    async def _feed_piece(self, builder: PromptBuilder, embeddings: list[Tensor]) -> None:
        state, context, tokens = self.state, self.state.context, builder.tokens
        await self._apply_window()
        with self.job.timed("prefill"):
            fed = await self.job.feed(context.pages, context.offset, [*context.pending, *tokens], embeddings)
        self.job.record(hidden=fed.hidden)
        # A round is dropped whole, unless it alone would crowd the window.
        if not state.in_turn or not context.units or context.units[-1].tokens > self._window.high_tokens // 4:
            context.units += (KeptUnit(0, ()),)
        state.turn_usage = (state.turn_usage if state.in_turn else Usage()) + input_usage(tokens)
        context.pending, state.in_turn, state.answer_tokens = (), True, 0
        self._count(len(tokens))
        await self._apply_window()

    def _close_round(self, opening_tokens: int, generator: AnswerGenerator) -> None:
        state, vocabulary = self.state, self._model.vocabulary
        state.context.pending = (vocabulary.tts_eos, vocabulary.im_end, *vocabulary.encode("\n"))
        state.in_turn = state.has_audio = False
        state.answers, state.answer_tokens = state.answers + 1, len(generator.tokens)
        self._count(opening_tokens + state.answer_tokens + len(state.context.pending))

    def _count(self, tokens: int) -> None:
        context = self.state.context
        *earlier, latest = context.units
        context.units = (*earlier, KeptUnit(latest.tokens + tokens, ()))

    async def _apply_window(self) -> None:
        """Evicts old rounds, but never the open one."""
        context = self.state.context
        eviction = context.due(self._window)
        if eviction and (units := min(eviction.units, len(context.units) - self.state.in_turn)):
            await Job(self._model.runtime).evict(context, replace(eviction, units=units))
            self.has_evicted = True
            self._model.runtime.trims["half_duplex_window"] += 1
