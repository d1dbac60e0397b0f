"""Look at a cluster's workers from the inside, and at how its Slurm jobs ended."""

import os

from support import output, until


def on_each_worker(client, function):
    """``function()`` on each worker, by the worker's name. It must not need the test's module."""
    return dict(client.run(lambda dask_worker: (dask_worker.name, function())).values())


def variable(client, name):
    return on_each_worker(client, lambda: os.environ.get(name))


def slurm_field(job_id, field):
    return output("squeue", "-h", "-t", "all", "-j", job_id, "-O", f"{field}:100").strip()


def slurm_ending(job_id):
    """The job's last state and its exit status, once Slurm has them."""
    until(lambda: slurm_field(job_id, "State") not in ("RUNNING", "COMPLETING"))
    return slurm_field(job_id, "State"), int(slurm_field(job_id, "exit_code")) >> 8
