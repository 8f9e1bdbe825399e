"""Results on disk."""

import os
from pathlib import Path

import orjson

from duplex_bench.errors import BenchError
from duplex_bench.results.report import FORMAT_VERSION, Report


def check_writable(path: Path) -> None:
    """Before the run, which would otherwise be wasted."""
    if path.is_dir():
        raise BenchError(f"Cannot write '{path}': it is a folder.")
    if not path.parent.is_dir():
        raise BenchError(f"Cannot write '{path}': there is no folder '{path.parent}'.")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise BenchError(f"Cannot write '{path}': permission denied.")


def write(path: Path, content: bytes) -> None:
    try:
        path.write_bytes(content)
    except OSError as error:
        raise BenchError(f"Cannot write '{path}': {error.strerror}.") from error


def write_result(path: Path, report: object) -> None:
    """Takes a load's `Report`, or another command's `Result`."""
    write(path, orjson.dumps(report, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))


def read_result(path: Path) -> Report:
    from pydantic import TypeAdapter, ValidationError

    try:
        content = orjson.loads(path.read_bytes().removeprefix(b"\xef\xbb\xbf"))
    except OSError as error:
        raise BenchError(f"Cannot read '{path}': {error.strerror}.") from error
    except orjson.JSONDecodeError as error:
        raise BenchError(f"'{path}' is not JSON: {error}.") from error
    for command in ("turns", "churn", "soak"):
        if isinstance(content, dict) and f"{command}_format_version" in content:
            raise BenchError(f"'{path}' is a result of `{command}`, and only a load's can be compared or drawn.")
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise BenchError(f"'{path}' is not a result of duplex-bench.")
    if version > FORMAT_VERSION:
        raise BenchError(f"'{path}' has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade it.")
    try:
        report = TypeAdapter(Report).validate_python(content)
    except ValidationError as error:
        problem = error.errors()[0]
        raise BenchError(f"'{path}' is damaged at {'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from error
    if not report.runs:
        raise BenchError(f"'{path}' has no runs.")
    return report
