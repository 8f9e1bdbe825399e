"""An event loop whose time is simulated, so that no test depends on the machine's speed."""

import asyncio
import inspect
import selectors
from functools import wraps


class SimulatedLoop(asyncio.SelectorEventLoop):
    """When nothing is ready, the clock jumps to the next timer. Work in a thread takes no time."""

    def __init__(self, start_s=0.0):
        self._now_s = start_s
        selector = selectors.SelectSelector()
        selector.select = self._jump
        super().__init__(selector)

    def time(self):
        return self._now_s

    def run_in_executor(self, executor, function, *arguments):
        async def run():
            return executor.submit(function, *arguments).result() if executor else function(*arguments)

        return self.create_task(run())

    def _jump(self, timeout):
        assert timeout is not None, "every task is waiting for another"
        self._now_s += timeout
        return []


def simulate(work):
    with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
        return runner.run(work)


def simulated(test):
    @wraps(test)
    def run(**arguments):
        simulate(test(**arguments))

    del run.__wrapped__  # or pytest-asyncio would run it on a real clock
    run.__signature__ = inspect.signature(test)
    return run
