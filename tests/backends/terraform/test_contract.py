import subprocess

import pytest
from support.terraform import SMALL, example_with, folders, processes

from jobqueue import TerraformCluster
from jobqueue.testing import ClusterContract

# Its apply fails, and so does its first destroy.
STUCK = """
resource "terraform_data" "sticky" {
  provisioner "local-exec" {
    when    = destroy
    command = "[ -e tried ] || ! touch tried"
  }
}
resource "terraform_data" "failing" {
  depends_on = [terraform_data.sticky]
  provisioner "local-exec" { command = "false" }
}
"""


@pytest.mark.usefixtures("tofu")
class TestTerraform(ClusterContract):
    cluster_class = TerraformCluster
    options = SMALL
    refused_options = {"variables": {"create_seconds": -1}}
    refusal = "less than no time"
    queued_options = {"variables": {"create_seconds": 600}}
    stuck_reason = "could not be destroyed"
    unknown_id = "jq0000000000-7"

    # A machine cannot be held or suspended, and there is no submit command to print a banner.
    test_a_held_job_is_explained_and_not_waited_for = None
    test_a_banner_around_the_id_is_ignored = None
    test_queued_jobs_are_held_and_released = None
    test_a_suspended_job_is_not_replaced_and_keeps_its_data = None

    @pytest.fixture(autouse=True)
    def module_that_gets_stuck(self, tmp_path):
        module = example_with(tmp_path / "module", STUCK)
        self.stuck_options = {"terraform_dir": module, "job_script_prologue": "sleep 600"}

    def live_jobs(self, cluster, ids):
        return set(ids) & {*folders(cluster.folder), *processes(cluster.tag)}

    def cancel_from_outside(self, cluster, job_id):
        if job_id not in processes(cluster.tag):  # Terraform still holds its state
            return super().cancel_from_outside(cluster, job_id)
        command = ["tofu", "destroy", "-auto-approve", "-var-file=jobqueue.tfvars.json"]
        # The cluster destroys it too, as soon as its script has ended.
        subprocess.run([*command, "-lock-timeout=60s"], cwd=cluster.folder / "terraform" / job_id)
