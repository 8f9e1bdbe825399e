"""Generates an answer and its speech: streamed (SPEC 9.3), or from the finished text (SPEC 9.4)."""

import codecs
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from duplex_model.engine import OUTPUT_RATE, Samples, Usage
from duplex_model.messages import Piece
from duplex_model.minicpmo.cache.pages import Pages
from duplex_model.minicpmo.nn.sampling import CODE_PENALTY_WINDOW, TextControls
from duplex_model.minicpmo.nn.token2wav.config import LOOKAHEAD_CODES
from duplex_model.minicpmo.processing.tokenizer import Vocabulary
from duplex_model.minicpmo.runtime.llm import MAX_HISTORY_TOKENS, Ask
from duplex_model.minicpmo.runtime.speech_stream import Speaking
from duplex_model.minicpmo.runtime.stages import UNIT_SECONDS, Job
from duplex_model.minicpmo.runtime.tts import CONDITION_ROWS, UNIT_CODES, Speak
from duplex_model.minicpmo.settings import AnswerSettings

_CALL_CODES = UNIT_CODES + LOOKAHEAD_CODES
_GROUP_TOKENS = 10
_EARLIER_PICKS = 128
_WHOLE_CODES = 50, 2048  # the least and the most, for a text that is spoken at once
_WHOLE_TOKENS = 250  # about a minute of speech, which fits those codes

SteerAnswer = Callable[[int, int], int]
"""Takes a pick's number in its answer and the token picked, and returns the token to use."""


@dataclass
class Reading:
    """Lasts one answer. Its owner ends the turn of `speaking` afterwards, however the answer ended."""

    speaking: Speaking
    rng: np.random.Generator
    codes: list[int] = field(default_factory=list)

    async def read(
        self, job: Job, tokens: Sequence[int], hidden: Sequence[Tensor], *, last: bool, least: int = 0, most: int = 500
    ) -> AsyncIterator[Samples]:
        """Yields each second of sound as soon as it is whole. The text takes from `least` to `most` codes."""
        speaking, config = self.speaking, self.speaking.stages.tts.config
        if len(speaking.pages) + len(tokens) + 2 + most + UNIT_CODES > config.positions:
            speaking.pages.clear()  # the answer has outlasted the decoder's positions (B7)
        rows = [*tokens, *[config.text_eos] * last, config.audio_bos]
        slices = range(0, len(rows), CONDITION_ROWS)
        for start in slices[:-1]:
            await self._speak(job, rows[start:][:CONDITION_ROWS], hidden[start:][:CONDITION_ROWS], None, 0, 0)
        rows, hidden, lead, drawn = rows[slices[-1] :], hidden[slices[-1] :], None, 0
        while drawn < most:
            wanted = min(UNIT_CODES, most - drawn)
            codes = await self._speak(job, rows, hidden, lead, least - drawn, wanted)
            self.codes += codes
            speaking.buffered += tuple(codes)
            while len(speaking.buffered) >= _CALL_CODES:
                yield await self._vocode(job, final=False)
            if len(codes) < wanted:
                break
            rows, hidden, lead, drawn = [], [], codes[-1], drawn + wanted

    async def finish(self, job: Job) -> Samples:
        return await self._vocode(job, final=True) if self.codes else np.zeros(0, np.float32)

    async def _speak(
        self, job: Job, rows: Sequence[int], hidden: Sequence[Tensor], lead: int | None, least: int, wanted: int
    ) -> list[int]:
        pages = self.speaking.pages
        if lead is not None:  # feeding it again gives the state that the next draw needs
            pages.truncate(len(pages) - 1)
        history = self.codes[-CODE_PENALTY_WINDOW:]
        luck = 1 - self.rng.random(UNIT_CODES)
        request = Speak(pages, rows, hidden, self.speaking.controls, luck, least, history, lead)
        with job.timed("tts"):
            spoken = await job.run(self.speaking.stages.tts, request)
        codes = spoken.codes[:wanted]
        pages.truncate(len(pages) - UNIT_CODES + len(codes))
        if spoken.trace:
            drawn = min(wanted, len(codes) + 1)
            condition = spoken.trace["tts_condition"] if lead is None else None
            job.keep(tts_condition=condition, tts_hidden=spoken.trace["tts_hidden"][:drawn])
        return codes

    async def _vocode(self, job: Job, *, final: bool) -> Samples:
        speaking = self.speaking
        codes, speaking.buffered = speaking.buffered[:_CALL_CODES], speaking.buffered[UNIT_CODES:]
        with job.timed("token2wav"):
            return (await speaking.call(job, codes, self.rng, final=final)).clip(-1, 1)


class Answering:
    """One answer, of which `pages` gets every token that is fed. An end token is not."""

    def __init__(
        self,
        job: Job,
        vocabulary: Vocabulary,
        pages: Pages,
        offset: int,
        settings: AnswerSettings,
        rng: np.random.Generator,
        speaking: Speaking | None,
        steer: SteerAnswer | None = None,
    ) -> None:
        self.job, self._vocabulary, self._pages, self._offset = job, vocabulary, pages, offset
        self._settings, self._steer = settings, steer
        self._rng, speech_rng = rng.spawn(2)  # so that the text is the same with and without speech
        self.reading = Reading(speaking, speech_rng) if speaking else None
        self.picks: list[int] = []
        self.ended = False  # by itself, and not at the limit of tokens
        self._hidden: list[Tensor] = []  # one for each pick that was fed
        self._told = 0
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in range(2)]
        self._has_text = False

    @property
    def tokens(self) -> list[int]:
        return self.picks[: len(self._hidden)]

    @property
    def usage(self) -> Usage:
        return Usage(0, 0, 0, len(self._hidden), len(self.reading.codes) if self.reading else 0)

    async def stream(self, tokens: Sequence[int], embeddings: Sequence[Tensor] = ()) -> AsyncGenerator[Piece]:
        """Feeds `tokens` first. An answer that is ahead of its listener gets later deadlines, and so yields."""
        controls, ends = self._settings.controls(spoken=self.reading is not None), self._vocabulary.answer_ends
        started_at, spoken_s = time.monotonic(), 0.0
        await self._start(tokens, embeddings, controls, ends)
        while True:
            start = len(self._hidden)
            await self._write(min(start + _GROUP_TOKENS, self._settings.max_turn_tokens), controls, ends, rounds=True)
            over = self.ended or len(self._hidden) >= self._settings.max_turn_tokens
            if not self.reading:
                self.job.deadline = time.monotonic() + UNIT_SECONDS
                yield self._piece(None, last=over)
            elif (start := max(start, self._speech_start())) < len(self._hidden):
                async for audio in self.reading.read(
                    self.job, self.tokens[start:], self._hidden[start:], last=self.ended
                ):
                    spoken_s += len(audio) / OUTPUT_RATE
                    self.job.deadline = max(self.job.deadline, started_at + UNIT_SECONDS + spoken_s)
                    yield self._piece(audio, last=False)
            elif not over:
                yield self._piece(None, last=False)
            if over:
                break
        if self.reading:
            yield self._piece(await self.reading.finish(self.job), last=True)

    async def whole(self, tokens: Sequence[int], embeddings: Sequence[Tensor] = ()) -> Piece:
        """Feeds `tokens` first. The speech is drawn from the finished text."""
        vocabulary, sound = self._vocabulary, []
        controls = self._settings.controls(spoken=False)._replace(length_penalty=1)
        await self._start(tokens, embeddings, controls, vocabulary.message_ends)
        await self._write(self._settings.max_turn_tokens, controls, vocabulary.message_ends, rounds=False)
        if not self.reading:
            return self._piece(None, last=True)
        self.reading.speaking.buffered = ()
        said, (least, most) = self.tokens, _WHOLE_CODES
        end = len(said) - said[::-1].index(vocabulary.tts_eos) - 1 if vocabulary.tts_eos in said else len(said)
        for start in range(self._speech_start(), end, _WHOLE_TOKENS):
            span = slice(start, min(end, start + _WHOLE_TOKENS))
            self.reading.speaking.pages.clear()
            async for audio in self.reading.read(
                self.job, said[span], self._hidden[span], last=True, least=least, most=most
            ):
                sound.append(audio)
                self.job.deadline += UNIT_SECONDS
        return self._piece(np.concatenate([*sound, await self.reading.finish(self.job)]), last=True)

    async def _start(
        self, tokens: Sequence[int], embeddings: Sequence[Tensor], controls: TextControls, ends: Collection[int]
    ) -> None:
        with self.job.timed("prefill"):
            await self._feed(tokens, embeddings, controls, [], ends)

    async def _write(self, until: int, controls: TextControls, ends: Collection[int], *, rounds: bool) -> None:
        with self.job.timed("decode"):
            while len(self._hidden) < until and not self.ended:
                round_start = len(self._hidden) // _GROUP_TOKENS * _GROUP_TOKENS + 1
                history = self.picks[max(0, round_start - _EARLIER_PICKS) :] if rounds else self.picks
                self._hidden.append(await self._feed(self.picks[-1:], (), controls, history, ends))

    async def _feed(
        self,
        tokens: Sequence[int],
        embeddings: Sequence[Tensor],
        controls: TextControls,
        history: Sequence[int],
        ends: Collection[int],
    ) -> Tensor:
        ask = Ask(controls, history[-MAX_HISTORY_TOKENS:], (1 - self._rng.random(2)).tolist())
        fed = await self.job.feed(self._pages, self._offset, tokens, embeddings, ask)
        assert fed.pick is not None
        self.job.keep(hidden=fed.hidden, first_logits=None if self.picks else fed.logits)
        self.picks.append(self._steer(len(self.picks), fed.pick.token) if self._steer else fed.pick.token)
        self.ended = self.picks[-1] in ends
        return fed.hidden

    def _speech_start(self) -> int:
        """Where the reasoning ends, if the answer opens with any."""
        said, vocabulary = self.tokens, self._vocabulary
        if said[:1] != [vocabulary.think_start]:
            return 0
        return said.index(vocabulary.think_end) + 1 if vocabulary.think_end in said else len(said)

    def _piece(self, audio: Samples | None, *, last: bool) -> Piece:
        said, vocabulary, start = self.tokens, self._vocabulary, self._speech_start()
        thinking = [token for token in said[self._told : start] if token not in vocabulary.think_marks]
        spelt = map(vocabulary.spell, (thinking, said[max(start, self._told) :]))
        thought, text = (decoder.decode(data, last) for decoder, data in zip(self._decoders, spelt, strict=True))
        if start and not self._has_text:
            text = text.lstrip()
        self._told, self._has_text = len(said), self._has_text or bool(text)
        return Piece(text, audio, thought)
