"""Moab in front of Torque, in the forms of its manual and of published output."""

import html
import sys

import pbs
from spool import HOST, Refusal, elapsed, last, read_flags

_STATES = {"queued": "Idle", "held": "UserHold", "stuck": "BatchHold", "running": "Running"}


def down(command):
    return Refusal(1, "ERROR:    connection refused - no service listening at moab1:42559")


def msub(spool, argv):
    script = sys.stdin.read()
    flags = read_flags("#PBS", script, argv, ("-h", "-V"))
    if last(flags, "-q", "workq") not in pbs.QUEUES:
        raise Refusal(1, "ERROR:    cannot migrate job to PBS - qsub: Unknown queue")
    if not spool.has_room(1):
        raise Refusal(1, "ERROR:    qsub: Maximum number of jobs already in queue for user")
    number = spool.new_number()
    pbs.add(spool, f"Moab.{number}", f"{number + 5000}.torque1", script, flags)
    spool.answer(f"\nMoab.{number}")


def _element(job):
    found = {"JobID": job["id"], "DRMJID": job["env"]["PBS_JOBID"], "JobName": job["name"]}
    found |= {"ReqAWDuration": job["limit"], "State": _STATES.get(job["state"], "Completed")}
    if job["state"] == "stuck":
        found["Description"] = "job has exceeded its count of failed starts"
    if "started" in job:
        found |= {"AWDuration": elapsed(job), "MasterHost": HOST}
    if job["state"] == "ended":
        cancelled = job["cause"] == "cancel"
        found["CompletionCode"] = "CNCLD" if cancelled else pbs.exit_status(job, torque=True)
    pairs = " ".join(f'{key}="{html.escape(str(value))}"' for key, value in found.items())
    return f"<job {pairs}></job>"


def showq(spool, argv):
    jobs = [job for job in spool.jobs.values() if (job["state"] == "ended") == ("-c" in argv)]
    queue = f'<queue count="{len(jobs)}">{"".join(map(_element, jobs))}</queue>'
    print(f"<Data><Object>queue</Object>{queue}</Data>")


def _each(spool, ids, act, done):
    status = 0
    for job_id in ids:
        if spool.jobs.get(job_id, {"state": "ended"})["state"] == "ended":
            print(f"ERROR:  invalid job specified ({job_id})", file=sys.stderr)
            status = 1
        else:
            act(spool.jobs[job_id])
            print(done.format(job_id))
    return status


def canceljob(spool, argv):
    return _each(spool, argv, lambda job: spool.kill(job, "cancel"), "job '{}' cancelled")


def mjobctl(spool, argv):
    if argv[0] in ("-s", "-r"):
        raise Refusal(1, "ERROR:    user is not authorized to run this command")
    states = ("queued", "held") if argv[0] == "-h" else ("held", "queued")
    ids = argv[-1].split(",")
    return _each(spool, ids, lambda job: spool.move(job, *states), "holds modified for job {}")
