"""One folder with a configuration and its state, recorded for as long as it may cost money."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import shlex
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from jobqueue.access.folder import write_private
from jobqueue.backends.terraform.program import Terraform
from jobqueue.errors import JobQueueError

logger = logging.getLogger("jobqueue")

FORMAT_VERSION = 1
RECORD = "jobqueue.record.json"
PLAN = "jobqueue.plan"
VARIABLES = "jobqueue.tfvars.json"
#: Each file's name, with what it holds as JSON.
Files = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Entry:
    """All that another process needs to destroy a stack."""

    program: str
    log: str
    #: The job's number, or None for what the machines share.
    number: int | None = None
    #: Whether ``destroy`` first looks at what exists, and so depends on the data sources.
    refresh: bool = True
    #: Seconds that an ``apply`` gets to finish before it is interrupted.
    patience: float = 0
    created: float = field(default_factory=time.time)
    version: int = FORMAT_VERSION


class Stack:
    def __init__(self, path: Path, entry: Entry) -> None:
        self.path = path
        self.name = path.name
        self.entry = entry
        self.terraform = Terraform(entry.program, path, Path(entry.log))

    @classmethod
    def recorded(cls, workspace: Path) -> Iterator[Stack]:
        """Raises JobQueueError for a record that it cannot read, which is not to be passed over."""
        for record in sorted(workspace.glob(f"*/{RECORD}")):
            try:
                content = json.loads(record.read_bytes())
                if content["version"] > FORMAT_VERSION:
                    raise ValueError("a later release of jobqueue wrote it")
                yield cls(record.parent, Entry(**content))
            except FileNotFoundError:  # it has just been destroyed
                continue
            except (OSError, ValueError, TypeError, KeyError) as error:
                raise JobQueueError(f"Cannot read {record}: {error}") from None

    @property
    def age(self) -> float:
        return time.time() - self.entry.created

    def write(self, files: Files) -> None:
        self.path.mkdir(mode=0o700, exist_ok=True)
        for name, content in files.items():
            write_private(self.path / name, json.dumps(content, indent=2))

    def copy_from(self, base: Stack) -> None:
        """Start from the configuration of ``base``, and use the providers that it has set up."""
        its_own = shutil.ignore_patterns(".terraform", "*.tfstate*", RECORD, PLAN)
        shutil.copytree(base.path, self.path, ignore=its_own)
        (self.path / ".terraform").symlink_to(f"../{base.name}/.terraform")

    def record(self) -> None:
        """Comes before `apply`, and is on disk before it returns in case the host dies."""
        self.write({RECORD: asdict(self.entry)})
        for path in (self.path / VARIABLES, self.path / RECORD, self.path):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    async def apply(self, plan: str | None = None) -> None:
        await self.terraform.run(
            "apply", "-json", "-auto-approve", plan or f"-var-file={VARIABLES}"
        )

    async def stop(self) -> None:
        await self.terraform.stop(self.entry.patience)

    async def destroy(self) -> None:
        """After `stop`: destroy what was made, and only then remove the folder."""
        if (self.path / ".terraform.tfstate.lock.info").exists():
            logger.warning(
                "Terraform was killed at work on %s, so its state may be incomplete. Look for "
                "anything of that name that is left.",
                self.name,
            )
        flags = [f"-var-file={VARIABLES}", f"-refresh={str(self.entry.refresh).lower()}"]
        try:
            if (self.path / "errored.tfstate").exists():
                raise JobQueueError("Its latest state is in errored.tfstate: 'state push' that.")
            try:
                await self.terraform.run("destroy", "-json", "-auto-approve", *flags)
            except JobQueueError:
                if not self._is_empty():  # what kept apply from starting stops destroy too
                    raise
        except JobQueueError as error:
            command = shlex.join([*self.terraform.command, "destroy", *flags])
            raise JobQueueError(
                f"{self.name} could not be destroyed, and may be costing money.\n"
                f"{str(error)[:2000]}\n"
                f"To try again, run 'jobqueue clean' once the cluster has closed, or:\n{command}"
            ) from None
        await self.discard()

    def _is_empty(self) -> bool:
        state = self.path / "terraform.tfstate"
        with suppress(OSError, ValueError, KeyError):
            if not state.exists():
                return True
            return all(r["mode"] == "data" for r in json.loads(state.read_bytes())["resources"])
        return False

    async def discard(self) -> None:
        (self.path / RECORD).unlink(missing_ok=True)
        await asyncio.to_thread(shutil.rmtree, self.path, ignore_errors=True)
