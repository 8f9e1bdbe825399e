"""Stands between one caller and their conversation, and acts on who has the floor."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from duplex_model.engine import (
    INPUT_RATE,
    Audio,
    Backchannel,
    Conversation,
    EndOfTurn,
    EngineInfo,
    Input,
    Interrupt,
    Samples,
    Text,
    TurnRules,
)
from duplex_model.speech.activity import FRAME_SAMPLES
from duplex_server.events import Answer, Cancel, Duck, Event, Flush, Played, Speech, Truncate
from duplex_server.turn_taking.barge_in import BargeIn, Question, Verdict
from duplex_server.turn_taking.ears import Ears
from duplex_server.turn_taking.marks import SpeechMarks
from duplex_server.turn_taking.microphone import Microphone
from duplex_server.turn_taking.playback import Playback
from duplex_server.turn_taking.settings import TurnSettings
from duplex_server.turn_taking.transcriber import Transcriber

_PIECE_SAMPLES = INPUT_RATE // 10  # a longer message is judged piece by piece
_LIVE_S = 3.0  # sound further ahead of the engine is a recording, whose speaker cannot have heard the reply
_STOPPED_S = 1.5  # without sound for this long, a client has stopped sending, as with push-to-talk
_SILENT_FRAMES = 8


@dataclass(frozen=True)
class Caller:
    """What the floor needs of its call."""

    tell: Callable[[Event], Coroutine[Any, Any, None]]
    spawn: Callable[[Coroutine[Any, Any, None]], object]
    flushes: bool  # their player does, when told to
    ducks: bool
    wants_marks: bool


class Floor:
    def __init__(
        self,
        conversation: Conversation,
        engine: EngineInfo,
        ears: Ears,
        settings: TurnSettings,
        caller: Caller,
    ) -> None:
        self._conversation, self._ears, self._settings, self._caller = conversation, ears, settings, caller
        self._cancels_echo = settings.cancels_echo and ears.abilities.cancels_echo
        clock = asyncio.get_running_loop().time
        self.playback = Playback(engine.playback_buffer_ms, clock, keep_sound=self._cancels_echo)
        has_words = ears.abilities.recogniser is not None
        self._barge_in = BargeIn(settings.barge_in_sensitivity, has_words=has_words)
        self._rules = TurnRules()
        self._marks = SpeechMarks() if caller.wants_marks and ears.abilities.detects else None
        self._can_transcribe = has_words and not engine.transcripts
        self._transcriber: Transcriber | None = None
        self._microphone = Microphone(ears, self.playback)
        self._samples = 0
        self._live = True
        self._ducked = False
        self._cut_reply = 0
        self._sound_stopped: asyncio.TimerHandle | None = None

    def transcribe(self) -> None:
        """From now on the caller's words are told, if they can be known."""
        if self._can_transcribe and not self._transcriber:
            recognise = partial(self._ears.transcribe, language=self._settings.language)
            self._transcriber = Transcriber(recognise, self._caller.tell)
            self._transcriber.follow(self._rules)
            self._caller.spawn(self._transcriber.run())

    async def take(self, request: Input | Played | Cancel | Truncate) -> None:
        playback = self.playback
        match request:
            case Audio():
                await self._take_audio(request)
            case Played(reply, played_s):
                playback.report(reply, played_s)
            case Cancel(None) if not playback.under_way:  # the reply may be in the making
                await self._conversation.send(Interrupt())
            case Cancel(reply, played_s):
                if playback.under_way and reply in (None, playback.reply):
                    await self._cut(played_s, flushed=True)
                if reply is None and self._caller.wants_marks:  # the next one may have been asked for already
                    await self._conversation.send(Interrupt())
            case Truncate(reply, played_s) if reply == playback.reply:
                if playback.under_way and reply > self._cut_reply:
                    await self._cut(played_s, flushed=True)
                else:
                    await self._conversation.send(Interrupt(reply, min(played_s, playback.sent_s)))
            case Truncate():
                pass  # the engine mends only its latest reply
            case TurnRules() | EndOfTurn() | Backchannel():
                self._take_ruling(request)
                await self._conversation.send(request)
            case Interrupt() if playback.under_way and self._live:  # the caller has dropped what their player held
                played_s = playback.played_s
                playback.flush()
                await self._conversation.send(Interrupt(played_s=played_s))
            case Text() if self._can_be_cut and self._settings.barge_in:
                await self._cut(flushed=self._caller.flushes)
                await self._conversation.send(request)
            case _:
                await self._conversation.send(request)

    def pass_on(self, answer: Answer) -> Answer:
        """Notes what is about to be sent, and silences what was already on its way of a reply that has been cut."""
        if not (chunk := answer.chunk):
            return answer
        if (reply := chunk.reply) <= self._cut_reply:
            answer = answer.with_chunk(chunk := replace(chunk, text="", audio=None))
        if reply > self.playback.reply:
            self._live, self._barge_in.interrupting = True, False
        self._live &= self._samples / INPUT_RATE - answer.output.heard_s < _LIVE_S
        self.playback.add(reply, chunk.audio, last=chunk.last)
        return answer

    def break_off(self) -> None:
        """No more sound is coming for now, so nothing may be left waiting for it."""
        self._barge_in.forget()
        if self._transcriber:
            self._transcriber.end_phrase()
        self._duck(False)

    def close(self) -> None:
        self._microphone.close()
        if self._sound_stopped:
            self._sound_stopped.cancel()

    @property
    def _can_be_cut(self) -> bool:
        return self._live and self.playback.under_way and self.playback.reply > self._cut_reply

    @property
    def _judges(self) -> bool:
        return self._settings.barge_in and self._rules.interrupts and self._ears.abilities.detects

    def _take_ruling(self, ruling: TurnRules | EndOfTurn | Backchannel) -> None:
        """The caller decides on their own turn."""
        marks, transcriber = self._marks, self._transcriber
        if isinstance(ruling, TurnRules):
            self._rules = ruling
            if marks:
                marks.set_end(ruling.end_ms)
            if transcriber:
                transcriber.follow(ruling)
            return
        if marks:
            marks.end()
        if transcriber:
            transcriber.end_phrase() if isinstance(ruling, EndOfTurn) else transcriber.forget()

    async def _take_audio(self, audio: Audio) -> None:
        samples, barge_in = audio.samples, self._barge_in
        while len(samples):
            judging = self._judges and self._can_be_cut
            watching = judging or barge_in.undecided or barge_in.interrupting
            if not watching:
                barge_in.forget()
            detect = watching or bool(self._transcriber or (self._marks and self._rules.detects))
            echoing = self._cancels_echo and self._live and self._rules.detects and self.playback.reply > 0
            size = _PIECE_SAMPLES if detect or echoing else len(samples)
            piece, samples = await self._listen(samples[:size], echoing=echoing, detect=detect), samples[size:]
            ends_unit = (self._samples + len(piece)) // INPUT_RATE > self._samples // INPUT_RATE
            if ends_unit and barge_in.interrupting:  # or the model might take the floor straight back
                await self._conversation.send(Interrupt(self._cut_reply))
            elif ends_unit and judging and barge_in.at_rest and self.playback.playing:
                await self._conversation.send(
                    Backchannel()
                )  # the engine's own detector may have taken a blip for a turn
            self._samples += len(piece)
            await self._conversation.send(Audio(piece, audio.input_id))

    async def _listen(self, piece: Samples, *, echoing: bool, detect: bool) -> Samples:
        """Returns what the engine should hear."""
        hearing = await self._microphone.hear(piece, cancel_echo=echoing, detect=detect)
        for frame, probability in hearing.frames:
            await self._take_frame(frame, probability)
        if detect:
            self._ask()
            self._expect_sound()
        return hearing.samples

    async def _take_frame(self, frame: Samples, probability: float) -> None:
        heard_s = self._samples / INPUT_RATE
        if self._transcriber:
            self._transcriber.hear(frame, probability, heard_s)
        playing = self._can_be_cut and self.playback.playing
        if self._judges and (verdict := self._barge_in.hear(frame, probability, playing=playing)):
            await self._act(verdict)
        if self._marks and self._rules.detects:
            over_reply = self._barge_in.undecided or (self._judges and playing)
            if speech := self._marks.hear(probability, heard_s, over_reply=over_reply):
                self._steer(speech)
                if not speech.started:
                    await self._conversation.send(EndOfTurn())

    def _ask(self) -> None:
        if question := self._barge_in.question():
            self._caller.spawn(self._answer(question))

    async def _answer(self, question: Question) -> None:
        glimpse = await self._ears.glimpse(question.samples, self._settings.language)
        await self._act(self._barge_in.answer(question, glimpse))
        if glimpse is not None:
            self._ask()

    async def _act(self, verdict: Verdict | None) -> None:
        if verdict is Verdict.INTERRUPTION and self._can_be_cut:
            if self._marks and (speech := self._marks.begin()):
                self._steer(speech)
            await self._cut(flushed=self._caller.flushes)
        elif verdict:
            self._duck(verdict is Verdict.ONSET)
        if verdict is Verdict.ONSET and self._transcriber:
            self._transcriber.mark_overlap()
        elif verdict is Verdict.ASIDE:
            if self._transcriber:
                self._transcriber.pass_over()
            if self._marks and not self._marks.begun:
                self._marks.end()
            await self._conversation.send(Backchannel())

    def _duck(self, ducked: bool) -> None:
        if self._caller.ducks and ducked != self._ducked:
            self._ducked = ducked
            self.playback.duck(ducked)
            self._steer(Duck(self.playback.reply, ducked))

    def _steer(self, event: Duck | Flush | Speech) -> None:
        """Without waiting: a congested line must hold up neither the caller's sound nor the engine's stop."""
        self._caller.spawn(self._caller.tell(event))

    async def _cut(self, played_s: float | None = None, *, flushed: bool) -> None:
        """A player that is not `flushed` plays out all that it was sent."""
        playback = self.playback
        if playback.reply == self._cut_reply:
            return
        self._cut_reply = reply = playback.reply
        if played_s is None:
            played_s = playback.played_s if flushed else playback.sent_s
        played_s = min(played_s, playback.sent_s)
        if flushed:
            playback.flush()
        if self._ducked:  # a flush ends it
            self._ducked = False
            playback.duck(False)
        self._steer(Flush(reply))
        await self._conversation.send(Interrupt(reply, played_s))

    def _expect_sound(self, within_s: float = _STOPPED_S) -> None:
        if self._sound_stopped:
            self._sound_stopped.cancel()
        speaking = (self._transcriber and self._transcriber.has_speech) or (self._marks and self._marks.begun)
        if self._barge_in.undecided or speaking:
            loop = asyncio.get_running_loop()
            self._sound_stopped = loop.call_later(within_s, lambda: self._caller.spawn(self._hear_silence()))

    async def _hear_silence(self) -> None:
        """Stands in for the microphone until nothing is left to decide."""
        for _ in range(_SILENT_FRAMES):
            await self._take_frame(np.zeros(FRAME_SAMPLES, np.float32), 0)
        self._ask()
        self._expect_sound(_SILENT_FRAMES * FRAME_SAMPLES / INPUT_RATE)
