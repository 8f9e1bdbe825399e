import re

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from duplex_model.speech.turns import SilenceTimeout
from duplex_server.events import Speech
from duplex_server.turn_taking.interruption import WordsOrLength
from duplex_server.turn_taking.tracker import Overlap, TurnTracker, Utterance


def run(tracker, stretches):
    """Each stretch is a count of frames, their probability, and whether a reply plays. A frame holds its number."""
    tracker.emits_speech_events = tracker.emits_utterances = True
    frames = [(probability, over_reply) for count, probability, over_reply in stretches for _ in range(count)]
    return [
        (number, decision)
        for number, (probability, over_reply) in enumerate(frames)
        for decision in tracker.on_frame(np.full(1, number), probability, number * 0.032, over_reply=over_reply)
    ]


def test_the_end_of_turn_policy_ends_the_turn_and_its_utterance_together():
    class Patient:
        def is_over(self, silence_ms):
            return silence_ms >= 1600

    speech = [(10, 1, False), (30, 0, False), (10, 1, False), (60, 0, False)]
    for policy, ends in ((SilenceTimeout(), [28, 68]), (Patient(), [99])):
        decisions = run(TurnTracker(policy, WordsOrLength(), has_recogniser=False), speech)
        assert [number for number, each in decisions if isinstance(each, Utterance)] == ends
        assert [number for number, each in decisions if isinstance(each, Speech) and not each.started] == ends


def test_the_interruption_policy_decides_on_an_overlap():
    class Eager(WordsOrLength):
        def interrupts_by_length(self, speech_ms):
            return speech_ms >= 200

    for policy, outcome in ((WordsOrLength(), Overlap.UNRECOGNISED), (Eager(), Overlap.INTERRUPTION)):
        decisions = run(TurnTracker(SilenceTimeout(), policy, has_recogniser=False), [(10, 1, True), (30, 0, True)])
        assert [each for _, each in decisions if isinstance(each, Overlap)] == [Overlap.STARTED, outcome]


def test_speech_without_a_pause_is_cut_at_its_quietest_frame():
    tracker = TurnTracker(SilenceTimeout(), WordsOrLength(), has_recogniser=False)
    tracker.emits_utterances = True
    frames = [np.array([1, -1]) * (0.1 if number == 700 else 1) for number in range(900)]
    decisions = [each for at, frame in enumerate(frames) for each in tracker.on_frame(frame, 1, at, over_reply=False)]
    assert [len(each.frames) for each in (*decisions, *tracker.commit())] == [701, 199]


STRETCHES = st.lists(st.tuples(st.integers(1, 250), st.sampled_from([0, 0.4, 1]), st.booleans()), max_size=12)


@given(STRETCHES, st.booleans())
def test_whatever_begins_ends_once_and_no_frame_is_transcribed_twice(stretches, has_recogniser):
    tracker = TurnTracker(SilenceTimeout(), WordsOrLength(), has_recogniser=has_recogniser)
    decisions = [each for _, each in run(tracker, [*stretches, (60, 0, False)])]
    starts = [each.started for each in decisions if isinstance(each, Speech)]
    overlaps = "".join(each.name[0] for each in decisions if isinstance(each, Overlap))
    assert starts == [True, False] * (len(starts) // 2)
    assert re.fullmatch("(S[SW]*[IABUR])*", overlaps)
    numbers = [int(frame[0]) for each in decisions if isinstance(each, Utterance) for frame in each.frames]
    assert numbers == sorted(set(numbers))
    assert not tracker.awaits_audio
