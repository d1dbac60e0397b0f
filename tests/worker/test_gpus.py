"""GPUs on a real Slurm, whose nodes each have two stand-ins."""

import os

import pytest
from distributed import Client
from support.workers import variable

from jobqueue import JobQueueError, LocalQueueCluster, SLURMCluster

DEVICES = "CUDA_VISIBLE_DEVICES"


def test_each_worker_has_one_of_the_granted_gpus_even_after_a_restart(slurm):
    options = {"cores": 4, "memory": "2GB", "gpus": 2, "resources": {"licence": 1}, "name": "c"}
    with SLURMCluster(2, **options) as cluster, Client(cluster) as client:
        cluster.wait_for_workers(2)
        assert variable(client, DEVICES) == {"c-0-0": "0", "c-0-1": "1"}
        for worker in client.scheduler_info()["workers"].values():
            assert (worker["nthreads"], worker["resources"]) == (2, {"GPU": 1, "licence": 1})
        task = client.submit(os.getenv, DEVICES, resources={"GPU": 1, "licence": 1})
        assert task.result() in ("0", "1")
        client.restart()
        assert variable(client, DEVICES) == {"c-0-0": "0", "c-0-1": "1"}


@pytest.mark.parametrize(
    ("granted", "options", "shares"),
    [
        ("5,7", {"gpus": 2}, ["5", "7"]),
        ("GPU-a,GPU-b,GPU-c", {"gpus": 3, "processes": 2}, ["GPU-a,GPU-c", "GPU-b"]),
        ("3", {"gpus": 1, "processes": 2}, ["3", "3"]),
        ("5,7", {"gpus": 2, "processes": 1, "nanny": False}, ["5,7"]),
        (None, {"gpus": 2}, ["0", "1"]),
    ],
)
def test_workers_share_out_the_devices_that_the_job_was_given(granted, options, shares):
    prologue = f"export {DEVICES}={granted}" if granted else f"unset {DEVICES}"
    cluster = LocalQueueCluster(1, cores=2, memory="2GB", job_script_prologue=prologue, **options)
    with cluster, Client(cluster) as client:
        cluster.wait_for_workers(len(shares))
        assert sorted(variable(client, DEVICES).values()) == shares


@pytest.mark.parametrize("granted", ["", "0"])
def test_a_job_that_was_given_too_few_gpus_does_not_take_others(granted):
    prologue = f"export {DEVICES}={granted}"
    with LocalQueueCluster(1, gpus=2, memory="2GB", job_script_prologue=prologue) as cluster:
        with pytest.raises(JobQueueError, match=f"asks for 2, but .*{DEVICES}='{granted}'"):
            cluster.wait_for_workers(1)
