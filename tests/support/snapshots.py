"""Snapshots that no cluster took."""

from dataclasses import replace

from jobqueue.jobs import Job
from jobqueue.snapshot import PoolSnapshot, Snapshot

NOW = 1_800_000_000.0


def jobs(count, state, reason="", first=0, **fields):
    numbers = range(first, first + count)
    return [Job(n, id=f"4182_{n}", state=state, reason=reason, **fields) for n in numbers]


def pool(name="default", **fields):
    plain = PoolSnapshot(
        name=name,
        target=0,
        adaptive=None,
        problem="",
        workers_per_job=2,
        nodes=1,
        cores=8,
        memory=32 * 2**30,
        gpus=0,
        queue="main",
        walltime="02:00:00",
    )
    return replace(plain, **fields)


def snapshot(**fields):
    plain = Snapshot(
        name="analysis",
        type="SLURMCluster",
        status="running",
        address="tls://192.0.2.7:40123",
        dashboard_link="http://127.0.0.1:8787/status",
        time=NOW,
        pools=[pool()],
        jobs=[],
        failures=[],
        workers=0,
        threads=0,
        core_hours=0.0,
        timeline=[],
    )
    return replace(plain, **fields)
