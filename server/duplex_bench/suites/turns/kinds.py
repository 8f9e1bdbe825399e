"""The kinds of trial. The command's help needs them, so this imports nothing heavy."""

from enum import StrEnum

MOST_CLIPS = 20


class Kind(StrEnum):
    INTERRUPTION = "interruption"
    COMMAND = "command"
    BACKCHANNEL = "backchannel"
    COUGH = "cough"
    NOISE = "noise"
    ECHO = "echo"  # nothing but the reply's own sound
    OVER_ECHO = "over-echo"  # an interruption on top of that

    @property
    def should_stop(self) -> bool:
        return self in (Kind.INTERRUPTION, Kind.COMMAND, Kind.OVER_ECHO)
