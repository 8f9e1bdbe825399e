"""A full-duplex call's state between units, its snapshots, and the record of each unit."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from torch import Tensor

from duplex_model.engine import Samples, Usage
from duplex_model.minicpmo.cache.context import Context
from duplex_model.minicpmo.processing.tokenizer import AUDIO, IMAGE, Vocabulary
from duplex_model.minicpmo.runtime.audio_stream import AudioStream
from duplex_model.minicpmo.runtime.speech_stream import SpeechStream


@dataclass
class CallState:
    """All fields are immutable values or page lists, so a fork copies no tensor.

    There is no random state: each unit's generator is seeded from the call's seed and the unit's index.
    """

    context: Context
    audio: AudioStream
    speech: SpeechStream | None = None
    prefix: tuple[int, ...] = ()  # the prompt's tokens before any evicted words
    units: int = 0
    history: tuple[int, ...] = ()  # for the repetition penalty
    turn_open: bool = False
    turn_tokens: int = 0
    unfinished: bytes = b""  # the start of a character whose rest comes in the next unit
    usage: Usage = Usage()
    log: tuple[str, ...] = ()  # as text, which the garbage collector need not walk

    def fork(self) -> "CallState":
        speech = self.speech.fork() if self.speech else None
        return replace(self, context=self.context.fork(), audio=self.audio.fork(), speech=speech)

    def clear(self) -> None:
        self.context.clear()
        self.audio.pages.clear()
        if self.speech:
            self.speech.clear()


class Snapshot:
    """A call's state between two units. It pins that state's pages until `release`, or until the call closes."""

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
    at_limit: bool = False  # with `end_of_turn`: `max_turn_tokens` ended the turn
    speech_failed: bool = False  # the audio was not finite, and is silence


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
