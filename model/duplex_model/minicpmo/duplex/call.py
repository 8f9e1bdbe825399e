"""One full-duplex call and its unit loop (SPEC 5). A unit is one second of input and the model's response to it.

Each method submits work to the scheduler and awaits it, so concurrent calls share every batch.
"""

import codecs
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from torch import Tensor

from duplex_model.engine import Samples, Usage
from duplex_model.errors import BadInputError
from duplex_model.minicpmo.cache.context import Context, Eviction, KeptUnit
from duplex_model.minicpmo.duplex.state import CallState, Snapshot, Unit, show_tokens, show_unit
from duplex_model.minicpmo.model import MiniCPMO
from duplex_model.minicpmo.processing.images import Frame
from duplex_model.minicpmo.processing.mel import UNIT_SAMPLES, MelStream
from duplex_model.minicpmo.processing.prompt import frame_tokens, input_usage, labelled, text_tokens
from duplex_model.minicpmo.processing.tokenizer import AUDIO
from duplex_model.minicpmo.runtime.audio_stream import AudioStream, encode_clips
from duplex_model.minicpmo.runtime.llm import FeedResult, Guess, Sampling
from duplex_model.minicpmo.runtime.memory import PROMPT_COPY_TOKENS
from duplex_model.minicpmo.runtime.stages import PROMPT_SECONDS, UNIT_SECONDS, Job
from duplex_model.minicpmo.settings import DuplexSettings
from duplex_model.speech.clips import checked_samples

DEFAULT_PROMPT = "You are a helpful assistant."
_UNIT_CHARACTERS = 28
_LOGGED_UNITS = 120
_AHEAD_SECONDS = 3.0
_RECOVERY_SECONDS = 0.25  # per unit, so that one burst does not lower a caller's priority for ever

Steer = Callable[[int, int, int], int]
"""Takes the unit's index, the slot and the token picked, and returns the token to use."""

_Phase = Literal["new", "between units", "prefilled", "busy", "failed", "closed"]


class _FedGuess(NamedTuple):
    """`<|speak|>` was fed with the unit's input, since it nearly always comes first within a turn."""

    result: FeedResult
    history: tuple[int, ...]  # that its sampling assumed
    rng_before: Mapping[str, Any]


@dataclass
class _OpenUnit:
    job: Job
    rng: np.random.Generator
    input_tokens: list[int] = field(default_factory=list)
    last: FeedResult | None = None
    guess: _FedGuess | None = None  # until it is taken or dropped
    generated: list[int] = field(default_factory=list)
    spoken: list[int] = field(default_factory=list)
    hidden: list[Tensor] = field(default_factory=list)  # one for each spoken token
    end_of_turn: bool = False
    at_limit: bool = False


async def prompt_tokens(model: MiniCPMO, system_prompt: str) -> list[int]:
    """Raises `BadInputError`."""
    limit = model.options.window_tokens // 2
    return await text_tokens(f"system\n{system_prompt}\n", model.vocabulary, limit, "The system prompt")


class DuplexCapability:
    """Call `prepare` once, then `prefill` (or `prefill_text`) and `generate` for each unit, and at last `close`."""

    def __init__(self, model: MiniCPMO, settings: DuplexSettings | None = None, *, steer: Steer | None = None) -> None:
        self._model, self._runtime, self._vocabulary = model, model.runtime, model.vocabulary
        self._settings = settings or DuplexSettings()
        self._window = self._settings.window(model.options.window_tokens)
        self._params = self._settings.params
        self._steer = steer
        self._suffix = [self._vocabulary.audio_end, self._vocabulary.im_end]
        self._clip: Samples | None = None
        self._phase: _Phase = "new"
        self._snapshots: dict[Snapshot, CallState] = {}
        audio, llm_pool = model.config.audio, self._runtime.llm.pool
        self._state = CallState(
            Context(llm_pool.new(), llm_pool.new()),
            AudioStream(audio, MelStream(audio.mel_bins), self._runtime.audio.pool.new()),
        )
        self._unit: _OpenUnit  # the latest, or at first the prompt
        self.has_evicted = False

    @property
    def usage(self) -> Usage:
        """The tokens of the prompt and of every unit so far."""
        return self._state.usage

    @property
    def context_tokens(self) -> int:
        return len(self._state.context) - (self._phase == "prefilled" and self._unit.guess is not None)

    async def prepare(
        self,
        system_prompt: str = DEFAULT_PROMPT,
        voice: Samples | Literal["default"] | None = "default",
        speech_voice: Samples | None = None,
    ) -> None:
        """Feeds the prompt with the `voice` clip. Speech takes `speech_voice`, else `voice`, else the default."""
        model, state = self._model, self._state
        clip, speech_voice = model.choose_voices(voice, speech_voice)
        text = await prompt_tokens(self._model, system_prompt)
        with self._step("new", "between units"):
            job, self._clip = Job(self._runtime, PROMPT_SECONDS), clip
            self._unit = _OpenUnit(job, np.random.default_rng(self._settings.seed))
            if self._settings.generate_audio and model.voices:
                state.speech = await model.open_speech(job, speech_voice, self._settings.code_params)
            await self._feed_prompt(job, text)
            state.context.pages = state.context.prompt.fork()

    async def instruct(self, system_prompt: str) -> None:
        """Replaces the system prompt. The units stay as they were computed, as they do after an eviction."""
        text = await prompt_tokens(self._model, system_prompt)
        with self._step("between units", "between units"):
            job = Job(self._runtime, PROMPT_SECONDS)
            await self._feed_prompt(job, text)
            await job.evict(self._state.context, Eviction(0, ()))

    async def prefill(self, audio: Samples | None = None, frames: Sequence[Frame] = ()) -> None:
        """Opens a unit with exactly one second of 16 kHz audio, with frames from `MiniCPMO.frame`, or with both."""
        if audio is None and not frames:
            raise BadInputError("A unit needs audio or a frame.")
        if audio is not None and len(audio := checked_samples(audio, "The audio")) != UNIT_SAMPLES:
            raise BadInputError(f"A unit takes {UNIT_SAMPLES} samples, not {len(audio)}.")
        if not all(isinstance(frame, Frame) for frame in frames):
            raise BadInputError("Frames must come from `MiniCPMO.frame`, which takes an image file's bytes.")
        tokens = frame_tokens(frames, self._model.config.vision.queries, self._vocabulary)
        await self.finalize()
        with self._step("between units", "prefilled"):
            self._open_unit()
            job, embeddings = self._unit.job, []
            if frames:
                embeddings += await job.encode_frames(frames)
            if audio is not None:
                with job.timed("audio"):
                    embeddings.append(await self._state.audio.encode(job, audio))
                tokens += [AUDIO] * len(embeddings[-1])
            await self._feed_input(tokens, embeddings)

    async def prefill_text(self, text: str, label: str = "tool_result") -> None:
        """Opens a unit that holds text, between `<label>` tags."""
        tokens = await text_tokens(labelled(text, label), self._vocabulary)
        await self.finalize()
        with self._step("between units", "prefilled"):
            self._open_unit()
            await self._feed_input(tokens, [])

    async def generate(self, *, force_listen: bool = False, force_speak: bool = False) -> Unit:
        """Decides to listen or to speak, and ends the unit. `force_listen` also cuts off an open turn, and wins."""
        with self._step("prefilled", "between units"):
            state, unit, vocabulary = self._state, self._unit, self._vocabulary
            with unit.job.timed("decode"):
                if force_listen:
                    await self._interrupt()
                early = state.units < self._settings.force_listen_count and not (force_speak or state.turn_open)
                forced = force_listen or early
                terminator, stop = (vocabulary.listen, "forced_listen") if forced else await self._decode(force_speak)
            self._drop_guess()
            state.context.pages.rest()

            # A turn's last words are spoken even if `listen` follows them.
            listening = terminator == vocabulary.listen and not unit.end_of_turn
            codes: list[int] = []
            audio = None
            if state.speech and not listening:
                with unit.job.timed("tts"):
                    codes = await state.speech.generate_codes(
                        unit.job, unit.spoken, unit.hidden, unit.rng, end_of_turn=unit.end_of_turn
                    )
                with unit.job.timed("token2wav"):
                    audio = await state.speech.vocode(unit.job, codes, unit.rng, end_of_turn=unit.end_of_turn)

            result = Unit(
                index=state.units,
                listening=listening,
                text=self._text(),
                audio=audio,
                end_of_turn=unit.end_of_turn,
                at_limit=unit.at_limit and unit.end_of_turn,
                stop=stop,
                usage=input_usage(unit.input_tokens) + Usage(0, 0, 0, len(unit.spoken), len(codes)),
                timings_ms=unit.job.timings_ms,
                input_tokens=unit.input_tokens,
                output_tokens=[*unit.generated, terminator],
                codes=codes,
                trace=unit.job.trace,
                speech_failed=unit.job.speech_failed,
            )
            self._record(result)
            return result

    async def finalize(self) -> None:
        """Applies the sliding window. The next prefill would do so too, but calling this while idle saves latency.

        The unit's closing tokens are fed now only if something is evicted, and otherwise with the next unit's input.
        """
        with self._step("between units", "between units"):
            while eviction := self._state.context.due(self._window):  # again if `previous` outgrew the window
                await self._evict(eviction)

    def snapshot(self) -> Snapshot:
        with self._step("between units", "between units"):
            snapshot = Snapshot(self._snapshots)
            self._snapshots[snapshot] = self._state.fork()
            return snapshot

    def restore(self, snapshot: Snapshot) -> None:
        """Goes back to `snapshot`, also from an open, failed or cancelled unit. It can be restored again."""
        if snapshot not in self._snapshots:
            raise ValueError("The snapshot was released, or is another call's.")
        if self._phase == "busy":
            raise RuntimeError("The call is busy; await or cancel its last step first.")
        self._state.clear()
        self._state, self._phase = self._snapshots[snapshot].fork(), "between units"

    def dump(self) -> str:
        """The prompt and the latest units, token by token, for a person to read."""
        prompt = f"prompt: {show_tokens([*self._state.prefix, *self._suffix], self._vocabulary)}"
        kept = f"context: {self.context_tokens} tokens, holding the last {len(self._state.context.units)} units"
        return "\n".join([prompt, *self._state.log, kept])

    def close(self) -> None:
        """Frees the call's pages: at once, or as soon as the running step ends."""
        busy, self._phase = self._phase == "busy", "closed"
        for snapshot in list(self._snapshots):
            snapshot.release()
        if not busy:
            self._state.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _feed_prompt(self, job: Job, text: list[int]) -> None:
        model, state, vocabulary = self._model, self._state, self._vocabulary
        embeddings = [] if self._clip is None else (await encode_clips(job, [self._clip], model.config.audio))[0]
        state.prefix = (vocabulary.im_start, *text, vocabulary.audio_start, *[AUDIO] * sum(map(len, embeddings)))
        state.context.prompt.clear()
        fed = await job.feed(state.context.prompt, 0, [*state.prefix, *self._suffix], embeddings)
        job.record(last_hidden=fed.hidden)
        state.usage += input_usage([*state.prefix, *self._suffix])
        # After an eviction the prompt is stored twice, so a long prompt shrinks the call's window.
        previous = self._settings.window(model.options.window_tokens).previous_tokens
        excess = max(0, len(state.context.prompt) + previous - PROMPT_COPY_TOKENS)
        self._window = self._settings.window(model.options.window_tokens - excess)

    async def _decode(self, force_speak: bool) -> tuple[int, str]:
        """The loop of SPEC 5.2. Returns the terminator and why the unit stopped."""
        state, unit, vocabulary = self._state, self._unit, self._vocabulary
        slots = self._settings.max_new_speak_tokens_per_chunk - 1
        for slot in range(slots):
            token = self._next_token(slot)
            if force_speak and not state.turn_open and slot == 0 and token in vocabulary.terminators:
                token = vocabulary.speak
            if token == vocabulary.listen and state.turn_open:
                token = vocabulary.tts_bos
            if token in vocabulary.terminators:
                return token, vocabulary.name(token).strip("<|>")
            if unit.end_of_turn:  # more text would reopen the turn and hide its end
                return vocabulary.chunk_eos, "turn_end"
            if slot > 0 and state.turn_tokens >= (self._settings.max_turn_tokens or np.inf):
                unit.at_limit, token = token != vocabulary.turn_eos, vocabulary.turn_eos
            state.turn_open = True
            if slot > 0 and len(vocabulary.decode([*unit.spoken, token])) >= _UNIT_CHARACTERS:
                return vocabulary.chunk_eos, "char_cap"
            hidden = await self._feed_generated(token, sample=slot + 1 < slots)
            if slot > 0:
                unit.spoken.append(token)
                unit.hidden.append(hidden)
                state.turn_tokens += 1
            if token == vocabulary.turn_eos:
                unit.end_of_turn, state.turn_open, state.turn_tokens = True, False, 0
        return vocabulary.chunk_eos, "token_cap"

    async def _interrupt(self) -> None:
        state = self._state
        if state.turn_open:
            await self._feed_generated(self._vocabulary.turn_eos, sample=False)
        state.turn_open, state.turn_tokens, state.unfinished = False, 0, b""
        if state.speech:
            state.speech.end_turn()

    async def _evict(self, eviction: Eviction) -> None:
        context, job = self._state.context, Job(self._runtime)
        if eviction.previous != context.previous:
            marker = self._vocabulary.encode(self._settings.context_previous_marker)
            context.prompt.truncate(len(self._state.prefix))
            await job.feed(context.prompt, 0, [*marker, *eviction.previous, *self._suffix])
        await job.evict(context, eviction)
        context.pages.rest()
        self.has_evicted = True
        self._runtime.trims[f"{self._settings.sliding_window_mode}_window"] += 1

    def _open_unit(self) -> None:
        """A caller who sends faster than real time gets later deadlines, so live callers go first."""
        ahead = self._unit.job.deadline - time.monotonic() - _RECOVERY_SECONDS if self._state.units else 0
        ahead = min(max(0, ahead), _AHEAD_SECONDS)
        rng = np.random.default_rng([self._settings.seed, self._state.units])
        self._unit = _OpenUnit(Job(self._runtime, UNIT_SECONDS + ahead), rng)
        self._runtime.scheduler.prefetch(self._state.context.pages)

    async def _feed_input(self, tokens: list[int], embeddings: list[Tensor]) -> None:
        """Feeds the previous unit's closing tokens and this unit's input in one pass, and samples the first token."""
        unit, context = self._unit, self._state.context
        unit.input_tokens = [self._vocabulary.unit_start, *tokens]
        sampling, guess, rng_before = self._sampling(self._state.history), None, unit.rng.bit_generator.state
        if self._state.turn_open and self._settings.max_new_speak_tokens_per_chunk > 2:
            guess = Guess(self._vocabulary.speak, self._sampling(self._history_with(self._vocabulary.speak)))
        with unit.job.timed("prefill"):
            tokens = [*context.pending, *unit.input_tokens]
            unit.last = await unit.job.feed(context.pages, context.offset, tokens, embeddings, sampling, guess)
        if guess and unit.last.guessed:
            unit.guess = _FedGuess(unit.last.guessed, tuple(guess.sampling.history), rng_before)
        context.pending = ()
        unit.job.record(prefill_logits=unit.last.logits)

    async def _feed_generated(self, token: int, *, sample: bool) -> Tensor:
        unit, context, history = self._unit, self._state.context, self._state.history
        if unit.guess and (token, history) == (self._vocabulary.speak, unit.guess.history):
            unit.last, unit.guess = unit.guess.result, None
        else:
            self._drop_guess()
            sampling = self._sampling(history) if sample else None
            unit.last = await unit.job.feed(context.pages, context.offset, [token], sampling=sampling)
        unit.generated.append(token)
        unit.job.record(hidden=unit.last.hidden)
        return unit.last.hidden

    def _drop_guess(self) -> None:
        """Leaves the context and the random draws as they would be without it."""
        unit, pages = self._unit, self._state.context.pages
        if unit.guess:
            pages.truncate(len(pages) - 1)
            unit.rng.bit_generator.state, unit.guess = unit.guess.rng_before, None

    def _sampling(self, history: Sequence[int]) -> Sampling:
        return Sampling(self._params, history, [1 - self._unit.rng.random() for _ in range(2)])

    def _history_with(self, token: int) -> tuple[int, ...]:
        size = self._settings.text_repetition_window_size
        return (*self._state.history, token)[-size:] if size else ()

    def _next_token(self, slot: int) -> int:
        state, last = self._state, self._unit.last
        assert last is not None
        assert last.pick is not None
        token = self._steer(state.units, slot, last.pick.token) if self._steer else last.pick.token
        if last.pick.in_history:
            state.history = self._history_with(token)
        return token

    def _text(self) -> str:
        data = self._state.unfinished + self._vocabulary.to_bytes(self._unit.spoken)
        text, used = codecs.utf_8_decode(data, "replace", self._unit.end_of_turn)
        self._state.unfinished = data[used:]
        return text

    def _record(self, unit: Unit) -> None:
        state, context = self._state, self._state.context
        words = tuple(token for token in self._unit.spoken if token not in self._vocabulary.not_words)
        context.pending = (unit.output_tokens[-1], self._vocabulary.unit_end)
        context.units += (KeptUnit(len(unit.input_tokens) + len(unit.output_tokens) + 1, words),)
        state.units += 1
        state.usage += unit.usage
        state.log = (*state.log, show_unit(unit, self._vocabulary))[-_LOGGED_UNITS:]

    @contextmanager
    def _step(self, before: _Phase, after: _Phase) -> Iterator[None]:
        if self._phase != before:
            raise RuntimeError(f"This step needs a call that is {before}, and this one is {self._phase}.")
        self._phase = "busy"
        outcome: _Phase = "failed"
        try:
            yield
            outcome = after
        finally:
            if self._phase == "busy":
                self._phase = outcome
            else:
                self._state.clear()
