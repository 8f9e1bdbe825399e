"""Finds the program's shipped folders and the cores that it may use."""

import os
from pathlib import Path


def shipped_folder(package_dir: Path, name: str) -> Path:
    """The folder is at the top of a checkout, or inside a package of the wheel."""
    installed = package_dir / name
    return installed if installed.is_dir() else package_dir.parents[1] / name


def usable_cores() -> int:
    """The logical cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


ASSETS = shipped_folder(Path(__file__).parent, "assets")
