from contextlib import suppress
from pathlib import Path

import psutil

from jobqueue import LocalQueueCluster
from jobqueue.testing import ClusterContract


class TestLocalQueue(ClusterContract):
    cluster_class = LocalQueueCluster
    unknown_id = "999999"

    def live_jobs(self, cluster, ids):
        scripts = set()
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                scripts |= {Path(word).stem for word in process.cmdline() if cluster.tag in word}
        return scripts & set(ids)
