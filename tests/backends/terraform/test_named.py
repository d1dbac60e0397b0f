"""The life of named machines, on the command line."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import output, until
from support.terraform import EXAMPLE, folders, processes

from jobqueue.access.record import records

pytestmark = pytest.mark.usefixtures("tofu")


def cli(*words):
    return output(Path(sys.executable).with_name("jobqueue"), *words)


@pytest.fixture
def named():
    """The record of a cluster with two machines that are up."""
    cli("profile", "add", "big", "terraform", f"terraform_dir={EXAMPLE}", "cores=1", "memory=1GB")
    cli("start", "big", "--name", "N", "--jobs", "2")
    (record,) = records()
    until(lambda: len(processes(record.tag)) == 2)
    yield record
    for left in records():
        cli("stop", left.tag)


def test_stop_destroys_what_start_made(named):
    until(lambda: json.loads(cli("status", "N", "--json"))["workers"] == 2)
    assert "Start worker at" in cli("logs", "N", f"{named.tag}-0")
    cli("stop", "N")
    assert not folders(Path(named.folder))
    assert not processes(named.tag)


def test_after_the_host_dies_list_shows_the_machines_and_clean_destroys_them(named):
    folder = Path(named.folder)
    everyone = psutil.process_iter(["open_files"])
    log = str(folder / "guardian.log")
    guardians = [p for p in everyone if log in (f.path for f in p.info["open_files"] or ())]
    for process in [*guardians, psutil.Process(named.pid)]:
        process.kill()
    until(lambda: all(f"{named.tag}-{number}" in cli("list") for number in range(2)), 30)
    assert len(folders(folder)) == 2
    cli("clean")
    assert not (folder / "terraform").exists()
    assert not processes(named.tag)
    assert json.loads(cli("list", "--json")) == []


def test_start_says_why_it_cannot(tmp_path):
    with pytest.raises(subprocess.CalledProcessError) as failure:
        cli("start", "terraform", f"terraform_dir={tmp_path}", "cores=1", "memory=1GB", "--name=N")
    assert "is no folder of .tf files" in failure.value.stderr
