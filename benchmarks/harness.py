"""Run each measurement in a fresh process, take turns between the sides, and print the ratios."""

import importlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

OURS, PEER, RAW = "jobqueue", "dask_jobqueue", "raw"
CLASSES = {
    "slurm": "SLURMCluster",
    "sge": "SGECluster",
    "htcondor": "HTCondorCluster",
    "oar": "OARCluster",
}
# What each test scheduler needs, and what keeps its jobs in the queue.
OPTIONS = {"slurm": {}, "sge": {}, "htcondor": {"disk": "10MB"}, "oar": {}}
PARKED = {
    "slurm": {"queue": "parked"},
    "sge": {"queue": "parked.q"},
    "htcondor": {"job_extra_directives": {"requirements": "false"}},
    "oar": {"queue": "parked"},
}
_LIST_JOBS = {
    "slurm": "squeue -h -r -o %i",
    "sge": "qstat -g d | tail -n +3",
    "htcondor": "condor_q -allusers -af ProcId",
    "oar": "oarstat | tail -n +3",
}
_CALL = """
import importlib, json, sys
module, function, arguments = json.loads(sys.argv[1])
print("\\nresult", json.dumps(getattr(importlib.import_module(module), function)(*arguments)))
"""


def make_cluster(library, scheduler="slurm", **options):
    kind = getattr(importlib.import_module(library), CLASSES[scheduler])
    return kind(**{"cores": 1, "memory": "1GB", **OPTIONS[scheduler], **options})


def until(condition, pause=0.001, timeout=600):
    give_up_at = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > give_up_at:
            raise TimeoutError
        time.sleep(pause)


def timed(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def warm_memory(nbytes):
    """On a virtual machine, memory that has lain free is several times slower to touch."""
    subprocess.run([sys.executable, "-c", f"import numpy; numpy.ones({nbytes}, 'u1')"], check=True)


def shell(command, **keywords):
    done = subprocess.run(
        command, shell=True, check=True, capture_output=True, text=True, **keywords
    )
    return done.stdout


def in_queue(scheduler):
    return len(shell(_LIST_JOBS[scheduler]).splitlines())


def wait_for_empty_queue(scheduler):
    until(lambda: not in_queue(scheduler), pause=0.005)


def in_fresh_process(function, *arguments, user=None):
    """Call ``function`` in a new interpreter, with an empty home and working directory."""
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        (home / "benchmarks").symlink_to(Path(__file__).parent)
        if user:  # who may not be able to read the checkout
            (home / "benchmarks").unlink()
            shell(f"cp -r {Path(__file__).parent} {home} && chown -R {user} {home}")
        done = subprocess.run(
            [
                sys.executable,
                "-c",
                _CALL,
                json.dumps([function.__module__, function.__name__, arguments]),
            ],
            cwd=home,
            env={**os.environ, "HOME": folder},
            user=user,
            capture_output=True,
            text=True,
        )
    if done.returncode:
        raise RuntimeError(f"{function.__name__}{arguments} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.rpartition("\nresult ")[2].splitlines()[0])


def medians(function, sides, *arguments, repeat=3, user=None):
    """For each side, the median of each figure that ``function(side, *arguments)`` gives."""
    runs = {side: [] for side in sides}
    for _ in range(repeat):
        for side in sides:
            runs[side].append(in_fresh_process(function, side, *arguments, user=user))
    return {
        side: {name: statistics.median(run[name] for run in results) for name in results[0]}
        for side, results in runs.items()
    }


def heading(title):
    print(
        f"\n{title:<52}{'jobqueue':>10}{'peer':>10}{'ratio':>9}{'floor':>10}{'x floor':>9}",
        flush=True,
    )


def row(case, ours, peer=None, floor=None):
    def figure(value):
        return "-" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"

    ratio = f"{peer / ours:.1f}x" if peer is not None and ours else "-"
    over = f"{ours / floor:.1f}x" if floor else "-"
    print(
        f"  {case:<50}{figure(ours):>10}{figure(peer):>10}{ratio:>9}{figure(floor):>10}{over:>9}",
        flush=True,
    )


def table(results, prefix="", floors=None):
    """A row for each of our figures, beside the peer's and the floor of the same name."""
    floors = floors or results.get(RAW, {})
    for name, ours in results[OURS].items():
        row(prefix + name, ours, results.get(PEER, {}).get(name), floors.get(name))


def count_commands(*programs):
    """Put wrappers on the path, and give a function that tells how often they have run."""
    folder = Path(tempfile.mkdtemp(dir=Path.cwd()))
    calls = folder / "calls"
    calls.touch()
    for program in programs:
        (folder / program).write_text(
            f'#!/bin/sh\necho >>{calls}\nexec {shutil.which(program)} "$@"\n'
        )
        (folder / program).chmod(0o755)
    os.environ["PATH"] = f"{folder}:{os.environ['PATH']}"
    return lambda: calls.stat().st_size


def user_for(scheduler):
    """HTCondor takes no job from root."""
    return "condorjob" if scheduler == "htcondor" else None
