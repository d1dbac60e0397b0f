"""`JobQueueCluster`: the public face of a cluster."""

from __future__ import annotations

import asyncio
import atexit
import os
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import docrep
from distributed import Adaptive, Client, Scheduler, Security
from distributed.core import Status, rpc
from distributed.deploy import Cluster
from distributed.objects import SchedulerInfo
from distributed.utils import Log, NoOpAwaitable

from jobqueue.access import loader
from jobqueue.batch.dialect import OptionsT
from jobqueue.blueprint import Blueprint
from jobqueue.errors import OptionError
from jobqueue.jobs import CANCELLING, DRAINING, Job
from jobqueue.options import DEFAULT_POOL, Options, declare, values
from jobqueue.runtime import Runtime
from jobqueue.scaling import sizes
from jobqueue.snapshot import Snapshot

T = TypeVar("T")
Jobs = Job | str | int | Iterable[Job | str | int]

_docstrings = docrep.DocstringProcessor()
_open_clusters: dict[JobQueueCluster[Any], int] = {}  # each with the process that made it


class JobQueueCluster(Blueprint[OptionsT], Cluster):
    """A Dask cluster whose workers run in batch jobs.

    This class is abstract. A subclass gives at least ``submit_command``, ``cancel_command``,
    ``job_header`` and ``_job_id_from_submit_output``.

    Parameters
    ----------
    %(options)s
    """

    _runtime: Runtime

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "__init__" not in vars(cls) and "options_class" in vars(cls):

            def __init__(self: Any, *args: Any, **options: Any) -> None:
                parent: Any = super(cls, self)
                parent.__init__(*args, **options)

            __init__.__signature__ = declare.signature(cls.options_class)  # type: ignore[attr-defined]
            cls.__init__ = __init__  # type: ignore[method-assign]
        _document(cls)

    def __init__(self, n_workers: int = 0, **options: Any) -> None:
        self._configure({"n_workers": n_workers, **options})
        self._runtime = Runtime(self)
        loader.install()
        if self.options.n_workers:
            self._runtime.scale(
                DEFAULT_POOL, sizes.target(self.options, n_workers=self.options.n_workers)
            )
        Cluster.__init__(
            self, self.options.asynchronous, self.options.loop, True, self.contact.name
        )
        self._starting: asyncio.Task[None] | None = None
        if not self.called_from_running_loop:
            self._loop_runner.start()
            try:
                self.sync(self._start)
            except BaseException:
                self.close()
                raise

    # Life cycle

    async def _start(self) -> None:
        self._starting = self._starting or asyncio.create_task(self._start_once())
        await asyncio.shield(self._starting)

    async def _start_once(self) -> None:
        runtime = self._runtime
        self.status = Status.starting
        _open_clusters[self] = os.getpid()
        self._watcher = asyncio.create_task(self._tidy_when_closed())
        try:
            await runtime.start()
        except BaseException:
            await runtime.close()
            raise
        arguments = self.security.get_connection_args("client")
        self.scheduler_comm = rpc(runtime.scheduler.address, connection_args=arguments)
        self.scheduler_info = SchedulerInfo(
            runtime.scheduler.identity(), workers=runtime.plugin.identities
        )
        runtime.scheduler.set_metadata(keys=["cluster-manager-info"], value=self._cluster_info)
        self.status = Status.running

    async def _tidy_when_closed(self) -> None:
        await self._runtime.closed.wait()
        _open_clusters.pop(self, None)
        await Cluster._close(self)

    def __await__(self) -> Generator[Any, None, JobQueueCluster[OptionsT]]:
        """Start, and wait until the jobs that are wanted have been submitted."""

        async def started() -> JobQueueCluster[OptionsT]:
            await self._start()
            if self.options.asynchronous:
                await self._runtime.submitted()
            return self

        return started().__await__()

    async def _close(self) -> None:
        if self._starting is None:
            self.status = Status.closed
            return
        await asyncio.wait([self._starting])
        if self.status is not Status.closed:
            self.status = Status.closing
        # A client would otherwise spend half a minute trying to reconnect.
        clients = [
            c for c in list(Client._instances) if c.cluster is self and c.status == "running"
        ]
        await asyncio.gather(*(client._close() for client in clients), return_exceptions=True)
        await self._runtime.close()
        await self._watcher

    def close(self, timeout: float | None = None) -> Any:
        """End every job without draining it, and stop the scheduler."""
        closing = Cluster.close(self, timeout)
        if not self.asynchronous:
            self._loop_runner.stop()
        return closing

    def _on_loop(self, function: Callable[[], T]) -> T:
        async def call() -> T:
            return function()

        if self.status is Status.closed or self.called_from_running_loop:
            return function()
        result: T = self.sync(call, asynchronous=False)
        return result

    def _request(self, function: Callable[[], object]) -> Any:
        """Act at once. Code that is asynchronous may await the result, and need not."""
        self._on_loop(function)
        return NoOpAwaitable() if self.asynchronous else None

    def _when_started(self, method: Callable[..., Any], *args: Any) -> Any:
        async def call() -> Any:
            await self._start()
            return await method(*args)

        self._runtime.check_open()
        return self.sync(call)

    # Scaling

    def scale(
        self,
        n: int | None = None,
        jobs: int | None = None,
        memory: str | int | None = None,
        cores: int | None = None,
        *,
        pool: str | None = None,
    ) -> Any:
        """Set the size, and end adaptive scaling. Returns at once.

        Parameters
        ----------
        n : int
            Workers, rounded up to whole jobs. Overrides ``jobs``.
        jobs : int
            Jobs.
        memory : str
            Total memory, such as ``"1TB"``, rounded up to whole jobs.
        cores : int
            Total cores, rounded up to whole jobs.
        pool : str
            The pool to scale; by default, the cluster's own.
        """
        options = self._pool(pool)
        count = sizes.target(
            options, n=n, jobs=jobs if n is None else None, memory=memory, cores=cores
        )
        return self._request(lambda: self._runtime.scale(options.pool, count))

    def scale_up(self, n: int = 0, memory: str | None = None, cores: int | None = None) -> Any:
        """Set the size to ``n`` jobs."""
        return self.scale(jobs=n, memory=memory, cores=cores)

    def scale_down(self, workers: str | Iterable[str]) -> Any:
        """Drain the jobs of these workers, given by name or address, and lower the target."""
        names = [workers] if isinstance(workers, str) else list(workers)
        return self._request(lambda: self._runtime.stop_workers(names))

    def start_workers(self, n: int = 1, *, pool: str | None = None) -> Any:
        """Raise the target by ``n`` jobs, and give their ids once they are submitted."""
        options = self._pool(pool)
        return self._when_started(
            self._runtime.start_jobs, options.pool, sizes.target(options, jobs=n)
        )

    def stop_workers(self, ids: Jobs) -> Any:
        """Drain or cancel these jobs, and lower the target to match. Returns at once."""
        chosen = _ids(ids)
        return self._request(lambda: self._runtime.stop_jobs(chosen))

    def adapt(
        self, Adaptive: type[Adaptive] = Adaptive, *, pool: str | None = None, **kwargs: Any
    ) -> Adaptive:
        """Follow the load. A later call keeps the arguments of this one that it does not set.

        Parameters
        ----------
        minimum, maximum : int
            Limits in workers. Each also has a form that ends in ``_jobs``, ``_cores`` and
            ``_memory``. Minima round up to whole jobs, and maxima round down.
        maximum_queued : int, default 100
            The most jobs that may wait in the queue at once.
        interval, wait_count, target_duration
            As for ``distributed.Adaptive``.
        Adaptive : type
            A subclass of ``distributed.Adaptive``, whose ``target`` gives the workers wanted.
        pool : str
            The pool to adapt; by default, the cluster's own.
        """
        name = self._pool(pool).pool
        return self._on_loop(lambda: self._runtime.adapt(self, name, Adaptive, kwargs))

    @property
    def _adaptive(self) -> Adaptive | None:
        """Where Dask and its tools look for the default pool's ``Adaptive``."""
        return self._runtime.adaptives.get(DEFAULT_POOL)

    @_adaptive.setter
    def _adaptive(self, value: None) -> None:
        if self._adaptive:
            self._on_loop(lambda: self._runtime.stop_adapting(DEFAULT_POOL))

    def add_pool(self, name: str, **options: Any) -> None:
        """Add a kind of job, which inherits the options that it does not set."""
        declared = self._declare_pool(name, options)
        self._on_loop(lambda: self._runtime.add_pool(declared))

    def suspend(self, jobs: Jobs | None = None) -> Any:
        """Hold queued jobs and suspend running ones; by default, all. They keep their data."""
        return self._when_started(self._runtime.suspend, None if jobs is None else _ids(jobs))

    def resume(self, jobs: Jobs | None = None) -> Any:
        """Undo `suspend`, or a hold from outside; by default, for all jobs."""
        return self._when_started(self._runtime.resume, None if jobs is None else _ids(jobs))

    def wait_for_workers(self, n_workers: int, timeout: float | str | None = None) -> Any:
        """Wait until ``n_workers`` take tasks. Raises JobQueueError on failure or timeout."""
        try:
            count, seconds = values.whole(1, 10**9)(n_workers), values.duration(timeout or 0)
        except ValueError as error:
            raise OptionError(
                f"Invalid n_workers={n_workers!r} or timeout={timeout!r}: {error}."
            ) from None
        return self._when_started(self._runtime.wait_for_workers, count, seconds or None)

    # Looking

    def snapshot(self) -> Snapshot:
        """The cluster's pools, jobs and failures as they are now."""
        return self._on_loop(self._runtime.snapshot)

    @property
    def jobs(self) -> Mapping[str, Job]:
        """The live jobs, by the batch scheduler's id."""
        return self._runtime.table.by_id.copy()

    @property
    def ended_jobs(self) -> Mapping[str, Job]:
        """The last 1,000 jobs to have ended, by id."""
        return self._on_loop(lambda: dict(self._runtime.table.ended))

    @property
    def workers(self) -> Mapping[str, Job]:
        """The jobs that are submitted and not leaving, by the stem of their workers' names."""
        staying = (job for job in self.jobs.values() if job.state not in (DRAINING, CANCELLING))
        return {self._runtime.job_name(job): job for job in staying}

    @property
    def requested(self) -> set[str]:
        """The names of the workers that those jobs have, or will have."""
        return {name for job in self.workers.values() for name in self._runtime.worker_names(job)}

    @property
    def plan(self) -> set[str]:
        """As `requested`, with a stand-in name for each worker that is yet to be asked for."""
        pools = list(self._runtime.table.pools.values())
        wanted = sum(pool.goal.jobs * pool.options.workers_per_job for pool in pools)
        names = sorted(self.requested)[:wanted]
        return {*names, *(f"{self.name}-planned-{i}" for i in range(wanted - len(names)))}

    @property
    def observed(self) -> set[str]:
        """The names of the connected workers."""
        return {worker["name"] for worker in list(self.scheduler_info["workers"].values())}

    @property
    def scheduler(self) -> Scheduler:
        return self._runtime.scheduler

    @property
    def security(self) -> Security:
        return self._runtime.credentials.security

    @property
    def dashboard_link(self) -> str:
        return self._runtime.dashboard.link

    @property
    def job_name(self) -> str:
        return self.options.job_name

    @property
    def shared_temp_directory(self) -> Path | None:
        return self.options.shared_temp_directory

    async def _get_logs(
        self, cluster: bool = True, scheduler: bool = True, workers: Any = True
    ) -> Any:
        logs = await Cluster._get_logs(self, cluster, scheduler, workers)
        if cluster:
            table = self._runtime.table
            logs["Cluster"] = Log("\n".join(table.messages))
            logs.update({f"Job {job_id}": Log(text) for job_id, _, text in table.failed})
        return logs

    def __repr__(self) -> str:
        if not hasattr(self, "status"):
            return f"<{type(self).__name__}, not started>"
        text: str = self._on_loop(lambda: Cluster.__repr__(self))
        return text

    __eq__ = object.__eq__  # Dask compares clusters by name, which two of ours may share
    __hash__ = object.__hash__


def _document(cls: type[JobQueueCluster[Any]]) -> None:
    if cls.__doc__ and "%(options)s" in cls.__doc__:
        _docstrings.params["options"] = declare.parameters_doc(cls.options_class)
        _docstrings.dedent(cls)


_document(JobQueueCluster)
JobQueueCluster.__init__.__signature__ = declare.signature(Options)  # type: ignore[attr-defined]


def _ids(jobs: Jobs) -> list[str]:
    given = jobs if isinstance(jobs, Iterable) and not isinstance(jobs, str) else [jobs]
    return [job.id if isinstance(job, Job) else str(job) for job in given]


@atexit.register
def _close_open_clusters() -> None:
    for cluster, owner in list(_open_clusters.items()):
        if owner == os.getpid() and cluster.loop and cluster.loop.asyncio_loop.is_running():  # type: ignore[attr-defined]
            with suppress(Exception):  # its guardian takes over
                cluster.close()
