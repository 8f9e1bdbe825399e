"""Turns a caller's input into actions: what the engine gets, and when the player ducks or a reply is cut.

It joins the audio input, the `TurnTracker` and the `Playback` of one call. It does no I/O: the session performs each
action before it asks for the next.
"""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from pydantic import Field

from duplex_model.engine import (
    INPUT_RATE,
    OUTPUT_RATE,
    Audio,
    AudioStalled,
    Backchannel,
    CallOptions,
    Eagerness,
    EndOfSpeech,
    EndOfTurn,
    EngineInfo,
    Hold,
    Input,
    Interrupt,
    Notice,
    Respond,
    Samples,
    Text,
    Truncate,
    TurnRules,
)
from duplex_model.settings import Settings
from duplex_model.speech.activity import FRAME_SAMPLES
from duplex_model.speech.end_of_turn import WAITS, CandidateEnd, ModelledEnd
from duplex_model.speech.partial_transcript import PartialTranscript
from duplex_model.speech.turns import SilenceTimeout
from duplex_server.events import Answer, Cancel, Duck, Flush, Played, Speech, Start
from duplex_server.turn_taking.audio_input import AudioInput, AudioModels
from duplex_server.turn_taking.interruption import Sensitivity, WordsOrLength
from duplex_server.turn_taking.overlap import PartialRequest
from duplex_server.turn_taking.playback import Playback
from duplex_server.turn_taking.tracker import Decision, Overlap, TurnTracker, Utterance

_PIECE_SAMPLES = INPUT_RATE // 10  # a longer message is judged piece by piece
_WAITING_FRAMES = 4  # to be detected with the next. A pause is still seen before the turn model is due
_RECORDING_LEAD_S = 3.0  # audio further ahead of the engine is a recording, whose speaker cannot have heard the reply
_QUESTION_TAIL_S = 0.35  # a player that stops this near a question's end has played its words
_AHEAD_S = 0.15  # by which live audio may seem to be early, since it comes in pieces
_BACKSTOP_MS = 500  # after the longest wait, an engine ends the turn by itself
_SPEAKING_TAIL_S = 2.0  # in which the caller's words may still be on their way through the recogniser

_LOST = Notice("transcript_lost", "A few words over the reply could not be recognised, and got no answer.")


@dataclass(frozen=True)
class AwaitVerdict:
    """The audio is this far ahead of real time, so it can wait that long for the latest pause to be judged."""

    seconds: float


Action = Input | Duck | Flush | Speech | Notice | Utterance | PartialRequest | CandidateEnd | AwaitVerdict
"""An `Input` is for the engine and the next four for the client. Two each are for the recogniser and the turn model."""


class TurnSettings(Settings):
    """The call settings that the server applies itself, whatever the engine."""

    barge_in: bool = True
    barge_in_sensitivity: Sensitivity = "normal"
    eagerness: Eagerness = "medium"
    end_of_turn_ms: int | None = Field(default=None, ge=200, le=5000)
    echo_cancellation: bool | None = None
    language: str | None = None


def without_turn_settings(options: CallOptions) -> CallOptions:
    """For the engine. Raises `BadInputError`."""
    others = {name: value for name, value in options.settings.items() if name not in TurnSettings.model_fields}
    return replace(options, settings=others, language=TurnSettings.parse(options.settings).language)


class TurnController:
    def __init__(
        self,
        start: Start,
        settings: TurnSettings,
        engine: EngineInfo,
        models: AudioModels,
        clock: Callable[[], float],
        *,
        has_recogniser: bool,
        has_turn_model: bool = False,
    ) -> None:
        self._start, self._barge_in, self._has_detector = start, settings.barge_in, models.new_detector is not None
        wants_canceller = settings.barge_in if settings.echo_cancellation is None else settings.echo_cancellation
        self._cancels_echo = wants_canceller and models.cancels_echo
        self._turn_based = engine.turn_based or start.options.half_duplex
        self._has_turn_model = has_turn_model and self._has_detector
        # The engine is sent the probabilities, so that its one event loop runs no detector and finds the same pauses.
        self._detects_for_engine = self._has_detector and (
            start.options.half_duplex or (self._turn_based and self._has_turn_model)
        )
        self.playback = Playback(engine.playback_buffer_ms, clock, keep_audio=self._cancels_echo)
        self.tracker = TurnTracker(
            SilenceTimeout(), WordsOrLength(settings.barge_in_sensitivity), has_recogniser=has_recogniser
        )
        self.tracker.emits_speech_events = start.speech_events and self._has_detector
        self._input = AudioInput(models, self.playback, skips_quiet=not self._detects_for_engine)
        self._may_wait = self._turn_based or not engine.whole_units  # a unit of full duplex has a deadline
        self._rules = TurnRules()
        self._waits, self._own_timer_ms = WAITS[settings.eagerness], settings.end_of_turn_ms
        self._timer_ms, self._engine_timer_ms = self._own_timer_ms, SilenceTimeout.end_ms
        self._modelled: ModelledEnd | None = None  # while it is the tracker's policy
        self._in_turn = False  # at the latest frame
        self._asked_at = 0.0, 0  # about the latest pause: by the clock, and in samples
        self._engine_waits = False  # it ends no turn, until the tracker has judged an overlap
        self._samples = 0
        self._live = True
        self._ducked = False
        self._cut_reply = 0
        self._clock, self._spoke_at = clock, -math.inf
        self.always_detects = False  # so that `is_quiet` holds between replies too
        self.is_busy: Callable[[], bool] = lambda: False  # the process, which then detects in batches

    @property
    def is_quiet(self) -> bool:
        may_go_on_s = self._waits.unfinished_ms / 1000 if self._modelled and self._modelled.candidate else 0
        return not self.playback.under_way and self._clock() - self._spoke_at > _SPEAKING_TAIL_S + may_go_on_s

    def on_request(self, request: Input | Played | Cancel) -> Iterator[Action]:
        playback = self.playback
        if not isinstance(request, Audio | Played):
            yield from self._detect()
        match request:
            case Audio():
                yield from self._on_audio(request)
            case Played(reply, played_s):
                playback.report(reply, played_s)
            case Cancel(None) if not playback.under_way:  # the engine may be preparing the reply
                yield Interrupt()
            case Cancel(reply, played_s):
                if playback.under_way and reply in (None, playback.reply):
                    yield from self._cut(played_s, flushed=True)
                if reply is None and self._start.speech_events:  # the next one may have been requested already
                    yield Interrupt()
            case Truncate(reply, played_s) if reply == playback.reply:
                played_s = self._with_whole_question(played_s)
                if playback.under_way and reply > self._cut_reply:
                    yield from self._cut(played_s, flushed=True)
                else:
                    yield Interrupt(reply, min(played_s, playback.sent_s))
            case TurnRules(detects=detects, end_ms=end_ms, eagerness=eagerness):
                self._rules, self.tracker.ends_turns, self._engine_waits = request, detects, False
                if eagerness:
                    self._waits, self._timer_ms = WAITS[eagerness], self._own_timer_ms
                self._timer_ms = end_ms or self._timer_ms
                self._engine_timer_ms = end_ms or self._engine_timer_ms
                yield request
            case EndOfTurn() | Backchannel():
                yield from self._act(
                    self.tracker.commit() if isinstance(request, EndOfTurn) else self.tracker.discard()
                )
                yield request
            case Interrupt() if playback.under_way and self._live:  # the caller has dropped what their player held
                played_s = playback.played_s
                playback.flush()
                yield Interrupt(played_s=played_s)
            case Text() if self._can_cut and self._barge_in:
                yield from self._cut(flushed=self._start.flushes)
                yield request
            case AudioStalled() if self.tracker.detector.in_turn:  # or a reminder would get half of it answered
                self._spoke_at = self._clock()
                yield request
            case Hold(True):
                yield request
                yield from self._act(self.tracker.flush())
                yield from self._duck(False)
            case _:
                yield request

    def before_answer(self, answer: Answer) -> list[Speech]:
        """Returns the events that must reach the client before this output of the engine."""
        if not answer.chunk or answer.chunk.reply <= self.playback.reply:
            return []
        self._live = True
        return self.tracker.on_reply()

    def on_answer(self, answer: Answer) -> Answer:
        """Notes what is about to be sent. Of a reply that has been cut, what was still on its way is emptied."""
        if not (chunk := answer.chunk):
            return answer
        if chunk.reply <= self._cut_reply:
            answer = answer.with_chunk(chunk := replace(chunk, text="", audio=None))
        seconds = 0 if chunk.audio is None else len(chunk.audio) / OUTPUT_RATE
        self.tracker.on_chunk(chunk.text, seconds, last=chunk.last)
        self._live &= self.playback.in_outage or self._samples / INPUT_RATE - answer.output.heard_s < _RECORDING_LEAD_S
        self.playback.add(chunk.reply, chunk.audio, last=chunk.last)
        return answer

    def on_partial(self, request: PartialRequest, partial: PartialTranscript | str | None) -> Iterator[Action]:
        yield from self._act(self.tracker.on_partial(request, partial))
        if partial is not None:
            yield from self._request_partial()

    def on_silence(self, frames: int) -> Iterator[Action]:
        """Stands in for a microphone that has stopped, so that a turn or an overlap can end."""
        yield from self._detect()
        for _ in range(frames):
            yield from self._on_frame(np.zeros(FRAME_SAMPLES, np.float32), 0, self._samples, 0)
        yield from self._judge_pause()
        yield from self._request_partial()

    @property
    def _can_cut(self) -> bool:
        return self._live and self.playback.reply > self._cut_reply and self.playback.under_way

    @property
    def _interruptible(self) -> bool:
        """Whether speech may cut the reply."""
        return self._barge_in and self._rules.interrupts and self._has_detector and self._can_cut

    @property
    def _keeps_turn(self) -> bool:
        """Whether the engine has speech that a `Backchannel` would discard along with the backchannel."""
        return self.playback.in_outage or self.tracker.has_turn or not self._rules.detects

    def _on_audio(self, audio: Audio) -> Iterator[Action]:
        samples, tracker = audio.samples, self.tracker
        yield from self._choose_end_of_turn()
        while len(samples):
            interruptible = self._interruptible
            tracked = tracker.emits_utterances or (tracker.emits_speech_events and self._rules.detects)
            tracked |= self.always_detects and self._has_detector
            detect = self._detects_for_engine or tracked or interruptible or tracker.in_overlap or tracker.interrupting
            cancel_echo = self._cancels_echo and self._live and self._rules.detects and self.playback.reply > 0
            size = _PIECE_SAMPLES if detect or cancel_echo else len(samples)
            piece = self._input.add(samples[:size], self._samples, cancel_echo=cancel_echo, detect=detect)
            samples = samples[size:]
            if not detect:
                yield from self._act(tracker.flush())
            if self._engine_goes_first:
                self._samples += len(piece)
                yield Audio(piece, audio.input_id)
                if not self._frames_may_wait(interruptible):
                    yield from self._detect()
            else:
                speech = yield from self._detect()
                if (self._samples + len(piece)) // INPUT_RATE > self._samples // INPUT_RATE:
                    yield from self._before_unit_ends(interruptible)
                self._samples += len(piece)
                yield Audio(piece, audio.input_id, speech if self._detects_for_engine else None)
            yield from self._judge_pause()

    @property
    def _engine_goes_first(self) -> bool:
        """Whether nothing that the next frames could show would change a full-duplex unit."""
        tracker = self.tracker
        return not (self._may_wait or tracker.emits_speech_events or tracker.in_overlap or tracker.interrupting)

    def _frames_may_wait(self, interruptible: bool) -> bool:
        """Not if they could duck a reply or end a turn."""
        tracker, detector = self.tracker, self.tracker.detector
        if not self.is_busy() or len(self._input.waiting) > _WAITING_FRAMES:
            return False
        if interruptible:
            return tracker.silent and not (detector.in_turn or self._input.got_louder)
        return not detector.in_turn or (detector.speaking and not detector.silence_ms)

    def _detect(self) -> Generator[Action, None, tuple[float, ...]]:
        """Acts on the waiting frames, and returns their probabilities."""
        if not (detected := self._input.detect()):
            return ()
        lag_s, latest = self.playback.input_lag_s, detected[-1][0].position
        for (samples, position, _), probability in detected:
            yield from self._on_frame(samples, probability, position, lag_s + (latest - position) / INPUT_RATE)
        yield from self._request_partial()
        return tuple(probability for _, probability in detected)

    def _before_unit_ends(self, interruptible: bool) -> Iterator[Action]:
        if self.tracker.interrupting:  # or the model might start to speak again at once
            yield Interrupt(self._cut_reply)
        elif interruptible and self.tracker.silent and self.playback.playing and not self._keeps_turn:
            yield Backchannel()  # the engine may have taken a blip for a turn

    def _choose_end_of_turn(self) -> Iterator[Action]:
        tracker, waits = self.tracker, self._waits
        matters = self._turn_based or tracker.emits_utterances or tracker.emits_speech_events
        if self._has_turn_model and matters and self._rules.detects and not self._timer_ms:
            self._modelled = tracker.detector.end_of_turn = self._modelled or ModelledEnd(waits)
            self._modelled.waits, end_ms = waits, waits.unfinished_ms + _BACKSTOP_MS
        else:
            end_ms = self._timer_ms or waits.timer_ms
            self._modelled, tracker.detector.end_of_turn = None, SilenceTimeout(end_ms)
        if self._turn_based and end_ms != self._engine_timer_ms:
            self._engine_timer_ms = end_ms
            yield replace(self._rules, detects=self._rules.detects and not self._engine_waits, end_ms=end_ms)

    def _judge_pause(self) -> Iterator[Action]:
        """Speech over a reply may be no turn at all, and the recogniser needs the cores to find that out."""
        if not self._modelled or self.tracker.in_overlap:
            return
        if candidate := self._modelled.new_candidate(self.tracker.detector):
            self._asked_at = self._clock(), self._samples
            yield candidate
        elif self._modelled.candidate and self._may_wait:
            at_s, samples = self._asked_at
            if (ahead_s := (self._samples - samples) / INPUT_RATE - (self._clock() - at_s)) > _AHEAD_S:
                yield AwaitVerdict(ahead_s)

    def _on_frame(self, frame: Samples, probability: float, position: int, lag_s: float) -> Iterator[Action]:
        over_reply = self._interruptible and self.playback.playing and not self.playback.in_outage
        now_s, played_s = position / INPUT_RATE, max(0, self.playback.played_s - lag_s) if over_reply else 0
        if self.tracker.detector.speaking:
            self._spoke_at = self._clock()
        decisions = self.tracker.on_frame(frame, probability, now_s, over_reply=over_reply, played_s=played_s)
        if self._modelled:
            self._modelled.add(frame, self.tracker.detector)
        yield from self._act(decisions)
        was_in_turn, self._in_turn = self._in_turn, self.tracker.detector.in_turn
        if self._modelled and self._turn_based and was_in_turn and not self._in_turn:
            yield EndOfSpeech()

    def _request_partial(self) -> Iterator[Action]:
        if request := self.tracker.partial_request():
            yield request

    def _act(self, decisions: Iterable[Decision]) -> Iterator[Action]:
        for decision in decisions:
            match decision:
                case Overlap():
                    yield from self._on_overlap(decision)
                case Speech(started=False):
                    yield from (decision, EndOfTurn())
                case _:
                    yield decision
        waits = self._turn_based and self._rules.detects and self.tracker.in_overlap
        if waits != self._engine_waits:  # or it might answer a backchannel as soon as it has sent its reply
            self._engine_waits = waits
            yield replace(self._rules, detects=not waits, end_ms=None)

    def _on_overlap(self, outcome: Overlap) -> Iterator[Action]:
        if outcome in (Overlap.INTERRUPTION, Overlap.ANSWER) and self._can_cut:
            yield from self._cut(flushed=self._start.flushes)
        else:
            yield from self._duck(outcome is Overlap.STARTED)
        if outcome is Overlap.ANSWER and not self._turn_based and self._rules.answers:
            yield Respond()  # a full-duplex model heard the answer while it spoke, and may not come back to it
        discards = outcome in (Overlap.BACKCHANNEL, Overlap.UNRECOGNISED) and not self._keeps_turn
        if discards:
            yield Backchannel()
        if outcome is Overlap.UNRECOGNISED and (self.tracker.emits_utterances or (discards and self._turn_based)):
            yield _LOST

    def _with_whole_question(self, played_s: float) -> float:
        end_s = self.tracker.question_end_s
        return end_s if end_s - _QUESTION_TAIL_S <= played_s < end_s else played_s

    def _duck(self, ducked: bool) -> Iterator[Action]:
        if self._start.ducks and ducked != self._ducked:
            self._ducked = ducked
            self.playback.duck(ducked)
            yield Duck(self.playback.reply, ducked)

    def _cut(self, played_s: float | None = None, *, flushed: bool) -> Iterator[Action]:
        """A player that is not `flushed` plays out all that it was sent."""
        playback = self.playback
        if playback.reply == self._cut_reply:
            return
        self._cut_reply = reply = playback.reply
        if played_s is None:
            played_s = self._with_whole_question(playback.played_s if flushed else playback.sent_s)
        played_s = min(played_s, playback.sent_s)
        if flushed:
            playback.flush()
        if self._ducked:  # a flush ends it
            self._ducked = False
            playback.duck(False)
        yield from (Flush(reply), Interrupt(reply, played_s))
