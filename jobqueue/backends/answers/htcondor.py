"""Read the ClassAds in which HTCondor describes its jobs."""

import math
import re
from collections.abc import Iterator, Mapping

from jobqueue.backends.answers import JobNumber, whole, xml_elements
from jobqueue.batch.command import Answer
from jobqueue.errors import JobQueueError
from jobqueue.jobs import CANCELLING, ENDED, HELD, QUEUED, RUNNING, SUSPENDED, Ending, Report

_STATES = {1: QUEUED, 2: RUNNING, 3: CANCELLING, 4: ENDED, 5: HELD, 6: RUNNING, 7: SUSPENDED}
_HELD_ON_PURPOSE = (1, 15)
_SPOOLING = 16
_HOLD_ENDINGS = {34: Ending.OUT_OF_MEMORY, 46: Ending.TIMEOUT, 47: Ending.TIMEOUT}
_TIME_LIMITS = ("DaskWorkerWalltime", "AllowedJobDuration", "AllowedExecuteDuration", "MaxRuntime")
ATTRIBUTES = ",".join(_TIME_LIMITS) + (
    ",ClusterId,ProcId,JobqueueLabel,JobStatus,HoldReason,HoldReasonCode,RemoveReason,ExitCode"
    ",ExitSignal,RemoteHost,LastRemoteHost,JobCurrentStartDate,ServerTime,RemoteWallClockTime"
    ",LastRejMatchReason"
)


def status(answer: Answer, job_number: JobNumber) -> Iterator[Report]:
    for element in xml_elements(answer, "classads", "c"):
        ad = {item.get("n", ""): item.findtext("*", "") for item in element}
        if not re.fullmatch(r"[0-9]+\.[0-9]+", f"{ad.get('ClusterId')}.{ad.get('ProcId')}"):
            raise JobQueueError(f"{answer.program} listed a job with no id: {answer.words}")
        number = job_number(ad.get("JobqueueLabel", ""), int(ad["ProcId"]))
        yield _report(ad)._replace(number=number)


def _report(ad: Mapping[str, str]) -> Report:
    """From a job's ClassAd, in the queue or in the history."""

    def number(name: str) -> int | None:
        return whole(ad.get(name))

    job_id, state = f"{ad['ClusterId']}.{ad['ProcId']}", _STATES.get(number("JobStatus") or 0)
    host = ad.get("RemoteHost", ad.get("LastRemoteHost", "")).rpartition("@")[2]
    hold = number("HoldReasonCode") or 0
    if state is QUEUED or (state is HELD and hold == _SPOOLING):
        why = ad.get("LastRejMatchReason", "").strip()
        hint = f"{why}; 'condor_q -better-analyze {ad['ClusterId']}' says why"
        return Report(job_id, QUEUED, hint if why else "idle")
    if state is HELD:
        stuck, ending = hold not in _HELD_ON_PURPOSE, _HOLD_ENDINGS.get(hold, Ending.UNKNOWN)
        return Report(job_id, HELD, ad.get("HoldReason", ""), stuck=stuck, ending=ending)
    if state is CANCELLING:
        why = ad.get("RemoveReason", "")
        ending = Ending.CANCELLED if "condor_rm" in why else Ending.FAILED
        if re.search(r"JobCurrentStartDate|(?i:wall ?time|run ?time)", why):
            ending = Ending.TIMEOUT
        return Report(job_id, state, why, ending=ending, host=host)
    if state is ENDED:
        signal = number("ExitSignal")
        code = 128 + signal if signal else number("ExitCode")
        ending = Ending.COMPLETED if code == 0 else Ending.FAILED
        elapsed = number("RemoteWallClockTime")
        return Report(job_id, state, ending=ending, exit_code=code, host=host, elapsed=elapsed)
    now, start = number("ServerTime"), number("JobCurrentStartDate")
    if not (now and start):
        return Report(job_id, state, host=host)
    limit = min(filter(None, map(number, _TIME_LIMITS)), default=math.inf)
    return Report(job_id, state, host=host, elapsed=now - start, time_left=limit - (now - start))
