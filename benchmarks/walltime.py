"""240 two-second tasks on 2 jobs of 2 processes, with a one-minute walltime. The ideal is 120 s."""

import time
from pathlib import Path

from distributed import Client, wait

from benchmarks.harness import OURS, in_fresh_process, make_cluster, timed


def step(index, runs):
    with open(runs, "a") as file:
        print(index, file=file)
    time.sleep(2)


def outlive(mode):
    runs = Path("runs").absolute()
    with make_cluster(OURS, cores=2, walltime="1:00") as cluster, Client(cluster) as client:
        cluster.scale(jobs=2) if mode == "scale" else cluster.adapt(maximum_jobs=2)
        seconds = timed(lambda: wait(client.map(step, range(240), runs=runs)))
    return seconds, len(runs.read_text().split()) - 240


def main():
    print("\nOutliving the walltime (jobqueue only)")
    for mode in ("scale", "adapt"):
        seconds, repeated = in_fresh_process(outlive, mode)
        print(
            f"  {mode}: {seconds:.1f} s, {seconds / 120:.2f}x the ideal, {repeated} tasks run twice"
        )
