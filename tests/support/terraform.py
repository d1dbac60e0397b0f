"""What the tests of the Terraform back end share."""

import shutil
from contextlib import suppress
from pathlib import Path

import psutil

EXAMPLE = Path(__file__).parents[2] / "examples" / "terraform"
SMALL = {"terraform_dir": EXAMPLE, "cores": 1, "memory": "1GB"}
AZURE_SUBNET = (
    "/subscriptions/00000000-0000-0000-0000-000000000000/resourceGroups/networks"
    "/providers/Microsoft.Network/virtualNetworks/main/subnets/workers"
)


def folders(cluster_folder):
    """The names of the machines, and of a cloud's base, that are recorded on disk."""
    return {path.parent.name for path in cluster_folder.glob("terraform/*/jobqueue.record.json")}


def processes(tag):
    """The example module's running machines, by name."""
    found = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            script = Path(process.cmdline()[-1]) if process.cmdline() else Path()
            if script.name == "startup.sh" and script.parent.name.startswith(tag):
                found.setdefault(script.parent.name, process)
    return found


def example_with(folder, more):
    """A copy of the example module, with more configuration."""
    shutil.copytree(EXAMPLE, folder)
    (folder / "more.tf").write_text(more)
    return folder


def recording_program(folder):
    """The real OpenTofu, and a function that gives the command line of each run so far."""
    program, calls = folder / "recording-tofu", folder / "calls"
    program.write_text(f'#!/bin/sh\necho "$@" >>{calls}\nexec tofu "$@"\n')
    program.chmod(0o755)
    calls.touch()
    return program, lambda: [line.split() for line in calls.read_text().splitlines()]
