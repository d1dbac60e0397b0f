"""The shell command with which a job starts its workers."""

import posixpath
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from dask.utils import format_bytes

from jobqueue.options import Options
from jobqueue.options.shape import STOCK_WORKER
from jobqueue.script import quote_path

_INSIDE = "/.jobqueue"  # where worker/container.sh mounts the cluster's folder and the scratch


@dataclass(frozen=True)
class Contact:
    """How workers join a cluster."""

    name: str
    address: str
    #: Flags for the user's own TLS files. The launcher finds the cluster's own by itself.
    flags: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class NodeStarter:
    """How a job runs one command on each of its nodes.

    With a ``rank_variable``, ``command`` is like ``srun``: it starts all nodes in the script's
    environment, and fails when one of them does. Without, it is like ``pbsdsh -n {} --``: it only
    starts a task on the node whose index replaces ``{}``, and ``worker/nodes.sh`` does the rest.
    """

    command: str
    #: Counts the nodes from 0, in the environment of that command.
    rank_variable: str | None = None


def worker_command(
    job: Options, contact: Contact, launcher: str, number: str | None, starter: NodeStarter | None
) -> str:
    """``number`` is shell text for the job's number, or None in a script to submit by hand."""
    folder, archive = posixpath.split(launcher)
    words, rank = [], None
    if starter and starter.rank_variable:
        words, rank = [starter.command], starter.rank_variable
    elif starter:
        words = [_helper(folder, "nodes.sh"), str(job.nodes), shlex.quote(starter.command)]
        rank = "JOBQUEUE_NODE"
    if job.container:
        words += [_helper(folder, "container.sh"), *_container_words(job, contact, rank)]
        words += [
            quote_path(job.container),
            job.python or "python3",
            f"{_INSIDE}/cluster/{archive}",
        ]
    else:
        words += [job.python or shlex.quote(sys.executable), quote_path(launcher)]
    words.append(shlex.quote(contact.address))
    if number is not None:
        words += ["--job", number]
    for flag, value in _flags(job, contact, rank):
        if value is not None and job.worker_flag(flag) is None:
            words += [flag, value] if value else [flag]
    words += job.worker_extra_args
    if job.gpus or job.resources:  # last, since it includes any that worker_extra_args gave
        amounts = (f"{name}={n}".removesuffix(".0") for name, n in job.worker_resources.items())
        words += ["--resources", shlex.quote(",".join(amounts))]
    return " ".join(words)


def _helper(folder: str, name: str) -> str:
    return f"bash {quote_path(posixpath.join(folder, name))}"


def _container_words(job: Options, contact: Contact, rank: str | None) -> Iterator[str]:
    """The arguments of ``container.sh``, up to the image."""
    if job.local_directory:
        yield f"--under {quote_path(job.local_directory)}"
    for path, _ in sorted(job.disk.mounts if job.disk else ()):  # a folder before those in it
        yield f"--mount {shlex.quote(path)}"
    for path in dict.fromkeys(contact.flags.values()):
        yield f"--show {shlex.quote(path)}"
    for variable in filter(None, [rank, "CUDA_VISIBLE_DEVICES"]):
        yield f"--keep {variable}"
    yield "--"
    if job.gpus and "--rocm" not in job.container_args:
        yield "--nv"
    for item in job.container_args:  # one item may hold a flag and its value
        yield from map(quote_path, item.split(" ", 1) if re.match(r"-[\w-]+ ", item) else [item])


def _flags(job: Options, contact: Contact, rank: str | None) -> Iterator[tuple[str, str | None]]:
    threads = job.worker_threads
    yield "--cluster", shlex.quote(contact.name)
    yield "--rank-variable", rank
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
    scratch = f"{_INSIDE}/scratch" if job.container else job.local_directory
    yield "--local-directory", scratch and quote_path(scratch)
    yield "--interface", job.interface and quote_path(job.interface)
    yield "--protocol", job.protocol and shlex.quote(job.protocol)
    yield "--disk", str(job.disk.total) if job.disk else None
    yield "--gpus", str(job.gpus.count) if job.gpus else None
    for flag, path in contact.flags.items():
        yield flag, shlex.quote(path)
