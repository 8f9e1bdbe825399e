"""Downloads models from the Hugging Face hub, and caches their converted forms."""

import hashlib
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from duplex_model.errors import StartupError

logger = logging.getLogger(__name__)

# The prompts were fitted to these weights, so a later upload must not replace them.
_REVISIONS = {
    "HuggingFaceTB/SmolLM2-360M-Instruct": "a10cc1512eabd3dde888204e902eca88bddb4951",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": "31b70e2e869a7173562077fd711b654946d38674",
}


def local_folder(model: str) -> Path | None:
    """The folder that `model` names, or None if it is a name on the hub."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if model.count("/") != 1 or model.startswith((".", "/", "~")) or path.exists():
        raise StartupError(f"There is no folder {model}.", "Give a model's folder, or a name such as owner/model.")
    return None


def download(model: str, patterns: Sequence[str], revision: str | None = None) -> Path:
    """The folder of `model`. The hub's client shows progress, caches finished files, and works offline."""
    if folder := local_folder(model):
        return folder
    from huggingface_hub import snapshot_download

    revision = revision or _REVISIONS.get(model)
    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:  # the client's errors have no common base, and differ between its versions
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise StartupError(
            f"Could not download {model} from the Hugging Face hub: {reason}.",
            "Check the name, the network, disk space, HF_TOKEN and HF_HUB_OFFLINE, or give the model's folder.",
        ) from None


def if_damaged(model: str) -> str:
    """A sentence to follow a fix, since the hub's client never fetches a cached file again. Empty for a folder."""
    return "" if local_folder(model) else f" If the download is damaged, delete {_download_folder(model)}."


@contextmanager
def naming_download(model: str) -> Iterator[None]:
    """Adds `if_damaged` to an error about one of the downloaded files."""
    try:
        yield
    except StartupError as error:
        if _download_folder(model).name not in error.cause:
            raise
        raise StartupError(error.cause, error.fix + if_damaged(model)) from None


def damaged(model: str, folder: Path, error: Exception) -> StartupError:
    """For a folder from `converted` that does not load. Damage in the download would be converted again."""
    reason = str(error).strip().rstrip(".") or type(error).__name__
    return StartupError(f"Could not load {folder}: {reason}.", f"Delete {folder} and run again.{if_damaged(model)}")


def _download_folder(model: str) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE).expanduser() / f"models--{model.replace('/', '--')}"


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "duplex-server"
    return Path(os.environ.get("DUPLEX_CACHE") or default).expanduser()


def converted(model: str, patterns: Sequence[str], recipe: str, convert: Callable[[Path, Path], None]) -> Path:
    """A folder that `convert(source, target)` has filled, once, from the files of `model` that match `patterns`.

    The folder appears whole or not at all, and once it is there nothing touches the network. `recipe` names the
    conversion, and must change whenever its result does.
    """
    from filelock import FileLock

    identity = [model, *patterns]
    if source := local_folder(model):  # its files may be replaced, as after fine-tuning
        files = sorted(path.resolve() for pattern in patterns for path in source.glob(pattern) if path.exists())
        identity = [f"{path} {path.stat().st_size} {path.stat().st_mtime_ns}" for path in files]
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:12]
    target = cache_folder() / f"{re.sub(r'[^A-Za-z0-9_-]+', '-', Path(model).name)}-{recipe}-{digest}"
    if target.is_dir():
        return target
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{target}.lock"):
            if not target.is_dir():  # another process may have held the lock to do the same
                logger.info("Preparing %s. This happens once.", model)
                partial = Path(f"{target}.partial")
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                try:
                    _convert(model, download(model, patterns), partial, convert)
                    partial.rename(target)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)  # it may be what filled the disk
    except OSError as error:
        raise StartupError(
            f"Could not prepare {model} in {target.parent}: {error}.",
            "Free some disk space, or set DUPLEX_CACHE to a folder that can be written.",
        ) from None
    return target


def _convert(model: str, source: Path, target: Path, convert: Callable[[Path, Path], None]) -> None:
    try:
        convert(source, target)
    except StartupError as error:
        raise StartupError(error.cause, error.fix + if_damaged(model)) from None
