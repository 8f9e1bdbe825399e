"""What the program has to work with: its shipped folders, and the machine's cores."""

import os
from pathlib import Path


def shipped_folder(package_dir: Path, name: str) -> Path:
    """Such a folder sits at the top of a checkout, and inside a package of the wheel."""
    installed = package_dir / name
    return installed if installed.is_dir() else package_dir.parents[1] / name


def usable_cores() -> int:
    """The logical ones that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


ASSETS = shipped_folder(Path(__file__).parent, "assets")
