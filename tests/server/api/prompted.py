"""The real program on MiniCPM-o. Random weights never write a call, so a test may dictate an answer's tokens.

python -m tests.server.http.prompted [FLAGS]    says the text of the file CUE_FILE, while there is one
"""

import os
import sys
from functools import partial
from pathlib import Path

PROGRAM = (sys.executable, "-m", "tests.server.api.prompted")


class Prompter:
    def answer(self, vocabulary):
        if not (cue := Path(os.environ["CUE_FILE"])).exists():
            return None
        tokens = [*vocabulary.encode(cue.read_text()), vocabulary.im_end]
        return lambda pick, picked: tokens[pick]


async def load(options):
    from duplex_model.minicpmo.engine import MiniCPMOEngine
    from duplex_model.minicpmo.model import MiniCPMO

    return MiniCPMOEngine(MiniCPMO.load(options), Prompter())


if __name__ == "__main__":
    from duplex_server.cli import commands
    from tests.server.api import prompted

    commands.engine_factory = lambda choice: partial(prompted.load, choice.minicpmo)
    commands.main()
