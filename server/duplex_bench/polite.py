"""A caller with every extension on, who takes turns with the script of a server with random weights."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from duplex_bench.caller import Caller
from duplex_bench.client.opus import PACKET_MS, PACKET_SAMPLES, MicrophoneEncoder
from duplex_bench.client.wire import OPUS
from duplex_bench.clips import Clip, read_clip
from duplex_bench.tape import UNIT_SAMPLES, Tape
from duplex_model.engine import INPUT_RATE, Samples
from duplex_model.resources import ASSETS
from duplex_model.synthetic.script import CYCLE_UNITS

EXTENSIONS = {
    "audio": {"input": "opus", "output": "opus", "frame_ms": PACKET_MS},
    "playback": True,
    "transcripts": True,
    "pause": True,
    "resume": True,
}
FILES = str(ASSETS / "check_question.wav"), str(ASSETS / "backchannel.wav")

# From the first sample of a turn's first unit. Its reply is heard from about 1.3 s to 7 s at the latest.
_BACKCHANNEL_AT = int(3.3 * INPUT_RATE)
_QUESTION_AT = int(7.6 * INPUT_RATE)
_CYCLE_SAMPLES = CYCLE_UNITS * UNIT_SAMPLES
_FLOOR = 0.001  # RMS; digital silence would make Opus and the server's detectors cheaper than they are


class PoliteTape(Tape):
    """One cycle of the script as Opus packets: a backchannel during the reply, and a question after it."""

    def __init__(self) -> None:
        super().__init__(Clip(np.zeros(PACKET_SAMPLES, np.float32)), PACKET_MS)  # so a head start is silent
        question, backchannel = (read_clip(Path(file), CYCLE_UNITS).samples for file in FILES)
        sound = np.zeros(_CYCLE_SAMPLES, np.float32)
        sound[_QUESTION_AT:][: len(question)] = question
        sound[_BACKCHANNEL_AT:][: len(backchannel)] = backchannel
        sound += np.random.default_rng(0).normal(0, _FLOOR, len(sound))
        self._chunks, self._packets = sound.reshape(-1, PACKET_SAMPLES), MicrophoneEncoder().encode(sound)

    def message(self, chunk: int) -> bytes:
        return self._packets[chunk % len(self._packets)]

    def samples(self, chunk: int) -> Samples:
        samples: Samples = self._chunks[chunk % len(self._chunks)]
        return samples


@dataclass(frozen=True)
class PoliteCaller(Caller):
    """It also acknowledges its playback. With an echo, its sound cannot be encoded beforehand."""

    tape: PoliteTape

    @cached_property
    def _encoder(self) -> MicrophoneEncoder:
        return MicrophoneEncoder()

    def _message(self, chunk: int, from_s: float) -> bytes:
        chunk += self.plan.script_place(self.ledger.call) * UNIT_SAMPLES // PACKET_SAMPLES
        if (room := self.ledger.player.room) is None:
            return self.tape.message(chunk)
        (packet,) = self._encoder.encode((self.tape.samples(chunk) + room.echo(from_s, PACKET_SAMPLES)).clip(-1, 1))
        return packet

    async def _deliver(self, message: bytes, at_s: float) -> None:
        await self.line.send_frame(OPUS, message)
        if progress := self.ledger.player.due_ack(at_s):
            await self.line.send(b'{"type":"playback.ack","reply":%d,"played_ms":%d}' % progress)
