"""Bring up machines that each take a while to create."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from benchmarks.harness import heading, row, timed
from jobqueue import TerraformCluster
from jobqueue.backends.terraform.program import find_program

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "terraform"
MACHINES = 8
CREATE_SECONDS = 5


def one_after_another():
    """Their start-up scripts do nothing, so this is the time of the applies alone."""

    def run(verb, folder):
        variables = {"name": folder.name, "startup_script": "", "create_seconds": CREATE_SECONDS}
        flags = [f"-var={name}={value}" for name, value in variables.items()]
        command = [find_program(None), verb, "-auto-approve", *flags]
        subprocess.run(command, cwd=folder, capture_output=True, check=True)

    with tempfile.TemporaryDirectory() as top:
        folders = [shutil.copytree(EXAMPLE, Path(top, str(n))) for n in range(MACHINES)]
        seconds = timed(lambda: [run("apply", folder) for folder in folders])
        for folder in folders:
            run("destroy", folder)
    return seconds


def through_the_cluster():
    """From the request until every machine's worker takes tasks."""
    variables = {"create_seconds": CREATE_SECONDS}
    with TerraformCluster(terraform_dir=EXAMPLE, variables=variables, cores=1, memory="1GB") as c:

        def bring_up():
            c.scale(jobs=MACHINES)
            c.wait_for_workers(MACHINES, timeout=600)

        return timed(bring_up)


def measure() -> tuple[float, float]:
    """Seconds for one ``apply`` after another, and through the cluster."""
    return one_after_another(), through_the_cluster()


def main():
    heading("Terraform (the peer is one apply after another)")
    in_turn, ours = measure()
    row(f"{MACHINES} machines of {CREATE_SECONDS} s each, until all are up (s)", ours, in_turn)
