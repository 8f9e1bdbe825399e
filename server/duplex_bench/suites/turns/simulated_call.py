"""A clip over a reply, put to the server's own `TurnController` in simulated time, so that a trial takes no waiting."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

import numpy as np

from duplex_bench.simulation.player import DUCKED_GAIN, Room, mix_into
from duplex_bench.suites.turns import sounds
from duplex_bench.suites.turns.clips import Clip
from duplex_bench.suites.turns.trial import CHUNK_SAMPLES, NOISE_RMS, STOP_S
from duplex_model.dialogue.responder import PLAYBACK_BUFFER_MS
from duplex_model.engine import INPUT_RATE, OUTPUT_RATE, Audio, CallOptions, EngineInfo, ReplyChunk, Samples, Usage
from duplex_model.speech.partial_transcript import PartialTranscript
from duplex_server.events import Answer, Duck, Flush, Start
from duplex_server.media.audio_codecs import MU_LAW, Resampler
from duplex_server.turn_taking.audio_input import AudioModels
from duplex_server.turn_taking.controller import Action, TurnController, TurnSettings
from duplex_server.turn_taking.overlap import PartialRequest

# What the recogniser is taken to need, so that a result does not depend on the machine's load.
PARTIAL_S = 0.1
THOROUGH_S = 0.25
_ONSET_S = 0.3, 2.0  # into the reply
_ECHO_DELAY_MS = 50, 400
_PHONE_RATE = 8000
_ENGINE = EngineInfo("simulated", 1, False, True, False, playback_buffer_ms=PLAYBACK_BUFFER_MS, turn_based=True)


class Condition(StrEnum):
    CLEAN = "clean"
    PHONE = "8 kHz"
    ECHO = "echo"
    SMALL_SPEAKER = "small speaker"  # an echo without its bass, in a room


class Transcribing(Protocol):
    def transcribe(self, samples: Samples, language: str | None) -> str: ...

    def transcribe_partial(self, samples: Samples, language: str | None) -> PartialTranscript: ...


@dataclass(frozen=True)
class Outcome:
    ducked: bool
    stopped_ms: float | None  # from the clip's onset, so negative if the echo stopped the reply before it


class SimulatedCall:
    """A new call's first reply, which is a statement. The canceller has therefore learnt nothing yet."""

    def __init__(self, models: AudioModels, recogniser: Transcribing, condition: Condition, seed: int) -> None:
        self._recogniser, self._condition, self._rng = recogniser, condition, np.random.default_rng(seed)
        self._now_s = 0.0
        start = Start(CallOptions(), flushes=True, ducks=True)
        self._turns = TurnController(start, TurnSettings(), _ENGINE, models, lambda: self._now_s, has_recogniser=True)
        self._onset_s = self._rng.uniform(*_ONSET_S)
        self._room = Room(int(self._rng.integers(*_ECHO_DELAY_MS)))
        self._to_phone, self._from_phone = Resampler(INPUT_RATE, _PHONE_RATE), Resampler(_PHONE_RATE, INPUT_RATE)
        self._request: PartialRequest | None = None
        self._words_due_s = math.inf
        self._ducked = False
        self._stopped_s: float | None = None

    def run(self, speech: Samples, clip: Clip) -> Outcome:
        """`speech` is the reply's, at `OUTPUT_RATE`. It is repeated to outlast the clip."""
        end_s = self._onset_s + clip.seconds + STOP_S
        self._perform(self._turns.on_request(Audio(np.zeros(CHUNK_SAMPLES, np.float32))))  # the microphone is open
        self._play(np.resize(speech, round((end_s + 1) * OUTPUT_RATE)))
        clip_start = round(self._onset_s * INPUT_RATE) - clip.audible[0]
        for first in range(0, round(end_s * INPUT_RATE), CHUNK_SAMPLES):
            sent_s = (first + CHUNK_SAMPLES) / INPUT_RATE
            while self._words_due_s <= sent_s:
                self._recognise()
            if self._stopped_s is not None:
                break
            self._now_s, audio = sent_s, self._rng.normal(0, NOISE_RMS, CHUNK_SAMPLES).astype(np.float32)
            mix_into(audio, clip.samples, clip_start - first)
            audio = (audio + self._room.echo(first / INPUT_RATE, CHUNK_SAMPLES)).clip(-1, 1)
            if self._condition is Condition.PHONE:
                audio = self._from_phone.feed(MU_LAW.decode(MU_LAW.encode(self._to_phone.feed(audio))))
            self._perform(self._turns.on_request(Audio(audio)))
        stopped_ms = None if self._stopped_s is None else round(1000 * (self._stopped_s - self._onset_s), 1)
        return Outcome(self._ducked, stopped_ms)

    def _play(self, speech: Samples) -> None:
        answer = Answer(ReplyChunk(1, "A story.", speech, last=True), Usage())
        self._turns.before_answer(answer)
        self._turns.on_answer(answer)
        if self._condition is Condition.SMALL_SPEAKER:
            speech = sounds.through_a_small_speaker(self._rng, speech, OUTPUT_RATE)
        if self._condition in (Condition.ECHO, Condition.SMALL_SPEAKER):
            self._room.play(PLAYBACK_BUFFER_MS / 1000, speech)

    def _recognise(self) -> None:
        assert self._request
        request, self._now_s, self._words_due_s = self._request, self._words_due_s, math.inf
        recognise = self._recogniser.transcribe if request.thorough else self._recogniser.transcribe_partial
        self._perform(self._turns.on_partial(request, recognise(request.samples, None)))

    def _perform(self, actions: Iterable[Action]) -> None:
        for action in actions:
            match action:
                case Duck(_, ducked):
                    self._ducked |= ducked
                    self._room.fade(self._now_s, DUCKED_GAIN if ducked else 1)
                case Flush():
                    self._stopped_s = self._now_s
                case PartialRequest(thorough=thorough):
                    self._request, self._words_due_s = action, self._now_s + (THOROUGH_S if thorough else PARTIAL_S)
