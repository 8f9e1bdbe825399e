"""The `duplex-train` program. Each command imports its libraries only when it runs."""

import sys

from typer import Typer

from duplex_model.errors import BadInputError, StartupError
from duplex_train.console import say
from duplex_train.flow.command import flow
from duplex_train.turns import commands as turns

app = Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback()
def train() -> None:
    """Train a turn predictor from your calls, or a cheaper Token2Wav from your checkpoint."""


app.command()(flow)
app.command("turns")(turns.turns)
app.command("turns-predict")(turns.predict)
app.command("turns-speed")(turns.speed)


def main() -> None:
    try:
        app(prog_name="duplex-train")
    except (BadInputError, StartupError) as error:
        say(f"duplex-train: {error}")
        sys.exit(2)
