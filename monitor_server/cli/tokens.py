"""A token that the server has made is kept, so that runs and pages outlive a restart.

It lies in the user's state folder and not in the store, which people copy and share.
"""

import hashlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from monitor_client import notices
from monitor_core import settings


def for_store(location: str) -> str:
    folder = settings.state_folder() / "tokens"
    path = folder / hashlib.sha256(os.fsencode(location)).hexdigest()[:16]
    with suppress(OSError, ValueError):
        token = settings.check_token(path.read_text())
        notices.say(f"using the token in {path}. For a new one, delete that file.")
        return token
    token = secrets.token_urlsafe(24)
    try:
        _write(path, token)
    except OSError as error:
        notices.warn(
            f"the token cannot be kept in {folder} ({error.strerror}), so a restart will change "
            "it. Pass one of your own with --token."
        )
    return settings.check_token(token)


@contextmanager
def left_for_scripts(port: int, token: str) -> Iterator[None]:
    """Meanwhile, this user's scripts on this machine find the token by themselves."""
    path = settings.token_file(port)
    with suppress(OSError):  # they then say that they need it
        _write(path, token)
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()


def _write(path: Path, token: str) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:  # mode 0600
        draft.write(token)
    os.replace(draft.name, path)
