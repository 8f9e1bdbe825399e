"""The grammar of a unit's input (SPEC 5.1), and the record of how a unit went."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from torch import Tensor

from duplex_model.engine import Note, Notice, Samples, Text, Usage
from duplex_model.errors import BadInputError
from duplex_model.minicpmo.images import Frame
from duplex_model.minicpmo.runtime.llm import AUDIO, IMAGE
from duplex_model.minicpmo.vocabulary import Vocabulary
from duplex_model.tools import TEXT_CUT, cut_to_fit

MAX_INPUT_TOKENS = 2048
_LABEL_CHARACTERS = 32


@dataclass(frozen=True)
class Unit:
    index: int
    listening: bool
    text: str
    audio: Samples | None  # 24 kHz; None when listening or when speech is off
    end_of_turn: bool
    stop: str  # listen, forced_listen, chunk_eos, chunk_tts_eos, char_cap, token_cap or turn_end
    usage: Usage
    timings_ms: Mapping[str, float]
    input_tokens: Sequence[int]  # AUDIO and IMAGE stand for embeddings
    output_tokens: Sequence[int]  # the terminator is the last
    codes: Sequence[int]
    trace: Mapping[str, Sequence[Tensor]] = field(default_factory=dict, repr=False)  # with ModelOptions.trace


def frame_tokens(frames: Iterable[Frame], queries: int, vocabulary: Vocabulary) -> list[int]:
    tokens = []
    for frame in frames:
        tokens += [vocabulary.image_start, *[IMAGE] * queries, vocabulary.image_end]
        tokens += [vocabulary.slice_start, *[IMAGE] * queries, vocabulary.slice_end] * (len(frame.pieces) - 1)
    if len(tokens) > MAX_INPUT_TOKENS:
        raise BadInputError(f"The frames take {len(tokens)} tokens, and a unit holds {MAX_INPUT_TOKENS}.")
    return tokens


def as_text(note: Note, vocabulary: Vocabulary) -> tuple[Text, Notice | None]:
    """A result comes with its call, which the model has not seen, and is cut to what a unit holds."""
    if not note.call:
        return Text(note.text, note.role), None
    whole, room = f"{note.call.name}({note.call.arguments}): {note.text}", MAX_INPUT_TOKENS - 2 * _LABEL_CHARACTERS
    text = cut_to_fit(
        whole[: 8 * room].encode(errors="replace").decode(), lambda part: len(vocabulary.encode(part)) <= room
    )
    return Text(text), TEXT_CUT if len(text) < len(whole) else None


def labelled(text: str, label: str) -> str:
    if not text.strip():
        raise BadInputError("The text is empty.")
    label = "".join(c for c in label.lower() if c.isalnum() or c == "_")[:_LABEL_CHARACTERS] or "tool_result"
    return f"\n<{label}>\n{text.strip()}\n</{label}>\n"


def text_tokens(text: str, label: str, vocabulary: Vocabulary) -> list[int]:
    return vocabulary.encode_within(labelled(text, label), MAX_INPUT_TOKENS, "The text")


def input_usage(tokens: Sequence[int]) -> Usage:
    audio, vision = tokens.count(AUDIO), tokens.count(IMAGE)
    return Usage(len(tokens) - audio - vision, audio, vision)


def show_tokens(tokens: Iterable[int], vocabulary: Vocabulary) -> str:
    shown = []
    for token, run in groupby(tokens):
        count = len(list(run))
        embedding = {AUDIO: "audio", IMAGE: "image"}.get(token)
        shown += [f"[{count} {embedding}]"] if embedding else [vocabulary.name(token)] * count
    return " ".join(shown)


def show_unit(unit: Unit, vocabulary: Vocabulary) -> str:
    outcome = ["listen" if unit.listening else f"speak {unit.text!r}", f"stop: {unit.stop}"]
    outcome += [f"{len(unit.codes)} codes"] * bool(unit.codes) + ["end of turn"] * unit.end_of_turn
    return (
        f"unit {unit.index}: {', '.join(outcome)}\n"
        f"  in   {show_tokens(unit.input_tokens, vocabulary)}\n"
        f"  out  {show_tokens(unit.output_tokens, vocabulary)}\n"
        f"  ms   {', '.join(f'{stage} {ms:.1f}' for stage, ms in unit.timings_ms.items())}"
    )
