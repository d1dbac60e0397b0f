"""More cases, for a scheduler that has labels and that warns a job before it cancels it."""

import sys
from subprocess import PIPE, Popen

from distributed import Client

from jobqueue import Ending
from jobqueue.testing import ClusterContract
from support import until
from support.wrappers import Wrappers


class FullContract(ClusterContract):
    def test_a_submission_whose_answer_was_lost_is_found(self, start, tmp_path, monkeypatch):
        program = self.cluster_class.submit_command
        wrappers = Wrappers(tmp_path / "bin", monkeypatch, program)
        wrappers.replace(program, 'real "$@" >/dev/null')
        cluster = start(**self.queued_options)
        cluster.scale(jobs=3)
        until(lambda: len(cluster.jobs) == 3)
        assert len(self.live_jobs(cluster, cluster.jobs)) == 3
        assert len(wrappers.calls(program)) == 1

    def test_data_moves_when_a_job_is_cancelled_from_outside(self, start):
        cluster = start()
        cluster.scale(jobs=2)
        cluster.wait_for_workers(2, self.patience)
        job = next(iter(cluster.jobs.values()))
        with Client(cluster) as client:
            data = client.scatter(42, workers=job.workers)
            self.cancel_from_outside(cluster, job.id)
            until(lambda: job.ending)
            assert (job.ending, data.result(30)) == (Ending.CANCELLED, 42)

    def test_no_job_outlives_a_killed_process(self):
        options = {**self.options, **self.queued_options}
        code = (
            f"import jobqueue; cluster = jobqueue.{self.cluster_class.__name__}(**{options})\n"
            "print(*cluster.start_workers(3), flush=True); input()"
        )
        with Popen([sys.executable, "-c", code], stdin=PIPE, stdout=PIPE, text=True) as owner:
            ids = owner.stdout.readline().split()
            assert len(self.live_jobs(None, ids)) == 3
            owner.kill()
        until(lambda: not self.live_jobs(None, ids))
