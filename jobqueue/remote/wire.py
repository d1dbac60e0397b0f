"""Calls and answers between a handle and its cluster, as JSON over the scheduler's own comm."""

from __future__ import annotations

import inspect
import json
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import asdict, fields
from operator import attrgetter
from pathlib import Path
from typing import Any

from distributed.core import rpc

from jobqueue import errors
from jobqueue.errors import JobQueueError
from jobqueue.jobs import Ending, Job, JobState
from jobqueue.link import Link
from jobqueue.options.stored import plain
from jobqueue.scaling.controls import Controls
from jobqueue.scaling.waiting import WorkersTimeoutError
from jobqueue.snapshot import Failure, PoolSnapshot, Sample, Snapshot

_CHANGES = {*(name for name in vars(Controls) if not name.startswith("_")), "add_pool", "shutdown"}
_JOB_FIELDS = [field.name for field in fields(Job) if field.name != "load"]


def handler(link: Link, own_tag: str) -> Callable[[str], Awaitable[str]]:
    """The scheduler's side."""
    readings: dict[str, Callable[[], Any]] = {
        "ping": lambda: True,
        "snapshot": lambda: _pack_snapshot(link.snapshot()),
        "ended_jobs": lambda: _pack_jobs(link.ended_jobs().values()),
        "identity": link.identity,
        "messages": link.messages,
    }

    async def answer(request: str) -> str:
        tag, method, arguments = json.loads(request)
        try:
            if tag != own_tag or method not in (*readings, *_CHANGES):
                raise JobQueueError(f"This is not a cluster {tag} that can {method}.")
            result = readings[method]() if method in readings else link.call(method, *arguments)
            result = await result if inspect.isawaitable(result) else result
        except JobQueueError as error:
            return json.dumps({"error": [type(error).__name__, error.args]}, default=plain)
        if method == "adapt":
            result = [result.minimum, result.maximum]
        return json.dumps({"result": result}, default=plain)

    return answer


async def ask(scheduler: rpc, tag: str, method: str, *arguments: Any) -> Any:
    """The handle's side."""
    reply = json.loads(
        await scheduler.jobqueue(request=json.dumps([tag, method, arguments], default=plain))
    )
    if "error" in reply:
        name, args = reply["error"]
        timed_out = name == WorkersTimeoutError.__name__
        raise (WorkersTimeoutError if timed_out else getattr(errors, name, JobQueueError))(*args)
    if method == "snapshot":
        return _unpack_snapshot(reply["result"])
    return _unpack_jobs(reply["result"]) if method == "ended_jobs" else reply["result"]


def _pack_jobs(jobs: Iterable[Job]) -> list[Any]:
    return [_JOB_FIELDS, *map(attrgetter(*_JOB_FIELDS), jobs)]


def _known(kind: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """A cluster that a later release runs may send more fields."""
    return {field.name: values[field.name] for field in fields(kind) if field.name in values}


def _unpack_jobs(table: list[Any]) -> list[Job]:
    names, *rows = table
    columns = _known(Job, {name: column for column, name in enumerate(names)}).items()
    jobs = [Job(**{name: row[column] for name, column in columns}) for row in rows]
    for job in jobs:
        job.state, job.ending = JobState[job.state], job.ending and Ending[job.ending]
        job.workers, job.log_paths = tuple(job.workers), [Path(path) for path in job.log_paths]
    return jobs


def _pack_snapshot(snapshot: Snapshot) -> dict[str, Any]:
    pools = [asdict(pool) for pool in snapshot.pools]
    return vars(snapshot) | {"pools": pools, "jobs": _pack_jobs(snapshot.jobs)}


def _unpack_snapshot(values: dict[str, Any]) -> Snapshot:
    for pool in values["pools"]:
        pool["adaptive"] = pool["adaptive"] and tuple(pool["adaptive"])
    parts: dict[str, Any] = {
        "pools": [PoolSnapshot(**_known(PoolSnapshot, pool)) for pool in values["pools"]],
        "jobs": _unpack_jobs(values["jobs"]),
        "failures": [Failure(*row[:3]) for row in values["failures"]],
        "timeline": [Sample(*row[:3]) for row in values["timeline"]],
    }
    return Snapshot(**_known(Snapshot, values) | parts)
