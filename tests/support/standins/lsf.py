"""LSF, in the forms of its manual and of published output."""

import re
import shlex
import signal
import sys

from spool import HOST, Refusal, elapsed, last, read_flags

_STATES = {"queued": "PEND", "stuck": "PEND", "held": "PSUSP", "running": "RUN"}
_STATES |= {"suspended": "USUSP"}
_WAITING = {
    "queued": "New job is waiting for scheduling;",
    "stuck": "Dependency condition invalid or never satisfied;",
    "held": "Job was suspended by the user while pending;",
}
_KILLED = {
    "cancel": "TERM_OWNER: job killed by owner",
    "walltime": "TERM_RUNLIMIT: job killed after reaching LSF run time limit",
    "memory": "TERM_MEMLIMIT: job killed after reaching LSF memory usage limit",
}


def down(command):
    return Refusal(255, "LSF is down. Please wait ...")


def bsub(spool, argv):
    by_path = len(argv) % 2  # a command, in which it reads no directives
    script = f"#!/bin/sh\n{shlex.quote(argv.pop())}\n" if by_path else sys.stdin.read()
    flags = read_flags("#BSUB", script, argv)
    if (queue := last(flags, "-q", "normal")) not in ("normal", "parked", "broken"):
        raise Refusal(255, f"{queue}: No such queue. Job not submitted.")
    name, count = re.fullmatch(r"(.*?)(?:\[1-(\d+)\])?", last(flags, "-J", "")).groups()
    if int(count or 1) > spool.settings.get("max_array", 1000):
        raise Refusal(255, "Job array index too large. Job not submitted.")
    if not spool.has_room(int(count or 1)):
        raise Refusal(255, "User <alice>: Pending job threshold reached. Job not submitted.")
    number, (hours, minutes) = str(spool.new_number()), last(flags, "-W").split(":")
    for index in range(1, int(count) + 1) if count else [0]:
        out, err = (last(flags, flag, "").replace("%J", number) for flag in ("-o", "-e"))
        spool.add(
            f"{number}[{index}]" if index else number,
            script,
            queue,
            name=name,
            limit=int(hours) * 3600 + int(minutes) * 60,
            env={"LSB_JOBID": number, "LSB_JOBINDEX": str(index)},
            out=out.replace("%I", str(index)),
            err=err.replace("%I", str(index)),
            description=last(flags, "-Jd"),
        )
    spool.answer(f"Job <{number}> is submitted to queue <{queue}>.")


def bjobs(spool, argv):
    *fields, delimiter = shlex.split(argv[argv.index("-o") + 1])
    delimiter = delimiter.removeprefix("delimiter=")
    jobs = [job for job in spool.jobs.values() if job["state"] != "ended" or "-a" in argv]
    if not jobs:
        raise Refusal(255, "No job found")
    print(delimiter.join(fields).upper())
    for job in jobs:
        row = {
            "jobid": job["env"]["LSB_JOBID"],
            "jobindex": job["env"]["LSB_JOBINDEX"],
            "stat": _STATES.get(job["state"], "DONE" if job.get("status") == 0 else "EXIT"),
            "exit_code": 137 if job.get("cause") and "started" in job else job.get("status"),
            "exec_host": "started" in job and HOST,
            "run_time": f"{elapsed(job)} second(s)",
            "runtimelimit": f"{job['limit'] / 60:.1f}",
            "exit_reason": _KILLED.get(job.get("cause")),
            "pend_reason": _WAITING.get(job["state"]),
            "job_description": job["description"],
        }
        print(delimiter.join(str(row[field] or "-") for field in fields))


def _each(spool, ids, act, done):
    status = 0
    for job_id in ids:
        job = spool.jobs.get(job_id)
        if job and job["state"] != "ended":
            act(job)
            print(f"Job <{job_id}> is being {done}")
        else:
            words = "Job has already finished" if job else "No matching job found"
            print(f"Job <{job_id}>: {words}", file=sys.stderr)
            status = 255
    return status


def bkill(spool, argv):
    return _each(spool, argv, lambda job: spool.kill(job, "cancel"), "terminated")


def bstop(spool, argv):
    def stop(job):
        spool.move(job, "queued", "held") or spool.move(job, "running", "suspended", signal.SIGSTOP)

    return _each(spool, argv, stop, "stopped")


def bresume(spool, argv):
    def resume(job):
        spool.move(job, "held", "queued") or spool.move(job, "suspended", "running", signal.SIGCONT)

    return _each(spool, argv, resume, "resumed")
