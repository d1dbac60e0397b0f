"""Slurm's hooks, on their own."""

import math
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobqueue import Ending, JobQueueError, SLURMCluster
from jobqueue.batch.command import Answer
from jobqueue.batch.dialect import Selection
from jobqueue.batch.system import Verb

HEADING = (
    "JOBID|JOBID|STATE|REASON|EXIT_CODE|EXEC_HOST|TIME|TIME_LEFT|START_TIME|COMMENT|COMMAND|\n"
)


def slurm(**options):
    return SLURMCluster.unstarted(cores=1, memory="1GB", **options)


def status(cluster, text):
    return list(cluster.parse_status(Answer("squeue", 0, text)))


@pytest.mark.parametrize(
    ("out", "submitted"),
    [
        ("12\n", (["12"], None)),
        ("Welcome to Cluster 5\n12\nquota 80%\n", (["12"], None)),
        ("2027\r\nSubmitted batch job 12\r\n", (["12"], None)),
        ("Submitted batch job 12 on cluster east\n", (["12"], "east")),
        ("12;east\n", (["12"], "east")),
        ("Welcome to Cluster 5\n", None),
        ("5\n12\n", None),
    ],
)
def test_the_id_is_found_among_banners(out, submitted):
    assert slurm().parse_submit(out, 1) == submitted


def test_a_status_row_gives_state_number_and_deadline():
    cluster = slurm()
    waiting, running, killed, odd = status(
        cluster,
        f"Welcome\n{HEADING}"
        f"7_1|7|PENDING|Priority|0|n/a|0:00|30:00|2027-01-02T10:00:00|{cluster.tag}.40|(null)|\n"
        f"8|8|RUNNING|None|0|n1|1-00:00:01|UNLIMITED|N/A|a|b|/x/{cluster.tag}.3.sh|\n"
        "9|9|OUT_OF_MEMORY|None|9|n2|0:05|0:55|N/A|(null)|(null)|\n"
        "10|10|NEW_STATE|None|0|n2|0:05|0:55|N/A|(null)|(null)|\n",
    )
    assert (waiting.state, waiting.reason, waiting.number) == ("QUEUED", "Priority", 41)
    assert waiting.expected_start
    assert (running.number, running.elapsed, running.time_left) == (3, 86401, math.inf)
    assert (killed.ending, killed.exit_code, killed.number) == (Ending.OUT_OF_MEMORY, 137, None)
    assert odd.state is None


@pytest.mark.parametrize(
    ("printed", "code"), [("768", 3), ("3:0", 3), ("15", 143), ("0:15", 143), ("0", 0), ("", None)]
)
def test_old_and_new_forms_of_an_exit_status(printed, code):
    [report] = status(slurm(), f"{HEADING}9|9|FAILED|None|{printed}|n2|0:05|0:55|N/A|||\n")
    assert report.exit_code == code


@pytest.mark.parametrize(
    "answer", [Answer("squeue", 0, ""), Answer("squeue", 0, "<html>"), Answer("squeue", 1, HEADING)]
)
def test_garbage_is_not_an_empty_queue(answer):
    with pytest.raises(JobQueueError):
        list(slurm().parse_status(answer))


@given(
    st.lists(
        st.lists(
            st.text("0123456789_:-|RUNIG\n²", max_size=8)
            | st.sampled_from(["RUNNING", "FAILED", "PENDING"]),
            max_size=12,
        )
    )
)
def test_any_answer_gives_reports_or_an_error(rows):
    cluster, text = slurm(), "".join(f"1|{'|'.join(row)}|\n" for row in rows)
    with suppress(JobQueueError):
        assert all(report.id[0].isdigit() for report in status(cluster, HEADING + text))
    submitted = cluster.parse_submit(text, 2)
    assert submitted is None or len(submitted.ids) == 2


def test_cancel_folds_elements_into_ranges_and_names_the_cluster():
    jobs = Selection(["7_2", "9", "7_0", "7_1", "7_5"], "east")
    assert slurm().control_call(Verb.CANCEL, jobs).argv == [
        "scancel",
        "-M",
        "east",
        "7_[0-2,5]",
        "9",
    ]


@pytest.mark.parametrize(
    ("extra", "allowed"),
    [([], True), (["-o out-%j.txt"], True), (["-o all.txt"], False), (["-e %x-%A.err"], False)],
)
def test_a_log_file_that_elements_would_share_rules_out_arrays(extra, allowed):
    cluster = slurm(job_extra_directives=extra)
    assert cluster.allows_arrays(cluster.options) is allowed
