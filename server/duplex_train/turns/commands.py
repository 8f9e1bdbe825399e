"""The commands for the turn predictor."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from duplex_model.minicpmo.options import RELEASED_MODEL
from duplex_model.options import DEFAULT_TURN_MODEL, NO_TURN_MODEL
from duplex_train.console import RESUME, explained

_MODELS = {"whisper": "openai/whisper-base", "minicpmo": RELEASED_MODEL}

Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]


class BackboneName(StrEnum):
    whisper = "whisper"
    minicpmo = "minicpmo"


def turns(
    calls: Annotated[
        list[Path], Argument(help="Recordings, stereo audio or video files with the caller on the left, or folders.")
    ],
    out: Annotated[Path, Option(help="The folder for the predictor, its report and the cache.")],
    backbone: Annotated[
        BackboneName, Option(help="Whisper's result can be served. MiniCPM-o's also sees video, and predicts offline.")
    ] = BackboneName.whisper,
    model: Annotated[
        str | None, Option(help="The backbone's hub name or folder.", show_default=" or ".join(_MODELS.values()))
    ] = None,
    epochs: Annotated[int, Option(min=1, help="Passes over the training calls.")] = 4,
    smart_turn: Annotated[
        str | None, Option(help=f"The Smart Turn to compare with, or {NO_TURN_MODEL}.", show_default=DEFAULT_TURN_MODEL)
    ] = None,
    device: Device = "auto",
) -> None:
    """Train a turn predictor on your calls. Run it again to resume."""
    with explained(RESUME):
        from duplex_train.turns import run

        model = model or _MODELS[backbone]
        report = run.train(
            calls, out, backbone=backbone.value, model=model, device=device, epochs=epochs, smart_turn=smart_turn
        )
    if report.unused:
        echo(f"Files that were not used: {len(report.unused)}. The report names them.")
    echo(f"{report.summary}\nThe report is {out / 'report.html'}")
    if report.verdict == "better" and backbone is BackboneName.whisper:
        echo(f"Serve it with: duplex-server --turn-model {out.resolve()}")


def predict(
    predictor: Annotated[Path, Argument(help="The --out of `duplex-train turns`.")],
    call: Annotated[Path, Argument(help="A recording, or a stereo audio or video file.")],
    model: Annotated[str | None, Option(help="The backbone's hub name or folder, if it has moved.")] = None,
    device: Device = "auto",
) -> None:
    """Print a turn predictor's predictions for a call, as JSON lines."""
    with explained():
        from duplex_train.turns import offline, stored

        for line in offline.predict(stored.load(predictor, model, device), call):
            echo(json.dumps(line))


def speed(
    model: Annotated[str, Option(help="The checkpoint whose sizes to use. No weights are read.")] = RELEASED_MODEL,
    seconds: Annotated[int, Option(min=1, max=600, help="The length of the call.")] = 64,
    steps: Annotated[int, Option(min=1, help="LoRA steps to time.")] = 5,
    device: Device = "cuda",
) -> None:
    """Time MiniCPM-o's cache and a LoRA step with random weights, and print JSON lines."""
    with explained():
        from duplex_train.turns.speed import measure
        from duplex_train.turns.stored import device_named

        for line in measure(model, device_named(device), seconds, steps):
            echo(json.dumps(line))
