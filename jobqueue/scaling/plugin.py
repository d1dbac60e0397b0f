"""The cluster's plug-in in the Dask scheduler: it reports arrivals, and moves tasks and data."""

from __future__ import annotations

import asyncio
import math
import pickle
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from distributed import Scheduler, SchedulerPlugin
from distributed.comm import Comm
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from jobqueue.errors import JobQueueError
from jobqueue.jobs import CANCELLING, SUSPENDED, Job, Load
from jobqueue.scaling import survey
from jobqueue.scaling.migration import Migration
from jobqueue.scaling.table import Table
from jobqueue.scaling.workforce import Backlog, Holdings, Needs

if TYPE_CHECKING:
    from jobqueue.scaling.reconciler import Reconciler

SILENCE = 30.0  # without a heartbeat, before the batch system is asked about a worker's job


class ClusterPlugin(SchedulerPlugin):
    """The `Workforce` of a real Dask scheduler."""

    name = "jobqueue"
    scheduler: Scheduler
    reconciler: Reconciler

    def __init__(self, table: Table, tag: str) -> None:
        self.last_activity = -math.inf
        #: Called when tasks are submitted, and when the scheduler closes.
        self.on_graph: Callable[[], object] = lambda: None
        self.on_close: Callable[[], Any] = lambda: asyncio.sleep(0)
        #: The identity of each worker, by address, as in ``Scheduler.identity``.
        self.identities: dict[str, Any] = {}
        self._table = table
        self._tag = tag
        self._members: dict[int, dict[str, WorkerState]] = {}
        self._owners: dict[str, tuple[Job, str]] = {}
        self._lifelines: dict[int | None, set[Comm]] = defaultdict(set)
        self._cut_off: Counter[Any] = Counter()
        self._known_tasks = 0

    # Events

    async def start(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._migration = Migration(scheduler, self._job_of)
        scheduler.handlers["jobqueue_attend"] = self._attend

    async def before_close(self) -> None:
        await self.on_close()

    async def _attend(
        self, comm: Comm, tag: str, number: int | None, host: str, logs: Sequence[str]
    ) -> Status:
        """Serve a launcher's lifeline. A script that was submitted by hand has no number."""
        job = None if number is None else self._table.by_number.get(number)
        welcome = tag == self._tag and not self._table.closing
        if number is not None:
            welcome = welcome and job is not None and self.reconciler.launcher_arrived(job, host)
        if job and welcome:
            self._table.locate_logs(job, seen_from_job=logs)
        try:
            with suppress(OSError):
                if welcome:
                    self._lifelines[number].add(comm)
                # No worker starts until each node can, so that a job fails as a whole.
                awaited = self._table.options(job).nodes - job.launchers if job and welcome else -1
                if awaited == 0:
                    self.tell_launchers(number, "welcome")
                elif awaited < 0:
                    await comm.write("welcome" if welcome else "exit")
                while True:
                    message = await comm.read()
                    if job and welcome:
                        self.reconciler.job_signalled(job, message["signal"])
                    else:
                        await comm.write("exit")
        finally:
            self._lifelines[number].discard(comm)
            if not self._lifelines[number]:
                del self._lifelines[number]
            if job and welcome:
                self.reconciler.launcher_left(job)
        return Status.dont_reply

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        state = scheduler.workers[worker]
        self.identities[worker] = state.identity()
        tag, number = state.extra.get("jobqueue", (None, None))
        if tag != self._tag or number is None:
            self._table.changed()
            return
        job = self._table.by_number.get(number)
        if job is None or job.state is CANCELLING:
            scheduler.close_worker(worker)
            return
        self._members.setdefault(number, {})[worker] = state
        self._owners[worker] = job, str(state.name)
        self.reconciler.worker_arrived(job, str(state.name))

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        self.identities.pop(worker, None)
        if worker in self._owners:
            job, name = self._owners.pop(worker)
            del self._members[job.number][worker]
            if not self._members[job.number]:
                del self._members[job.number]
            self.reconciler.worker_left(job, name)

    def update_graph(self, scheduler: Scheduler, *args: Any, **kwargs: Any) -> None:
        self.last_activity = self._table.clock()
        self.on_graph()

    # The workforce

    def _workers(self, job: Job) -> list[WorkerState]:
        return list(self._members.get(job.number, {}).values())

    def _job_of(self, worker: WorkerState) -> Job | None:
        return self._owners[worker.address][0] if worker.address in self._owners else None

    def tick(self) -> bool:
        scheduler, now, silent = self.scheduler, time.time(), False
        busy = len(scheduler.tasks) > self._known_tasks  # scattering makes no graph
        self._known_tasks = len(scheduler.tasks)
        for worker in scheduler.workers.values():
            job = self._job_of(worker)
            if job and job.state is SUSPENDED:
                worker.last_seen = now  # or worker-ttl would remove it, and its data
            else:
                busy = busy or bool(worker.processing)
                silent = silent or bool(job and now - worker.last_seen > SILENCE)
        if busy:
            self.last_activity = self._table.clock()
        return silent

    def backlog(self) -> dict[Needs, Backlog]:
        return survey.backlog(self.scheduler)

    def unmet_needs(self) -> set[Needs]:
        return survey.unmet_needs(self.scheduler)

    def longest_task(self) -> float:
        return survey.longest_task(self.scheduler)

    def load(self, job: Job) -> Load:
        return survey.load(self.scheduler, self._workers(job))

    def holdings(self, job: Job) -> Holdings:
        return self._migration.holdings(self._workers(job))

    def _set_status(self, worker: WorkerState, status: Status) -> None:
        if worker.status not in (status, Status.init, Status.closing, Status.closed):
            self.scheduler.handle_worker_status_change(status, worker, "jobqueue")
            message = {
                "op": "worker-status-change",
                "status": status.name,
                "stimulus_id": "jobqueue",
            }
            self.scheduler.worker_send(worker.address, message)

    def set_paused(self, job: Job, paused: bool) -> None:
        # A worker would undo "paused" by itself, as soon as it saw that it has memory to spare.
        for worker in self._workers(job):
            self._set_status(worker, Status.closing_gracefully if paused else Status.running)

    def hand_over(self, job: Job, *, drop_tasks: bool) -> Holdings:
        self.set_paused(job, True)
        workers = self._workers(job)
        for worker in workers:
            if drop_tasks:
                self._release_tasks(worker)
            elif worker.processing:
                self.scheduler.worker_send(worker.address, {"op": "jobqueue-give-back"})
        return self._migration.move(workers)

    def _release_tasks(self, worker: WorkerState) -> None:
        releases: dict[Any, Any] = {task.key: "released" for task in worker.processing}
        self.scheduler.transitions(releases, "jobqueue-leave")

    def dismiss(self, job: Job, *, at_deadline: bool = False) -> None:
        self.set_paused(job, True)
        for worker in self._workers(job):
            if at_deadline:
                for task in list(self._cut_off_twice(job, worker)):
                    self._fail_for_walltime(job, worker, task)
            removal = self.scheduler.remove_worker(
                worker.address, expected=True, stimulus_id=f"jobqueue-dismiss-{job.number}"
            )
            self._table.spawn(_ignoring_result(removal))
        self.tell_launchers(job.number, "exit")

    def tell_launchers(self, number: int | None, word: str) -> None:
        for comm in self._lifelines.get(number, ()):
            self._table.spawn(_ignoring_result(comm.write(word)))

    def _cut_off_twice(self, job: Job, worker: WorkerState) -> Iterator[TaskState]:
        life = self._table.clock() - (job.started_at or 0)
        for key in [key for key in self._cut_off if key not in self.scheduler.tasks]:
            del self._cut_off[key]
        for task, seconds in worker.executing.items():
            if task in worker.processing:
                self._cut_off[task.key] += 1
                # A run that began just before the deadline says nothing about the task's length.
                if self._cut_off[task.key] > 1 and seconds > life / 4:
                    yield task

    def _fail_for_walltime(self, job: Job, worker: WorkerState, task: TaskState) -> None:
        limit = (job.deadline or self._table.clock()) - (job.started_at or 0)
        error = JobQueueError(
            f"Task {task.key!r} was cut off {self._cut_off.pop(task.key)} times by the end of a "
            f"job, which lasts about {limit:.0f} s. Raise walltime, or split the task."
        )
        consequences = self.scheduler.transition(
            task.key,
            "erred",
            exception=pickle.dumps(error),
            exception_text=repr(error),
            cause=task.key,
            stimulus_id="jobqueue-walltime",
            worker=worker.address,
        )
        self.scheduler.transitions(consequences, "jobqueue-walltime")


async def _ignoring_result(work: Any) -> None:
    with suppress(OSError):
        await work
