"""What each side's defaults cost a computation, and the operations that need running workers."""

import time

import numpy
import psutil
from distributed import Client, wait

from benchmarks.harness import (
    OURS,
    PEER,
    count_commands,
    heading,
    make_cluster,
    medians,
    row,
    timed,
    until,
    wait_for_empty_queue,
)

IDLE_SECONDS = 20


def running(library):
    cluster = make_cluster(library, cores=4, processes=1, memory="6GB")
    cluster.scale(jobs=2)
    cluster.wait_for_workers(2)
    return cluster


def computations(library):
    import dask.array
    import dask.datasets

    frame = dask.datasets.timeseries("2000-01-01", "2000-03-01", dtypes={"id": int, "x": float})
    array = dask.array.random.default_rng(0).random((10_000, 10_000), chunks=(250, 10_000))
    cases = {
        "20,000 tiny tasks": lambda: client.gather(client.map(abs, range(20_000))),
        "shuffle 5 million rows": lambda: frame.shuffle("id").map_partitions(len).compute(),
        "rechunk 800 MB": lambda: array.rechunk((10_000, 250)).max(axis=0).compute(),
    }
    with running(library) as cluster, Client(cluster) as client:
        client.run(exec, "import dask.array, dask.dataframe")
        figures = {name: timed(case) for name, case in cases.items()}
    wait_for_empty_queue("slurm")
    return figures


def operations(library):
    commands, figures = count_commands("sbatch", "squeue", "scancel"), {}
    with running(library) as cluster, Client(cluster) as client:
        figures["client.restart(), 2 workers (s)"] = timed(client.restart)

        time.sleep(12)  # for jobqueue to learn the deadlines
        asked, used = commands(), time.process_time()
        time.sleep(IDLE_SECONDS)
        figures["idle: CPU of this process (%)"] = 100 * (time.process_time() - used) / IDLE_SECONDS
        figures["idle: scheduler commands"] = commands() - asked

        leaving, _ = cluster.scheduler_info["workers"]
        name = cluster.scheduler_info["workers"][leaving]["name"]
        job = psutil.Process(client.run(lambda: psutil.Process().pid)[leaving])
        data = client.map(lambda _: numpy.random.random(2_500_000), range(100), workers=[leaving])
        wait(data)

        def drain():
            if library == PEER:  # whose scale_down alone would lose the data
                client.retire_workers([leaving])
            cluster.scale_down([name]) if library == OURS else cluster.sync(
                cluster.scale_down, [name]
            )
            until(lambda: not job.is_running(), pause=0.01)

        figures["drain a job that holds 2 GB (s)"] = timed(drain)
        assert all(client.who_has(data).values())
        del data

        def close():
            cluster.close()
            wait_for_empty_queue("slurm")

        client.close()
        figures["close, until its running job is gone (s)"] = timed(close)
    return figures


def main():
    for title, function in [
        ("Computations on 2 workers (s)", computations),
        ("With workers", operations),
    ]:
        heading(title)
        results = medians(function, (OURS, PEER))
        for name in results[OURS]:
            row(name, results[OURS][name], results[PEER][name])
