"""The shell command with which a job starts its workers."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from dask.utils import format_bytes

from jobqueue.options import Options
from jobqueue.options.common import STOCK_WORKER
from jobqueue.script import quote_path


@dataclass(frozen=True)
class Contact:
    """How workers join a cluster."""

    name: str
    address: str
    #: Flags for the user's own TLS files. The launcher finds the cluster's own by itself.
    flags: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class NodeStarter:
    """How a job runs one command on each of its nodes."""

    command: str
    #: Counts the nodes from 0, in the environment of that command.
    rank_variable: str


def worker_command(
    job: Options, contact: Contact, launcher: str, number: str | None, starter: NodeStarter | None
) -> str:
    """``number`` is shell text for the job's number, or None in a script to submit by hand."""
    words = [starter.command] if starter else []
    words += [job.python or shlex.quote(sys.executable), shlex.quote(launcher)]
    words.append(shlex.quote(contact.address))
    if number is not None:
        words += ["--job", number]
    for flag, value in _flags(job, contact, starter):
        if value is not None and job.worker_flag(flag) is None:
            words += [flag, value] if value else [flag]
    words += job.worker_extra_args
    if job.worker_resources:  # last, since it includes any that worker_extra_args gave
        amounts = ",".join(f"{name}={n:g}" for name, n in job.worker_resources.items())
        words += ["--resources", shlex.quote(amounts)] if job.gpus or job.resources else []
    return " ".join(words)


def _flags(
    job: Options, contact: Contact, starter: NodeStarter | None
) -> Iterator[tuple[str, str | None]]:
    threads = job.worker_threads
    yield "--cluster", shlex.quote(contact.name)
    yield "--rank-variable", starter.rank_variable if starter else None
    yield "--nthreads", str(min(threads))
    yield "--memory-limit", format_bytes(job.memory // len(threads)).replace(" ", "")
    if job.worker_command == STOCK_WORKER:
        yield "--nworkers", str(len(threads)) if len(threads) > 1 else None
        yield "--spare-threads", str(sum(threads) % len(threads) or "") or None
        if job.worker_flag("--no-nanny") is None:
            yield "--nanny" if job.nanny else "--no-nanny", ""
    else:
        yield "--worker-command", job.worker_command
    yield "--death-timeout", f"{job.death_timeout:g}" if job.death_timeout else None
    yield "--local-directory", job.local_directory and quote_path(job.local_directory)
    yield "--interface", job.interface and quote_path(job.interface)
    yield "--protocol", job.protocol and shlex.quote(job.protocol)
    yield "--disk", str(job.disk.total) if job.disk else None
    yield "--gpus", str(job.gpus.count) if job.gpus else None
    for flag, path in contact.flags.items():
        yield flag, shlex.quote(path)
