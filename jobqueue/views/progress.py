"""One line that says what a wait for workers is waiting for, and goes when the wait ends."""

from __future__ import annotations

import os
import sys
import threading
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from jobqueue.errors import JobQueueError
from jobqueue.jobs import CANCELLING, DRAINING, ENDED, QUEUED, RUNNING
from jobqueue.snapshot import Snapshot
from jobqueue.views import summary

INTERVAL = 0.5

#: Replaces the line that it last drew. An empty line leaves nothing behind.
Draw = Callable[[str], None]


def line(snapshot: Snapshot, workers: int) -> str:
    """Such as "3 of 10 jobs running, 7 queued: Priority"."""
    groups = summary.groups(
        j for j in snapshot.jobs if j.state not in (DRAINING, CANCELLING, ENDED)
    )
    counts = Counter(group.state for group in groups for _ in group.jobs)
    total = max(counts.total(), sum(pool.target for pool in snapshot.pools))
    parts = [f"{counts.pop(RUNNING, 0):,} of {summary.counted(total, 'job')} running"]
    for state, count in counts.items():
        commonest = next(group for group in groups if group.state is state)
        reason = f": {commonest.reason}" if commonest.reason else ""
        outlook = summary.outlook(commonest, snapshot.time) if state is QUEUED else ""
        parts.append(f"{count:,} {state.lower()}{reason}" + f" ({outlook})" * bool(outlook))
    if not counts:
        parts.append(f"{snapshot.workers:,} of {summary.counted(workers, 'worker')} connected")
    problems = [pool.problem for pool in snapshot.pools if pool.problem]
    return " ".join(summary.printable(". ".join([", ".join(parts), *problems[:1]])).split())


def show(
    wait: Callable[[], Any], snapshot: Callable[[], Snapshot], workers: int, asynchronous: bool
) -> Any:
    """Call ``wait``, and show progress until it returns or, if asynchronous, has been awaited."""
    showing = _showing(lambda: line(snapshot(), workers))

    async def awaited(waiting: Awaitable[Any]) -> Any:
        with showing:
            return await waiting

    if asynchronous:
        return awaited(wait())
    with showing:
        return wait()


@contextmanager
def _showing(describe: Callable[[], str]) -> Iterator[None]:
    draw = _notebook() or _terminal()
    if draw is None:
        yield
        return
    done, drawing, shown = threading.Event(), threading.Lock(), ""

    def update(text: str) -> None:
        nonlocal shown
        with drawing, suppress(OSError):  # a terminal that has gone must not end the wait
            text = "" if done.is_set() else text
            if text != shown:
                draw(shown := text)

    def follow() -> None:
        with suppress(JobQueueError, RuntimeError):  # the cluster has gone, as the wait will say
            while not done.wait(INTERVAL):
                update(describe())

    # Jupyter sends a thread's output to the cell that started it, so the cluster's will not do.
    threading.Thread(target=follow, name="jobqueue-progress", daemon=True).start()
    try:
        yield
    finally:
        done.set()
        update("")


def _notebook() -> Draw | None:
    ipython = sys.modules.get("IPython")
    if ipython is None or not hasattr(ipython.get_ipython(), "kernel"):
        return None
    from IPython.display import display

    display_id, drawn = uuid.uuid4().hex, False

    def draw(text: str) -> None:
        nonlocal drawn
        display({"text/plain": text}, raw=True, display_id=display_id, update=drawn)
        drawn = True

    return draw


def _terminal() -> Draw | None:
    if not all(stream and stream.isatty() for stream in (sys.stdout, sys.stderr)):
        return None

    def draw(text: str) -> None:
        width = (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1
        # The cursor goes back to the start, so that a logged message overwrites the line.
        print(f"\r{text:{width}.{width}}", end="\r", file=sys.stderr, flush=True)

    return draw
