"""An event loop in which no time is spent waiting."""

import asyncio
import selectors

START_S = 100.0


class VirtualLoop(asyncio.SelectorEventLoop):
    """Jumps to its next timer instead of waiting for it."""

    def __init__(self):
        self.now_s = START_S
        selector = selectors.SelectSelector()
        selector.select = self._jump
        super().__init__(selector)

    def _jump(self, timeout):
        self.now_s += timeout
        return []

    def time(self):
        return self.now_s
