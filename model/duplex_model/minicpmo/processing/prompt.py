"""Builds the language model's input: messages (SPEC 9.1), and a unit's frames and text (SPEC 5.1).

Control tokens are added by id, so text from a caller never becomes one.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from duplex_model.engine import Note, Notice, Text, Usage
from duplex_model.errors import BadInputError
from duplex_model.minicpmo.processing.images import Frame
from duplex_model.minicpmo.processing.tokenizer import AUDIO, IMAGE, Vocabulary
from duplex_model.tokenising import tokenise, too_long
from duplex_model.tools import TEXT_CUT, cut_to_fit

MAX_INPUT_TOKENS = 2048
_LABEL_CHARACTERS = 32
_MARK = re.compile(r"<(?=\s*(?:instructions|system)\s*>)", re.IGNORECASE)


class PromptBuilder:
    """Text is tokenized in whole runs between control tokens, as it would be in one string."""

    def __init__(self, vocabulary: Vocabulary, limit_tokens: int, what: str) -> None:
        self._vocabulary, self._limit, self._what = vocabulary, limit_tokens, what
        self._tokens: list[int] = []
        self._text = ""

    @property
    def tokens(self) -> list[int]:
        """Raises `BadInputError` past the limit, as any method that adds may."""
        self.add()
        return self._tokens

    def add(self, *tokens: int) -> None:
        self._tokens += [*self._vocabulary.encode_within(self._text, self._limit, self._what), *tokens]
        self._text = ""
        if len(self._tokens) > self._limit:
            raise too_long(self._what, self._limit)

    async def add_written(self) -> None:
        """Tokenizes the text so far off the event loop, at a point where a control token follows."""
        await tokenise(self.add, len(self._text))

    def write(self, text: str) -> None:
        self._text += text

    def open_message(self, role: str) -> None:
        self.add(self._vocabulary.im_start)
        self.write(f"{role}\n")

    def close_message(self) -> None:
        self.add(self._vocabulary.im_end)
        self.write("\n")

    def open_answer(self, *, thinking: bool, spoken: bool) -> None:
        self.open_message("assistant")
        for token in () if thinking else (self._vocabulary.think_start, self._vocabulary.think_end):
            self.add(token)
            self.write("\n\n")
        if spoken:
            self.add(self._vocabulary.tts_bos)

    def add_marked(self, marks: tuple[int, int], text: str) -> None:
        self.add(marks[0])
        self.write(f"\n{text}\n")
        self.add(marks[1])

    def add_audio(self, embeddings: int) -> None:
        self.add(self._vocabulary.audio_start, *[AUDIO] * embeddings, self._vocabulary.audio_end)

    def add_picture(self, frame: Frame, queries: int, number: int | None = None) -> None:
        vocabulary = self._vocabulary
        if number is not None:
            self.add(vocabulary.image_id_start)
            self.write(str(number))
            self.add(vocabulary.image_id_end)
        self.add(vocabulary.image_start, *[IMAGE] * queries, vocabulary.image_end)
        for index in range(len(frame.pieces) - 1):
            self.write("\n" if index and index % frame.columns == 0 else "")
            self.add(vocabulary.slice_start, *[IMAGE] * queries, vocabulary.slice_end)


def without_thoughts(text: str) -> str:
    """The chat template leaves an earlier answer's reasoning out."""
    return text.rpartition("</think>")[2].lstrip("\n")


def frame_tokens(frames: Iterable[Frame], queries: int, vocabulary: Vocabulary) -> list[int]:
    tokens = []
    for frame in frames:
        tokens += [vocabulary.image_start, *[IMAGE] * queries, vocabulary.image_end]
        tokens += [vocabulary.slice_start, *[IMAGE] * queries, vocabulary.slice_end] * (len(frame.pieces) - 1)
    if len(tokens) > MAX_INPUT_TOKENS:
        raise BadInputError(f"The frames take {len(tokens)} tokens, and a unit holds {MAX_INPUT_TOKENS}.")
    return tokens


async def as_text(note: Note, vocabulary: Vocabulary) -> tuple[Text, Notice | None]:
    """Formats a note. A tool result includes its call, which the model has not seen, and is cut to fit a unit."""
    if not note.call:
        return Text(note.text, note.role, note.item), None
    return await _cut_to_unit(Text(f"{note.call.name}({note.call.arguments}): {note.text}", item=note.item), vocabulary)


async def as_instructions(instructions: str, vocabulary: Vocabulary) -> tuple[Text, Notice | None]:
    return await _cut_to_unit(Text(instructions, "instructions"), vocabulary)


async def _cut_to_unit(whole: Text, vocabulary: Vocabulary) -> tuple[Text, Notice | None]:
    room = MAX_INPUT_TOKENS - 2 * _LABEL_CHARACTERS
    start = whole.text[: 8 * room].encode(errors="replace").decode()
    text = await tokenise(partial(cut_to_fit, start, lambda part: len(vocabulary.encode(part)) <= room), len(start))
    return replace(whole, text=text), TEXT_CUT if len(text) < len(whole.text) else None


def without_marks(text: str) -> str:
    """A caller's text must not pass for the application's."""
    return _MARK.sub("(", text)


def labelled(text: str, label: str) -> str:
    if not text.strip():
        raise BadInputError("The text is empty.")
    label = "".join(c for c in label.lower() if c.isalnum() or c == "_")[:_LABEL_CHARACTERS] or "tool_result"
    return f"\n<{label}>\n{without_marks(text.strip())}\n</{label}>\n"


async def text_tokens(
    text: str, vocabulary: Vocabulary, limit: int = MAX_INPUT_TOKENS, what: str = "The text"
) -> list[int]:
    return await tokenise(partial(vocabulary.encode_within, text, limit, what), len(text))


def input_usage(tokens: Sequence[int]) -> Usage:
    audio, vision = tokens.count(AUDIO), tokens.count(IMAGE)
    return Usage(len(tokens) - audio - vision, audio, vision)
