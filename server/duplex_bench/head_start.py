"""Takes a MiniCPM-o call to the middle of a conversation, faster than real time and through the plain protocol."""

import asyncio

import orjson

from duplex_bench.caller import Line
from duplex_bench.client.events import Notice, UnitDone
from duplex_bench.client.link import OPEN_TIMEOUT_S
from duplex_bench.errors import CallFailedError
from duplex_bench.ledger import Ledger
from duplex_bench.plan import FILL_UNITS, Plan
from duplex_bench.tape import Tape

_MOST_WORDS = 1000  # within the server's limits on a text


async def run_ahead(line: Line, tape: Tape, plan: Plan, ledger: Ledger) -> None:
    """Sound moves the audio encoder to the call's place in its cycle, and text then fills the context."""
    tokens = 0
    for _ in range(plan.seconds_ahead(ledger.call)):
        tokens = await _unit(line, tape.first_second, ledger)
    if plan.start == "full":
        words, target = 1, plan.fill_tokens(ledger.call)
        for left in reversed(range(FILL_UNITS)):
            message = {"type": "input.standalone", "contents": [{"kind": "text", "text": "a " * words}]}
            before, tokens = tokens, await _unit(line, orjson.dumps(message), ledger)
            # Only the server knows its tokenizer, so each text is scaled by what the last one added.
            scale = (target - tokens) / max(1, left) / (tokens - before) if tokens > before else 0
            words = min(max(1, round(words * scale)), _MOST_WORDS)


async def _unit(line: Line, message: bytes, ledger: Ledger) -> int:
    """Returns the context's length after it."""
    await line.send(message)
    try:
        async with asyncio.timeout(OPEN_TIMEOUT_S):
            while not isinstance(event := await line.receive(), UnitDone):
                if isinstance(event, Notice):
                    ledger.warnings[str(event)] += 1
    except TimeoutError:
        raise CallFailedError(f"a unit before the run was unanswered after {OPEN_TIMEOUT_S:g} s") from None
    ledger.units_ahead += 1
    return int(event.metrics.get("kv_cache_length", 0))
