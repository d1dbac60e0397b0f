"""What another process does with the folders that a dead cluster left."""

import asyncio
import json

import pytest
from support.terraform import SMALL, folders

from jobqueue import TerraformCluster
from jobqueue.backends.terraform.program import find_program
from jobqueue.backends.terraform.stack import RECORD, VARIABLES, Entry, Stack

pytestmark = pytest.mark.usefixtures("tofu")


@pytest.fixture
def dead():
    cluster = TerraformCluster.unstarted(**SMALL)
    (cluster.folder / "terraform").mkdir(parents=True)
    return cluster


def leave(cluster, name, number, on_destroy="true"):
    entry = Entry(program=find_program(None), log=str(cluster.folder / "log"), number=number)
    stack = Stack(cluster.folder / "terraform" / name, entry)
    provisioner = {"local-exec": {"when": "destroy", "command": on_destroy}}
    resources = {"terraform_data": {"it": {"provisioner": provisioner}}}
    stack.write({"main.tf.json": {"resource": resources}, VARIABLES: {}})
    stack.record()
    asyncio.run(stack.apply())
    return stack.path


def test_machines_are_listed_from_disk_and_destroyed_before_what_they_share(dead, tmp_path):
    leave(dead, "base", None, f"echo base >>{tmp_path}/order")
    leave(dead, "machine", 4, f"sleep 0.5; echo machine >>{tmp_path}/order")
    reports = asyncio.run(dead.batch_system().status([]))
    assert [(report.id, report.number) for report in reports] == [("machine", 4)]
    assert dead.clean_up(patience=0) == []
    assert (tmp_path / "order").read_text().split() == ["machine", "base"]
    assert not (dead.folder / "terraform").exists()


def test_one_that_cannot_be_destroyed_keeps_its_state_and_what_it_depends_on(dead, caplog):
    leave(dead, "base", None)
    leave(dead, "easy", 0)
    leave(dead, "hard", 1, "exit 1")
    assert dead.clean_up(patience=0) == ["hard"]
    assert folders(dead.folder) == {"base", "hard"}
    assert "hard could not be destroyed" in caplog.text


def test_a_state_that_could_not_be_saved_is_not_thrown_away(dead, caplog):
    path = leave(dead, "machine", 0)
    (path / "terraform.tfstate").rename(path / "errored.tfstate")
    assert dead.clean_up(patience=0) == ["machine"]
    assert "errored.tfstate" in caplog.text


def test_a_terraform_that_was_killed_is_reported(dead, caplog):
    (leave(dead, "machine", 0) / ".terraform.tfstate.lock.info").write_text("{}")
    assert dead.clean_up(patience=0) == []
    assert "killed at work on machine" in caplog.text


@pytest.mark.parametrize("record", ["", "[]", json.dumps({"version": 99}), '{"version": 1}'])
def test_a_record_that_cannot_be_read_is_left_alone_with_its_state(dead, caplog, record):
    path = leave(dead, "machine", 0)
    (path / RECORD).write_text(record)
    assert dead.clean_up(patience=0)
    assert f"Cannot read {path / RECORD}" in caplog.text
    assert (path / "terraform.tfstate").exists()
