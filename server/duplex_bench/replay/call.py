"""Places a recorded call again: the caller's side, at its own times, in its own protocol."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import zip_longest

import orjson
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException

from duplex_bench.client.address import Address
from duplex_bench.client.connection import CLOSE_TIMEOUT_S, OPEN_TIMEOUT_S
from duplex_bench.errors import BenchError
from duplex_bench.replay.protocols import Dialect, OpenAI, OpenBMB
from duplex_server.recording.export import pieces_of, printable, replies_of
from duplex_server.recording.layout import Entry
from duplex_server.recording.reader import Recording

PATIENCE_S = 5.0  # after the recording's end, for each further answer that it has and the replay lacks
_MAX_MESSAGE_BYTES = 128 * 2**20


class Replay:
    """`recorded` and `replayed` are entries of the same kinds, with a `unit` for each unit's answer."""

    def __init__(self, recording: Recording) -> None:
        if not (recording.header and (starts := recording.of("start"))):
            raise BenchError("The recording has lost its beginning, which says how the call was placed.")
        self.recording, self.seconds = recording, recording.entries[-1]["t"]
        self._has_units = recording.header["protocol"] == "openbmb"
        self._dialect: Dialect = (OpenBMB if self._has_units else OpenAI)(recording, starts[0])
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

    async def run(self, address: Address, key: str | None) -> None:
        """Raises `BenchError` if the call cannot be placed. If it breaks later, `failure` says how."""
        try:
            async with connect(
                self._dialect.url(address),
                additional_headers={"Authorization": f"Bearer {key}"} if key else None,
                compression=None,
                proxy=None if address.loopback else True,
                close_timeout=CLOSE_TIMEOUT_S,
                ping_interval=None,
                max_size=_MAX_MESSAGE_BYTES,
            ) as socket:
                await asyncio.wait_for(self._open(socket), OPEN_TIMEOUT_S)
                tasks = [asyncio.create_task(self._listen(socket)), asyncio.create_task(self._speak(socket))]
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
        while (event := orjson.loads(await socket.recv()))["type"] != self._dialect.ready:
            if event["type"] == "error":
                raise BenchError(f"The server refused the call: {printable(event['error']['message'])}")
            if event["type"] == self._dialect.greeting:
                await _send(socket, self._dialect.opening)
        self._began_s = asyncio.get_running_loop().time()

    async def _speak(self, socket: ClientConnection) -> None:
        heard_samples = 0
        with suppress(ConnectionClosed):
            for entry in self.recording.entries:
                if entry["type"] == "audio":
                    for at_s, samples in pieces_of(self.recording, entry):
                        await asyncio.sleep(at_s - self._now_s())
                        heard_samples += len(samples)
                        self.replayed.append({"type": "audio", "pieces": [(self._now_s(), len(samples))]})
                        await _send(socket, self._dialect.sound(samples, heard_samples))
                elif id(entry) not in self._untimed:
                    await asyncio.sleep(entry["t"] - self._now_s())
                    if message := self._dialect.request(entry):
                        await _send(socket, message)
            with suppress(TimeoutError):
                while self._is_behind():
                    self._progress.clear()
                    await asyncio.wait_for(self._progress.wait(), PATIENCE_S)
            return
        await asyncio.Event().wait()  # the listener is about to learn why

    def _is_behind(self) -> bool:
        def finished(entries: list[Entry]) -> int:
            return sum(reply.finished for reply in replies_of(entries).values())

        return self._units_due > 0 or finished(self.replayed) < finished(self.recorded)

    async def _listen(self, socket: ClientConnection) -> None:
        problem = "The server closed the connection."
        with suppress(ConnectionClosed):
            async for message in socket:
                event = orjson.loads(message)
                entries = list(self._dialect.read(event))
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
            note, *requests = results.popleft()
            await _send(socket, self._dialect.result(call["id"], note["text"]))
            for message in filter(None, map(self._dialect.request, requests)):
                await _send(socket, message)

    async def _hang_up(self, socket: ClientConnection) -> None:
        if self._has_units:
            await _send(socket, {"type": "session.close"})
            async for _ in socket:  # the server closes once the call's place is free
                pass


def _tool_results(entries: list[Entry]) -> list[list[Entry]]:
    """Each result, with the request for a reply if that is what the caller did next."""
    acts = [entry for entry in entries if entry["type"] in ("note", "respond", "text", "end_of_turn", "transcript")]
    return [
        [act, following] if following and following["type"] == "respond" else [act]
        for act, following in zip_longest(acts, acts[1:])
        if act.get("call")
    ]


async def _send(socket: ClientConnection, message: Entry) -> None:
    await socket.send(orjson.dumps(message), text=True)
