"""Measures rows of the performance table, starting each kind of server once."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from duplex_bench.client.address import Address, ask_status
from duplex_bench.errors import BenchError
from duplex_bench.load.launch import launched_server
from duplex_bench.load.runner import Runner, read_sources
from duplex_bench.results.report import Launch, build_report
from duplex_bench.results.storage import write, write_result
from duplex_bench.simulation.plan import Plan
from duplex_bench.suites.churn import command as churn
from duplex_bench.suites.table.rows import ROWS, ChurnRow, Flags, Verdict


def _needs_disk(names: Sequence[str]) -> bool:
    return any(ROWS[name].from_disk for name in names)


@dataclass
class Table:
    base: Plan
    flags: Sequence[str]  # for every server
    sizes: Path | None
    folder: Path
    progress: Callable[[str], None]
    verdicts: dict[str, Verdict] = field(default_factory=dict)

    def measure(self, names: Sequence[str]) -> None:
        """Writes each row's result and `table.md` as it goes. A server that fails costs only its own rows."""
        groups: dict[Flags, list[str]] = {}
        for name in filter(names.__contains__, ROWS):
            groups.setdefault(ROWS[name].server, []).append(name)
        # The server from disk is last, so that an earlier one has compiled the kernels.
        for server, rows in sorted(groups.items(), key=lambda group: _needs_disk(group[1])):
            try:
                self._measure_on(server, rows)
            except BenchError as error:
                self.progress(str(error))
                for name in [name for name in rows if name not in self.verdicts]:
                    self._record(name, (False, "no run"))

    def markdown(self) -> str:
        lines = ["| Row | Case | Target | Measured | Met |", "|---|---|---|---|---|"]
        for name, row in ROWS.items():
            if name in self.verdicts:
                met, figures = self.verdicts[name]
                lines.append(f"| `{name}` | {row.case} | {row.target} | {figures} | {'yes' if met else '**no**'} |")
        return "\n".join([*lines, ""])

    def _measure_on(self, server: Flags, names: Sequence[str]) -> None:
        with (
            self._weights(from_disk=_needs_disk(names)) as weights,
            launched_server([*weights, *server, *self.flags]) as launched,
        ):
            for name in names:
                result, verdict = self._measure_row(name, *launched)
                write_result(self.folder / f"{name}.json", result)
                self._record(name, verdict)

    def _measure_row(self, name: str, address: Address, launch: Launch) -> tuple[object, Verdict]:
        if isinstance(row := ROWS[name], ChurnRow):
            plan = replace(self.base, calls=row.calls, seconds=row.seconds)
            checks = (result := churn.measure(address, launch, plan, self.progress)).checks
            return result, (all(check.met for check in checks), "; ".join(check.measured for check in checks))
        measure = Runner(address, status := ask_status(address), self.progress)
        runs = [measure(label, plan, read_sources(plan)) for label, plan in row.plans(self.base).items()]
        report = build_report(status, launch, runs)
        return report, row.judge(report)

    def _record(self, name: str, verdict: Verdict) -> None:
        self.verdicts[name] = verdict
        self.progress(f"Row {name}: {'met' if verdict[0] else 'NOT MET'}; {verdict[1]}")
        write(self.folder / "table.md", self.markdown().encode())

    @contextmanager
    def _weights(self, *, from_disk: bool) -> Iterator[list[str]]:
        """Yields the flags that name the weights."""
        sizes = [] if self.sizes is None else [str(self.sizes.resolve())]
        if not from_disk:
            yield ["--random-weights", *(f"--model={folder}" for folder in sizes)]
            return
        with TemporaryDirectory(prefix="duplex-bench-") as folder:
            self.progress(f"Writing random weights to {folder}.")
            # In a process of its own, which gives the GPU back.
            writer = [sys.executable, "-m", "duplex_model.synthetic.checkpoint", folder, *sizes]
            if subprocess.run(writer).returncode:
                raise BenchError(f"The weights could not be written to {folder}. They take 20 GB; TMPDIR says where.")
            for path in filter(Path.is_file, Path(folder).rglob("*")):
                with path.open("rb") as file:  # so that the server reads the disk, and not the system's cache of it
                    os.fsync(file.fileno())
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            yield ["--model", folder]
