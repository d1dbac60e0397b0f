"""The loop that turns the difference between goals and jobs into actions."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from jobqueue.jobs import CANCELLING, DRAINING, ENDED, RUNNING, STARTING, SUSPENDED, Ending, Job
from jobqueue.scaling.demand import can_run
from jobqueue.scaling.departures import Departures
from jobqueue.scaling.failures import Failures
from jobqueue.scaling.planner import Cancel, Cause, Drain, Goal, Submit, plan
from jobqueue.scaling.pool import Pool
from jobqueue.scaling.renewal import Renewal
from jobqueue.scaling.submitter import Submitter
from jobqueue.scaling.table import Table
from jobqueue.scaling.tracker import LONGEST_PAUSE, Tracker
from jobqueue.scaling.workforce import Workforce

logger = logging.getLogger("jobqueue")

TICK = 1.0
#: The reason of a job that is taken to have ended because its launchers have.
EXITED = "exited when told to"
LOST_PATIENCE = 30.0  # for the scheduler to say why a job is leaving
READY_PATIENCE = 2.0  # for the rest of a job's workers, after the first


class Reconciler:
    """Hears of goals from the user and of launchers and workers from the Dask scheduler."""

    def __init__(self, table: Table, workforce: Workforce, folder: Path) -> None:
        self.table = table
        self.workforce = workforce
        self.failures = Failures(table, folder)
        self.departures = Departures(table, workforce)
        self.tracker = Tracker(table, self.departures, self.failures, self._is_idle)
        self._submitter = Submitter(table, self.tracker, self.failures)
        self._renewal = Renewal(table, self.departures, self.tracker)
        self._next_tick = self._seen_activity = -math.inf

    async def run(self) -> None:
        table = self.table
        while not table.closing:
            cost = 0.0
            if table.clock() >= self._next_tick:
                self._next_tick = table.clock() + TICK
                for chore in (self._enforce_time_limits, self._renew, self._look_around):
                    cost += _attempt(chore)
                    await asyncio.sleep(0)
            cost += _attempt(self.step)
            change = table.next_change(min(self._next_tick, self.tracker.next_poll) - table.clock())
            # A step looks at every job, so resting in proportion keeps a storm of events linear.
            await asyncio.gather(change, asyncio.sleep(min(4 * cost, TICK) if cost > 0.002 else 0))

    def step(self) -> None:
        if self.table.closing:
            return
        if self.workforce.last_activity > self._seen_activity:
            self._seen_activity = self.workforce.last_activity
            self.table.unsay("unrenewed")
            for pool in self.table.pools.values():
                pool.dormant = False
        for pool in self.table.pools.values():
            self._reconcile(pool)
        self.tracker.step()

    def _reconcile(self, pool: Pool) -> None:
        if len(pool.jobs) > pool.goal.jobs:
            working = [job for job in pool.jobs.values() if job.workers and not job.expiring]
            for job in working if len(working) > max(pool.goal.jobs, pool.goal.keep) else ():
                job.load = self.workforce.load(job)
        shortfall = 0
        for action in plan(pool.jobs.values(), pool.goal):
            match action:
                case Submit(count):
                    shortfall = count
                case Cancel(jobs):
                    self.departures.remove(jobs, "no longer needed")
                case Drain(jobs, cause):
                    self.departures.drain(jobs, cause)
        self._submitter.want(pool, shortfall)

    def _enforce_time_limits(self) -> None:
        now, overdue = self.table.clock(), []
        for job in self.table.by_number.values():
            if job.due is not None and now >= job.due:
                overdue.append(job)
            elif job.connected_at is not None and not job.ready:
                job.ready = now - job.connected_at >= READY_PATIENCE
        self._give_up_on(overdue)

    def _renew(self) -> None:
        if self.workforce.tick():
            self.tracker.poll_within(LONGEST_PAUSE)
        quiet_for = self.table.clock() - self.workforce.last_activity
        for pool in self.table.pools.values():
            self._renewal.step(pool, idle=quiet_for > pool.options.renew_idle)

    def _look_around(self) -> None:
        self.table.sample()
        for needs in self.workforce.unmet_needs():
            if not any(can_run(pool.options, needs) for pool in self.table.pools.values()):
                message = (
                    f"A task needs resources={dict(needs)}, which no pool's workers have, so it "
                    "will never run. Give a pool gpus= or resources=."
                )
                self.table.say(logging.WARNING, message, once=str(needs))

    def _give_up_on(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            if job.state is CANCELLING:
                self.tracker.poll_within(LONGEST_PAUSE)
                continue
            limit = f"startup_timeout ({self.table.options(job).startup_timeout:g} s)"
            if job.lost:
                what = "lost touch with the cluster"
            elif job.connected_at is None:
                what = f"ran for {limit} and no worker connected"
            else:
                what = f"lost its workers, and none came back within {limit}"
            job.ending = Ending.FAILED
            self.failures.job_failed(job, f"{what}, so it is being cancelled")
            job.move(CANCELLING, what)
        for reason in {job.reason for job in jobs}:
            self.departures.cancel([job for job in jobs if job.reason == reason], reason)

    def _is_idle(self, job: Job) -> bool:
        return (
            self.table.clock() - self.workforce.last_activity > self.table.options(job).renew_idle
        )

    # What the user asks for

    def request(self, pool: Pool, goal: Goal) -> None:
        pool.request(goal, self.table.clock())
        self.failures.forgive()
        for topic in ("held", f"limit {pool.name}"):
            self.table.unsay(topic)
        if goal == Goal():  # nothing is wanted, so there is nothing to wait for
            working = [job for job in pool.jobs.values() if job.workers and not job.lost]
            self.departures.drain(working, Cause.HURRY)
        self.table.changed()

    def stop_jobs(self, jobs: Sequence[Job]) -> None:
        """Give up these jobs, and lower their pools' goals to match."""
        staying = [j for j in jobs if j.lost or j.state not in (DRAINING, CANCELLING, ENDED)]
        self.departures.drain([job for job in staying if job.workers], Cause.REQUEST)
        self.departures.remove([job for job in staying if not job.workers], "stopped")
        for pool in self.table.pools.values():
            if count := sum(job.pool == pool.name for job in staying):
                goal = replace(pool.goal, jobs=max(0, pool.goal.jobs - count), keep=0)
                pool.goal, pool.shortfall = goal, 0
                if goal == Goal():
                    self.request(pool, goal)
        self.table.changed()

    # What the Dask scheduler sees

    def launcher_arrived(self, job: Job, host: str) -> bool:
        """Whether the job is still wanted."""
        table, now = self.table, self.table.clock()
        if job.state is CANCELLING or table.closing:
            return False
        if job.state is DRAINING:
            if not job.lost or job.launchers or table.options(job).nodes > 1:
                return False
            self.departures.start_over(job)
        if job.state is not RUNNING:
            job.move(STARTING)
            job.due = now + table.options(job).startup_timeout
        job.launchers += 1
        job.host, job.started_at = job.host or host, job.started_at or now
        if job.deadline is None and not table.batch.has_status:
            walltime = table.options(job).walltime
            job.deadline = now + walltime.seconds if walltime else math.inf
        elif job.deadline is None:
            self.tracker.poll_within(self._deadline_urgency(job))
        return True

    def _deadline_urgency(self, job: Job) -> float:
        """A long job's deadline can wait for the next status call that is due anyway."""
        walltime = self.table.options(job).walltime
        return min(10, walltime.seconds / 30) if walltime else 10

    def worker_arrived(self, job: Job, name: str) -> None:
        pool, now = self.table.pools[job.pool], self.table.clock()
        job.workers += (name,)
        job.ready |= len(job.workers) >= pool.options.workers_per_job
        if job.connected_at is None:
            job.connected_at = now
            pool.waits.append(now - job.submitted_at)
            pool.failures = 0
            pool.error = pool.error if pool.overruled else None
            self.table.unsay("no replacement")
        if job.state in (STARTING, RUNNING):
            job.move(RUNNING)
            job.due = None
        self.table.changed()

    def worker_left(self, job: Job, name: str) -> None:
        job.workers = tuple(worker for worker in job.workers if worker != name)
        if not job.workers and job.state is RUNNING:
            job.due = self.table.clock() + self.table.options(job).startup_timeout

    def job_signalled(self, job: Job, signal_name: str) -> None:
        job.signalled = True
        self._leaving_unasked(job, f"got {signal_name}")

    def launcher_left(self, job: Job) -> None:
        job.launchers -= 1
        table = self.table
        if job.state is not CANCELLING:
            self._leaving_unasked(job, "its launcher has exited")
        if job.launchers or job.state is ENDED:
            return
        if job.state is CANCELLING and job.ending is None:  # it has exited, as it was told to
            has_epilogue = bool(table.options(job).job_script_epilogue)
            if has_epilogue and table.batch.has_status:
                self.tracker.expect_change()
                return
            job.exit_code = 0
            if table.batch.ends_with_script and table.batch.has_status and job.id:
                table.end(job, Ending.COMPLETED, EXITED)
                self.tracker.poll_within(LONGEST_PAUSE)
            elif not has_epilogue:
                job.ending, job.due = Ending.COMPLETED, table.clock() + table.batch.ends_with_script
        elif job.lost and not table.batch.has_status:
            self.failures.job_ended(job, self._is_idle(job))
            self.departures.cancel([job], job.reason, Ending.UNKNOWN)
        table.changed()

    def _leaving_unasked(self, job: Job, reason: str) -> None:
        if job.state in (CANCELLING, ENDED):
            return
        if job.state in (STARTING, RUNNING, SUSPENDED):
            job.lost, job.reason = True, reason
        if job.lost:
            has_epilogue = self.table.options(job).job_script_epilogue
            extra = self.table.options(job).drain_timeout if has_epilogue else 0
            job.due = self.table.clock() + LOST_PATIENCE + extra
            self.tracker.expect_change(0.25)
        self.departures.drain([job], Cause.HURRY)
        self.table.changed()


def _attempt(chore: Callable[[], None]) -> float:
    """Do a chore, whose failure must not end the loop, and give its cost in seconds."""
    started = time.thread_time()
    try:
        chore()
    except Exception:
        logger.exception("Unexpected error while scaling the cluster")
    return time.thread_time() - started
