"""Stand-in commands for the schedulers that cannot be installed. They really run the scripts."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path

from support.standins.spool import Spool

COMMANDS = {
    "pbs": "qsub qstat qdel qhold qrls qsig pbsdsh",
    "torque": "qsub qstat qdel qhold qrls qsig pbsdsh",
    "moab": "msub showq canceljob mjobctl pbsdsh",
    "lsf": "bsub bjobs bkill bstop bresume",
}
_PROGRAM = """#!{python} -SE
import sys
sys.path.insert(0, {here!r})
import spool
spool.main({scheduler!r}, {command!r}, {folder!r})
"""


class Site:
    """One installation. Its queue ``parked`` never runs, and ``broken`` holds jobs by an error."""

    def __init__(self, scheduler, folder):
        self.folder = folder
        self.bin = folder / "bin"
        self.bin.mkdir()
        here = str(Path(__file__).parent)
        for command in COMMANDS[scheduler].split():
            names = {"scheduler": scheduler, "command": command, "folder": str(folder)}
            (self.bin / command).write_text(
                _PROGRAM.format(python=sys.executable, here=here, **names)
            )
            (self.bin / command).chmod(0o755)

    def set(self, **settings):
        """``down``, ``max_jobs``, ``max_array``, ``history``, or ``lose_answers`` (how many)."""
        with Spool.opened(self.folder) as spool:
            spool.settings.update(settings)

    @property
    def jobs(self):
        with Spool.opened(self.folder) as spool:
            return spool.jobs

    def live(self):
        return {job_id for job_id, job in self.jobs.items() if job["state"] != "ended"}

    def calls(self, command):
        """The arguments of each call of ``command`` so far."""
        with Spool.opened(self.folder) as spool:
            return [argv for name, *argv in spool.calls if name == command]

    def kill(self, job_id, cause):
        """End a job as the scheduler would for its ``walltime`` or its ``memory``."""
        with Spool.opened(self.folder) as spool:
            spool.kill(spool.jobs[job_id], cause)


@contextmanager
def installed(scheduler, folder, monkeypatch):
    site = Site(scheduler, folder)
    monkeypatch.setenv("PATH", f"{site.bin}{os.pathsep}{os.environ['PATH']}")
    try:
        yield site
    finally:
        for job_id in site.live():
            site.kill(job_id, "cancel")
