"""Publishes a run's files together, so that a run that fails leaves the last predictor beside its own report."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def staged(out: Path, work: Path) -> Iterator[Path]:
    """An empty folder in `work`. If the block succeeds, its files move to the same places in `out`."""
    with TemporaryDirectory(dir=work) as name:
        yield (folder := Path(name))
        for path in sorted(folder.rglob("*")):
            if path.is_dir():
                (out / path.relative_to(folder)).mkdir(exist_ok=True)
            else:
                shutil.move(path, out / path.relative_to(folder))
