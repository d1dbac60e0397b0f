"""Ask the batch system about jobs, sparingly, and bring the table up to date."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Callable, Collection, Sequence

from toolz import partition_all

from jobqueue.batch.system import NotSubmitted, Setback, Verb
from jobqueue.errors import JobQueueError
from jobqueue.jobs import (
    CANCELLING,
    DRAINING,
    ENDED,
    HELD,
    QUEUED,
    RUNNING,
    STARTING,
    SUBMITTING,
    SUSPENDED,
    Ending,
    Job,
    Report,
)
from jobqueue.scaling.departures import Departures
from jobqueue.scaling.failures import Failures, indented
from jobqueue.scaling.table import Table

SHORTEST_PAUSE = 2.0
FIRST_PAUSE = 3.0  # after a submission: time for a job on a free machine to start, or to fail
LONGEST_PAUSE = 30.0
MISSES_BEFORE_ENDED = 2


class Tracker:
    """Makes one status call for all jobs: soon after a change, then ever more rarely."""

    def __init__(
        self, table: Table, departures: Departures, failures: Failures, idle: Callable[[Job], bool]
    ) -> None:
        self._table = table
        self._departures = departures
        self._failures = failures
        self._idle = idle
        self._changed_at = self._polled_at = -math.inf
        self._wanted_at = math.inf
        self._polling = False
        self._errors = 0
        self._unanswered: dict[int, NotSubmitted] = {}
        self._strays: set[str] = set()
        #: A submission may have gone through unseen, so closing has to look by tag.
        self.in_doubt = False
        self._gave_up_at = -math.inf
        #: Held while an answer is on its way.
        self.lock = asyncio.Lock()

    def expect_change(self, delay: float = FIRST_PAUSE) -> None:
        self._changed_at = self._table.clock()
        self.poll_within(delay)

    def poll_within(self, delay: float) -> None:
        at = self._table.clock() + delay * self._table.batch.poll_factor
        self._wanted_at = min(self._wanted_at, at)

    def look_for(self, job: Job, outcome: NotSubmitted) -> None:
        """Find by its tag a job whose submission gave no id."""
        self.in_doubt = True
        if self._table.batch.has_status:
            self._unanswered[job.number] = outcome
            self.expect_change(0)
        else:
            self._never_submitted([job], outcome)

    @property
    def may_yet_land(self) -> bool:
        """Whether an overloaded scheduler may still act on a submission that it did not answer."""
        return bool(self._unanswered) or self._table.clock() - self._gave_up_at < LONGEST_PAUSE

    def cancel_strays(self, ids: Collection[str]) -> None:
        async def cancel() -> None:
            await self._table.batch.control(Verb.CANCEL, ids)

        self.in_doubt = True
        self._table.spawn(cancel())
        self.poll_within(LONGEST_PAUSE)

    @property
    def next_poll(self) -> float:
        if self._polling or not self._table.batch.has_status:
            return math.inf
        pause = min(SHORTEST_PAUSE * 2 ** min(self._errors, 10), LONGEST_PAUSE)
        return max(self._wanted_at, self._polled_at + pause * self._table.batch.poll_factor)

    def step(self) -> None:
        if self._table.clock() >= self.next_poll:
            self._polling = True
            self._table.spawn(self._poll_alone())

    async def _poll_alone(self) -> None:
        async with self.lock:
            await self._poll()

    async def _poll(self) -> None:
        table, asked_at = self._table, self._table.clock()
        self._wanted_at = math.inf
        asked = [
            job for job in table.by_number.values() if job.id or job.number in self._unanswered
        ]
        try:
            reports = await table.batch.status([job.id for job in asked if job.id])
        except JobQueueError as error:
            self._errors += 1
            if self._errors > 1:
                message = (
                    f"Cannot get the jobs' status, and will keep trying:\n{indented(str(error))}"
                )
                table.say(logging.WARNING, message, once="status")
            self.poll_within(0)
        else:
            self._errors = 0
            table.unsay("status")
            await self._apply(asked, reports, asked_at)
        finally:
            self._polling, self._polled_at = False, table.clock()
            self._plan_next_poll()
            table.changed()

    def _plan_next_poll(self) -> None:
        def settled(job: Job) -> bool:
            return job.state is RUNNING and job.deadline is not None and bool(job.workers)

        if self._strays or not all(map(settled, self._table.by_number.values())):
            since_change = self._table.clock() - self._changed_at
            self.poll_within(since_change if since_change < 15 else LONGEST_PAUSE)

    async def _apply(self, asked: Sequence[Job], reports: Sequence[Report], at: float) -> None:
        table, strays = self._table, set()
        listed = {report.id for report in reports}
        for job in asked:
            job.misses = 0 if job.id in listed else job.misses + 1
        for chunk in partition_all(1000, reports):
            for report in chunk:
                if found := table.by_id.get(report.id) or self._adopt(report):
                    found.misses = 0
                    self._update(found, report, at)
                elif report.number is not None and report.state not in (CANCELLING, ENDED):
                    strays.add(report.id)
            await asyncio.sleep(0)
        # Seen once, a stray may be a job that was told to exit and is doing so.
        if confirmed := strays & self._strays:
            self.cancel_strays(confirmed)
        self._strays = strays
        for chunk in partition_all(1000, [job for job in asked if job.misses]):
            self._handle_missing([job for job in chunk if job.state is not ENDED])
            await asyncio.sleep(0)

    def _adopt(self, report: Report) -> Job | None:
        job = self._table.by_number.get(-1 if report.number is None else report.number)
        if job is None or job.id:
            return None
        # Slurm lists a job that it refused, as failed.
        if report.state is ENDED and job.number not in self._unanswered:
            return None
        self._unanswered.pop(job.number, None)
        self._table.identify(job, report.id)
        return job

    def _handle_missing(self, jobs: Sequence[Job]) -> None:
        gone, unsubmitted = [], []
        for job in jobs:
            if job.launchers:
                job.deadline = job.deadline or self._assumed_deadline(job)
            elif job.misses < MISSES_BEFORE_ENDED and job.state is not CANCELLING:
                self.poll_within(0)
            elif job.id:
                gone.append(job)
            else:
                unsubmitted.append(job)
        if surprises := [job.id for job in gone if job.state is not CANCELLING]:
            self.cancel_strays(surprises)  # in case the answers were wrong
        for job in gone:
            self._ended(
                job, Report(job.id, ENDED, "it has left the queue", ending=self._guess(job))
            )
        if unsubmitted:
            outcomes = [self._unanswered.pop(job.number) for job in unsubmitted]
            self._never_submitted(unsubmitted, outcomes[0])

    def _guess(self, job: Job) -> Ending:
        if job.started_at is not None or not self._table.batch.lists_ended_jobs:
            return Ending.UNKNOWN
        self._table.locate_logs(job)
        return Ending.UNKNOWN if any(path.exists() for path in job.log_paths) else Ending.CANCELLED

    def _never_submitted(self, jobs: Sequence[Job], outcome: NotSubmitted) -> None:
        self._gave_up_at = self._table.clock()
        for job in jobs:
            self._table.end(job, Ending.FAILED, outcome.words)
        if outcome.setback is Setback.NO_ID or not self._table.batch.has_status:
            message = f"The submit command gave no job id. It said:\n{indented(outcome.words)}"
            self._failures.count(self._table.pools[jobs[0].pool], message)

    def _update(self, job: Job, report: Report, at: float) -> None:
        if report.state is not QUEUED and report.state is not HELD:
            job.host = report.host or job.host
            self._table.locate_logs(job, report.alias)
        if report.state is ENDED:
            self._ended(job, report)
        elif job.state is CANCELLING or job.state is SUBMITTING:
            return
        elif report.state is RUNNING:
            self._running(job, report, at)
        elif report.state is SUSPENDED and job.state is not DRAINING:
            self._departures.workforce.set_paused(job, True)
            job.move(SUSPENDED, report.reason)
            job.due = job.deadline = None
        elif report.state is CANCELLING:
            self.poll_within(0 if at - self._changed_at < LONGEST_PAUSE else LONGEST_PAUSE)
        elif report.state in (QUEUED, HELD) and not job.launchers and (job.started_at or 0) < at:
            # Otherwise the job has started since the answer was asked for.
            self._waiting(job, report)

    def _waiting(self, job: Job, report: Report) -> None:
        if report.stuck:
            self._table.locate_logs(job, report.alias)
            job.reason = report.reason
            job.ending = Ending.FAILED if report.ending is Ending.UNKNOWN else report.ending
            if job.ending is Ending.FAILED:
                self._failures.job_failed(job, f"is held by an error ({report.reason})")
            elif job.lost or job.state is not DRAINING:  # held for passing a limit
                self._failures.job_ended(job, self._idle(job))
            self._departures.cancel([job], report.reason)
            return
        if job.started_at is not None:
            self._table.say(logging.WARNING, f"Job {job.id} was put back in the queue.")
            self._departures.start_over(job)
        if report.state is HELD and job.state is SUSPENDED:  # by suspend()
            return
        if report.state is HELD and job.state is not HELD:
            message = f"Job {job.id} is held ({report.reason}), and will not start until released."
            self._table.say(logging.WARNING, message, once="held")
        job.move(report.state or QUEUED, report.reason)
        job.expected_start = report.expected_start

    def _running(self, job: Job, report: Report, at: float) -> None:
        if job.state is SUSPENDED:
            self._departures.workforce.set_paused(job, False)
        if job.state in (QUEUED, HELD, SUSPENDED):
            job.move(RUNNING if job.workers else STARTING)
            job.due = None if job.workers else at + self._table.options(job).startup_timeout
        job.started_at = min(job.started_at or at, at - (report.elapsed or 0))
        if report.time_left is not None:
            job.deadline = at + report.time_left
        else:
            job.deadline = job.deadline or self._assumed_deadline(job)

    def _assumed_deadline(self, job: Job) -> float:
        walltime = self._table.options(job).walltime
        return (job.started_at or 0) + (walltime.seconds if walltime else math.inf)

    def _ended(self, job: Job, report: Report) -> None:
        asked = job.state is CANCELLING or (job.state is DRAINING and not job.lost)
        self._departures.workforce.dismiss(job, at_deadline=report.ending is Ending.TIMEOUT)
        job.exit_code = report.exit_code
        if report.elapsed and job.started_at is None:
            job.started_at = self._table.clock() - report.elapsed
        self._table.end(job, job.ending or report.ending, report.reason)
        if not asked:
            self._failures.job_ended(job, self._idle(job))
