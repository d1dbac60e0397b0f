"""Read ``oarstat -fJ``."""

import json
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

from jobqueue.backends.answers import JobNumber, exit_code
from jobqueue.batch.command import Answer
from jobqueue.errors import JobQueueError
from jobqueue.jobs import CANCELLING, ENDED, HELD, QUEUED, RUNNING, SUSPENDED, Ending, Report

LIVE_STATES = {
    **dict.fromkeys(["Waiting", "toAckReservation", "toLaunch", "Launching"], QUEUED),
    **dict.fromkeys(["Running", "Resuming"], RUNNING),
    **dict.fromkeys(["Finishing", "toError"], CANCELLING),
    "Hold": HELD,
    "Suspended": SUSPENDED,
}
_STATES = {**LIVE_STATES, "Terminated": ENDED, "Error": ENDED}
# In order of precedence: whatever kills a job also requests its deletion.
_ENDINGS = {
    "WALLTIME": Ending.TIMEOUT,
    **dict.fromkeys(["BESTEFFORT_KILL", "RESUBMIT_JOB_AUTOMATICALLY"], Ending.INTERRUPTED),
    "FRAG_JOB_REQUEST": Ending.CANCELLED,
}
_ENTRY = re.compile(r'\s*[{,]\s*"([0-9]+)"\s*:\s*')


def status(answer: Answer, job_number: JobNumber) -> Iterator[Report]:
    text = answer.checked()
    if not re.search(r"\S", text):
        return  # with no match it prints nothing, not {}
    start = re.search(r"(?m)^\{", text)
    position, decoder = start.start() if start else 0, json.JSONDecoder(strict=False)
    try:
        while entry := _ENTRY.match(text, position):  # one job at a time, for the event loop
            job, position = decoder.raw_decode(text, entry.end())
            yield _report(entry[1], job, job_number)
    except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError):
        start = None
    if not start or not re.compile(r"\{?\s*\}").match(text, position):
        raise JobQueueError(f"oarstat gave no list of jobs: {answer.words}")


def _report(job_id: str, job: Mapping[str, Any], job_number: JobNumber) -> Report:
    state, reason = _STATES.get(job["state"]), str(job.get("message") or "")
    number = job_number(str(job.get("command")), int(job.get("array_index") or 1) - 1)
    if state is QUEUED or state is HELD:
        start = float(job.get("scheduledStart") or 0) or None
        reason = f"{job['state']}, {reason}".rstrip(", ")
        return Report(job_id, state, reason, number, expected_start=start)
    started, limit = float(job.get("startTime") or 0), float(job.get("walltime") or 0)
    elapsed = (float(job.get("stopTime") or 0) or time.time()) - started if started else None
    host = str((job.get("assigned_network_address") or [""])[0])
    report = Report(job_id, state, "", number, host=host, elapsed=elapsed)
    if state is not ENDED:
        return report._replace(time_left=limit - (elapsed or 0) if limit else None)
    raw = job.get("exit_code")
    code = None if raw is None else exit_code(*divmod(int(raw), 256))
    events = {event["type"]: event["description"] for event in job.get("events") or ()}
    cause = next((kind for kind in _ENDINGS if kind in events), None)
    failed = job["state"] == "Error"
    told = [cause] if cause else [k for k in events if failed and not k.startswith("SWITCH_")]
    return report._replace(
        reason="; ".join(f"{kind}: {events[kind]}" for kind in told) or job["state"],
        ending=_ENDINGS.get(cause or "", Ending.FAILED if failed or code else Ending.COMPLETED),
        exit_code=code,
    )
