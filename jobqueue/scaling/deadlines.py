"""When a job must be replaced, start to hand over, and be gone. Pure."""

from __future__ import annotations

import math

from jobqueue.jobs import Job
from jobqueue.options import Options

BYTES_PER_SECOND = 50e6  # a cautious rate for moving data off a node


def _life(job: Job) -> float:
    return (job.deadline or math.inf) - (job.started_at or 0)


def last_moment(job: Job, options: Options) -> float:
    """When a job is told to exit, so that it is gone before its scheduler kills it."""
    exit_time = 30 if options.job_script_epilogue else 3
    return (job.deadline or math.inf) - min(exit_time, _life(job) / 10)


def last_safe_start(job: Job, options: Options, nbytes: int, longest_task: float) -> float:
    """When a job must start to drain, for its tasks to finish and its data to move."""
    if job.deadline is None or math.isinf(job.deadline):
        return math.inf
    if options.drain_margin is not None:
        return job.deadline - min(options.drain_margin, 0.75 * _life(job))
    needed = min(max(2, _life(job) / 50), 120) + nbytes / BYTES_PER_SECOND + 1.5 * longest_task
    return last_moment(job, options) - min(needed, _life(job) / 2)


def renewal(job: Job, drain_at: float, expected_wait: float) -> float:
    """When to submit a replacement: never so early that replacements would chase each other."""
    if math.isinf(drain_at):
        return math.inf
    earliest = (job.started_at or 0) + _life(job) / 4
    return min(drain_at, max(earliest, drain_at - 1.5 * expected_wait - min(2, _life(job) / 10)))
