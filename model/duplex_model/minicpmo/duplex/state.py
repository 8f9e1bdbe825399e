"""Everything that a duplex call remembers from one unit to the next."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from torch import Tensor

from duplex_model.engine import Samples, Usage
from duplex_model.minicpmo.cache.context import Context
from duplex_model.minicpmo.processing.tokenizer import AUDIO, IMAGE, Vocabulary
from duplex_model.minicpmo.runtime.audio_stream import Hearing
from duplex_model.minicpmo.runtime.speech_stream import Speaking


@dataclass
class CallState:
    """Its fields are immutable values or lists of pages, so a fork copies no tensor.

    There is no random state: a unit's random stream is seeded by the call's seed and the unit's number.
    """

    context: Context
    hearing: Hearing
    speaking: Speaking | None = None
    prefix: tuple[int, ...] = ()  # the prompt's tokens before any evicted words
    units: int = 0
    history: tuple[int, ...] = ()  # for the repetition penalty
    turn_open: bool = False
    turn_tokens: int = 0
    unfinished: bytes = b""  # the start of a character whose rest comes in the next unit (B8)
    usage: Usage = Usage()
    log: tuple[str, ...] = ()  # as text, which the garbage collector need not walk

    def fork(self) -> "CallState":
        speaking = self.speaking.fork() if self.speaking else None
        return replace(self, context=self.context.fork(), hearing=self.hearing.fork(), speaking=speaking)

    def clear(self) -> None:
        self.context.clear()
        self.hearing.pages.clear()
        if self.speaking:
            self.speaking.clear()


class Snapshot:
    """A moment between two units. It pins that moment's pages until `release`, or until its call closes."""

    def __init__(self, held: dict["Snapshot", CallState]) -> None:
        self._held = held

    def release(self) -> None:
        if state := self._held.pop(self, None):
            state.clear()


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
