"""Estimate pi on a cluster whose jobs are local processes."""

import random

from distributed import Client

from jobqueue import LocalQueueCluster

DARTS = 500_000


def hits(seed):
    rng = random.Random(seed)
    return sum(rng.random() ** 2 + rng.random() ** 2 < 1 for _ in range(DARTS))


with LocalQueueCluster(cores=2, memory="1GB") as cluster, Client(cluster) as client:
    cluster.scale(jobs=2)
    cluster.wait_for_workers(4)
    for job in cluster.jobs.values():
        print(job)
    counts = client.gather(client.map(hits, range(16)))
    print(f"pi is about {4 * sum(counts) / (len(counts) * DARTS):.3f}")
