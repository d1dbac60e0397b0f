import dask.config
import pytest
from distributed import Client

import jobqueue
from jobqueue import LocalQueueCluster, OptionError, SLURMCluster, profiles


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Make this a machine that has only these programs and scheduler variables."""

    def equip(programs="", variables=""):
        for program in programs.split():
            (tmp_path / program).touch(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        for name in ("SLURM_CONF", "SGE_ROOT", "CONDOR_CONFIG"):
            monkeypatch.delenv(name, raising=False)
        for name in variables.split():
            monkeypatch.setenv(name, "set")

    return equip


def configure(**sections):
    dask.config.update(dask.config.config, {"jobqueue": sections})


def test_a_profile_makes_its_cluster_and_overrides_win(caplog):
    configure(big_mem={"type": "local", "cores": 1, "memory": "1GB"}, local={"slots": 3})
    with (
        jobqueue.create("big-mem", memory="2GB", n_workers=1) as cluster,
        Client(cluster) as client,
    ):
        assert type(cluster) is LocalQueueCluster
        assert (cluster.options.memory, cluster.options.slots) == (2e9, 3)
        assert client.submit(abs, -1).result() == 1
    assert "Using" not in caplog.text


def test_with_no_name_it_uses_the_scheduler_on_this_machine_and_says_so(slurm, caplog):
    with jobqueue.create(cores=1, memory="1GB", n_workers=1) as cluster, Client(cluster) as client:
        assert type(cluster) is SLURMCluster
        assert client.submit(abs, -1).result() == 1
    assert "Using SLURMCluster: this machine has /usr/bin/sbatch" in caplog.text


def test_a_script_for_a_site_runs_on_a_laptop(machine, caplog):
    machine()
    with jobqueue.create(cores=1, memory="1GB", queue="q", account="a", job_mem="0") as cluster:
        assert type(cluster) is LocalQueueCluster
    assert "Using LocalQueueCluster: there is no default profile or scheduler" in caplog.text
    assert "LocalQueueCluster has no account, which is ignored" in caplog.text


def test_a_misspelt_option_is_still_an_error_on_a_laptop(machine):
    machine()
    with pytest.raises(OptionError, match="Did you mean memory"):
        jobqueue.create(memroy="1GB")


def test_a_type_that_is_named_takes_only_its_own_options():
    with pytest.raises(OptionError, match="account is not an option"):
        jobqueue.create("local", account="a")


def test_the_default_profile_comes_before_the_scheduler(machine):
    machine("sbatch")
    configure(default_profile="mine", mine={"type": "jobqueue.backends.local:LocalQueueCluster"})
    assert str(profiles.choose()) == "LocalQueueCluster with the profile 'mine': it is the default"


def test_a_default_that_has_gone_is_an_error_and_no_reason_to_run_here():
    configure(default_profile="gone")
    with pytest.raises(OptionError, match=r"default-profile cannot be used.*'gone'"):
        jobqueue.create()


@pytest.mark.parametrize(
    ("programs", "variables", "found"),
    [
        ("", "SGE_ROOT", []),
        ("qsub pbsnodes", "", ["pbs"]),
        ("qsub", "", ["pbs"]),
        ("qsub qconf", "", ["sge"]),
        ("qsub pbsnodes msub", "", ["moab", "pbs"]),
        ("sbatch qsub pbsnodes bsub", "", ["slurm", "lsf", "pbs"]),
        ("sbatch qsub qconf", "SGE_ROOT", ["sge", "slurm"]),
        ("condor_submit oarsub", "", ["oar", "htcondor"]),
    ],
)
def test_schedulers_are_told_apart(machine, programs, variables, found):
    machine(programs, variables)
    assert profiles.schedulers_here() == found


@pytest.mark.parametrize("stamp", [{}, {"version": 1}, {"version": "1"}])
def test_a_profile_of_the_first_version_opens(stamp):
    configure(old={"type": "slurm", **stamp})
    assert profiles.choose("old").cluster_class is SLURMCluster


def test_a_profile_of_a_later_version_is_refused():
    configure(new={"type": "slurm", "version": profiles.FORMAT_VERSION + 1})
    with pytest.raises(OptionError, match="Upgrade jobqueue"):
        jobqueue.create("new")


def test_an_unknown_name_gets_the_nearest_and_the_list():
    configure(bigmem={"type": "slurm"})
    with pytest.raises(OptionError, match=r"Did you mean bigmem\? Profiles: bigmem\. Types: "):
        jobqueue.create("bigmen")
