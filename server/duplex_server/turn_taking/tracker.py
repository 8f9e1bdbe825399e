"""Detects when the caller starts to speak, finishes or interrupts. It reads no clock and does no I/O."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from duplex_model.engine import Samples
from duplex_model.speech.partial_transcript import PartialTranscript
from duplex_model.speech.turns import (
    FRAME_MS,
    LONG_FRAMES,
    LONGEST_FRAMES,
    MARGIN_FRAMES,
    Cue,
    EndOfTurnPolicy,
    TurnDetector,
    quietest_end,
)
from duplex_server.events import Speech
from duplex_server.turn_taking.interruption import InterruptionPolicy
from duplex_server.turn_taking.overlap import CLICK_MS, END_MS, OverlapSpeech, PartialRequest
from duplex_server.turn_taking.questions import Question, Questions

_SILENT_PROBABILITY = 0.2
_DUCKED_MS = 1000  # of silence, after which the volume no longer waits for the recogniser
_RETRY_MS = 2000  # of silence, in which a recogniser that refuses or fails is asked again
_OVERLAP_MARGIN_FRAMES = 256 // FRAME_MS  # kept from before the onset, since the detector is late
_MOST_STOPPED = 8
_NOISE_CONFIDENCE = 0.1  # the recogniser has a word for any cough, but doubts it
_SURE_CONFIDENCE = 0.5


class Overlap(Enum):
    """Speech over a reply is `STARTED`, may be `WAITING` and `STARTED` again, and ends as one of the others."""

    STARTED = auto()
    WAITING = auto()  # the caller has stopped, and the recogniser or the rest of the sentence will decide
    INTERRUPTION = auto()
    ANSWER = auto()  # to a question of the reply, which has now been played
    BACKCHANNEL = auto()  # the reply goes on, and the speech gets no answer
    UNRECOGNISED = auto()  # the same, but it may have had words
    REPLY_ENDED = auto()  # so the speech is an ordinary turn


@dataclass(frozen=True)
class Utterance:
    """A turn's audio, to be transcribed. A long turn comes in several, of which the `last` may be empty."""

    frames: list[Samples]
    began_s: float
    ended_s: float
    last: bool


Decision = Speech | Overlap | Utterance


class TurnTracker:
    def __init__(self, end_of_turn: EndOfTurnPolicy, interruption: InterruptionPolicy, *, has_recogniser: bool) -> None:
        """Without `has_recogniser` an overlap is judged by its length."""
        self.detector = TurnDetector(end_of_turn)
        self.ends_turns = True  # otherwise only `commit` does
        self.emits_speech_events = False  # whether to yield `Speech`
        self.emits_utterances = False  # whether to yield each `Utterance`
        self.interrupting = False  # from an interruption until the caller stops
        self.question_end_s = math.inf  # in the reply, of the question that the caller has answered
        self._interruption, self._has_recogniser = interruption, has_recogniser
        self.latest_turn_s = -1.0  # where the latest turn began
        self._now_s = self._began_s = self._ended_s = self._spoken_from_s = self._spoken_until_s = 0.0
        self._start_emitted = False
        self._committed = False  # by the caller, who has not spoken since
        self._silent_ms = 0
        self._questions, self._played_s = Questions(), 0.0  # of the latest reply
        self._turn_ms = 0  # of speech since that began, apart from backchannels
        self._overlap: OverlapSpeech | None = None  # until it has stopped and its words are known
        self._stopped: list[OverlapSpeech] = []  # from then until it is known whether they answer a question
        self._began_earlier = False  # the caller was speaking before the first of these
        self._margin: deque[Samples] = deque(maxlen=_OVERLAP_MARGIN_FRAMES)
        self._utterance_frames: deque[Samples] = deque()
        self._has_speech = False  # in those frames
        self._continues = False  # an utterance of this turn has been yielded

    @property
    def in_overlap(self) -> bool:
        """Whether some speech over a reply has yet to get its outcome."""
        return bool(self._overlap or self._stopped)

    @property
    def has_turn(self) -> bool:
        """Whether the caller has said something since the latest reply began that is no backchannel."""
        return self._turn_ms >= CLICK_MS

    @property
    def silent(self) -> bool:
        """Whether nothing has lately come near to speech."""
        return self._silent_ms >= END_MS and not self.in_overlap

    @property
    def awaits_audio(self) -> bool:
        """Whether something has begun that only more audio can end."""
        return self.in_overlap or self._start_emitted or self._has_speech or self._continues

    @property
    def open_utterance(self) -> Utterance | None:
        """The speech that has yet to be yielded."""
        frames = list(self._utterance_frames)
        return Utterance(frames, self._spoken_from_s, self._spoken_until_s, False) if self._has_speech else None

    def on_frame(
        self, frame: Samples, probability: float, now_s: float, *, over_reply: bool, played_s: float = 0
    ) -> list[Decision]:
        """`now_s` is a position in the caller's audio.

        `over_reply` means that a reply plays and may be cut. The caller had heard `played_s` of it at this frame.
        """
        detector, self._now_s, self._played_s = self.detector, now_s, played_s
        if not (detector.in_turn or self.in_overlap):
            self._began_s = max(0, now_s - MARGIN_FRAMES * FRAME_MS / 1000)
        before_ms, cue = detector.speech_ms, detector.step(probability)
        new_ms = max(0, detector.speech_ms - before_ms)
        self._committed &= not new_ms
        if detector.in_turn:
            self.latest_turn_s = self._began_s
        if cue is Cue.END:
            self._ended_s = now_s
        self._silent_ms = self._silent_ms + FRAME_MS if probability < _SILENT_PROBABILITY else 0
        decisions = [*self._collect(frame, cue, new_ms), *self._judge(frame, new_ms, over_reply)]
        if not detector.in_turn and self._start_emitted:
            self._start_emitted = False
            decisions += [Speech(False, self._ended_s)] * self.ends_turns
        elif detector.in_turn and not (self.in_overlap or over_reply):  # a client stops its player at this event
            decisions += self._speech_started()
        return decisions

    def on_reply(self) -> list[Speech]:
        """A new reply begins. An answer that was waiting for the last one to finish comes before it."""
        has_answer = not self._overlap and any(
            self._may_count(each) and self._question(each) is not Question.UNKNOWN for each in self._stopped
        )
        decisions = list(self._end_overlap(Overlap.REPLY_ENDED)) if has_answer else []
        self._questions, self.question_end_s, self.interrupting = Questions(), math.inf, False
        self._turn_ms = CLICK_MS if has_answer else 0
        return [each for each in decisions if isinstance(each, Speech)]

    def on_chunk(self, text: str, seconds: float, *, last: bool) -> None:
        """Takes the reply's next text, and the length of the audio that came with it."""
        self._questions.add(text, seconds, last=last)

    def partial_request(self) -> PartialRequest | None:
        """One is open at a time, until `on_partial`."""
        if not self._overlap or not self._has_recogniser:
            return None
        return self._overlap.request(speaking=self.detector.speaking)

    def on_partial(self, request: PartialRequest, words: PartialTranscript | str | None) -> list[Decision]:
        """`words` is a text if the request was `thorough`, and None if the recogniser failed or had no time."""
        overlap, policy = request.overlap, self._interruption
        overlap.awaits_words, overlap.failed = False, words is None
        if overlap is not self._overlap or words is None:
            return []
        if isinstance(words, str):
            overlap.interrupts |= policy.interrupts_by_text(words)
            overlap.has_words, unclear = bool(words), False
        elif policy.is_command(words):
            return list(self._end_overlap(Overlap.INTERRUPTION))
        else:
            overlap.interrupts |= policy.interrupts_by_words(words, finished=request.finished)
            overlap.has_words = words.confidence >= _NOISE_CONFIDENCE
            may_be_cough = words.confidence < _SURE_CONFIDENCE and self._question(overlap) is not Question.NONE
            is_doubtful = overlap.has_words and (may_be_cough or policy.is_unclear(words))
            unclear = not overlap.interrupts and (is_doubtful or not words.words)  # a clear word can come back empty
        overlap.has_words |= overlap.interrupts
        if request.finished:
            overlap.finish(request, unclear=unclear)
        return list(self._end_overlap(Overlap.INTERRUPTION)) if self._interrupts_now(overlap) else []

    def commit(self) -> list[Decision]:
        """The caller says that their turn is over."""
        self.detector.end_turn()
        self._start_emitted, self._committed = False, True
        return list(self._end_utterance())

    def discard(self) -> list[Decision]:
        """The caller withdraws what they have just said."""
        self._has_speech = False
        return self.commit()

    def flush(self) -> list[Decision]:
        """Ends the turn, because no frames will come for a while. An overlap still waits for its outcome."""
        self.interrupting = False
        self._margin.clear()
        return [] if self.in_overlap else self.commit()

    def _speech_started(self) -> Iterator[Decision]:
        if self.emits_speech_events and self.ends_turns and not (self._start_emitted or self._committed):
            self._start_emitted = True
            yield Speech(True, self._began_s)

    def _collect(self, frame: Samples, cue: Cue | None, new_ms: int) -> Iterator[Decision]:
        if not self.emits_utterances:
            return
        if new_ms:
            self._spoken_from_s = self._spoken_from_s if self._has_speech else self._now_s
            self._has_speech, self._spoken_until_s = True, self._now_s
        self._utterance_frames.append(frame)
        length = len(self._utterance_frames)
        is_over = self.ends_turns and not (self.detector.in_turn or self.in_overlap)
        if is_over and (self._has_speech or self._continues):
            yield from self._end_utterance()
        elif not self._has_speech:
            if length > MARGIN_FRAMES:
                self._utterance_frames.popleft()
        elif cue is Cue.PAUSE and length >= LONG_FRAMES:
            yield from self._end_utterance(last=False)
        elif length >= LONGEST_FRAMES:
            frames = list(self._utterance_frames)
            end = quietest_end(frames)
            yield Utterance(frames[:end], self._spoken_from_s, self._spoken_until_s, last=False)
            self._utterance_frames, self._spoken_from_s, self._continues = deque(frames[end:]), self._now_s, True

    def _end_utterance(self, *, last: bool = True) -> Iterator[Decision]:
        if self._has_speech or self._continues:
            yield Utterance(
                [*self._utterance_frames] * self._has_speech, self._spoken_from_s, self._spoken_until_s, last
            )
        self._has_speech, self._continues = False, not last
        self._utterance_frames.clear()

    def _judge(self, frame: Samples, new_ms: int, over_reply: bool) -> Iterator[Decision]:
        stopped = self.detector.silence_ms >= END_MS
        self.interrupting &= not stopped
        self._margin.append(frame)
        if overlap := self._overlap:
            if new_ms and overlap.silence_ms >= END_MS:
                yield Overlap.STARTED
            overlap.add(frame, new_ms, quiet=stopped)
            yield from self._judge_overlap(overlap, over_reply, stopped)
        elif new_ms and over_reply and not self.interrupting:
            if not self._stopped:
                self._began_earlier = self.detector.speech_ms > CLICK_MS
            self._overlap = OverlapSpeech(self._margin, new_ms, self._questions, self._played_s)
            yield Overlap.STARTED
        else:
            self._turn_ms += new_ms
        if self._stopped and not self._overlap:
            yield from self._judge_stopped(over_reply)

    def _judge_overlap(self, overlap: OverlapSpeech, over_reply: bool, stopped: bool) -> Iterator[Decision]:
        if not over_reply:
            yield from self._end_overlap(Overlap.REPLY_ENDED)
        elif self._interruption.interrupts_by_length(overlap.speech_ms) or self._interrupts_now(overlap):
            yield from self._end_overlap(Overlap.INTERRUPTION)
        elif stopped and (overlap.is_judged or self._does_without_words(overlap)):
            self._overlap = None
            self._stopped = [*filter(self._may_count, self._stopped), overlap][-_MOST_STOPPED:]
        elif overlap.silence_ms >= _DUCKED_MS > overlap.silence_ms - FRAME_MS:
            yield Overlap.WAITING

    def _does_without_words(self, overlap: OverlapSpeech) -> bool:
        """A recogniser that is only slow is waited for as long as the reply lasts, unless this may be an answer."""
        if not self._has_recogniser or (overlap.failed and overlap.silence_ms >= _RETRY_MS):
            return True
        return overlap.silence_ms >= _DUCKED_MS and self._question(overlap) is Question.ASKED

    def _judge_stopped(self, over_reply: bool) -> Iterator[Decision]:
        spoken = [each for each in self._stopped if each.has_words or not each.is_judged]
        questions = {self._question(each) for each in spoken}
        if Question.ASKED in questions or (Question.PLAYING in questions and not over_reply):
            yield from self._end_overlap(Overlap.ANSWER)
        elif any(map(self._interrupts_now, spoken)):
            yield from self._end_overlap(Overlap.INTERRUPTION)
        elif over_reply and questions - {Question.NONE}:
            yield Overlap.WAITING
        else:
            is_judged = all(each.is_judged for each in spoken)
            yield from self._end_overlap(Overlap.BACKCHANNEL if is_judged else Overlap.UNRECOGNISED)

    def _question(self, overlap: OverlapSpeech) -> Question:
        question = overlap.questions.answered_at(overlap.onset_s, self._played_s)
        if overlap.questions is self._questions:
            return question
        return Question.ASKED if question in (Question.PLAYING, Question.ASKED) else Question.NONE

    def _interrupts_now(self, overlap: OverlapSpeech) -> bool:
        """An answer lets its question finish."""
        return overlap.interrupts and self._question(overlap) is not Question.PLAYING

    def _may_count(self, overlap: OverlapSpeech) -> bool:
        if overlap.interrupts or not overlap.is_judged:
            return True
        return overlap.has_words and self._question(overlap) is not Question.NONE

    def _end_overlap(self, outcome: Overlap) -> Iterator[Decision]:
        overlaps = [*self._stopped, *filter(None, [self._overlap])]
        self._overlap, self._stopped = None, []
        self.interrupting = outcome is Overlap.INTERRUPTION and self.detector.silence_ms < END_MS
        if outcome in (Overlap.BACKCHANNEL, Overlap.UNRECOGNISED):
            self._has_speech &= self._began_earlier  # the end of a longer turn is still transcribed
            yield from self._end_utterance()
            if not self._start_emitted:
                self.detector.end_turn()
        else:
            self._turn_ms += sum(each.speech_ms for each in overlaps)
            current = (each for each in overlaps if each.questions is self._questions)
            self.question_end_s = min((each.questions.end_s(each.onset_s) for each in current), default=math.inf)
            yield from self._speech_started()
        yield outcome
