"""The folder for what the server stores, and the secrets that it makes for itself there."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path


def data_folder(given: Path | None) -> Path:
    home = Path(os.environ.get("XDG_DATA_HOME", ""))
    default = (home if home.is_absolute() else Path("~/.local/share")) / "duplex-server"
    return Path(os.path.expanduser(given or default))  # noqa: PTH111 (never raises)


def stored_secret(path: Path) -> str:
    """Makes the file if there is none. Processes that do so at once get the same secret. Raises `OSError`."""
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
            print(secrets.token_hex(32), file=draft, flush=True)
            os.fsync(draft.fileno())
            os.link(draft.name, path)
    if not (secret := path.read_text(errors="replace").strip()):
        raise OSError(0, "The file is empty")
    return secret
