"""The small file by which this user's other processes find a cluster.

One copy is in the cluster's folder, and one in ``~/.jobqueue/records``, where it is looked for.
"""

import json
import logging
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
#: Seconds between touches of the copy in the cluster's folder, which other hosts can see.
HEARTBEAT = 30
KEPT_ENDED = 50
_OWN_COPY = "record.json"


def process_space() -> str:
    """Tells apart containers on one host, whose process ids mean nothing to each other."""
    with suppress(OSError):
        return os.readlink("/proc/self/ns/pid")
    return ""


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
    #: What a job's script tells its workers.
    worker_address: str = ""
    worker_flags: dict[str, str] = field(default_factory=dict)
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    process_space: str = field(default_factory=process_space)
    created: float = field(default_factory=time.time)
    version: int = FORMAT_VERSION

    def save(self) -> None:
        write_private(Path(self.folder) / _OWN_COPY, self._text())
        self.publish()

    def publish(self) -> None:
        try:
            for folder in (home(), _index()):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_private(_index() / f"{self.tag}.json", self._text())
        except OSError as error:
            logging.getLogger("jobqueue").warning(
                "Other processes cannot find this cluster: %s", error
            )

    def _text(self) -> str:
        return json.dumps(asdict(self), indent=1)

    def touch(self) -> None:
        with suppress(OSError):
            os.utime(Path(self.folder) / _OWN_COPY)

    def silence(self) -> float | None:
        """Seconds since its cluster showed a sign of life; None if its folder is out of sight."""
        with suppress(OSError):
            return time.time() - (Path(self.folder) / _OWN_COPY).stat().st_mtime
        return None

    def is_retired(self) -> bool:
        """Whether its cluster has closed, and could not reach the home folder to say so."""
        return os.path.isdir(self.folder) and self.silence() is None


def _index(ended: bool = False) -> Path:
    return home() / "records" / ("ended" if ended else "")


def _read(path: Path) -> Record | None:
    """A record that a later release wrote is left for that release to read."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        content = json.loads(path.read_text())
        if content["version"] <= FORMAT_VERSION:
            return Record(**{f.name: content[f.name] for f in fields(Record) if f.name in content})
    return None


def record_in(folder: Path) -> Record | None:
    return _read(folder / _OWN_COPY)


def records(*, ended: bool = False) -> Iterator[Record]:
    """This user's clusters, oldest first: those not yet cleaned up, or else the recent others."""
    found = filter(None, map(_read, _index(ended).glob("*.json")))
    return iter(sorted(found, key=lambda record: record.created))


def retire_record(tag: str, folder: Path) -> None:
    """Keep a cluster's record only as the way to its logs."""
    with suppress(OSError):
        (folder / _OWN_COPY).unlink(missing_ok=True)
        _index(ended=True).mkdir(mode=0o700, exist_ok=True)
        (_index() / f"{tag}.json").replace(_index(ended=True) / f"{tag}.json")
        newest_first = sorted(_index(ended=True).iterdir(), key=lambda path: -path.stat().st_ctime)
        for path in newest_first[KEPT_ENDED:]:
            path.unlink()
