"""A cluster at one moment, as plain values, for displays and for other processes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jobqueue.jobs import Job


class Sample(NamedTuple):
    """The job counts from this time until the next sample's."""

    time: float
    queued: int
    running: int


class Failure(NamedTuple):
    job_id: str
    time: float
    #: What happened, with the end of the job's log.
    explanation: str


@dataclass(frozen=True)
class PoolSnapshot:
    name: str
    #: How many jobs it wants.
    target: int
    #: Its least and most jobs, if it adapts.
    adaptive: tuple[int, float] | None
    #: Why it is not submitting, if it is not.
    problem: str
    workers_per_job: int
    nodes: int
    #: Cores, bytes and GPUs are for each node.
    cores: int
    memory: int
    gpus: int
    queue: str | None
    walltime: str | None


@dataclass(frozen=True)
class Snapshot:
    name: str
    #: The name of the cluster's class.
    type: str
    #: "created", "running" or "closed".
    status: str
    address: str
    dashboard_link: str
    #: When it was taken, in seconds since the epoch.
    time: float
    pools: Sequence[PoolSnapshot]
    #: The live jobs, oldest first.
    jobs: Sequence[Job]
    #: Recent failures, oldest first.
    failures: Sequence[Failure]
    #: Connected workers and their threads, with those that were started by hand.
    workers: int
    threads: int
    core_hours: float
    #: At most a few hundred samples, which cover the cluster's whole life.
    timeline: Sequence[Sample]
