"""How the ranks of a runner find each other, and end with the status of the script's rank."""

import asyncio
import ctypes
import json
import os
import stat
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from distributed.comm import Comm, connect, listen
from distributed.security import Security

from jobqueue.access import folder
from jobqueue.errors import JobQueueError

FORMAT_VERSION = 1  # of the "jobqueue" entry in the scheduler file
STATUS_PATIENCE = 3.0  # for a file written on another node to show


class RunnerError(JobQueueError, RuntimeError):
    """The runner cannot start."""


class SchedulerFile:
    """Dask's scheduler file, in which a runner also says where its folder and its roll call are."""

    def __init__(self, path: Path, run: str | None) -> None:
        """``run`` tells this run's file from one left by an earlier run. With None, any will do."""
        self._path, self._run = path, run
        if run:  # each rank looks, so that none waits for a file that cannot come
            with suppress(OSError):
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
                raise RunnerError(
                    f"Cannot write to {path.parent}. Put scheduler_file where all nodes can."
                )

    def write(self, identity: dict[str, Any], **ours: Any) -> None:
        content = {**identity, "jobqueue": {"version": FORMAT_VERSION, "run": self._run, **ours}}
        folder.write_private(self._path, json.dumps(content))

    async def read(self, patience: float) -> dict[str, Any]:
        give_up_at = time.monotonic() + patience
        while time.monotonic() < give_up_at:
            with suppress(OSError, ValueError, KeyError):
                os.scandir(self._path.parent).close()  # or NFS remembers that it was missing
                content: dict[str, Any] = json.loads(self._path.read_text())
                if self._is_trusted() and (
                    not self._run or content["jobqueue"]["run"] == self._run
                ):
                    return content
            await asyncio.sleep(0.1)
        raise RunnerError(
            f"No scheduler wrote {self._path} within startup_timeout ({patience:g} s). "
            "If the nodes do not share that folder, set scheduler_file."
        )

    def _is_trusted(self) -> bool:
        """Whoever wrote the file chooses the scheduler, and so the code that workers run."""
        is_open = self._path.parent.stat().st_mode & stat.S_IWOTH
        return not is_open or self._path.stat().st_uid == os.getuid()


class RollCall:
    """What each rank stays connected to, on rank 0.

    It outlasts the Dask scheduler, since a script may go on, and fail, after closing its runner.
    A rank says "client" or "worker", may later say "close" or "failed", and is told its status.
    """

    def __init__(
        self, workers: int, has_client: bool, close_scheduler: Callable[[], Awaitable[None]]
    ) -> None:
        self.address = ""
        self.client_arrived, self.client_left = asyncio.Event(), asyncio.Event()
        self.client_closed = self.workers_failed = False
        self._workers_left = workers
        self._close_scheduler = close_scheduler
        self._untold = workers + has_client
        self._status: asyncio.Future[int] = asyncio.Future()
        self._all_told = asyncio.Event()

    async def open(self, address: str, security: Security) -> None:
        self._listener = listen(address, self._serve, **security.get_listen_args("scheduler"))
        await self._listener.start()
        self.address = self._listener.contact_address

    async def dismiss(self, status: int, patience: float) -> None:
        """Tell each rank its exit status, even one that is so slow that it has yet to arrive."""
        self._status.set_result(status)
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._all_told.wait(), patience)

    async def _serve(self, comm: Comm) -> None:
        with suppress(OSError):
            attend = self._attend_client if await comm.read() == "client" else self._attend_worker
            await asyncio.gather(attend(comm), self._tell(comm))
        comm.abort()

    async def _attend_client(self, comm: Comm) -> None:
        self.client_arrived.set()
        with suppress(OSError):
            while await comm.read() == "close":
                self.client_closed = True
                await self._close_scheduler()
                await comm.write("closed")
        self.client_left.set()

    async def _attend_worker(self, comm: Comm) -> None:
        """Close the scheduler rather than let a script wait for workers that will never come."""
        try:
            await comm.read()
            cause = "a worker could not start"
        except OSError:
            self._workers_left -= 1
            cause = "" if self._workers_left else "each worker has died"
        if cause and not (self._status.done() or self.client_closed or self.workers_failed):
            self.workers_failed = True
            print(f"jobqueue: {cause}, so the scheduler is closing.", file=sys.stderr)
            await self._close_scheduler()

    async def _tell(self, comm: Comm) -> None:
        with suppress(OSError):
            await comm.write(await self._status)
        self._untold -= 1
        if not self._untold:
            self._all_told.set()


async def attend(address: str, role: str, security: Security) -> Comm:
    comm: Comm = await connect(address, **security.get_connection_args(role))
    # A spare descriptor, so that nothing but the end of this process breaks the connection.
    os.dup(comm.stream.socket.fileno())  # type: ignore[attr-defined]
    await comm.write(role)
    return comm


def leave_exit_status(path: Path) -> None:
    """Have this process write its exit status to ``path``, as one byte, as it exits.

    Python tells its exit handlers no status, but the C library does: it calls
    ``handler(status, argument)``, which is how ``fputc`` is called.
    """
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "on_exit"):
        path.write_bytes(b"\0")  # srun still reports this rank's own status
        return
    libc.fopen.restype = ctypes.c_void_p
    if stream := libc.fopen(bytes(path), b"we"):
        libc.on_exit(libc.fputc, ctypes.c_void_p(stream))


async def read_exit_status(path: Path) -> int | None:
    """None if the process left none, as when it is killed."""
    for _ in range(30):
        with suppress(OSError, IndexError):
            return path.read_bytes()[-1]  # any earlier byte is from a forked child
        await asyncio.sleep(STATUS_PATIENCE / 30)
    return None
