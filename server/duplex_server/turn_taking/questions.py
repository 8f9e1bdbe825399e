"""Finds the questions in a reply's audio, since a short "yes" over one is an answer and no backchannel."""

import math
import re
from collections import deque
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

_EARLIEST_S = 2.5  # before a question's end
_LATEST_S = 2.0  # after it
_REACTION_S = 0.15  # speech that begins sooner in a sentence is about the one before
_PAUSE_S = 0.1  # a sentence's audio ends with at least this much silence
_CHARACTER_S = 0.05  # of fast speech, to estimate a piece whose audio is still being sent
_KEPT_PIECES = 32
_KEPT_CHARACTERS = 400  # of each

_QUESTION_MARKS = frozenset("?\uff1f\u061f")
_SENTENCE_END = re.compile(
    r"""(?: [\u3002\uff01\uff1f\u061f\u0964][\u3002\uff01\uff1f!?]*
        | (?: [!?\u2026] | (?<!\b[A-Z])(?<!\b[A-Z][a-z])(?<!Mrs) \. (?![ ][a-z]) ) [.!?]*+  # not "Dr." or "p.m. today"
          (?![A-Za-z0-9])  # not "4.50" or "a?b=1"
          (?! ["'\u201d\u2019]\s+[a-z] )  # not in: "Why?" she asked
    ) ["'\u201d\u2019\u300d)*_\s]*+""",
    re.VERBOSE,
)

_ASKS_FOR_ANSWER = re.compile(  # as a question does, without its mark
    r"""\b(?: (?:say|answer|reply) (?:\ with)? \W+ (?:yes|no|ok|okay) | let\ me\ know | please\ confirm
        | tell\ me\ (?:if|whether) )\b""",
    re.VERBOSE | re.IGNORECASE,
)


class Question(Enum):
    """What some speech over a reply answers."""

    NONE = auto()
    UNKNOWN = auto()  # the end of that sentence has not been written yet
    PLAYING = auto()  # a question that has yet to finish
    ASKED = auto()


@dataclass
class _Piece:
    """A text, and its audio up to the next text."""

    text: str
    start_s: float


class _Sentence(NamedTuple):
    start_s: float
    end_s: float
    is_question: bool | None  # None: it has no end yet
    is_followed: bool  # by more of the reply


class Questions:
    """Of one reply. Times are positions in its audio, with an even pace assumed within each piece of text."""

    def __init__(self) -> None:
        self._pieces: deque[_Piece] = deque(maxlen=_KEPT_PIECES)
        self._sent_s = 0.0
        self._complete = False
        self._sentences: list[_Sentence] | None = None  # found only when a caller speaks

    def add(self, text: str, seconds: float, *, last: bool) -> None:
        if text.strip():
            if self._pieces and self._pieces[-1].start_s == self._sent_s:  # its audio comes with this one's
                text = self._pieces.pop().text + text
            self._pieces.append(_Piece(text[-_KEPT_CHARACTERS:], self._sent_s))
        self._sent_s += seconds
        self._complete, self._sentences = last, None

    def answered_at(self, onset_s: float, played_s: float) -> Question:
        """For speech that began at `onset_s`. A question that ends the reply is `PLAYING` until the reply is over."""
        if not (sentence := self._sentence_for(onset_s)):
            return Question.NONE
        if not sentence.is_question:
            return Question.UNKNOWN
        return Question.ASKED if sentence.is_followed and played_s >= sentence.end_s - _PAUSE_S else Question.PLAYING

    def end_s(self, onset_s: float) -> float:
        """Where the question ends that speech at `onset_s` answers, or infinity."""
        sentence = self._sentence_for(onset_s)
        return sentence.end_s if sentence and sentence.is_question else math.inf

    def _sentence_for(self, onset_s: float) -> _Sentence | None:
        """The latest question that is near enough, or else an unfinished sentence that may become one."""
        if self._sentences is None:
            self._sentences = self._split()
        near = [
            sentence
            for sentence in self._sentences
            if sentence.is_question is not False
            and (not sentence.start_s or sentence.start_s + _REACTION_S <= onset_s)
            and sentence.end_s - _EARLIEST_S <= onset_s <= sentence.end_s + _LATEST_S
        ]
        return max(near, key=lambda sentence: (bool(sentence.is_question), sentence.start_s), default=None)

    def _split(self) -> list[_Sentence]:
        if not (pieces := list(self._pieces)):
            return []
        end_s = self._sent_s
        if not self._complete:
            end_s = max(end_s, pieces[-1].start_s + _CHARACTER_S * len(pieces[-1].text))
        ends_s = [*(piece.start_s for piece in pieces[1:]), end_s]
        times_s = [  # at which each character has been spoken
            piece.start_s + (piece_end_s - piece.start_s) * (index + 1) / len(piece.text)
            for piece, piece_end_s in zip(pieces, ends_s, strict=True)
            for index in range(len(piece.text))
        ]
        text, sentences, start_s, rest = "".join(piece.text for piece in pieces), [], pieces[0].start_s, 0
        for mark in _SENTENCE_END.finditer(text):
            is_question = not _QUESTION_MARKS.isdisjoint(mark[0]) or bool(
                _ASKS_FOR_ANSWER.search(text, rest, mark.start())
            )
            rest = mark.end()
            sentences.append(
                _Sentence(start_s, times_s[mark.start() + len(mark[0].rstrip()) - 1], is_question, rest < len(text))
            )
            start_s = sentences[-1].end_s
        if rest < len(text) and not self._complete:
            sentences.append(_Sentence(start_s, end_s, None, False))
        return sentences
