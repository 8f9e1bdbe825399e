"""What a run is asked to do."""

import random
from dataclasses import dataclass, field
from typing import Literal

from duplex_bench.client.address import DEFAULT_BUFFER_MS
from duplex_model.engine import INPUT_RATE
from duplex_model.resources import ASSETS
from duplex_model.synthetic.script import CYCLE_UNITS

SAMPLE_CALL = ASSETS / "sample_call.wav"
FILL_UNITS = 24
_ENCODER_CYCLE_S = 29

Start = Literal["fresh", "midcall", "full"]


@dataclass(frozen=True)
class Plan:
    calls: int
    seconds: int  # measured, so also the number of measured units of each call
    warmup_s: int
    chunk_ms: int
    seed: int = 0
    processes: int = 1  # 0: as many as the calls need
    files: tuple[str, ...] = ()  # dealt to the calls in turn
    config: dict[str, object] = field(default_factory=dict)
    player_buffer_ms: int = DEFAULT_BUFFER_MS
    start: Start = "fresh"
    window_tokens: int = 0  # the server's, where `start` needs it
    prompt: str | None = None
    own_voices: bool = False
    camera: bool = False
    visitors: int = 0
    extensions: bool = False  # the callers are browsers
    jitter_ms: int = 0
    half_duplex: bool = False
    longest_pause_ms: int | None = None  # in the files
    chat_tokens: int = 0  # of each prompt; 0: no chats
    conversation: bool = False  # the callers keep time with the script, and play no files
    speech: str | None = None  # the folder of their recordings; None: the shipped ones
    overload: bool = False
    webrtc: bool = False  # the browsers call by WebRTC
    follows_lead: bool = False  # the server sets each reply's buffer, in place of `player_buffer_ms`

    @property
    def chunk_samples(self) -> int:
        return self.chunk_ms * INPUT_RATE // 1000

    @property
    def units(self) -> int:
        """How many each call sends, the warm-up included."""
        return self.warmup_s + self.seconds

    def phase_s(self, call: int) -> float:
        """When a call's microphone opens, after the run's start. Adding calls does not move the others."""
        return random.Random(f"{self.seed}/{call}").random()

    def seconds_ahead(self, call: int) -> int:
        """How much audio a call has sent before the run."""
        if self.start == "fresh":
            return 0
        return random.Random(f"{self.seed}/{call}/cycle").randint(1, _ENCODER_CYCLE_S)

    def fill_tokens(self, call: int) -> int:
        """Somewhere in the window's top eighth, where the context of a long call stays."""
        lowered = self.config.get("basic_window_high_tokens")
        window = min(self.window_tokens, lowered) if isinstance(lowered, int) else self.window_tokens
        return round(window * random.Random(f"{self.seed}/{call}/fill").uniform(0.875, 0.99))

    def script_phase(self, call: int) -> int:
        """Where the call's first unit of the run falls in the script's cycle."""
        seed = self.config.get("seed", call)
        return seed % CYCLE_UNITS if isinstance(seed, int) else 0

    def echo_delay_ms(self, call: int) -> int | None:
        return random.Random(f"{self.seed}/{call}/echo").randint(50, 400) if self.extensions else None

    def call_config(self, call: int) -> dict[str, object]:
        """A scripted server takes the phase of a call's turns from its seed and the unit's number."""
        ahead = self.seconds_ahead(call) + FILL_UNITS * (self.start == "full")
        config: dict[str, object] = {"seed": call} | ({"force_listen_count": ahead} if ahead else {}) | self.config
        if ahead and isinstance(seed := config["seed"], int):
            config["seed"] = seed + -ahead % CYCLE_UNITS
        return config
