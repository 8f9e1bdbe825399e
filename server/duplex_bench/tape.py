"""A clip as wire messages, encoded before the run so that sending costs almost nothing."""

from base64 import b64encode

import numpy as np

from duplex_bench.clips import Clip
from duplex_bench.utterances import Span, loud_spans, utterances
from duplex_model.engine import INPUT_RATE, Samples

UNIT_SAMPLES = INPUT_RATE


def append_message(samples: Samples) -> bytes:
    return b'{"type":"input.append","input":{"audio":"%b"}}' % b64encode(samples.tobytes())


class Tape:
    """An endless loop of `input.append` messages. A chunk is at most one unit long."""

    def __init__(self, clip: Clip, chunk_ms: int) -> None:
        self.chunk_samples = chunk_ms * INPUT_RATE // 1000
        padded = np.pad(clip.samples, (0, -len(clip.samples) % self.chunk_samples)).astype("<f4")
        self.one_pass: Samples = padded
        self._messages = [append_message(chunk) for chunk in padded.reshape(-1, self.chunk_samples)]
        self.first_second = append_message(np.resize(padded, UNIT_SAMPLES))
        self._frame_endings = [b',"video_frames":["%b"]}}' % b64encode(frame) for frame in clip.frames]
        self._loud = loud_spans(clip.samples)

    @property
    def has_video(self) -> bool:
        return bool(self._frame_endings)

    def utterances(self, seconds: int) -> list[Span]:
        """Where the caller speaks in a call of that length."""
        return utterances(self._loud, len(self._messages) * self.chunk_samples, seconds * INPUT_RATE)

    def message(self, chunk: int) -> bytes:
        """A frame belongs to the unit of its message's first sample, so each unit's first such has one."""
        position = chunk % len(self._messages)
        message = self._messages[position]
        if not self.has_video or chunk * self.chunk_samples % UNIT_SAMPLES >= self.chunk_samples:
            return message
        second = min(position * self.chunk_samples // INPUT_RATE, len(self._frame_endings) - 1)
        return message.removesuffix(b"}}") + self._frame_endings[second]
