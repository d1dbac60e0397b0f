"""The floors: each scheduler's own commands, doing the same work with nothing around them."""

import os
import re
import shlex
import socket
import ssl
import subprocess
from itertools import groupby
from pathlib import Path

import numpy
from distributed import Security

from benchmarks.harness import timed, until, warm_memory

ARRAY_LIMIT = 1000
_SUBMIT = {
    "slurm": "sbatch --parsable {parked} --array=1-{count} --wrap='exec sleep 600'",
    "sge": "qsub -terse {parked} -t 1-{count} -o /dev/null -j y -b y sleep 600",
    "htcondor": "condor_submit -terse executable=/bin/sleep arguments=600 {parked} -queue {count}",
    "oar": "oarsub {parked} -l /core=1 --array {count} 'exec sleep 600'",
}
_PARKED = {
    "slurm": "-p parked",
    "sge": "-q parked.q",
    "htcondor": "requirements=false",
    "oar": "-q parked",
}
# Each gives the state, the reason and the times of every job.
_STATUS = {
    "slurm": "squeue --me -r -t all -O JobArrayID,State,Reason,exit_code,TimeLeft,StartTime",
    "sge": "qstat -xml -r",
    "htcondor": "condor_q -af ClusterId ProcId JobStatus HoldReason JobCurrentStartDate",
    "oar": "oarstat -fJ",
}
_LIST_RUNNING = {
    "slurm": "squeue -h -t R",
    "sge": "qstat -s r",
    "htcondor": "condor_q -run -af ProcId",
    "oar": "oarstat --sql \"state='Running'\"",
}


def _run(command):
    return subprocess.check_output(
        shlex.split(command), stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, text=True
    )


def submit(scheduler, count, parked=True):
    """Gives each job as its array, its index from 1 or its own id, and the array's size."""
    jobs = []
    for first in range(0, count, ARRAY_LIMIT):
        size = min(ARRAY_LIMIT, count - first)
        out = _run(_SUBMIT[scheduler].format(count=size, parked=_PARKED[scheduler] * parked))
        own = re.findall(r"OAR_JOB_ID=(\d+)", out)
        array = own[0] if own else re.match(r"\d+", out)[0]
        jobs += [(array, index, size) for index in own or range(1, size + 1)]
    return jobs


def cancel(scheduler, jobs):
    """One command, which names a whole array where it can. ``jobs`` are consecutive."""
    words = []
    for (array, size), members in groupby(jobs, lambda job: job[::2]):
        indices = [index for _, index, _ in members]
        if scheduler == "oar":
            words += indices
        elif len(indices) == size:
            words.append(array)
        elif scheduler == "htcondor":
            words += [f"{array}.{index - 1}" for index in indices]
        else:
            form = "{}_[{}-{}]" if scheduler == "slurm" else "{}.{}-{}"
            words.append(form.format(array, indices[0], indices[-1]))
    program = {"slurm": "scancel", "sge": "qdel", "htcondor": "condor_rm", "oar": "oardel"}
    if words:
        _run(" ".join([program[scheduler], *words]))


def status(scheduler):
    return _run(_STATUS[scheduler])


def running_job(scheduler):
    jobs = submit(scheduler, 1, parked=False)
    until(lambda: _run(_LIST_RUNNING[scheduler]).strip(), pause=0.1)
    return jobs


def tls_transfer(blocks, size):
    """The seconds in which another process sends these blocks, each to be kept."""
    files = Security.temporary()
    Path("tls.pem").write_text(files.tls_worker_key + files.tls_worker_cert)
    sending, receiving = (
        ssl.SSLContext(p) for p in (ssl.PROTOCOL_TLS_SERVER, ssl.PROTOCOL_TLS_CLIENT)
    )
    sending.load_cert_chain("tls.pem")
    receiving.check_hostname = False
    receiving.load_verify_locations("tls.pem")
    listener = socket.create_server(("127.0.0.1", 0))
    if not os.fork():
        data = [numpy.random.bytes(size) for _ in range(blocks)]
        with sending.wrap_socket(listener.accept()[0], server_side=True) as connection:
            for block in data:
                connection.sendall(block)
            connection.recv(1)
        os._exit(0)
    with receiving.wrap_socket(socket.create_connection(listener.getsockname())) as connection:
        kept, stream = [numpy.empty(size, "u1") for _ in range(blocks)], connection.makefile("rb")
        warm_memory(blocks * size)
        seconds = timed(lambda: [stream.readinto(block.data) for block in kept])
        connection.sendall(b"!")
    os.wait()
    return seconds
