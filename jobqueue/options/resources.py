"""Portable requests for disk, GPUs and Dask resources."""

import math
import posixpath
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from dask.utils import byte_sizes

from jobqueue.options import values

_DISK_TYPES = {"SSD", "HDD", "LOCAL"}
_COMMA = re.compile(r"\s*,\s*(?=/|local-disk)")  # between Cromwell's disks
_AMOUNT = re.compile(r"([-+]?(?:\d{1,20}\.?\d{0,20}|\.\d{1,20})(?:[eE]\+?\d{1,2})?) ?([A-Za-z]*)")


@dataclass(frozen=True)
class Disk:
    """Storage for one node of a job, in bytes."""

    scratch: int = 0
    #: Paths inside the job's container, each with its size.
    mounts: tuple[tuple[str, int], ...] = ()

    @property
    def total(self) -> int:
        return self.scratch + sum(size for _, size in self.mounts)


@dataclass(frozen=True)
class GPUs:
    count: int
    model: str | None = None

    def __str__(self) -> str:
        return f"{self.model}:{self.count}" if self.model else str(self.count)


def disk(value: Any) -> Disk | None:
    """One specification or several, in the forms of WDL and Cromwell."""
    sizes: dict[str | None, int] = {}
    for spec in (p for line in values.single_lines(value) for p in _COMMA.split(line)):
        try:
            mount, size = _disk_part(spec)
            if mount in sizes:
                raise ValueError(
                    f"{mount} is mounted twice" if mount else "two parts have no mount point"
                )
        except ValueError as error:
            raise ValueError(f"in {spec!r}, {error}") from None
        sizes[mount] = size
    mounts = tuple((path, size) for path, size in sizes.items() if path)
    return Disk(sizes.get(None, 0), mounts) if sizes else None


def _disk_part(spec: str) -> tuple[str | None, int]:
    first, *rest = spec.split() or [""]
    named = first == "local-disk" or first.startswith("/")
    amount = _AMOUNT.fullmatch(" ".join(rest if named else [first, *rest]).replace("_", ""))
    if not amount:
        if not named and rest and _AMOUNT.fullmatch(" ".join(rest)):
            raise ValueError(f"the mount point {first!r} is not an absolute path")
        raise ValueError("expected [MOUNT_POINT] SIZE [UNIT] and no extra pieces")
    count, unit = Fraction(amount[1]), amount[2]
    implied = 10**9 if first == "local-disk" else 2**30
    if named and unit.upper() in _DISK_TYPES:
        factor = implied
    elif not unit:
        factor = 1 if count >= 2**20 else implied
    elif unit.lower() in byte_sizes:
        factor = byte_sizes[unit.lower()]
    else:
        raise ValueError(f"{unit!r} is not a known unit")
    if not 0 < count * factor < values.MAX_BYTES:
        raise ValueError("the size must be above zero and below 1 EiB")
    mount = posixpath.normpath("/" + first.lstrip("/")) if first.startswith("/") else None
    if mount == "/":
        raise ValueError("a mount at / would hide the whole image")
    return mount, math.ceil(count * factor)


def gpus(value: Any) -> GPUs | None:
    """None for a count of 0, with which a pool drops the GPUs that it would inherit."""
    found = re.fullmatch(r"(?:(\w[\w.-]*):)?([0-9]{1,4})(?:\.0)?", values.text(value), re.ASCII)
    if not found:
        raise ValueError("expected a count, or MODEL:COUNT as in 'a100:2'")
    return GPUs(int(found[2]), found[1]) if int(found[2]) else None


def dask_resources(value: Any) -> dict[str, float]:
    """A mapping, or the ``"GPU=1,licence=2"`` that ``dask worker --resources`` takes."""
    if isinstance(value, str):
        value = dict(pair.partition("=")[::2] for pair in value.replace(",", " ").split())
    amounts = {values.text(name): values.number(n) for name, n in values.mapping(value).items()}
    for name, amount in amounts.items():
        if not re.fullmatch(r"[^\s,=]+", name) or amount < 0:
            raise ValueError(f"{name!r} needs a name with no space, ',' or '=', and an amount >= 0")
    return amounts
