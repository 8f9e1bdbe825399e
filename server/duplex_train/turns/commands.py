"""The commands for the turn predictor."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, echo

from duplex_model.errors import StartupError
from duplex_model.minicpmo.options import RELEASED_MODEL
from duplex_model.options import DEFAULT_TURN_MODEL, NO_TURN_MODEL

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
        str | None, Option(help=f"The model to compare with, or {NO_TURN_MODEL}.", show_default=DEFAULT_TURN_MODEL)
    ] = None,
    device: Device = "auto",
) -> None:
    """Train a turn predictor on your calls. Run it again to resume."""
    with _explained("Run the same command to resume."):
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
    with _explained():
        from duplex_train.turns import run

        for line in run.predict(run.load(predictor, model, device), call):
            echo(json.dumps(line))


def speed(
    model: Annotated[str, Option(help="The checkpoint whose sizes to use. No weights are read.")] = RELEASED_MODEL,
    seconds: Annotated[int, Option(min=1, max=600, help="The length of the call.")] = 64,
    steps: Annotated[int, Option(min=1, help="LoRA steps to time.")] = 5,
    device: Device = "cuda",
) -> None:
    """Time MiniCPM-o's cache and a LoRA step with random weights, and print JSON lines."""
    with _explained():
        from duplex_train.turns.run import device_named
        from duplex_train.turns.speed import measure

        for line in measure(model, device_named(device), seconds, steps):
            echo(json.dumps(line))


@contextmanager
def _explained(if_interrupted: str = "") -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise StartupError(f"{error.name} is not installed.", "In the clone, run: pip install '.[train]'") from None
    except BrokenPipeError:
        raise
    except OSError as error:
        cause = f"{error.filename or 'A file'} cannot be used: {error.strerror or error}."
        raise StartupError(cause, f"Check the path, its permissions and the disk. {if_interrupted}".strip()) from None
    except KeyboardInterrupt:
        echo(f"Interrupted. {if_interrupted}", err=True)
        raise Exit(130) from None
