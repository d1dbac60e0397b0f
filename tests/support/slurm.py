"""Look at the real Slurm behind the cluster's back."""

import shutil
import uuid

from jobqueue import SLURMCluster
from support import output

SQUEUE, SCANCEL, SCONTROL = map(shutil.which, ["squeue", "scancel", "scontrol"])


def unique_name():
    return f"t{uuid.uuid4().hex[:12]}"


def small_cluster(**options):
    """Its jobs have a name of their own, since other tests share the scheduler."""
    return SLURMCluster(**{"cores": 1, "memory": "1GB", "job_name": unique_name(), **options})


def listed(name, field="%i", states="PD,CF,R,S,CG"):
    """One field of each job that has this name, or this cluster's."""
    name = getattr(name, "job_name", name)
    return sorted(output(SQUEUE, "-h", "-r", "-n", name, "-t", states, "-o", field).splitlines())
