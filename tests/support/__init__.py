"""What many tests share."""

import os
import subprocess
import time

import pytest

ON_PRIVATE_HOST = "JOBQUEUE_TEST_STATE" in os.environ


def until(condition, timeout=90):
    """Wait for ``condition()`` to be true, and give its value."""
    give_up_at = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < give_up_at, f"still false after {timeout} s"
        time.sleep(0.02)
    return value


def require(available, what):
    """Skip a test for want of ``what``; in CI, which installs everything, fail it."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def require_scheduler(name):
    started = os.environ.get("JOBQUEUE_TEST_SCHEDULERS", "").split()
    require(name in started, f"a real {name}: see ci/with-schedulers")


def output(*argv, **keywords):
    return subprocess.run(argv, capture_output=True, text=True, check=True, **keywords).stdout


def states(cluster):
    return sorted(job.state for job in cluster.jobs.values())
