"""The small file by which this user's other processes find a cluster."""

from __future__ import annotations

import json
import os
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from jobqueue.access.folder import home, write_private

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Record:
    tag: str
    name: str
    #: The cluster's class, as ``module:Class``.
    type: str
    folder: str
    #: The Dask scheduler's addresses, the best first.
    addresses: list[str]
    #: Paths of the files that a client needs, as arguments of ``distributed.Security``.
    credentials: dict[str, str]
    #: The options that were set, but for those that may hold secrets.
    options: dict[str, Any]
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    created: float = field(default_factory=time.time)
    version: int = FORMAT_VERSION

    def save(self) -> None:
        for folder in (home(), _path(self.tag).parent):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_private(_path(self.tag), json.dumps(asdict(self), default=str, indent=1))


def _path(tag: str) -> Path:
    return home() / "records" / f"{tag}.json"


def remove_record(tag: str) -> None:
    with suppress(OSError):
        _path(tag).unlink()


def records() -> Iterator[Record]:
    """This user's records. One that a later release wrote is left for that release to read."""
    names = {field.name for field in fields(Record)}
    for path in sorted((home() / "records").glob("*.json")):
        with suppress(OSError, ValueError, TypeError, KeyError):
            content = json.loads(path.read_text())
            if content["version"] <= FORMAT_VERSION:
                yield Record(**{name: content[name] for name in names & content.keys()})
