"""A job's private scratch folder on its node."""

import fcntl
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import dask.config
from dask.utils import format_bytes

from .errors import LaunchError


@contextmanager
def scratch_folder(parent: str | None, needed: int) -> Iterator[Path]:
    """Make a folder with ``needed`` bytes free, and remove it afterwards."""
    base = Path(parent or dask.config.get("temporary-directory", None) or tempfile.gettempdir())
    prefix = f"jobqueue-{os.getuid()}-{socket.gethostname()}@"
    try:
        base.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(base, prefix)
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=base)).absolute()
    except OSError as error:
        raise LaunchError(
            f"cannot use {base} for scratch ({error}). Set local_directory."
        ) from None
    try:
        with suppress(OSError):  # some parallel file systems have no locks
            fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
        if needed and (free := shutil.disk_usage(folder).free) < needed:
            raise LaunchError(
                f"disk asks for {format_bytes(needed)} of scratch, but {base} on "
                f"{socket.gethostname()} has {format_bytes(free)} free. "
                "Lower disk, or point local_directory at a larger file system."
            )
        yield folder
    finally:
        _remove(folder)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():  # a task has made a folder read-only
        subprocess.run(["chmod", "-R", "u+rwX", folder], stderr=subprocess.DEVNULL)
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(base: Path, prefix: str) -> None:
    """A job that got SIGKILL left its folder behind, unlocked."""
    for folder in base.glob(f"{prefix}*"):
        with suppress(OSError):
            status = folder.lstat()
            if status.st_uid == os.getuid() and time.time() - status.st_mtime > 60:
                descriptor = os.open(folder, os.O_RDONLY)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove(folder)
                finally:
                    os.close(descriptor)
