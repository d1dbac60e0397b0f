import subprocess
import sys

import pytest
from support import output

import jobqueue

SIZE = ("cores=2", "memory=4GB")


def test_help_imports_neither_distributed_nor_rich(cli):
    argv = [sys.executable, "-X", "importtime", cli.path, "--help"]
    done = subprocess.run(argv, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"distributed", "rich", "asyncio"}
    assert "doctor" in done.stdout


def test_it_is_also_a_command_of_dask(cli):
    dask = cli.path.with_name("dask")
    assert "#SBATCH --mem=4G" in output(dask, "jobqueue", "script", "slurm", *SIZE)
    failed = subprocess.run([dask, "jobqueue", "script", "slurn"], capture_output=True, text=True)
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)


def test_it_knows_its_version(cli):
    assert jobqueue.__version__ in cli("--version")


def test_script_prints_the_script_alone_and_makes_nothing(cli, home, user_file):
    user_file.write_text("jobqueue: {default-profile: a, a: {type: slurm, queue: q, account: x}}")
    done = cli.run("script", *SIZE, "account=", "walltime=null")
    assert done.stdout.startswith("#!/usr/bin/env bash\n")
    assert "#SBATCH -p q\n" in done.stdout
    assert "#SBATCH -A" not in done.stdout
    assert "#SBATCH -t" not in done.stdout
    assert done.stderr == "Using SLURMCluster with the profile 'a': it is the default.\n"
    assert not (home / ".jobqueue").exists()


def test_script_prints_that_of_a_pool(cli):
    assert "--gres=gpu:2" in cli("script", "slurm", *SIZE, "pools.g.gpus=2", "--pool", "g")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["script", "slurn"], "Did you mean slurm?"),
        (["script", "slurm", "memroy=4GB"], "Did you mean memory?"),
        (["script", "slurm", "cores=2"], "memory is required"),
        (["script", "slurm", "cores", "2"], "Expected KEY=VALUE"),
        (["doctor", "local", "--timeout", "soon"], "Invalid --timeout"),
    ],
)
def test_a_mistake_gets_one_line(cli, words, message):
    [line] = cli.error(*words).splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("jobqueue:\n\tslurm: {}\n", "line 2"),
        ("jobqueue:\n  cores:\xa02\n  memory: 4GB\n", "Line 2 has a no-break space"),
        ("- a list\n", "jobqueue.yaml"),
        ("jobqueue:\n  2024:\n    type: slurm\n", "put quotes around any key"),
        ("jobqueue: slurm\n", "must be a mapping"),
    ],
)
def test_a_malformed_configuration_gets_one_message(cli, user_file, content, message, monkeypatch):
    monkeypatch.delenv("DASK_JOBQUEUE__SCHEDULER_OPTIONS__HOST", raising=False)  # it would win
    user_file.write_text(content)
    assert message in cli.error("script", "slurm", *SIZE)
    assert "Commands:" in cli("--help")


def test_a_fault_in_a_plug_in_shows_its_traceback_only_with_debug(cli, tmp_path, monkeypatch):
    (tmp_path / "faulty.py").write_text(
        "from jobqueue import SLURMCluster\n"
        "class Faulty(SLURMCluster):\n"
        "    def directives(self, job): return 1 / 0\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert "division by zero" in cli.run("script", "faulty:Faulty", *SIZE).stderr
    argv = [cli.path, "--debug", "script", "faulty:Faulty", *SIZE]
    assert "faulty.py" in subprocess.run(argv, capture_output=True, text=True).stderr
