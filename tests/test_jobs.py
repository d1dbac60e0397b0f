import pytest

from jobqueue import Job, JobState
from jobqueue.jobs import LOG_TAIL_BYTES


def test_only_the_end_of_a_huge_log_is_read(tmp_path):
    with (tmp_path / "log").open("wb") as file:
        file.seek(10**9)
        file.write(b"\nodd \xe9\nlast\n")
    job = Job(0, log_paths=[tmp_path / "missing", tmp_path / "log"])
    assert job.log(2) == "odd \ufffd\nlast"
    assert len(job.log()) == LOG_TAIL_BYTES


def test_an_ended_job_stays_ended():
    job = Job(0, id="7")
    job.move(JobState.ENDED)
    with pytest.raises(ValueError, match="Job 7 cannot go from ENDED to RUNNING"):
        job.move(JobState.RUNNING)
