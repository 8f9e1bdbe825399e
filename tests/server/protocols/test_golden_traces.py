"""Replays scripted calls, and compares every message, its time and the close code with a stored trace.

The traces in tests/data/golden were recorded from release 0.1.0, so a difference is a change that clients can see.
To record one after an intended change, or for a new scenario, and then review its diff:

    python -m tests.server.protocols.test_golden_traces openbmb/plain_call [MORE ...]
"""

import inspect
import sys
import tempfile
from pathlib import Path

import pytest

from tests.clock import simulate
from tests.server.protocols.golden import openai, openbmb
from tests.server.protocols.golden.harness import Scene

TRACES = Path(__file__).parents[2] / "data" / "golden"
SCENARIOS = {
    f"{module.__name__.rpartition('.')[2]}/{name}": scenario
    for module in (openbmb, openai)
    for name, scenario in inspect.getmembers(module, inspect.iscoroutinefunction)
    if not name.startswith("_")
}


async def run(name, data_dir):
    scene = Scene(data_dir)
    await SCENARIOS[name](scene)
    return await scene.finish()


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_trace_replays_unchanged(name, tmp_path):
    assert simulate(run(name, tmp_path)) == (TRACES / f"{name}.txt").read_text().splitlines()


def test_every_trace_has_a_scenario():
    assert {f"{path.parent.name}/{path.stem}" for path in TRACES.glob("*/*")} == set(SCENARIOS)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            lines = simulate(run(name, Path(folder)))
        (TRACES / f"{name}.txt").write_text("\n".join(lines) + "\n")
