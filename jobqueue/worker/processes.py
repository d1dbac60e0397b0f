"""Make worker processes by forking this one, so that Dask is imported once for all of them."""

import gc
import os
import shutil
import signal
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import forkserver, util
from typing import Any

import dask.config
import distributed.utils
import psutil

_LONGEST_SOCKET_FOLDER = 70  # a socket's whole path must fit in about 100 bytes
_helpers: set[int] = set()


@contextmanager
def fork_server(ignored_signals: Sequence[int]) -> Iterator[None]:
    """Have nannies get their workers from a copy of this process as it is now, free of threads.

    ``multiprocessing`` would start its fork server as a new interpreter, which would import
    everything again.
    """

    def fork_helper(executable: Any, argv: Sequence[str], keep: Sequence[int]) -> int:
        if pid := os.fork():
            _helpers.add(pid)
            return pid
        try:
            for signum in ignored_signals:  # nannies would take its death for their workers'
                signal.signal(signum, signal.SIG_IGN)
            bounds = [2, *sorted(fd for fd in keep if fd > 2), 1024]
            for low, high in zip(bounds, bounds[1:], strict=False):  # noqa: RUF007
                os.closerange(low + 1, high)
            exec(argv[argv.index("-c") + 1], {})
        finally:
            os._exit(0)

    usual_folder = tempfile.gettempdir()
    tempfile.tempdir = usual_folder if len(usual_folder) < _LONGEST_SOCKET_FOLDER else "/tmp"
    socket_folder = util.get_temp_dir()
    tempfile.tempdir = usual_folder
    dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"})
    distributed.utils._forkserver_preload_set = True  # or it imports pandas, to no purpose
    gc.freeze()  # or each child's collector would write to the shared pages, and so copy them
    gc.enable()
    spawn, util.spawnv_passfds = util.spawnv_passfds, fork_helper  # type: ignore[assignment]
    try:
        forkserver.set_forkserver_preload([])
        forkserver.ensure_running()
    finally:
        util.spawnv_passfds = spawn
    try:
        yield
    finally:
        util._run_finalizers(0)  # type: ignore[attr-defined]  # unlinks named semaphores
        shutil.rmtree(socket_folder, ignore_errors=True)


def kill_descendants() -> None:
    """End the workers and whatever their tasks started. The helpers exit with this process."""
    for child in psutil.Process().children(recursive=True):
        if child.pid not in _helpers:
            with suppress(psutil.Error):
                child.kill()
