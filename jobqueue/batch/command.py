"""Run one command: with no shell, with a time limit, and without blocking the event loop."""

from __future__ import annotations

import asyncio
import os
import shlex
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, cast

from jobqueue.errors import JobQueueError

MAX_OUTPUT = 256 * 2**20


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    stdin: str | None = None
    #: Changes to the environment. None removes a variable.
    env: Mapping[str, str | None] = field(default_factory=dict)

    def behind(self, prefix: Sequence[str]) -> Command:
        """This command with ``prefix`` before it."""
        argv = list(self.argv)
        if any(os.path.basename(word).endswith("ssh") for word in prefix):
            # ssh joins its arguments for a remote shell, and passes no environment.
            settings = [f"{k}={shlex.quote(v)}" for k, v in self.env.items() if v is not None]
            argv = [*(["env", *settings] if settings else []), *map(shlex.quote, argv)]
        return Command([*prefix, *argv], self.stdin, self.env)


@dataclass(frozen=True)
class Answer:
    program: str
    returncode: int
    stdout: str
    stderr: str = ""

    @property
    def words(self) -> str:
        """What the command said, short enough for a message."""
        said = "\n".join(filter(None, [self.stdout[-4000:].strip(), self.stderr[-4000:].strip()]))
        return said[-2000:] or f"{self.program} exited with status {self.returncode} and no output"

    def checked(self) -> str:
        """Its output, if it succeeded."""
        if self.returncode:
            raise JobQueueError(self.words)
        return self.stdout


class CommandTimeoutError(JobQueueError):
    """A command was killed, so what it did is unknown."""


class _Collector(asyncio.SubprocessProtocol):
    def __init__(self) -> None:
        self.output = {1: bytearray(), 2: bytearray()}
        self.exited = asyncio.Event()
        self.closed = asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if len(self.output[fd]) < MAX_OUTPUT:
            self.output[fd] += data

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


async def run(command: Command, timeout: float, stdout: IO[bytes] | None = None) -> Answer:
    """Run ``command``. Output that goes to the file ``stdout`` outlives this process."""
    program = command.argv[0]
    environment = {k: v for k, v in {**os.environ, **command.env}.items() if v is not None}
    try:
        transport, collector = await asyncio.get_running_loop().subprocess_exec(
            _Collector,
            *command.argv,
            stdin=subprocess.DEVNULL if command.stdin is None else subprocess.PIPE,
            stdout=stdout or subprocess.PIPE,
            env=environment,
            start_new_session=True,  # so that Ctrl-C does not reach it
        )
    except OSError as error:
        raise JobQueueError(
            f"Could not run {program}: {error.strerror}. "
            "If the scheduler's commands are on another host, set command_prefix='ssh HOST'."
        ) from None
    try:
        if command.stdin is not None:
            pipe = cast(asyncio.WriteTransport, transport.get_pipe_transport(0))
            pipe.write(command.stdin.encode())
            pipe.close()
        await asyncio.wait_for(collector.exited.wait(), timeout)
        with suppress(asyncio.TimeoutError):  # a daemon that it left may keep the pipes open
            await asyncio.wait_for(collector.closed.wait(), 0.5)
    except asyncio.TimeoutError:
        raise CommandTimeoutError(f"{program} did not answer in {timeout:g} s") from None
    finally:
        if not collector.exited.is_set():
            with suppress(OSError):
                os.killpg(transport.get_pid(), signal.SIGKILL)
        transport.close()
    if len(collector.output[1]) >= MAX_OUTPUT:
        raise JobQueueError(f"{program} printed more than {MAX_OUTPUT // 2**20} MiB")
    if stdout:
        stdout.seek(0)
        collector.output[1] += stdout.read(MAX_OUTPUT)
    out, err = (collector.output[fd].decode(errors="replace") for fd in (1, 2))
    return Answer(program, transport.get_returncode() or 0, out, err)
