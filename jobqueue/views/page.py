"""A snapshot as HTML. The template escapes every value."""

from __future__ import annotations

import math
import re
import time
from functools import cache
from typing import Any

from dask.utils import format_bytes

from jobqueue.jobs import QUEUED
from jobqueue.snapshot import PoolSnapshot, Snapshot
from jobqueue.views import summary, timeline
from jobqueue.views.summary import counted, printable

FAILURES_SHOWN = 5


def html(snapshot: Snapshot) -> str:
    """The whole view, which says when it was true."""
    return "".join([*sections(snapshot), _macros().dateline(snapshot.time)])


def sections(snapshot: Snapshot) -> list[str]:
    """The view in parts that change at different rates.

    Redrawing a part closes its open logs and drops the selection in it, so the failures and the
    heading hold nothing that changes with time.
    """
    macros = _macros()
    pools = [
        (pool, summary.groups(job for job in snapshot.jobs if job.pool == pool.name))
        for pool in snapshot.pools
    ]
    parts = [
        macros.heading(snapshot, _web_address(snapshot.dashboard_link)),
        macros.totals(snapshot),
        macros.pools(snapshot, pools),
        macros.timeline(timeline.chart(snapshot.timeline, snapshot.time)),
        macros.failures(snapshot.failures[::-1][:FAILURES_SHOWN]),
    ]
    return list(map(str, parts))


def plain(snapshot: Snapshot) -> str:
    """For a reader that cannot show HTML."""
    return f"{snapshot.type}({snapshot.name}, {snapshot.status}, workers={snapshot.workers})"


def alert(text: str) -> str:
    return str(_macros().alert(text))


@cache
def _macros() -> Any:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jobqueue.views", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for function in (counted, printable, _clock, _goal, _outlook, _problem, _shape, _split):
        environment.filters[function.__name__.lstrip("_")] = function
    return environment.get_template("page.html.j2").module


def _web_address(link: str) -> str:
    """A link with any other scheme could run a script."""
    return link if re.match(r"https?://|[^:]*(/|$)", link) else ""


def _clock(moment: float) -> str:
    return time.strftime("%d %b %H:%M", time.localtime(moment)).lstrip("0")


def _shape(pool: PoolSnapshot) -> str:
    """What one job asks for."""
    node = [counted(pool.cores, "core"), format_bytes(pool.memory).replace(".00", "")]
    node += [counted(pool.gpus, "GPU")] * bool(pool.gpus)
    nodes = f"{pool.nodes} nodes of " * (pool.nodes > 1) + ", ".join(node)
    job = f"{counted(pool.workers_per_job, 'worker')} per job on {nodes}"
    parts = [job, pool.walltime, pool.queue and f"queue {pool.queue}"]
    return " · ".join(filter(None, parts))


def _goal(pool: PoolSnapshot) -> str:
    if pool.adaptive is None:
        return f"scaled to {counted(pool.target, 'job')}"
    least, most = pool.adaptive
    limits = f"{least:,} or more" if most == math.inf else f"{least:,} to {most:,.0f}"
    return f"adapted to {counted(pool.target, 'job')} ({limits})"


def _outlook(group: summary.Group, now: float) -> str:
    return (summary.next_start if group.state is QUEUED else summary.time_left)(group.jobs, now)


def _problem(pool: PoolSnapshot, snapshot: Snapshot) -> str:
    """The pool's problem, without a log that is shown among the failures."""
    problem = pool.problem
    for failure in snapshot.failures[-FAILURES_SHOWN:]:
        problem = problem.replace(failure.explanation, _split(failure.explanation)[0])
    return problem


def _split(explanation: str) -> tuple[str, str]:
    """The first sentence, and the evidence that follows it."""
    first, *rest = re.split(r"(?<=\.) |\n", explanation, maxsplit=1)
    return first, "".join(rest)
