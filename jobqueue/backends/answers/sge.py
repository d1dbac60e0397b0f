"""Read what Grid Engine's commands print."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from xml.etree.ElementTree import Element

from toolz import groupby

from jobqueue.backends.answers import JobNumber, xml_elements
from jobqueue.batch.command import Answer
from jobqueue.jobs import CANCELLING, ENDED, HELD, QUEUED, RUNNING, SUSPENDED, Ending, Report
from jobqueue.options import MAX_JOBS

GONE = r"does not exist|comprises no tasks|already in deletion"
_COMPLAINT = rf"{GONE}|denied|invalid|can not|privileges|permission"
# A state is several letters, such as "hr", and the first entry that has one of them decides.
_STATES = {"d": CANCELLING, "E": HELD, "sST": SUSPENDED, "rt": RUNNING, "h": HELD, "qw": QUEUED}


def status(answer: Answer, job_number: JobNumber) -> Iterator[Report]:
    for entry in xml_elements(answer, "job_info", "job_list"):
        if (number := job_number(entry.findtext("JB_name", ""), 0)) is not None:
            yield from _listed(entry, number)
        else:  # not ours, but each report gives the event loop a chance to turn
            yield Report(entry.findtext("JB_job_number", ""), None)


def details(answer: Answer, missing: set[str], job_number: JobNumber) -> Iterator[Report]:
    for record in re.split(r"(?m)^={20,}\r?$", answer.stdout):
        yield from _errors(record, job_number(record, 0))
        if (ended := _accounted(record)) and ended.id in missing:
            yield ended


def _listed(entry: Element, first_number: int) -> list[Report]:
    """The jobs in one entry of ``qstat -xml -r``, which may stand for many tasks of an array."""
    job, code = entry.findtext("JB_job_number", ""), entry.findtext("state", "")
    state = next((state for letters, state in _STATES.items() if set(letters) & set(code)), None)
    if code == "hqw" and entry.findtext("predecessor_jobs"):  # -hold_jid, which ends by itself
        state = QUEUED
    reason = {QUEUED: f"{code}; 'qstat -j {job}' says why", RUNNING: ""}.get(state or HELD, code)
    report = Report(job, state, reason, first_number, stuck=state is HELD and "E" in code)
    with suppress(ValueError):  # a job that waits has no start time
        start = entry.findtext("JAT_start_time", "")[:19]  # Univa adds a fraction of a second
        elapsed = max(0, time.time() - datetime.fromisoformat(f"{start}+00:00").timestamp())
        requests = entry.iter("hard_request")
        limits = [float(r.text or "inf") for r in requests if r.get("name") in ("h_rt", "s_rt")]
        report = report._replace(
            host=entry.findtext("queue_name", "").partition("@")[2],
            elapsed=elapsed,
            time_left=min(limits) - elapsed if limits else None,
        )
    return [_for_task(report, task) for task in _tasks(entry.findtext("tasks", ""))] or [report]


def _errors(text: str, first_number: int | None) -> Iterator[Report]:
    """Why tasks are in the error state, from one job's part of ``qstat -j``."""
    if job := re.search(r"(?m)^job_number: +([0-9]+)", text):
        is_array = "job-array tasks:" in text
        for task, why in re.findall(r"(?m)^error reason +([0-9]{1,9}): +(?:.*?\]: )?(.*\S)", text):
            report = Report(job[1], HELD, f"Eqw, {why}", first_number, stuck=True)
            yield _for_task(report, int(task)) if is_array else report


def _accounted(text: str) -> Report | None:
    """How a job ended, from a record of qacct."""
    record = dict(re.findall(r"(?m)^(\w+) +(.*\S)", text))
    failed, exited, wallclock = (
        re.match(r"([0-9]{1,12})[ :]*(.*)", record.get(key, ""))
        for key in ("failed", "exit_status", "ru_wallclock")
    )
    if not (failed and exited and wallclock) or failed[1] == "25":  # 25: it was requeued
        return None
    code, elapsed, words = int(exited[1]), int(wallclock[1]), failed[2]
    limits = re.findall(r"\b[hs]_rt=([0-9]{1,12})\b", record.get("category", ""))
    if failed[1] == "0":
        ending, words = Ending.FAILED if code else Ending.COMPLETED, ""
    elif any(elapsed >= int(limit) for limit in limits):
        ending = Ending.TIMEOUT
    elif "enforced" in words:  # one code stands for every limit
        memory = re.search(r"vmem|rss|memory", words) and (limits or "h_rt" not in words)
        ending = Ending.OUT_OF_MEMORY if memory else Ending.TIMEOUT
    elif failed[1] == "100":
        ending = Ending.CANCELLED if code in (137, 140) else Ending.FAILED  # qdel's two signals
        words = f"ended by a signal {exited[2]}".strip()
    else:
        ending = Ending.FAILED
    task = record.get("taskid", "")
    return Report(
        record.get("jobnumber", "") + (f".{task}" if task.isdecimal() else ""),
        ENDED,
        words,
        ending=ending,
        exit_code=code if code or failed[1] == "0" else None,  # 0 also means that it never ran
        host=record.get("hostname", ""),
        elapsed=elapsed,
    )


def refusals(answer: Answer, ids: Sequence[str]) -> dict[str, str]:
    """Complaints come on stdout, and name a task, a range of tasks, or a whole job."""
    by_job = groupby(lambda job_id: job_id.partition(".")[0], ids)
    refused: dict[str, str] = {}
    explained = not answer.returncode
    for line in f"{answer.stdout}\n{answer.stderr}".splitlines():
        named = re.search(r'(?:job|task) "?([0-9]+)(?:(?:\.|" task[a-z ]*")([0-9:-]+))?', line)
        if named and re.search(_COMPLAINT, line):
            explained = True
            # A job that is no array is at times called its own task 1.
            tasks = {named[1], *(f"{named[1]}.{task}" for task in _tasks(named[2] or ""))}
            blamed = (i for i in by_job.get(named[1], ()) if i in tasks or not named[2])
            refused |= dict.fromkeys(blamed, line.strip())
    return refused if explained else dict.fromkeys(ids, answer.words)


def _tasks(ranges: str) -> Sequence[int]:
    """The tasks in ``1,4-10:2``."""
    found = re.findall(r"([0-9]{1,10})(?:-([0-9]{1,10})(?::([1-9][0-9]{0,9}))?)?", ranges)
    spans = (range(int(a), int(b or a) + 1, int(step or 1)) for a, b, step in found)
    return [task for span in spans for task in span[:MAX_JOBS]]


def _for_task(report: Report, task: int) -> Report:
    number = None if report.number is None else report.number + task - 1
    return Report(f"{report.id}.{task}", report.state, report.reason, number, *report[4:])
