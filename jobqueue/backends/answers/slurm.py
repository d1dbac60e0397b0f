"""Read ``squeue``."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import lru_cache

from jobqueue.backends.answers import JobNumber, exit_code
from jobqueue.batch.command import Answer
from jobqueue.errors import JobQueueError
from jobqueue.jobs import CANCELLING, ENDED, HELD, QUEUED, RUNNING, SUSPENDED, Ending, Report
from jobqueue.options.walltime import HOUR, MINUTE, SECOND, TimeForm

TIME = TimeForm(
    {1: (MINUTE,), 2: (MINUTE, SECOND), 3: (HOUR, MINUTE, SECOND)},
    days=True,
    unlimited=("0", "UNLIMITED", "INFINITE"),
)
_ENDINGS = {
    "COMPLETED": Ending.COMPLETED,
    "FAILED": Ending.FAILED,
    "CANCELLED": Ending.CANCELLED,
    "OUT_OF_MEMORY": Ending.OUT_OF_MEMORY,
    **dict.fromkeys(["TIMEOUT", "DEADLINE"], Ending.TIMEOUT),
    **dict.fromkeys(["PREEMPTED", "NODE_FAIL", "BOOT_FAIL"], Ending.INTERRUPTED),
}
_STATES = {
    **dict.fromkeys(["PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED"], QUEUED),
    **dict.fromkeys(["REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"], HELD),
    **dict.fromkeys(["RUNNING", "RESIZING", "SIGNALING"], RUNNING),
    **dict.fromkeys(["SUSPENDED", "STOPPED"], SUSPENDED),
    **dict.fromkeys(["COMPLETING", "STAGE_OUT"], CANCELLING),
    **dict.fromkeys(_ENDINGS, ENDED),
}
# The last two can carry the cluster's label, and may hold any character.
FIELDS = (
    "JobArrayID JobID State Reason exit_code BatchHost TimeUsed TimeLeft StartTime Comment Command"
)


def status(answer: Answer, job_number: JobNumber) -> Iterator[Report]:
    heading = re.search(r"(?m)^JOBID\|JOBID\|STATE\|", answer.checked())
    if not heading:
        raise JobQueueError(f"squeue gave no table of jobs: {answer.words}")
    for row in re.finditer(r"(?m)^([0-9]+(?:_([0-9]+))?)\|(.*\|)\r?$", answer.stdout):
        if len(fields := row[3].split("|", 8)) == 9:
            yield _report(row[1], job_number(fields.pop(), int(row[2] or 0)), *fields)


def _report(job_id: str, number: int | None, *fields: str) -> Report:
    alias, name, reason, code, host, used, left, start = fields
    state = _STATES.get(name)
    reason = "" if reason == "None" else reason
    if state is QUEUED or state is HELD:
        stuck = "requeued held" in reason or "NeverSatisfied" in reason or name == "SPECIAL_EXIT"
        state = HELD if stuck or "JobHeld" in reason else state
        return Report(job_id, state, reason, number, stuck, expected_start=_moment(start))
    return Report(
        job_id,
        state,
        f"{name}, {reason}".rstrip(", ") if state is ENDED else reason,
        number,
        ending=_ENDINGS.get(name, Ending.UNKNOWN),
        exit_code=_exit_code(code) if state is ENDED and "Launch" not in reason else None,
        host=host.replace("n/a", ""),
        elapsed=_seconds(used),
        time_left=_seconds(left),
        alias=alias,
    )


def _exit_code(text: str) -> int | None:
    """Older versions print a raw wait status, and newer ones ``STATUS:SIGNAL``."""
    if not (found := re.fullmatch(r"([0-9]{1,10})(?::([0-9]{1,3}))?", text)):
        return None
    return exit_code(*map(int, found.groups()) if found[2] else divmod(int(found[1]), 256))


@lru_cache(1024)  # the elements of an array share their times
def _seconds(text: str) -> float | None:
    if text in ("0:00", "INVALID"):  # the time left is invalid once it is negative
        return 0.0
    with suppress(ValueError):
        return TIME.read(text).seconds
    return None


@lru_cache(1024)
def _moment(text: str) -> float | None:
    with suppress(ValueError, OverflowError):
        return None if text == "N/A" else datetime.fromisoformat(text).timestamp()
    return None
