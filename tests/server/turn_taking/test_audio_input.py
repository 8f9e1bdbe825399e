"""When the voice detector runs in a full-duplex call, and that this changes no decision."""

from dataclasses import replace

import numpy as np
import pytest

from duplex_model.engine import Audio, CallOptions, EndOfTurn, Interrupt, ReplyChunk, Usage
from duplex_model.speech.end_of_turn import CandidateEnd
from duplex_server.events import Answer, Duck, Flush, Start
from duplex_server.turn_taking import audio_input
from duplex_server.turn_taking.controller import TurnController, TurnSettings
from duplex_server.turn_taking.tracker import Utterance
from tests.server.fakes import FakeEngine
from tests.server.phone import CHUNK, QUESTION, VOICE

ENGINE = replace(FakeEngine().info, whole_units=True, transcripts=False)
MODELS = audio_input.AudioModels.load()


class Call:
    def __init__(self, monkeypatch, *, busy, **start):
        self.now_s, self.log = 0.0, []  # of the actions, and the size of each of the detector's batches
        start, settings = Start(CallOptions(), flushes=True, ducks=True, **start), TurnSettings()
        models = {"has_recogniser": False, "has_turn_model": True}
        self.turns = TurnController(start, settings, ENGINE, MODELS, lambda: self.now_s, **models)
        self.turns.is_busy, self.turns.tracker.emits_utterances = lambda: busy, True
        monkeypatch.undo()
        detect = audio_input.speech_probabilities

        def logged(detector, frames):
            self.log += [(self.now_s, len(frames))] * bool(frames)
            return detect(detector, frames)

        monkeypatch.setattr(audio_input, "speech_probabilities", logged)

    def hear(self, seconds, words=QUESTION[:0], after=0):
        sound = np.random.default_rng(0).normal(0, 0.005, round(seconds * 25) * CHUNK).astype(np.float32)
        sound[after : after + len(words)] += words
        for piece in sound.reshape(-1, CHUNK):
            self.now_s += 0.04
            self.request(Audio(piece))

    def request(self, request):
        for action in self.turns.on_request(request):
            self.log.append((self.now_s, action))

    def of(self, kind):
        return [(at_s, each) for at_s, each in self.log if isinstance(each, kind)]


@pytest.mark.parametrize("after", range(16_000, 18_560, 640))
def test_a_busy_process_detects_in_batches_and_decides_the_same_at_the_same_moments(monkeypatch, after):
    def converse(busy):
        call = Call(monkeypatch, busy=busy)
        call.hear(4, QUESTION, after)
        call.turns.on_answer(Answer(ReplyChunk(1, "A story.", VOICE, last=True, heard_s=4), Usage()))
        call.hear(4.4, QUESTION, after)
        steering = call.of(Duck | Flush | Interrupt)
        pauses = [(at_s, len(each.samples)) for at_s, each in call.of(CandidateEnd)]
        turns = [(at_s, each.began_s, each.ended_s, len(each.frames)) for at_s, each in call.of(Utterance)]
        return (steering, pauses, turns), [size for _, size in call.of(int)]

    (idle, small), (busy, large) = converse(False), converse(True)
    assert [type(each) for _, each in idle[0]][:3] == [Duck, Flush, Interrupt]
    assert len(idle[2]) == 2
    assert busy == idle
    assert (max(small), max(large)) == (2, 5)
    assert len(large) < 0.75 * len(small)


@pytest.mark.parametrize(("speech_events", "order"), [(False, [Audio, int]), (True, [int, Audio])])
def test_the_engine_waits_for_the_detector_only_if_that_could_end_a_turn_for_it(monkeypatch, speech_events, order):
    call = Call(monkeypatch, busy=False, speech_events=speech_events)
    call.hear(0.04)
    assert [type(each) for _, each in call.log] == order


def test_a_commit_does_not_overtake_frames_that_wait(monkeypatch):
    def frames(busy):
        call = Call(monkeypatch, busy=busy)
        call.hear(0.92, QUESTION[:14_000])
        call.request(EndOfTurn())
        return [len(each.frames) for _, each in call.of(Utterance)], call.of(int)[-1][1]

    (idle, _), (busy, waited) = frames(False), frames(True)
    assert (busy, len(idle), waited > 2) == (idle, 1, True)
