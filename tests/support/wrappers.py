"""Wrap a scheduler's real commands, to count their calls and to inject faults."""

import os
import shlex
import shutil


class Wrappers:
    def __init__(self, folder, monkeypatch, *programs):
        self.folder = folder
        self.real = {program: shutil.which(program) for program in programs}
        folder.mkdir()
        for program in programs:
            self.restore(program)
        monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    def replace(self, program, body):
        """Run the shell text ``body`` in place of ``program``. In it, ``real`` is the program."""
        draft = self.folder / f"{program}.draft"
        draft.write_text(
            "#!/bin/bash\n"
            f"here={shlex.quote(str(self.folder))}\n"
            f'echo "$*" >>"$here/{program}.calls"\n'
            f'real() {{ {self.real[program]} "$@"; }}\n'
            f"{body}\n"
        )
        draft.chmod(0o755)
        draft.replace(self.folder / program)

    def restore(self, program):
        self.replace(program, 'real "$@"')

    def calls(self, program):
        path = self.folder / f"{program}.calls"
        return path.read_text().splitlines() if path.exists() else []
