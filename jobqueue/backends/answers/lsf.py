"""Read ``bjobs``."""

import re
from collections.abc import Iterator

from jobqueue.backends.answers import JobNumber, whole
from jobqueue.batch.command import Answer
from jobqueue.errors import JobQueueError
from jobqueue.jobs import ENDED, HELD, QUEUED, RUNNING, SUSPENDED, Ending, Report
from jobqueue.options.walltime import MINUTE

_STATES = {
    **dict.fromkeys(["PEND", "PROV", "WAIT"], QUEUED),
    **dict.fromkeys(["USUSP", "SSUSP"], SUSPENDED),
    **dict.fromkeys(["DONE", "EXIT", "ZOMBI"], ENDED),
    "PSUSP": HELD,
    "RUN": RUNNING,
}
_ENDINGS = {
    Ending.TIMEOUT: r"TERM_(RUNLIMIT|DEADLINE)|run time limit",
    Ending.OUT_OF_MEMORY: r"TERM_(MEMLIMIT|SWAP)|(memory|swap) usage limit",
    Ending.CANCELLED: r"TERM_(FORCE_)?(OWNER|ADMIN)|TERM_BUCKET_KILL|killed by (owner|root)",
    Ending.INTERRUPTED: r"TERM_(PREEMPT|ZOMBIE|LOAD|WINDOW)|preemption|^ZOMBI",
}
FIELDS = (
    "jobid jobindex stat exit_code exec_host run_time runtimelimit exit_reason pend_reason "
    "job_description"
)


def status(answer: Answer, job_number: JobNumber) -> Iterator[Report]:
    if "JOBID^JOBINDEX^STAT^" not in answer.stdout:
        if re.search(r"(?m)^No (unfinished )?job found\s*\Z", answer.words):
            return
        raise JobQueueError(f"bjobs gave no table of jobs: {answer.words}")
    for row in re.finditer(r"(?m)^([0-9]{1,19})\^([0-9]{1,9})\^(.*)", answer.checked()):
        fields = ["" if field == "-" else field for field in row[3].split("^", 7)]
        if len(fields) == 8:
            index = int(row[2])
            number = job_number(fields.pop(), max(index - 1, 0))
            yield _report(f"{row[1]}[{index}]" if index else row[1], number, *fields)


def _report(job_id: str, number: int | None, *fields: str) -> Report:
    word, code, hosts, used, limit, why_ended, why_waiting = fields
    state = _STATES.get(word)
    if state is QUEUED or state is HELD:
        stuck = "never satisfied" in why_waiting
        return Report(job_id, state, why_waiting.rstrip("; ") or word, number, stuck)
    reason = "" if state is RUNNING else why_ended or word
    ending = next((e for e, words in _ENDINGS.items() if re.search(words, reason)), None)
    elapsed, minutes = whole(used), whole(limit)
    return Report(
        job_id,
        state,
        reason,
        number,
        ending=ending or (Ending.COMPLETED if word == "DONE" else Ending.FAILED),
        exit_code=0 if word == "DONE" else whole(code),
        host=hosts.partition(":")[0].rpartition("*")[2],
        elapsed=elapsed,
        time_left=minutes * MINUTE - elapsed if minutes and elapsed is not None else None,
    )
