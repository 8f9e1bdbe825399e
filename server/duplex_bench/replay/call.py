"""Places a recorded call again, at its own times and in its own protocol, and shows the two side by side."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import zip_longest

import orjson
from rich.console import Console
from rich.table import Table
from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed, WebSocketException

from duplex_bench.client.address import Address
from duplex_bench.client.connection import CLOSE_TIMEOUT_S, OPEN_TIMEOUT_S, open_socket
from duplex_bench.errors import BenchError
from duplex_bench.replay.protocols import OpenAI, OpenBMB
from duplex_bench.results.spread import Spread
from duplex_model.engine import INPUT_RATE
from duplex_server.recording.export import Reply, clock, pieces_of, printable, replies_of
from duplex_server.recording.layout import Entry
from duplex_server.recording.reader import Recording

ANSWER_TIMEOUT_S = 5.0  # after the recording's end, for each further answer that it has and the replay lacks


class Replay:
    """`recorded` and `replayed` are entries of the same kinds, with a `unit` for each unit's answer."""

    def __init__(self, recording: Recording) -> None:
        if not (recording.header and (starts := recording.of("start"))):
            raise BenchError("The recording has lost its beginning, which says how the call was placed.")
        self.recording, self.seconds = recording, recording.entries[-1]["t"]
        self._has_units = recording.header["protocol"] == "openbmb"
        self._protocol = OpenBMB(recording, starts[0]) if self._has_units else OpenAI(recording, starts[0])
        self.recorded = list(self._with_units())
        self.replayed: list[Entry] = []
        self.failure: str | None = None
        self._results: defaultdict[str, deque[list[Entry]]] = defaultdict(deque)
        self._untimed: set[int] = set()  # the ids of those entries, which go out when their tool is called
        for result in _tool_results(recording.entries):
            self._results[result[0]["call"]["name"]].append(result)
            self._untimed.update(map(id, result))
        self._units_due = sum(entry["type"] == "unit" for entry in self.recorded)
        self._progress = asyncio.Event()
        self._began_s = 0.0

    async def run(self, address: Address) -> None:
        """Raises `BenchError` if the call cannot be placed. If it breaks later, `failure` says how."""
        try:
            async with open_socket(address, self._protocol.url(address)) as socket:
                await asyncio.wait_for(self._open(socket), OPEN_TIMEOUT_S)
                tasks = [asyncio.create_task(self._receive(socket)), asyncio.create_task(self._send_recording(socket))]
                try:
                    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                finally:
                    for task in tasks:
                        task.cancel()
                for task in done:
                    task.result()
                with suppress(ConnectionClosed, TimeoutError):
                    await asyncio.wait_for(self._hang_up(socket), CLOSE_TIMEOUT_S)
        except (OSError, WebSocketException, ValueError) as error:
            raise BenchError(f"The call to {address.http_url} failed: {error or 'it had no answer'}.") from error

    def _with_units(self) -> Iterator[Entry]:
        for entry in self.recording.entries:
            yield entry
            if self._has_units and entry["type"] == "answer" and entry["index"] is not None:
                yield {"type": "unit", "t": entry["t"], "heard_s": entry["heard_s"]}

    def _now_s(self) -> float:
        return asyncio.get_running_loop().time() - self._began_s

    async def _open(self, socket: ClientConnection) -> None:
        while (event := orjson.loads(await socket.recv()))["type"] != self._protocol.ready:
            if event["type"] == "error":
                raise BenchError(f"The server refused the call: {printable(event['error']['message'])}")
            if event["type"] == self._protocol.greeting:
                await _send(socket, self._protocol.start_message)
        self._began_s = asyncio.get_running_loop().time()

    async def _send_recording(self, socket: ClientConnection) -> None:
        heard_samples = 0
        with suppress(ConnectionClosed):
            for entry in self.recording.entries:
                if entry["type"] == "audio":
                    for at_s, samples in pieces_of(self.recording, entry):
                        await asyncio.sleep(at_s - self._now_s())
                        heard_samples += len(samples)
                        self.replayed.append({"type": "audio", "pieces": [(self._now_s(), len(samples))]})
                        await _send(socket, self._protocol.audio(samples, heard_samples))
                elif id(entry) not in self._untimed:
                    await asyncio.sleep(entry["t"] - self._now_s())
                    if message := self._protocol.request(entry):
                        await _send(socket, message)
            with suppress(TimeoutError):
                while self._is_behind():
                    self._progress.clear()
                    await asyncio.wait_for(self._progress.wait(), ANSWER_TIMEOUT_S)
            return
        await asyncio.Event().wait()  # the receiver is about to learn why

    def _is_behind(self) -> bool:
        def finished(entries: list[Entry]) -> int:
            return sum(reply.finished for reply in replies_of(entries).values())

        return self._units_due > 0 or finished(self.replayed) < finished(self.recorded)

    async def _receive(self, socket: ClientConnection) -> None:
        problem = "The server closed the connection."
        with suppress(ConnectionClosed):
            async for message in socket:
                event = orjson.loads(message)
                entries = list(self._protocol.read(event))
                if event["type"] == "error":  # which in OpenAI's protocol need not end the call
                    problem = event["error"]["message"]
                    entries = [{"type": "warning", "message": problem}]
                for entry in entries:
                    self.replayed.append(entry | {"t": self._now_s()})
                    self._units_due -= entry["type"] == "unit"
                    self._progress.set()
                    for call in entry.get("calls", ()):
                        await self._answer_call(socket, call)
        self.failure = problem

    async def _answer_call(self, socket: ClientConnection, call: Entry) -> None:
        if results := self._results[call["name"]]:
            for message in filter(None, self._protocol.results(call["id"], *results.popleft())):
                await _send(socket, message)

    async def _hang_up(self, socket: ClientConnection) -> None:
        if self._has_units:
            await _send(socket, {"type": "session.close"})
            async for _ in socket:  # the server closes once the call's slot is free
                pass


def _tool_results(entries: list[Entry]) -> list[list[Entry]]:
    """Each result, with the request for a reply if that is what the caller did next."""
    acts = [entry for entry in entries if entry["type"] in ("note", "respond", "text", "end_of_turn", "transcript")]
    given = {act["call"]["id"] for act in acts if act.get("call") and act["role"] == "assistant"}  # by the client
    return [
        [act, following] if following and following["type"] == "respond" else [act]
        for act, following in zip_longest(acts, acts[1:])
        if act.get("call") and act["call"]["id"] not in given
    ]


async def _send(socket: ClientConnection, message: Entry) -> None:
    await socket.send(orjson.dumps(message), text=True)


def unit_lags_ms(entries: list[Entry]) -> Iterator[float]:
    """From the last sample of each second to its answer."""
    samples, whole_at_s = 0, {}
    for entry in entries:
        for at_s, count in entry.get("pieces", ()):
            before, samples = samples, samples + count
            whole_at_s.update(dict.fromkeys(range(before // INPUT_RATE + 1, samples // INPUT_RATE + 1), at_s))
        if entry["type"] == "unit" and entry["heard_s"] in whole_at_s:
            yield 1000 * (entry["t"] - whole_at_s.pop(entry["heard_s"]))


def show(replay: Replay, engine: Mapping[str, object], console: Console) -> None:
    sides = replay.recorded, replay.replayed
    replies = [list(replies_of(entries).values()) for entries in sides]
    table = Table(box=None, pad_edge=False)
    for heading in ("", "Recorded", "Replayed"):
        table.add_column(heading, overflow="fold")
    table.add_row("Engine", *(printable(str(each.get("name"))) for each in (replay.recording.header["engine"], engine)))
    if any(lags := [Spread.of(unit_lags_ms(entries)) for entries in sides]):
        cells = (f"median {lag.p50:.0f}, p95 {lag.p95:.0f}, most {lag.max:.0f}" if lag else "" for lag in lags)
        table.add_row("Unit lag, ms", *cells)
    for label, lines in (("Caller", _heard), ("Tool call", _calls), ("Warning", _warnings)):
        for pair in zip_longest(*map(lines, sides), fillvalue=""):
            table.add_row(label, *map(printable, pair))
    pairs = list(zip_longest(*replies))
    for number, both in enumerate(pairs, 1):
        table.add_row(f"Reply {number}", *map(_reply, both))
    console.print(table)
    differing = [number for number, (old, new) in enumerate(pairs, 1) if not _same(old, new, last=number >= len(pairs))]
    if replay.failure:
        console.print(f"The replay broke off. {printable(replay.failure)}")
    elif differing:
        console.print(f"The words differ in {len(differing)} of {len(pairs)} replies, first in reply {differing[0]}.")
        if replay.recording.header["protocol"] == "openai" and replay.recording.of("audio"):
            console.print("In OpenAI's protocol a replay's audio is resampled again, which alone can change the words.")
    else:
        console.print("The replies have the same words." if pairs else "Neither call has a reply.")


def _same(old: Reply | None, new: Reply | None, *, last: bool) -> bool:
    """A reply that the recording's end cut short may have got further in the replay."""
    if not (old and new):
        return False
    return new.text.startswith(old.text) if last and not old.finished else new.text == old.text


def _reply(reply: Reply | None) -> str:
    return f"[{clock(reply.at_s)}] {printable(reply.text)}{' [cut off]' * bool(reply.heard)}" if reply else ""


def _heard(entries: list[Entry]) -> list[str]:
    turns = {entry["turn"]: entry["text"] for entry in entries if entry["type"] == "transcript"}
    return [text for text in turns.values() if text]


def _calls(entries: list[Entry]) -> list[str]:
    return [f"{call['name']} {call['arguments']}" for entry in entries for call in entry.get("calls", ())]


def _warnings(entries: list[Entry]) -> list[str]:
    return list(dict.fromkeys(entry["message"] for entry in entries if entry["type"] == "warning"))
