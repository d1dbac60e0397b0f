"""Moab, in front of Torque. It reads PBS's directives, and has commands of its own."""

from __future__ import annotations

import getpass
import html
import math
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from jobqueue.backends.pbs import PBSCluster, PBSOptions
from jobqueue.backends.pbs_status import TORQUE_ENDINGS, shell_status
from jobqueue.batch.command import Answer, Command
from jobqueue.batch.dialect import Selection, Submission
from jobqueue.batch.system import Setback, Verb
from jobqueue.errors import JobQueueError
from jobqueue.jobs import CANCELLING, ENDED, HELD, QUEUED, RUNNING, SUSPENDED, Ending, Report
from jobqueue.script import directive_value

_STATES = {
    **dict.fromkeys(["Idle", "Blocked", "Deferred", "Migrated", "NotQueued", "Staging"], QUEUED),
    **dict.fromkeys(["Hold", "UserHold", "SystemHold", "BatchHold"], HELD),
    **dict.fromkeys(["Starting", "Running"], RUNNING),
    **dict.fromkeys(["Completed", "Removed", "Vacated"], ENDED),
    "Suspended": SUSPENDED,
    "Canceling": CANCELLING,
}
_CONTROLS = {Verb.HOLD: "-h user", Verb.RELEASE: "-u user", Verb.SUSPEND: "-s", Verb.RESUME: "-r"}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class MoabOptions(PBSOptions):
    def __post_init__(self) -> None:
        # select= is what dask-jobqueue sends, but these can be asked for only in Torque's forms.
        torque = bool(self.gpus or self.disk or self.nodes > 1)
        object.__setattr__(self, "torque", self.torque or torque)
        super().__post_init__()


class MoabCluster(PBSCluster):
    """A Dask cluster on Moab.

    Parameters
    ----------
    %(options)s

    Examples
    --------
    >>> cluster = MoabCluster(cores=8, memory="16GB", resource_spec="nodes=1:ppn=8,mem=16gb")
    >>> cluster.scale(jobs=10)
    """

    options_class = MoabOptions
    config_name = "moab"
    submit_command = "msub"
    cancel_command = "canceljob"
    # Arrays are off unless a site enables them, and Moab's commands may read an element's id,
    # 235[1], as a pattern that matches job 2351.
    array_index = None
    setbacks: ClassVar = {
        Setback.LIMIT: PBSCluster.setbacks[Setback.LIMIT] + r"|MAXSUBMITJOBS",
        Setback.UNAVAILABLE: r"(?i)connection refused|cannot connect|cannot send request",
        Setback.UNANSWERED: r"(?i)timed out|lost connection",
    }
    already_gone = r"invalid job specified|cannot locate job"

    def submit_call(self, job: PBSOptions, submission: Submission) -> Command:
        # The name is the only text of a user's that showq shows.
        name = directive_value(self.header_lines(job), "-N") or job.job_name
        flags = ["-N", f"{name}.{submission.label}"]
        return self._submit_command(job, submission.script, submission.label, flags)

    def _job_id_from_submit_output(self, out: str) -> str | None:
        found = re.findall(r"(?m)^[ \t]*([A-Za-z][\w-]*\.[0-9]{1,19})[ \t\r]*$", out)
        return found[0] if len(set(found)) == 1 else super()._job_id_from_submit_output(out)

    def log_paths(self, job: PBSOptions, job_id: str, alias: str | None) -> Sequence[Path]:
        name, _, torque_id = (alias or "").rpartition(" ")
        if self.tag not in name:
            return []
        if self._logs_itself(job):
            return [self.folder / f"{self.tag}.{self.job_number(name)}.log"]
        return self._delivered_logs(job, torque_id, name, torque=True)

    def _showq(self, *flags: str) -> Command:
        # Behind a prefix, the user may have another name.
        mine = [] if self.options.command_prefix else ["-w", f"user={getpass.getuser()}"]
        return Command(["showq", *flags, "--xml", *mine])

    def status_call(self, jobs: Selection) -> Command:
        return self._showq()

    def details_calls(self, missing: Selection, stuck: Selection) -> Iterable[Command]:
        return [self._showq("-c")] if missing.ids else []

    def parse_status(self, answer: Answer) -> Iterator[Report]:
        text = answer.checked()
        if not all(part in text for part in ("<Data>", "<queue", "</Data>")):
            raise JobQueueError(f"showq gave no list of jobs: {answer.words}")
        # A pattern reads on where one odd byte in any job's name would stop an XML parser.
        for element in re.finditer(r"<job\s[^<]{0,20000}", text):
            pairs = re.findall(r'\s(\w{1,40})="([^"]*)"', element[0])
            job = {key: html.unescape(value[:2000]) for key, value in pairs}
            if "JobID" in job:
                yield self._report(job)

    def _report(self, job: Mapping[str, str]) -> Report:
        name, word = job.get("JobName", ""), job.get("State", "")
        why = job.get("Description") or job.get("BlockReason") or ""
        used, limit = _whole(job.get("AWDuration")), _whole(job.get("ReqAWDuration")) or math.inf
        report = Report(
            job["JobID"],
            _STATES.get(word),
            "" if word == "Running" else f"{word}, {why}".rstrip(", "),
            self.job_number(name),
            stuck=word == "BatchHold",
            host=job.get("MasterHost", ""),
            elapsed=used,
            time_left=None if used is None else limit - used,
            alias=f"{name} {job.get('DRMJID', job['JobID'])}",
        )
        if report.state is not ENDED:
            return report
        completion = job.get("CompletionCode", "")
        code = _whole(completion)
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

    def control_call(self, verb: Verb, jobs: Selection) -> Command:
        if verb is Verb.CANCEL:
            return Command([*shlex.split(self.cancel_command), *jobs.ids])
        return Command(["mjobctl", *_CONTROLS[verb].split(), ",".join(jobs.ids)])

    def parse_control(self, answer: Answer, jobs: Selection) -> dict[str, str]:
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
        unreached = f"{answer.program} did not get to it" if errors.keys() & jobs.ids else None
        left = (job_id for job_id in jobs.ids if job_id in errors or job_id not in done)
        return {job_id: errors.get(job_id) or unreached or answer.words for job_id in left}


def _whole(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"-?[0-9]{1,12}", text) else None
