"""Scale until all jobs are queued, then close until none is."""

from benchmarks.harness import (
    OURS,
    PARKED,
    PEER,
    heading,
    in_queue,
    make_cluster,
    medians,
    row,
    shell,
    timed,
    until,
    user_for,
    wait_for_empty_queue,
)

RAW = "raw"
_RAW_COMMANDS = {
    "slurm": ("exec sbatch --parsable -p parked --array=0-{last} --wrap=true", "exec scancel {id}"),
    "sge": ("exec qsub -terse -q parked.q -t 1-{count} -b y true", "exec qdel {id}"),
    "htcondor": (
        "exec condor_submit -terse <<END\nexecutable=/bin/true\nrequirements=false\n"
        "queue {count}\nEND",
        "exec condor_rm {id}",
    ),
    "oar": ("exec oarsub -q parked -l /core=1 --array {count} true", "exec oardel --array {id}"),
}


def submit_and_cancel(side, scheduler, count):
    if side == RAW:
        submit, cancel = _RAW_COMMANDS[scheduler]
        answers = []

        def scale():
            for first in range(0, count, 1000):
                size = min(1000, count - first)
                answers.append(shell(submit.format(count=size, last=size - 1)))

        def close():
            ids = (answer.rpartition("=")[2].split(".")[0].strip() for answer in answers)
            shell(cancel.format(id=" ".join(ids)))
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
    return {"up": up, "down": down, "both": up + down}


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
