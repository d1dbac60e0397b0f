"""A running cluster: the Dask scheduler and the reconciler, on one event loop."""

from __future__ import annotations

import asyncio
import logging
import sys
import threading
import time
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import reduce
from typing import Any, cast

import dask.config
from distributed import Scheduler
from distributed.utils import silence_logging_cmgr

from jobqueue.access import addresses, folder
from jobqueue.access.credentials import Credentials
from jobqueue.access.dashboard import Dashboard
from jobqueue.access.record import Record, remove_record
from jobqueue.batch.guardian import Guardian
from jobqueue.blueprint import Blueprint
from jobqueue.errors import JobQueueError, OptionError
from jobqueue.jobs import Job
from jobqueue.options import Options
from jobqueue.scaling import sizes, suspension, waiting
from jobqueue.scaling.adaptive import JobAdaptive, make_adaptive
from jobqueue.scaling.failures import indented
from jobqueue.scaling.planner import Goal
from jobqueue.scaling.plugin import ClusterPlugin
from jobqueue.scaling.reconciler import Reconciler
from jobqueue.scaling.shutdown import EPILOGUE_PATIENCE, shut_down
from jobqueue.scaling.table import Table
from jobqueue.snapshot import Snapshot

logger = logging.getLogger("jobqueue")


class Runtime:
    """Its methods are to be called on the cluster's event loop."""

    scheduler: Scheduler

    def __init__(self, blueprint: Blueprint[Any]) -> None:
        self._blueprint = blueprint
        self._options: Options = blueprint.options
        self.credentials = Credentials(self._options, blueprint.folder)
        self.dashboard = Dashboard(self._options.scheduler_options)
        self.table = Table(blueprint.batch_system(), time.time)
        self.plugin = ClusterPlugin(self.table, blueprint.tag)
        self.reconciler = self.plugin.reconciler = Reconciler(
            self.table, self.plugin, blueprint.folder
        )
        self.adaptives: dict[str, JobAdaptive] = {}
        #: Set once the cluster has closed, at whoever's request.
        self.closed = asyncio.Event()
        self._cleanup = ExitStack()
        self._guardian: Guardian | None = None
        self._ending_jobs: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._jobs_left: Mapping[str, str] = {}
        self._graph_arrived = False
        for options in blueprint.pool_options.values():
            self.table.add_pool(options)

    async def start(self) -> None:
        blueprint = self._blueprint
        folder.create(blueprint.folder)
        for options in blueprint.pool_options.values():
            _make_log_directory(options)
        self._guardian = self._post_guardian()
        self.credentials.write()
        await self._start_scheduler()
        found = addresses.candidates(self.scheduler)
        blueprint.contact = replace(
            blueprint.contact, address=found[0], flags=self.credentials.elsewhere
        )
        environ = dask.config.get("distributed.nanny.pre-spawn-environ")
        settings = {
            "tag": blueprint.tag,
            "addresses": found,
            "tls": self.credentials.staged,
            "environ": {name: str(value) for name, value in environ.items() if value is not None},
        }
        folder.stage_launcher(blueprint.folder, settings)
        self._save_record([self.scheduler.address, *found])
        threading.Thread(target=folder.prune, args=[blueprint.folder.parent], daemon=True).start()
        self.table.spawn(self.reconciler.run())

    def _post_guardian(self) -> Guardian:
        log = self._blueprint.folder / "guardian.log"
        try:
            return Guardian(self._blueprint.twin().clean_up, log)
        except Exception:  # a class from a notebook may hold what cannot be pickled
            return Guardian(self._blueprint.twin(_importable(type(self._blueprint))).clean_up, log)

    async def _start_scheduler(self) -> None:
        options = self._options
        if options.silence_logs:
            self._cleanup.enter_context(silence_logging_cmgr(level=options.silence_logs))
        self.plugin.on_graph, self.plugin.on_close = self._on_graph, self._on_scheduler_close
        arguments = {
            **addresses.listening_options(
                options, self.credentials.protocol, self._blueprint.default_host
            ),
            **self.dashboard.scheduler_options,
            "security": self.credentials.security,
            "plugins": [*options.scheduler_options.get("plugins", ()), self.plugin],
        }
        try:
            self.scheduler = (options.scheduler_cls or Scheduler)(**arguments)
        except (TypeError, ValueError) as error:
            raise OptionError(
                f"The Dask scheduler cannot use scheduler_options: {error}"
            ) from error
        self.dashboard.guard(self.scheduler)
        try:
            await self.scheduler
        except RuntimeError as error:
            cause = error.__cause__ or error
            raise JobQueueError(f"The Dask scheduler could not start: {cause}") from cause
        self.dashboard.publish(self.scheduler)

    def _save_record(self, found: list[str]) -> None:
        blueprint, kind = self._blueprint, _importable(type(self._blueprint))
        record = Record(
            tag=blueprint.tag,
            name=blueprint.contact.name,
            type=f"{kind.__module__}:{kind.__qualname__}",
            folder=str(blueprint.folder),
            addresses=list(dict.fromkeys(found)),
            credentials=self.credentials.for_clients,
            options={name: s.value for name, s in blueprint.twin().options.settings.items()},
        )
        try:
            record.save()
        except OSError as error:
            logger.warning("Other processes will not find this cluster: %s", error)

    # Scaling

    def scale(self, pool: str, jobs: int) -> None:
        self.check_open()
        self.stop_adapting(pool)
        self.reconciler.request(self.table.pool(pool), Goal(jobs))

    async def start_jobs(self, pool: str, count: int) -> list[str]:
        self.scale(pool, self.table.pool(pool).goal.jobs + count)
        return await waiting.for_ids(self.table, self.table.pool(pool), count) if count else []

    def stop_jobs(self, ids: Collection[str]) -> None:
        self.reconciler.stop_jobs(self._find(ids))

    def stop_workers(self, workers: Collection[Any]) -> None:
        """Give up the jobs of workers that are named, or given by address."""
        known = self.plugin.identities
        names = {str(known[w]["name"] if w in known else w) for w in workers}
        jobs = [
            job
            for job in self.table.by_number.values()
            if not names.isdisjoint([*job.workers, *self.worker_names(job), self.job_name(job)])
        ]
        self.reconciler.stop_jobs(jobs)

    def adapt(
        self, cluster: Any, pool: str, kind: type, arguments: Mapping[str, Any]
    ) -> JobAdaptive:
        self.check_open()
        chosen = self.table.pool(pool)
        if earlier := self.adaptives.get(pool):
            arguments = sizes.updated(earlier.arguments, arguments)
        limits = sizes.limits(chosen.options, arguments)
        adaptive = make_adaptive(kind, cluster, self.reconciler, chosen, limits, arguments)
        self.stop_adapting(pool)
        self.adaptives[pool] = adaptive
        self.reconciler.request(chosen, replace(chosen.goal, adaptive_maximum=limits.maximum))
        self._on_graph()
        return adaptive

    def stop_adapting(self, pool: str) -> None:
        if adaptive := self.adaptives.pop(pool, None):
            adaptive.stop(reason="replaced by a newer request")

    def _on_graph(self) -> None:
        """Adapt at once to new tasks, and not at the next interval."""

        async def adapt_all() -> None:
            await asyncio.sleep(0.02)  # a loop of submit() calls makes one array
            self._graph_arrived = False
            for adaptive in list(self.adaptives.values()):
                if adaptive.state == "running":
                    await adaptive.adapt()

        starved = any(len(self.table.pools[name].jobs) == 0 for name in self.adaptives)
        if starved and not self._graph_arrived and not self.table.closing:
            self._graph_arrived = True
            self.table.spawn(adapt_all())

    def add_pool(self, options: Options) -> None:
        _make_log_directory(options)
        self.table.add_pool(options)

    async def suspend(self, ids: Collection[str] | None) -> None:
        await self.submitted()
        await suspension.suspend(self.reconciler, self._find(ids))

    async def resume(self, ids: Collection[str] | None) -> None:
        await suspension.resume(self.reconciler, self._find(ids))

    async def submitted(self) -> None:
        """Wait until each job that is wanted has been put to the batch scheduler."""
        if not self.table.closing:
            self.reconciler.step()
        if submissions := [p.submitting for p in self.table.pools.values() if p.submitting]:
            await asyncio.wait(submissions)

    async def wait_for_workers(self, count: int, timeout: float | None) -> None:
        def connected() -> tuple[int, int]:
            return len(self.scheduler.running), len(self.scheduler.workers)

        await waiting.for_workers(self.table, count, timeout, connected)

    def _find(self, ids: Collection[str] | None) -> list[Job]:
        table = self.table
        if ids is None:
            return list(table.by_id.values())
        if unknown := [i for i in ids if i not in table.by_id and i not in table.ended]:
            raise OptionError(f"This cluster has no job {unknown[0]!r}.")
        return [table.by_id[i] for i in dict.fromkeys(ids) if i in table.by_id]

    def check_open(self) -> None:
        if self.table.closing:
            raise JobQueueError("The cluster is closed.")

    def snapshot(self) -> Snapshot:
        table, contact = self.table, self._blueprint.contact
        minima = {name: adaptive.limits.minimum for name, adaptive in self.adaptives.items()}
        jobs = list(table.by_number.values())
        started = hasattr(self, "scheduler")
        return Snapshot(
            name=contact.name,
            type=type(self._blueprint).__name__,
            status="closed" if table.closing else "running" if started else "created",
            address=self.scheduler.address_safe if started else "",
            dashboard_link=self.dashboard.link,
            time=table.clock(),
            pools=[pool.snapshot(minima.get(name, 0)) for name, pool in table.pools.items()],
            jobs=jobs,
            failures=list(table.failed),
            workers=len(self.plugin.identities),
            threads=sum(worker["nthreads"] for worker in self.plugin.identities.values()),
            core_hours=(table.core_seconds + sum(map(table.spent, jobs))) / 3600,
            timeline=list(table.timeline),
        )

    def job_name(self, job: Job) -> str:
        return f"{self._blueprint.contact.name}-{job.number}"

    def worker_names(self, job: Job) -> list[str]:
        """What the job's workers are, or will be, called."""
        options = self.table.options(job)
        ranks = (options.nodes, len(options.worker_threads))

        def extend(names: list[str], count: int) -> list[str]:
            return [f"{name}-{i}" for name in names for i in range(count)] if count > 1 else names

        return reduce(extend, ranks, [self.job_name(job)])

    # Closing

    async def close(self) -> None:
        self._closing = self._closing or asyncio.create_task(self._close())
        await asyncio.shield(self._closing)

    async def _on_scheduler_close(self) -> None:
        """The scheduler may close first, at a client's request or when it has been idle."""
        self._closing = self._closing or asyncio.create_task(self._close())
        await self._end_jobs_once()

    def _end_jobs_once(self) -> asyncio.Task[None]:
        self._ending_jobs = self._ending_jobs or asyncio.create_task(self._end_jobs())
        return self._ending_jobs

    async def _end_jobs(self) -> None:
        for pool in list(self.adaptives):
            self.stop_adapting(pool)
        # Dask would report each result that goes with the workers as a loss.
        dask_logger = logging.getLogger("distributed.scheduler")
        dask_logger.addFilter(quiet := lambda record: "Removing worker" not in str(record.msg))
        self._cleanup.callback(dask_logger.removeFilter, quiet)
        self.plugin.dismiss_launchers(None)
        has_epilogue = any(p.options.job_script_epilogue for p in self.table.pools.values())
        patience = self.table.batch.close_patience or self._options.command_timeout + 10
        self._jobs_left = await shut_down(
            self.reconciler, patience + EPILOGUE_PATIENCE * has_epilogue
        )

    async def _close(self) -> None:
        blueprint, finished = self._blueprint, False
        try:
            await self._end_jobs_once()
            finished = not self._jobs_left
            if hasattr(self, "scheduler"):
                await self.scheduler.close()
        finally:
            folder.remove_credentials(blueprint.folder)
            if finished:
                failed = bool(self.table.failed) or any(p.error for p in self.table.pools.values())
                folder.retire(blueprint.folder, failed=failed)
                remove_record(blueprint.tag)
            elif self._jobs_left:
                words = "\n".join(list(dict.fromkeys(self._jobs_left.values()))[:5])
                message = (
                    f"These jobs could not be cancelled: {', '.join(list(self._jobs_left)[:200])}. "
                    f"A background process will keep trying.\n{indented(words)}"
                )
                self.table.say(logging.ERROR, message)
            if self._guardian:
                self._guardian.release(clean_up=not finished)
            self._cleanup.close()
            self.closed.set()


def _make_log_directory(options: Options) -> None:
    try:
        if options.log_directory:
            options.log_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OptionError(f"Cannot make {options.quote('log_directory')}: {error}") from None


def _importable(kind: type[Any]) -> type[Any]:
    """The nearest class in ``kind``'s ancestry that another process can import."""
    for ancestor in kind.__mro__:
        with suppress(KeyError, AttributeError):
            module = sys.modules[ancestor.__module__]
            if module.__name__ != "__main__" and getattr(module, ancestor.__qualname__) is ancestor:
                return cast("type[Any]", ancestor)
    return kind
