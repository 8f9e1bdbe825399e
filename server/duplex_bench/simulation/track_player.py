"""What a WebRTC caller hears. It reads no clock.

The server is the player, and announces each piece of a reply, so the gaps of a late reply are found as on a WebSocket.
The track adds the sound itself, and the gaps of late packets.
"""

from dataclasses import dataclass

import numpy as np

from duplex_bench.simulation.player import AUDIBLE_LEVEL, Player, Room, Underrun
from duplex_model.engine import OUTPUT_RATE, Samples

JITTER_BUFFER_S = 0.1
_SILENT_LEVEL = AUDIBLE_LEVEL / 100  # below this, its echo is not worth computing


@dataclass
class TrackPlayer(Player):
    track_room: Room | None = None  # not `room`, since the track is already ducked and flushed
    _free_s: float = 0.0  # when the jitter buffer will run dry

    def on_track(self, now_s: float, samples: Samples) -> None:
        recent = (each for each in self.replies[-2:] if now_s >= each.arrived_s + each.lead_ms / 1000)
        reply = next((each for each in recent if self._free_s < each.ends_s + JITTER_BUFFER_S), None)
        level = np.abs(samples).max(initial=0)
        if reply is None or reply.audible_s is None:
            if level < _SILENT_LEVEL or now_s > self._free_s:  # the buffer returns to its size in silence
                self._free_s = now_s + JITTER_BUFFER_S
        elif now_s > self._free_s:
            reply.underruns.append(Underrun(self._free_s, 1000 * (now_s - self._free_s)))
            self._free_s = now_s
        if reply and reply.audible_s is None and level >= AUDIBLE_LEVEL:
            reply.audible_s = self._free_s + int(np.argmax(np.abs(samples) >= AUDIBLE_LEVEL)) / OUTPUT_RATE
        if self.track_room and level >= _SILENT_LEVEL:
            self.track_room.play(self._free_s, samples)
        self._free_s += len(samples) / OUTPUT_RATE
