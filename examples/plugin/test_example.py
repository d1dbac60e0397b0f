import subprocess

import jobqueue
from jobqueue.testing import ClusterContract


class TestExample(ClusterContract):
    cluster_class = jobqueue.cluster_class("example")
    refused_options = {"command_prefix": "env SBATCH_PARTITION=nowhere"}
    refusal = "invalid partition"
    # The partition "parked" accepts jobs, and is down.
    queued_options = {"command_prefix": "env SBATCH_PARTITION=parked"}
    unknown_id = "9999999"

    def live_jobs(self, cluster, ids):
        listed = subprocess.check_output(["squeue", "--noheader", "--format=%i"], text=True)
        return set(ids) & set(listed.split())
