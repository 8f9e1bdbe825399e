"""Messages as tokens (SPEC 9.1). Only this module writes control tokens, so a message's text stays text."""

from duplex_model.minicpmo.images import Frame
from duplex_model.minicpmo.runtime.llm import AUDIO, IMAGE
from duplex_model.minicpmo.vocabulary import Vocabulary


class Page:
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
        self._vocabulary.check_length(len(self._tokens), self._limit, self._what)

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

    def add_sound(self, embeddings: int) -> None:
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
