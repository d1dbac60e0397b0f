import math

import pytest
from support.snapshots import NOW, jobs

from jobqueue.jobs import HELD, QUEUED, RUNNING
from jobqueue.views import summary


def test_running_jobs_come_first_and_rare_reasons_share_a_row():
    sizes = {"d": 2, "a": 5, "e": 1, "b": 4, "c": 3}
    queued = [job for reason, count in sizes.items() for job in jobs(count, QUEUED, reason)]
    groups = summary.groups([*jobs(1, HELD, "x"), *queued, *jobs(1, RUNNING)])
    assert [(group.state, group.reason, len(group.jobs)) for group in groups] == [
        (RUNNING, "", 1),
        (QUEUED, "a", 5),
        (QUEUED, "b", 4),
        (QUEUED, "c", 3),
        (QUEUED, "other reasons", 3),
        (HELD, "x", 1),
    ]


@pytest.mark.parametrize(
    ("waits", "words"),
    [
        ([math.nan], ""),
        ([600], "starts in about 10 min"),
        ([math.nan, 90_000, 7200], "next starts in about 2 h"),
        ([-30], "starts soon"),
    ],
)
def test_the_start_estimate_is_the_earliest_that_is_known(waits, words):
    starts = [None if math.isnan(wait) else NOW + wait for wait in waits]
    queued = [jobs(1, QUEUED, expected_start=start)[0] for start in starts]
    assert summary.next_start(queued, NOW) == words


@pytest.mark.parametrize(
    ("deadlines", "words"),
    [
        ([None], ""),
        ([math.inf, None], "no time limit"),
        ([NOW + 610, NOW + 630, None, math.inf], "10 min left"),
        ([NOW + 100_000, NOW + 3660], "1 h 1 min to 1 d 3 h left"),
        ([NOW - 5], "under 1 min left"),
    ],
)
def test_time_left_spans_the_deadlines_that_are_known(deadlines, words):
    running = [jobs(1, RUNNING, deadline=deadline)[0] for deadline in deadlines]
    assert summary.time_left(running, NOW) == words
