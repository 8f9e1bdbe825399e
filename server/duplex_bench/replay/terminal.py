"""A replay beside its recording."""

from collections.abc import Iterator, Mapping
from itertools import zip_longest

from rich.console import Console
from rich.table import Table

from duplex_bench.replay.call import Replay
from duplex_bench.results.spread import Spread
from duplex_model.engine import INPUT_RATE
from duplex_server.recording.export import Reply, clock, printable, replies_of
from duplex_server.recording.layout import Entry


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
            console.print("In OpenAI's protocol a replay's sound is resampled again, which alone can change the words.")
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
