"""What dask-labextension and prefect-dask ask of a cluster, without installing either."""

import asyncio
import json
import os
import sys
from urllib.parse import urlsplit
from urllib.request import urlopen

import cloudpickle
from distributed import Client, get_client
from distributed.utils import import_term
from support import output, until

import jobqueue

SMALL = {"cores": 1, "memory": "1GB"}


def listing(cluster):
    """What the extension's panel reads, also from a cluster that has just closed."""
    assert isinstance(cluster.scheduler_info, dict)
    workers = cluster.scheduler_info["workers"].values()
    return json.loads(
        json.dumps(
            {
                "address": cluster.scheduler_address,
                "link": cluster.dashboard_link,
                "cores": sum(worker["nthreads"] for worker in workers),
                "memory": sum(worker["memory_limit"] for worker in workers),
            }
        )
    )


def test_labextension_can_make_scale_adapt_list_and_close_a_cluster(slurm):
    async def main():
        cluster = await jobqueue.SLURMCluster(**SMALL, asynchronous=True)
        await cluster.scale(1)
        await cluster.wait_for_workers(1)
        listed = listing(cluster)
        assert (listed["cores"], round(listed["memory"] / 1e9)) == (1, 1)

        plots = f"http://{urlsplit(listed['link']).netloc}/individual-plots.json"
        with await asyncio.to_thread(urlopen, plots) as answer:
            assert "Individual Task Stream" in json.load(answer)

        adaptive = cluster.adapt(minimum=1, maximum=3)
        assert json.dumps([adaptive.minimum, adaptive.maximum]) == "[1, 3]"
        await cluster.close()
        assert listing(cluster)["cores"] == 0

    asyncio.run(main())


def test_the_client_code_that_labextension_writes_connects_once_the_loader_is_configured():
    setting = {"DASK_DISTRIBUTED__CLIENT__SECURITY_LOADER": "jobqueue.access.loader.load"}
    with jobqueue.LocalQueueCluster() as cluster:
        code = f"from dask.distributed import Client\nprint(Client({cluster.scheduler_address!r}))"
        assert cluster.scheduler_address in output(
            sys.executable, "-c", code, env=os.environ | setting
        )


def test_prefect_can_load_pickle_enter_and_adapt_a_cluster_class(slurm):
    # The task runner, and so the class, travels with each task.
    kind = cloudpickle.loads(cloudpickle.dumps(import_term("jobqueue.SLURMCluster")))
    with kind(**SMALL) as cluster:
        cluster.adapt(maximum=1)
        with Client(cluster, set_as_default=False) as client:
            job_id = client.submit(os.getenv, "SLURM_JOB_ID").result()
            with Client(client.scheduler_info()["address"]) as second:  # get_dask_client()
                assert second.submit(pow, 2, 3).result() == 8
    until(lambda: job_id not in output("squeue", "-h", "-o", "%A").split())


def test_a_task_can_connect_by_address():
    def connect():  # as Prefect's get_dask_client() does in a task
        with Client(get_client().scheduler.address) as inner:
            return inner.status

    with jobqueue.LocalQueueCluster(1) as cluster, Client(cluster) as client:
        assert client.submit(connect).result() == "running"
