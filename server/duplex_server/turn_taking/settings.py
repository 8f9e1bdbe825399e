"""The settings of a call that the server takes for itself."""

from typing import Literal

from duplex_model.settings import Settings

Sensitivity = Literal["low", "normal", "high"]


class TurnSettings(Settings):
    barge_in: bool = True
    barge_in_sensitivity: Sensitivity = "normal"
    echo_cancellation: bool | None = None
    language: str | None = None

    @property
    def cancels_echo(self) -> bool:
        return self.barge_in if self.echo_cancellation is None else self.echo_cancellation
