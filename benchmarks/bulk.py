"""Scale until all jobs are queued, then close until none is."""

from benchmarks import raw
from benchmarks.harness import (
    OURS,
    PARKED,
    PEER,
    RAW,
    heading,
    in_queue,
    make_cluster,
    medians,
    row,
    timed,
    until,
    user_for,
    wait_for_empty_queue,
)


def submit_and_cancel(side, scheduler, count):
    if side == RAW:
        jobs = []

        def scale():
            jobs.extend(raw.submit(scheduler, count))

        def close():
            raw.cancel(scheduler, jobs)
    else:
        cluster = make_cluster(side, scheduler, **PARKED[scheduler])
        close = cluster.close

        def scale():
            cluster.scale(jobs=count)
            if side == OURS:
                until(lambda: len(cluster.jobs) == count)
            else:
                cluster.sync(cluster._correct_state)

    up = timed(scale)
    assert in_queue(scheduler) == count
    down = timed(close)
    if in_queue(scheduler):  # some schedulers take a while to act on a cancel
        down += timed(lambda: wait_for_empty_queue(scheduler))
    return {"both": up + down}


def compare(scheduler, count, repeat=3):
    sides = (OURS, PEER, RAW)
    results = medians(
        submit_and_cancel, sides, scheduler, count, repeat=repeat, user=user_for(scheduler)
    )
    row(f"{scheduler}, {count} jobs", *(results[side]["both"] for side in sides))


def main():
    heading("Queue jobs, then close (s)")
    for scheduler, count in [("slurm", 100), ("slurm", 1000), ("sge", 500), ("htcondor", 500)]:
        compare(scheduler, count)
