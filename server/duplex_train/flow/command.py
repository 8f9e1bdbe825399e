"""The options of `duplex-train flow`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from duplex_model.errors import BadInputError
from duplex_model.minicpmo.options import RELEASED_MODEL, ModelOptions, Precision
from duplex_train.console import RESUME, explained
from duplex_train.flow.settings import Settings


def flow(
    out: Annotated[Path, Option(help="The folder for the result. Run the same command again to resume.")],
    model: Annotated[str, Option(help="A checkpoint folder, or a name on the Hugging Face hub.")] = RELEASED_MODEL,
    device: Annotated[str, Option(help="cuda, cuda:N or cpu.")] = "cuda",
    texts: Annotated[
        Path | None,
        Option(help="A text file with a reply on each line, for the checkpoint to read. Unset: built-in sentences."),
    ] = None,
    audio: Annotated[
        list[Path] | None,
        Option(
            metavar="PATH", help="A recording or a folder of them, in place of the built-in sentences. May be repeated."
        ),
    ] = None,
    voice: Annotated[
        list[Path] | None,
        Option(
            metavar="PATH",
            help="A voice clip that you serve, or a folder of them. May be repeated. Unset: the default voice.",
        ),
    ] = None,
    takes: Annotated[
        int, Option(min=1, max=100, help="Captures of each text or recording, with other noise and the next voice.")
    ] = 4,
    flow_steps: Annotated[int, Option(min=2, max=32, help="The solver's steps, as the server's flag sets them.")] = 5,
    evaluations: Annotated[int, Option(min=1, help="How many of those steps still run.")] = 2,
    width: Annotated[int, Option(min=8, max=2048, help="The predictor's width.")] = 256,
    updates: Annotated[int, Option(min=1, max=1_000_000, help="Training updates, of 16 chunks each.")] = 4000,
    calls: Annotated[
        int | None, Option(min=1, max=512, help="Time this many calls, half speaking. Unset: 128, or 1 on a CPU.")
    ] = None,
    token2wav_precision: Annotated[Precision, Option(help="auto is fp16 on a GPU and fp32 on a CPU.")] = "auto",
    random_weights: Annotated[
        bool, Option("--random-weights", help="To measure speed. Full size, unless --model is a folder.")
    ] = False,
) -> None:
    """Train a small predictor for Token2Wav's later steps, and compare it with the free shortcuts."""
    if evaluations >= flow_steps:
        raise BadInputError(f"--evaluations must be less than --flow-steps, which is {flow_steps}.")
    options = ModelOptions(
        model,
        device,
        max_calls=1,
        random_weights=random_weights,
        flow_steps=flow_steps,
        token2wav_precision=token2wav_precision,
    )
    settings = Settings(
        options, out.expanduser(), texts, audio or (), voice or (), takes, evaluations, width, updates, calls
    )
    with explained(RESUME):
        from duplex_train.flow.run import run

        run(settings)
