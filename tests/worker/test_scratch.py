import os
import re
import shutil
import sys
import time
from pathlib import Path

import pytest
from distributed import Client
from support import output, until
from support.workers import slurm_field

from jobqueue import JobQueueError, SLURMCluster
from jobqueue.worker.errors import LaunchError
from jobqueue.worker.scratch import scratch_folder


@pytest.mark.parametrize("ending", ["scale", "scancel", "close"])
def test_workers_spill_into_scratch_that_goes_with_the_job(slurm, tmp_path, ending):
    options = {"cores": 1, "memory": "1GB", "disk": "1.5 GiB", "local_directory": tmp_path}
    with SLURMCluster(**options) as cluster, Client(cluster) as client:
        [job_id] = cluster.start_workers(1)
        result = client.submit(bytes, 100_000, key="result")
        result.result()
        client.run(lambda dask_worker: dask_worker.data.evict())
        [scratch] = tmp_path.iterdir()
        assert scratch.stat().st_mode & 0o777 == 0o700
        assert list(scratch.rglob("result*"))
        assert slurm_field(job_id, "MinTmpDisk") == "1.50G"
        if ending == "scale":
            cluster.scale(0)
        elif ending == "scancel":
            output("scancel", job_id)
        else:
            cluster.close()
        until(lambda: not scratch.exists())


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 64 MiB, in the private test host's own mounts."""
    output("mount", "-t", "tmpfs", "-o", "size=64m", "small", tmp_path)
    yield tmp_path
    output("umount", "--lazy", tmp_path)


def test_too_little_disk_reaches_the_user_with_both_figures(slurm, small_disk):
    with SLURMCluster(1, cores=1, memory="1GB", disk=2, local_directory=small_disk) as cluster:
        figures = rf"asks for 2\.00 GiB .* {re.escape(str(small_disk))} .* has 64\.00 MiB free"
        with pytest.raises(JobQueueError, match=figures):
            cluster.wait_for_workers(1)


def test_slurm_refuses_more_disk_than_its_nodes_have(slurm):
    with SLURMCluster(1, cores=1, memory="1GB", disk="1 TiB") as cluster:
        with pytest.raises(JobQueueError, match=r"(?i)temporary disk|node configuration"):
            cluster.wait_for_workers(1)


def test_scratch_that_is_too_small_is_not_left_behind(tmp_path):
    needed = 2 * shutil.disk_usage(tmp_path).total
    with pytest.raises(LaunchError, match="Lower disk"), scratch_folder(str(tmp_path), needed):
        pass
    assert list(tmp_path.iterdir()) == []


def test_a_place_that_cannot_hold_scratch_is_named():
    with pytest.raises(LaunchError, match="cannot use /dev/null/x"):
        with scratch_folder("/dev/null/x", 0):
            pass


def test_the_scratch_of_a_killed_job_is_removed_by_the_next_but_no_other_is(tmp_path):
    with scratch_folder(str(tmp_path), 0) as live:
        killed, fresh = Path(f"{live}-killed"), Path(f"{live}-fresh")
        unrelated = tmp_path / "jobqueue-data"
        for folder in (killed, fresh, unrelated):
            (folder / "inner").mkdir(parents=True)
        for folder in (killed, live, unrelated):
            os.utime(folder, (time.time() - 600,) * 2)
        with scratch_folder(str(tmp_path), 0) as new:
            assert set(tmp_path.iterdir()) == {live, fresh, unrelated, new}


def test_scratch_is_removed_though_a_task_left_a_read_only_folder(open_folder):
    script = f"""
import os
from jobqueue.worker.scratch import scratch_folder
if os.getuid() == 0:  # nothing is read-only to root
    os.setuid(65534)
with scratch_folder({str(open_folder)!r}, 0) as folder:
    (folder / "cache/inner").mkdir(parents=True)
    (folder / "cache").chmod(0o500)
"""
    output(sys.executable, "-c", script, cwd="/", env={"HOME": str(open_folder)})
    assert list(open_folder.iterdir()) == []
