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
from duplex_model.minicpmo.nn.sampling import CODE_PENALTY_WINDOW, TextParams
from duplex_model.minicpmo.nn.token2wav.config import LOOKAHEAD_CODES
from duplex_model.minicpmo.processing.tokenizer import Vocabulary
from duplex_model.minicpmo.runtime.llm import MAX_HISTORY_TOKENS, Sampling
from duplex_model.minicpmo.runtime.speech_stream import SpeechStream
from duplex_model.minicpmo.runtime.stages import UNIT_SECONDS, Job
from duplex_model.minicpmo.runtime.tts import CONDITION_ROWS, UNIT_CODES, TtsRequest
from duplex_model.minicpmo.settings import AnswerSettings

_CALL_CODES = UNIT_CODES + LOOKAHEAD_CODES
_GROUP_TOKENS = 10
_EARLIER_PICKS = 128
_WHOLE_CODES = 50, 2048  # the least and the most, for a text that is spoken at once
_WHOLE_TOKENS = 250  # about a minute of speech, which fits those codes

SteerAnswer = Callable[[int, int], int]
"""Takes a pick's number in its answer and the token picked, and returns the token to use."""


@dataclass
class AnswerSpeech:
    """Synthesises one answer. Its owner must call `stream.end_turn` afterwards, however the answer ended."""

    stream: SpeechStream
    rng: np.random.Generator
    codes: list[int] = field(default_factory=list)

    async def synthesise(
        self, job: Job, tokens: Sequence[int], hidden: Sequence[Tensor], *, last: bool, least: int = 0, most: int = 500
    ) -> AsyncIterator[Samples]:
        """Yields each second of audio as soon as it is complete. The text gets from `least` to `most` codes."""
        stream, config = self.stream, self.stream.stages.tts.config
        if len(stream.pages) + len(tokens) + 2 + most + UNIT_CODES > config.positions:
            stream.pages.clear()  # the answer is longer than the decoder's positions
        rows = [*tokens, *[config.text_eos] * last, config.audio_bos]
        slices = range(0, len(rows), CONDITION_ROWS)
        for start in slices[:-1]:
            await self._generate_codes(job, rows[start:][:CONDITION_ROWS], hidden[start:][:CONDITION_ROWS], None, 0, 0)
        rows, hidden, lead, drawn = rows[slices[-1] :], hidden[slices[-1] :], None, 0
        while drawn < most:
            wanted = min(UNIT_CODES, most - drawn)
            codes = await self._generate_codes(job, rows, hidden, lead, least - drawn, wanted)
            self.codes += codes
            stream.buffered += tuple(codes)
            while len(stream.buffered) >= _CALL_CODES:
                yield await self._vocode(job, final=False)
            if len(codes) < wanted:
                break
            rows, hidden, lead, drawn = [], [], codes[-1], drawn + wanted

    async def finish(self, job: Job) -> Samples:
        return await self._vocode(job, final=True) if self.codes else np.zeros(0, np.float32)

    async def _generate_codes(
        self, job: Job, rows: Sequence[int], hidden: Sequence[Tensor], lead: int | None, least: int, wanted: int
    ) -> list[int]:
        pages = self.stream.pages
        if lead is not None:  # feeding it again gives the state that the next draw needs
            pages.truncate(len(pages) - 1)
        history = self.codes[-CODE_PENALTY_WINDOW:]
        draws = 1 - self.rng.random(UNIT_CODES)
        request = TtsRequest(pages, rows, hidden, self.stream.params, draws, least, history, lead)
        with job.timed("tts"):
            spoken = await job.run(self.stream.stages.tts, request)
        codes = spoken.codes[:wanted]
        pages.truncate(len(pages) - UNIT_CODES + len(codes))
        if spoken.trace:
            drawn = min(wanted, len(codes) + 1)
            condition = spoken.trace["tts_condition"] if lead is None else None
            job.record(tts_condition=condition, tts_hidden=spoken.trace["tts_hidden"][:drawn])
        return codes

    async def _vocode(self, job: Job, *, final: bool) -> Samples:
        stream = self.stream
        codes, stream.buffered = stream.buffered[:_CALL_CODES], stream.buffered[UNIT_CODES:]
        with job.timed("token2wav"):
            return (await stream.vocode_chunk(job, codes, self.rng, final=final)).clip(-1, 1)


class AnswerGenerator:
    """Generates one answer. Every token except the end token is fed into `pages`."""

    def __init__(
        self,
        job: Job,
        vocabulary: Vocabulary,
        pages: Pages,
        offset: int,
        settings: AnswerSettings,
        rng: np.random.Generator,
        speech: SpeechStream | None,
        steer: SteerAnswer | None = None,
    ) -> None:
        self.job, self._vocabulary, self._pages, self._offset = job, vocabulary, pages, offset
        self._settings, self._steer = settings, steer
        self._rng, speech_rng = rng.spawn(2)  # so that the text is the same with and without speech
        self.speech = AnswerSpeech(speech, speech_rng) if speech else None
        self.picks: list[int] = []
        self.ended = False  # by itself, not at the token limit
        self._hidden: list[Tensor] = []  # one for each pick that was fed
        self._sent_tokens = 0
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in range(2)]
        self._has_text = False

    @property
    def tokens(self) -> list[int]:
        return self.picks[: len(self._hidden)]

    @property
    def usage(self) -> Usage:
        return Usage(0, 0, 0, len(self._hidden), len(self.speech.codes) if self.speech else 0)

    async def stream(self, tokens: Sequence[int], embeddings: Sequence[Tensor] = ()) -> AsyncGenerator[Piece]:
        """Feeds `tokens` first. An answer that is ahead of playback gets later deadlines, so others go first."""
        params, ends = self._settings.params(spoken=self.speech is not None), self._vocabulary.answer_ends
        started_at, spoken_s = time.monotonic(), 0.0
        await self._start(tokens, embeddings, params, ends)
        while True:
            start = len(self._hidden)
            await self._decode(min(start + _GROUP_TOKENS, self._settings.max_turn_tokens), params, ends, rounds=True)
            over = self.ended or len(self._hidden) >= self._settings.max_turn_tokens
            if not self.speech:
                self.job.deadline = time.monotonic() + UNIT_SECONDS
                yield self._piece(None, last=over)
            elif (start := max(start, self._speech_start())) < len(self._hidden):
                async for audio in self.speech.synthesise(
                    self.job, self.tokens[start:], self._hidden[start:], last=self.ended
                ):
                    spoken_s += len(audio) / OUTPUT_RATE
                    self.job.deadline = max(self.job.deadline, started_at + UNIT_SECONDS + spoken_s)
                    yield self._piece(audio, last=False)
            elif not over:
                yield self._piece(None, last=False)
            if over:
                break
        if self.speech:
            yield self._piece(await self.speech.finish(self.job), last=True)

    async def whole(self, tokens: Sequence[int], embeddings: Sequence[Tensor] = ()) -> Piece:
        """Feeds `tokens` first. The speech is drawn from the finished text."""
        vocabulary, chunks = self._vocabulary, []
        params = self._settings.params(spoken=False)._replace(length_penalty=1)
        await self._start(tokens, embeddings, params, vocabulary.message_ends)
        await self._decode(self._settings.max_turn_tokens, params, vocabulary.message_ends, rounds=False)
        if not self.speech:
            return self._piece(None, last=True)
        self.speech.stream.buffered = ()
        generated, (least, most) = self.tokens, _WHOLE_CODES
        end = (
            len(generated) - generated[::-1].index(vocabulary.tts_eos) - 1
            if vocabulary.tts_eos in generated
            else len(generated)
        )
        for start in range(self._speech_start(), end, _WHOLE_TOKENS):
            span = slice(start, min(end, start + _WHOLE_TOKENS))
            self.speech.stream.pages.clear()
            async for audio in self.speech.synthesise(
                self.job, generated[span], self._hidden[span], last=True, least=least, most=most
            ):
                chunks.append(audio)
                self.job.deadline += UNIT_SECONDS
        return self._piece(np.concatenate([*chunks, await self.speech.finish(self.job)]), last=True)

    async def _start(
        self, tokens: Sequence[int], embeddings: Sequence[Tensor], params: TextParams, ends: Collection[int]
    ) -> None:
        with self.job.timed("prefill"):
            await self._feed(tokens, embeddings, params, [], ends)

    async def _decode(self, until: int, params: TextParams, ends: Collection[int], *, rounds: bool) -> None:
        with self.job.timed("decode"):
            while len(self._hidden) < until and not self.ended:
                round_start = len(self._hidden) // _GROUP_TOKENS * _GROUP_TOKENS + 1
                history = self.picks[max(0, round_start - _EARLIER_PICKS) :] if rounds else self.picks
                self._hidden.append(await self._feed(self.picks[-1:], (), params, history, ends))

    async def _feed(
        self,
        tokens: Sequence[int],
        embeddings: Sequence[Tensor],
        params: TextParams,
        history: Sequence[int],
        ends: Collection[int],
    ) -> Tensor:
        sampling = Sampling(params, history[-MAX_HISTORY_TOKENS:], (1 - self._rng.random(2)).tolist())
        fed = await self.job.feed(self._pages, self._offset, tokens, embeddings, sampling)
        assert fed.pick is not None
        self.job.record(hidden=fed.hidden, first_logits=None if self.picks else fed.logits)
        self.picks.append(self._steer(len(self.picks), fed.pick.token) if self._steer else fed.pick.token)
        self.ended = self.picks[-1] in ends
        return fed.hidden

    def _speech_start(self) -> int:
        """Where the reasoning ends, if the answer opens with any."""
        generated, vocabulary = self.tokens, self._vocabulary
        if generated[:1] != [vocabulary.think_start]:
            return 0
        return generated.index(vocabulary.think_end) + 1 if vocabulary.think_end in generated else len(generated)

    def _piece(self, audio: Samples | None, *, last: bool) -> Piece:
        generated, vocabulary, start = self.tokens, self._vocabulary, self._speech_start()
        thinking = [token for token in generated[self._sent_tokens : start] if token not in vocabulary.think_marks]
        encoded = map(vocabulary.to_bytes, (thinking, generated[max(start, self._sent_tokens) :]))
        thought, text = (decoder.decode(data, last) for decoder, data in zip(self._decoders, encoded, strict=True))
        if start and not self._has_text:
            text = text.lstrip()
        self._sent_tokens, self._has_text = len(generated), self._has_text or bool(text)
        return Piece(text, audio, thought)
