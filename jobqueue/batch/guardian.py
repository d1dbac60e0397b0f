"""A tiny process that cleans up if this one ends without closing its cluster."""

import base64
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import cloudpickle

# A shell does the waiting, and Python starts only if there is something to do. The subshell is
# an orphan, so that whatever kills this process and its children spares it.
_WAIT = """
exec 3<&0
(
    trap '' HUP INT TERM
    while read -r line; do order=$line; done <&3
    [ -z "$order" ] || printf %s "$order" | "$0" -c "$1"
) &
"""
_OBEY = "import base64, pickle, sys; pickle.loads(base64.b64decode(sys.stdin.read()))()"

_pipes: set[int] = set()


def _drop_pipes() -> None:
    """A forked child must not keep a guardian waiting after its parent has gone."""
    while _pipes:
        os.close(_pipes.pop())


os.register_at_fork(after_in_child=_drop_pipes)


def same_imports() -> dict[str, str]:
    """An environment in which a new interpreter finds the modules that this one does."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


class Guardian:
    """Calls ``order`` when its pipe closes, as it does however this process ends."""

    def __init__(self, order: Callable[[], object], log: Path) -> None:
        line = base64.b64encode(cloudpickle.dumps(order)) + b"\n"
        listening, self._pipe = os.pipe()
        _pipes.add(self._pipe)
        with open(listening, "rb") as stdin, log.open("ab") as output:
            subprocess.run(
                ["/bin/sh", "-c", _WAIT, sys.executable, _OBEY],
                stdin=stdin,
                stdout=output,
                stderr=output,
                env=same_imports(),
                start_new_session=True,
                check=True,
            )
        with open(self._pipe, "wb", closefd=False) as pipe:
            pipe.write(line)

    def release(self, *, clean_up: bool) -> None:
        """Let the guardian go, having it carry out its order first if ``clean_up``."""
        if self._pipe in _pipes:
            _pipes.remove(self._pipe)
            with suppress(OSError):
                os.write(self._pipe, b"" if clean_up else b"\n")
            os.close(self._pipe)
