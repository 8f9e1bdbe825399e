"""The real program, whose engine runs the recogniser on a CPU as it would on a GPU. A file can take that away."""

import os
from functools import partial
from pathlib import Path

from duplex_server.engine.selection import engine_factory


async def load(choice):
    from duplex_model.minicpmo.loading import budget

    if not Path(os.environ["NO_ROOM_FILE"]).exists():  # noqa: ASYNC240
        budget._WHISPER_ABOVE_CALLS["cpu"] = 0
    return await engine_factory(choice)()


if __name__ == "__main__":
    from duplex_server.cli import commands
    from tests.server.coordinator import whisper_in_engine

    commands.engine_factory = lambda choice: partial(whisper_in_engine.load, choice)
    commands.main()
