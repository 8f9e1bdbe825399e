"""The schedule that stands in for the model's decisions when its weights are random.

Every call speaks for five units and listens for five. The sampler still runs for each token, and its pick is then
replaced, so a unit costs what it would with real weights that said the same.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from duplex_model.minicpmo.duplex.call import Steer
    from duplex_model.minicpmo.processing.tokenizer import Vocabulary
    from duplex_model.minicpmo.turns.answer import SteerAnswer

TURN_UNITS = 5
CYCLE_UNITS = 2 * TURN_UNITS
NONSTOP_PROMPT = "Talk without a pause."
"""A call with this system prompt never listens. It speaks one turn of ten units after another."""
ENDLESS_PROMPT = "Talk without an end."
"""A call with this system prompt speaks one turn, which never ends."""
SPARING_PROMPT = "Talk once a minute."
"""A call with this system prompt speaks five units in sixty."""


class Scripted:
    def units(self, vocabulary: "Vocabulary", seed: int, prompt: str) -> "Steer":
        """`seed` sets the phase, so of any ten calls with consecutive seeds, five are speaking."""
        mid_turn = [vocabulary.speak, *_word(vocabulary), vocabulary.chunk_eos]
        end_of_turn = [vocabulary.speak, *_word(vocabulary), vocabulary.turn_eos, vocabulary.chunk_eos]
        turn_units = CYCLE_UNITS if prompt == NONSTOP_PROMPT else TURN_UNITS
        cycle_units = 60 if prompt == SPARING_PROMPT else CYCLE_UNITS

        def steer(unit: int, slot: int, picked: int) -> int:
            place = 0 if prompt == ENDLESS_PROMPT else (unit + seed) % cycle_units
            if slot == 0 and place >= turn_units:
                return vocabulary.listen
            return (end_of_turn if place >= turn_units - 1 else mid_turn)[slot]  # a turn that was forced takes a unit

        return steer

    def answer(self, vocabulary: "Vocabulary") -> "SteerAnswer":
        """Random weights never end an answer, so a scripted one is three words."""
        said = [*_word(vocabulary) * 3, vocabulary.tts_eos, vocabulary.im_end]
        return lambda pick, picked: said[pick]


def _word(vocabulary: "Vocabulary") -> list[int]:
    return [vocabulary.encode(letter)[0] for letter in " bla"]
