"""What each of the program's processes runs on: logging and the event loop."""

import asyncio
from collections.abc import Coroutine
from typing import Any

import uvloop

from duplex_server.telemetry import logs

# Worker threads share the interpreter with the event loop, and by default would wait 5 ms for it.
SWITCH_INTERVAL_S = 0.0005


def run(main: Coroutine[Any, Any, None]) -> None:
    logs.start()
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.run(main)
