"""The real reconciler on a simulated queue, at sizes that no test scheduler reaches."""

import asyncio
import gc
import logging
import sys
import time
import tracemalloc
from pathlib import Path

from benchmarks.harness import in_fresh_process

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support.simulation import simulate


def life(jobs, trace):
    """Scale up, renew every job once, halve, and close."""
    longest, run_callback = [0.0], asyncio.Handle._run

    def timed_callback(handle):
        started = time.thread_time()
        run_callback(handle)
        longest[0] = max(longest[0], time.thread_time() - started)

    async def scenario(world):
        world.last_activity = world.loop.time()
        world.scale(jobs)
        await asyncio.sleep(30)
        assert len(world.taking_work()) == jobs
        memory = tracemalloc.get_traced_memory()[0]
        await asyncio.sleep(50)
        assert world.started_jobs >= 2 * jobs
        world.scale(jobs // 2)
        await asyncio.sleep(10)
        assert await world.close() == {}
        return memory

    asyncio.Handle._run = timed_callback
    gc.freeze()  # the collector's pauses should count our objects, not those of imports
    if trace:
        tracemalloc.start()
    started = time.process_time()
    memory = simulate(scenario, limit=60, queue_delay=2)
    return time.process_time() - started, longest[0], memory


def replacements():
    """The memory in use after 10,000 and after 100,000 replacements, of 500 jobs at a time."""

    async def scenario(world):
        sizes = []
        world.scale(500)
        for count in (10_000, 100_000):
            while world.started_jobs < count:
                world.last_activity = world.loop.time()
                await asyncio.sleep(1)
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
        return sizes

    logging.disable(logging.WARNING)
    tracemalloc.start()
    return simulate(scenario, limit=20, queue_delay=1)


def main():
    print("\nSimulated queue: scale up, renew every job, halve, close")
    for jobs in (1_000, 10_000, 100_000):
        seconds, longest, _ = in_fresh_process(life, jobs, False)
        memory = in_fresh_process(life, jobs, True)[2]
        print(
            f"  {jobs:>7,} jobs: {seconds:6.2f} s of CPU, longest step {longest * 1000:4.0f} ms, "
            f"{memory / 2**20:6.1f} MiB",
            flush=True,
        )
    early, late = in_fresh_process(replacements)
    print(
        f"  after 10,000 replacements {early / 2**20:.1f} MiB, after 100,000 {late / 2**20:.1f} MiB"
    )
