import pytest
from support import output

from jobqueue import SLURMCluster
from jobqueue.testing import ClusterContract


@pytest.mark.usefixtures("slurm")
class TestSlurm(ClusterContract):
    cluster_class = SLURMCluster
    refused_options = {"queue": "nowhere"}
    refusal = "[Ii]nvalid partition"
    queued_options = {"queue": "parked"}
    unknown_id = "9999999"

    stuck_reason = "DependencyNeverSatisfied"

    @property
    def stuck_options(self):
        succeeded = output(
            "sbatch", "--parsable", "--wait", "-o", "/dev/null", "--wrap=true"
        ).strip()
        return {"job_extra_directives": [f"--dependency=afternotok:{succeeded}"]}

    def live_jobs(self, cluster, ids):
        return set(ids) & set(output("squeue", "-h", "-r", "-o", "%i").split())

    def cancel_from_outside(self, cluster, job_id):
        output("scancel", job_id)

    def hold_from_outside(self, cluster, job_id):
        output("scontrol", "hold", job_id)
