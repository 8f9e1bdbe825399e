"""The real program on the fake engine, in a form that a replica can be sent.

python -m tests.cluster.program cluster [FLAGS]
python -m tests.cluster.program replica GATEWAY DATA_DIR [AGENTS]    one slot, two front ends and no Ray, until SIGTERM
"""

import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from duplex_model.cascade.options import CascadeOptions
from duplex_model.minicpmo.options import ModelOptions
from duplex_server.cli import commands
from duplex_server.cluster.replica import Replica
from duplex_server.cluster.reports import ReplicaConfig, cluster_key
from duplex_server.engine.selection import EngineChoice, EngineName
from duplex_server.ipc import process
from duplex_server.options import ServerOptions
from duplex_server.server import Signals
from tests.server import fakes

PROGRAM = (sys.executable, "-m", "tests.cluster.program", "cluster")
REPLICA = (*PROGRAM[:-1], "replica")


def factory_of(choice):
    return partial(fakes.load, choice.minicpmo.model, choice.minicpmo.max_calls)


async def replica(gateway, data_dir, agents=None):
    signals, options = Signals(), ServerOptions(data_dir=Path(data_dir), no_recogniser=True, front_ends=2)
    options = replace(options, agents=agents and Path(agents), webhook_secret=os.environ.get("DUPLEX_WEBHOOK_SECRET"))
    choice = EngineChoice(EngineName.CASCADE, "", ModelOptions(max_calls=1), CascadeOptions())
    one = Replica(ReplicaConfig(gateway, options, choice, factory_of), cluster_key(), "127.0.0.1")
    await one.start()
    await signals.stop.wait()
    await one.stop()


if __name__ == "__main__" and sys.argv[1] == "replica":
    process.run(replica(*sys.argv[2:]))
elif __name__ == "__main__":
    from tests.cluster import program

    os.environ["DUPLEX_NO_RECOGNISER"] = "1"
    commands.engine_factory = program.factory_of
    commands.main()
