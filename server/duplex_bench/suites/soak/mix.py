"""What each simulated hour holds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Mix:
    window_tokens: int
    speech_positions: int
    units: dict[str, int]  # that each call sends in an hour
    visit_units: int  # of each of the two calls that come and go
    allowed_mib: int  # of growth in a process
    timed: bool


FULL = Mix(
    window_tokens=1000,
    speech_positions=4096,
    units={"long": 3600, "context": 120, "off": 120, "half_duplex": 120, "video": 30, "endless": 140},
    visit_units=5,
    allowed_mib=16,
    timed=True,
)
SHORT = Mix(
    window_tokens=256,
    speech_positions=128,
    units={"long": 30, "context": 6, "off": 17, "half_duplex": 15, "video": 3, "endless": 5},
    visit_units=1,
    allowed_mib=32,  # its allocators are not yet warm after one hour
    timed=False,
)
