"""Read what Moab's commands print."""

import html
import math
import re
from collections.abc import Iterator, Mapping, Sequence

from jobqueue.backends.answers import JobNumber, whole
from jobqueue.backends.answers.pbs import TORQUE_ENDINGS, shell_status
from jobqueue.batch.command import Answer
from jobqueue.errors import JobQueueError
from jobqueue.jobs import CANCELLING, ENDED, HELD, QUEUED, RUNNING, SUSPENDED, Ending, Report

_STATES = {
    **dict.fromkeys(["Idle", "Blocked", "Deferred", "Migrated", "NotQueued", "Staging"], QUEUED),
    **dict.fromkeys(["Hold", "UserHold", "SystemHold", "BatchHold"], HELD),
    **dict.fromkeys(["Starting", "Running"], RUNNING),
    **dict.fromkeys(["Completed", "Removed", "Vacated"], ENDED),
    "Suspended": SUSPENDED,
    "Canceling": CANCELLING,
}


def status(answer: Answer, job_number: JobNumber) -> Iterator[Report]:
    text = answer.checked()
    if not all(part in text for part in ("<Data>", "<queue", "</Data>")):
        raise JobQueueError(f"showq gave no list of jobs: {answer.words}")
    # A pattern reads on where one odd byte in any job's name would stop an XML parser.
    for element in re.finditer(r"<job\s[^<]{0,20000}", text):
        pairs = re.findall(r'\s(\w{1,40})="([^"]*)"', element[0])
        job = {key: html.unescape(value[:2000]) for key, value in pairs}
        if "JobID" in job:
            yield _report(job, job_number(job.get("JobName", ""), 0))


def _report(job: Mapping[str, str], number: int | None) -> Report:
    name, word = job.get("JobName", ""), job.get("State", "")
    why = job.get("Description") or job.get("BlockReason") or ""
    used, limit = whole(job.get("AWDuration")), whole(job.get("ReqAWDuration")) or math.inf
    report = Report(
        job["JobID"],
        _STATES.get(word),
        "" if word == "Running" else f"{word}, {why}".rstrip(", "),
        number,
        stuck=word == "BatchHold",
        host=job.get("MasterHost", ""),
        elapsed=used,
        time_left=None if used is None else limit - used,
        alias=f"{name} {job.get('DRMJID', job['JobID'])}",
    )
    if report.state is not ENDED:
        return report
    completion = job.get("CompletionCode", "")
    code = whole(completion)
    if (used or 0) >= limit:
        ending = Ending.TIMEOUT
    elif word == "Vacated":
        ending = Ending.INTERRUPTED
    elif word == "Removed" or "CNCLD" in completion or code == 271:
        ending = Ending.CANCELLED
    else:
        ending = {None: Ending.UNKNOWN, 0: Ending.COMPLETED}.get(code, Ending.FAILED)
    return report._replace(
        reason=f"{report.reason}, completion code {completion or 'unknown'}",
        ending=TORQUE_ENDINGS.get(code or 0, ending),
        exit_code=code and shell_status(code),
    )


def refusals(answer: Answer, ids: Sequence[str]) -> dict[str, str]:
    errors: dict[str, str] = {}
    done = set()
    for line in f"{answer.stdout}\n{answer.stderr}".splitlines():
        words = re.findall(r"[\w.-]+", line)
        if "ERROR" in line:
            errors |= dict.fromkeys(words, line.strip())
        else:
            done.update(words)
    if not errors and not answer.returncode:
        return {}
    # It may have stopped at the first error, so only the jobs that it names are done.
    unreached = f"{answer.program} did not get to it" if errors.keys() & ids else None
    left = (job_id for job_id in ids if job_id in errors or job_id not in done)
    return {job_id: errors.get(job_id) or unreached or answer.words for job_id in left}
