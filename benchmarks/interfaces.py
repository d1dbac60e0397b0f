"""What a user waits for, through each interface, with jobs that stay in the queue."""

import asyncio
import inspect
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import bulk
from benchmarks.harness import (
    CLASSES,
    OURS,
    PARKED,
    PEER,
    heading,
    in_queue,
    make_cluster,
    medians,
    row,
    timed,
    user_for,
    wait_for_empty_queue,
)

SIZES = {
    "slurm": (1, 100, 5000),
    "sge": (1, 100, 5000),
    "htcondor": (1, 100, 5000),
    "oar": (1, 100),
}
PEER_LIMIT = {"slurm": 5000}  # elsewhere, it takes minutes beyond 100 jobs


def imports(library):
    def python(code):
        return timed(lambda: subprocess.run([sys.executable, "-c", code], check=True))

    return {
        "import": python(f"from {library} import SLURMCluster"),
        "floor": python("import distributed"),
    }


async def _done(result):
    return await result if inspect.isawaitable(result) else result


async def _life(library, interface, scheduler, count):
    figures, asynchronous = {}, interface == "await"

    async def step(name, action):
        started = time.perf_counter()
        result = await _done(action())
        figures[name] = time.perf_counter() - started
        return result

    async def resize(jobs):
        await _done(cluster.scale(jobs=jobs))
        if library == PEER:
            await _done(cluster.sync(cluster._correct_state))
            return
        pause = 0.02 if interface == "attached" and count > 100 else 0.001
        while len(owner.jobs if interface != "attached" else cluster.jobs) != jobs:
            await asyncio.sleep(pause)

    getattr(__import__(library), CLASSES[scheduler])  # importing is timed on its own
    options = {"asynchronous": asynchronous, **PARKED[scheduler]}
    if interface == "attached":
        owner = make_cluster(library, scheduler, name="bench", detach=True, **options)
        cluster = await step("make", lambda: type(owner).from_name("bench"))
    else:
        started = time.perf_counter()
        owner = cluster = make_cluster(library, scheduler, **options)
        await _done(cluster if asynchronous else None)
        figures["make"] = time.perf_counter() - started
    await step("scale up", lambda: resize(count))
    assert in_queue(scheduler) == count
    await step("read jobs", lambda: cluster.jobs if library == OURS else dict(cluster.workers))
    await step("first display", cluster._repr_html_)
    await step("display", cluster._repr_html_)
    if library == OURS and asynchronous:
        await step("status poll", lambda: cluster._link.table.batch.status(list(cluster.jobs)))
    await step("scale to half", lambda: resize(count // 2))
    await step("close", cluster.shutdown if interface == "attached" else cluster.close)
    wait_for_empty_queue(scheduler)
    return figures


def life(library, interface, scheduler, count):
    return asyncio.run(_life(library, interface, scheduler, count))


def command_line(library, scheduler, count):
    def run(*arguments):
        program = Path(sys.executable).with_name("jobqueue")
        return timed(lambda: subprocess.run([program, *arguments], check=True, capture_output=True))

    options = [
        scheduler,
        "cores=1",
        "memory=1GB",
        *(f"{k}={v}" for k, v in PARKED[scheduler].items()),
    ]
    figures = {"--help": run("--help"), "script": run("script", *options)}
    figures["start"] = run("start", *options, "--name", "bench", "--jobs", str(count))
    figures |= {"list": run("list"), "status": run("status", "bench")}
    figures |= {"scale": run("scale", "bench", str(count // 2)), "stop": run("stop", "bench")}
    wait_for_empty_queue(scheduler)
    return figures


def main(schedulers=SIZES):
    heading("Import, in a new interpreter (s)")
    results = medians(imports, (OURS, PEER), repeat=7)
    row(
        "the cluster class; floor: distributed",
        results[OURS]["import"],
        results[PEER]["import"],
        results[OURS]["floor"],
    )
    for scheduler in schedulers:
        for count in SIZES[scheduler]:
            heading(f"{scheduler}, {count} queued jobs (s)")
            how = {"repeat": 3 if count == 1 else 1, "user": user_for(scheduler)}
            raw = medians(bulk.submit_and_cancel, [bulk.RAW], scheduler, count, **how)[bulk.RAW]
            floors = {"scale up": raw["up"]}
            for interface in ("blocking", "await", "attached"):
                compared = interface == "blocking" or (interface == "await" and count <= 100)
                compared = compared and count <= PEER_LIMIT.get(scheduler, 100)
                results = medians(
                    life, [OURS, PEER][: 1 + compared], interface, scheduler, count, **how
                )
                for name, seconds in results[OURS].items():
                    row(
                        f"{interface}: {name}",
                        seconds,
                        results.get(PEER, {}).get(name),
                        floors.get(name),
                    )
            if scheduler == "slurm":
                for name, seconds in medians(command_line, [OURS], scheduler, count, **how)[
                    OURS
                ].items():
                    row(f"command line: {name}", seconds)
