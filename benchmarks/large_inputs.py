"""A 50 MB status answer, which a stand-in command prints, and a 1 GB job log."""

import asyncio
import resource
import time
from pathlib import Path

import jobqueue
from benchmarks.harness import in_fresh_process, timed

ANSWER_BYTES = 50_000_000
# Before the jobs, one job of another cluster, and after the jobs.
ANSWERS = {
    "slurm": (
        "JOBID|JOBID|STATE|\n",
        "{0}|{0}|RUNNING|None|0|n1|1:00|29:00|2027-01-02T10:00:00|(null)|/home/ann/run.sh|\n",
        "",
    ),
    "sge": (
        "<job_info><queue_info>",
        "<job_list><JB_job_number>{0}</JB_job_number><JB_name>x</JB_name><state>r</state></job_list>",
        "</queue_info></job_info>",
    ),
    "htcondor": (
        "<classads>",
        '<c><a n="ClusterId"><i>{0}</i></a><a n="ProcId"><i>0</i></a></c>',
        "</classads>",
    ),
    "pbs": ("", "Job Id: {0}.pbs1\n    Job_Name = x\n    job_state = R\n\n", ""),
}


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def status(scheduler):
    before, row, after = ANSWERS[scheduler]
    with open("answer", "w") as file:
        file.write(before)
        file.writelines(map(row.format, range(100_000, 100_000 + ANSWER_BYTES // len(row))))
        file.write(after)
    prefix = ["sh", "-c", "cat answer"]
    cluster = jobqueue.cluster_class(scheduler).unstarted(
        cores=1, memory="1GB", command_prefix=prefix
    )

    async def read():
        reading, stall = asyncio.create_task(cluster.batch_system().status(["100007"], False)), 0
        while not reading.done():
            started = time.perf_counter()
            await asyncio.sleep(0.001)
            stall = max(stall, time.perf_counter() - started)
        reading.result()
        return stall

    memory, stalls = peak_mib(), []
    seconds = timed(lambda: stalls.append(asyncio.run(read())))
    return seconds, peak_mib() - memory, stalls[0]


def log():
    with open("log", "wb") as file:
        file.writelines(b"a line of output\n" * 60_000 for _ in range(1000))
    job, memory = jobqueue.Job(0, log_paths=[Path("log")]), peak_mib()
    return timed(lambda: job.log(15)), peak_mib() - memory


def main():
    print("\nLarge inputs")
    for scheduler in ANSWERS:
        seconds, memory, stall = in_fresh_process(status, scheduler)
        print(f"  50 MB from {scheduler}: {seconds:.1f} s, {memory:.0f} MiB, stall {stall:.2f} s")
    print("  the end of a 1 GB log: {:.3f} s, {:.0f} MiB".format(*in_fresh_process(log)))
