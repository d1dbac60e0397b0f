import stat
import subprocess

import pytest
import yaml

MINE = """\
# My settings
distributed:
  dashboard:
    link: /proxy/{port}/status  # for the hub

jobqueue:
  # For the big runs
  big:
    type: slurm
    cores: 8
    memory: 1TB  # a whole node
    project: old
"""


def sections(path):
    return yaml.safe_load(path.read_text())["jobqueue"]


def test_an_added_profile_is_private_versioned_and_used(cli, home):
    cli("profile", "add", "a", "slurm", "cores=2", "memory=4GB", "walltime=12:00:00", "account=007")
    path = home / ".config/dask/jobqueue.yaml"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert sections(path)["a"]["version"] == 1
    script = cli("script", "a")
    assert "#SBATCH -t 12:00:00\n" in script
    assert "#SBATCH -A 007\n" in script


def test_a_profile_may_leave_the_size_to_its_user(cli):
    cli("profile", "add", "a", "slurm", "queue=q", "processes=4")
    assert "--nworkers 4" in cli("script", "a", "cores=8", "memory=4GB")


def test_edits_that_cancel_out_leave_the_file_as_it_was(cli, user_file):
    user_file.write_text(MINE)
    user_file.chmod(0o640)
    cli("profile", "add", "a", "local", "scheduler_options.port=0")
    cli("profile", "default", "a")
    cli("profile", "rename", "a", "b")
    assert cli("profile", "default") == "b\n"
    assert sections(user_file)["b"]["scheduler-options"] == {"port": 0}
    cli("profile", "remove", "b")
    assert user_file.read_text() == MINE
    assert stat.S_IMODE(user_file.stat().st_mode) == 0o640
    assert list(user_file.parent.iterdir()) == [user_file]


def test_modify_sets_and_removes_options_under_any_of_their_names(cli, user_file):
    user_file.write_text(MINE)
    cli("profile", "modify", "big", "memory=2TB", "cores=", "account=new", "job_name=j")
    expected = MINE.replace("1TB", "2TB").replace("    cores: 8\n", "")
    assert user_file.read_text() == expected.replace("project: old", "account: new\n    name: j")


def test_giving_a_type_makes_a_profile_of_a_plain_section(cli, user_file):
    user_file.write_text(MINE.replace("    type: slurm\n", ""))
    assert "profile modify big type=slurm" in cli.error("script", "big")
    cli("profile", "modify", "big", "type=slurm")
    assert "#SBATCH -A old" in cli("script", "big")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("add a slurn", "Known types"),
        ("add a slurm memory=16", "give a unit"),
        ("add a slurm memroy=4GB", "Did you mean memory?"),
        ("add a slurm n_workers=2", "A profile cannot set n_workers"),
        ("add a slurm pools.p.cores=0", "cores=0"),
        ("add big slurm", "There is already"),
        ("add a.b slurm", "letters, digits"),
        ("add pbs slurm", "name of a cluster type or an option"),
        ("add gpus slurm", "name of a cluster type or an option"),
        ("modify big queue=q processes=9", "needs more than cores=8"),
        ("modify nope cores=1", "Profiles: big"),
        ("rename big slurm", "name of a cluster type"),
        ("remove nope", "There is no profile"),
        ("default bgi", "no profile or cluster type"),
    ],
)
def test_a_bad_edit_is_refused_and_writes_nothing(cli, user_file, words, message):
    user_file.write_text(MINE)
    assert message in cli.error("profile", *words.split())
    assert user_file.read_text() == MINE


def test_a_profile_of_a_later_release_is_listed_but_not_changed(cli, user_file):
    user_file.write_text(MINE + "    version: 2\n")
    assert "big" in cli("profile", "list")
    assert "Upgrade jobqueue" in cli.error("profile", "modify", "big", "cores=1")


def test_a_profile_is_edited_in_the_file_that_has_it_and_through_a_link(cli, user_file, tmp_path):
    (dotfile := tmp_path / "dotfile").write_text(MINE)
    (link := user_file.with_name("mine.yml")).symlink_to(dotfile)
    cli("profile", "modify", "big", "queue=q")
    assert sections(dotfile)["big"]["queue"] == "q"
    assert link.is_symlink()
    assert not user_file.exists()


@pytest.mark.parametrize(("place", "file"), [("c.yaml", "c.yaml"), ("c", "c/jobqueue.yaml")])
def test_dask_config_says_where_profiles_go(cli, tmp_path, monkeypatch, place, file):
    monkeypatch.setenv("DASK_CONFIG", str(tmp_path / place))
    cli("profile", "add", "a", "local")
    assert sections(tmp_path / file)["a"]["type"] == "local"


def test_a_sites_profile_can_be_overlaid_but_not_removed(cli, site_file, user_file):
    site_file.write_text(site := MINE + "  default-profile: big\n")
    cli("profile", "modify", "big", "queue=q")
    assert "#SBATCH -p q" in cli("script")
    assert str(site_file) in cli.error("profile", "remove", "big")
    assert str(site_file) in cli.error("profile", "modify", "big", "cores=")
    cli("profile", "modify", "big", "queue=")
    assert "#SBATCH -A old" in cli("script")
    cli("profile", "default", "--unset")
    assert cli("profile", "default") == ""
    assert site_file.read_text() == site


def test_a_change_that_a_variable_would_hide_is_refused(cli, user_file, monkeypatch):
    user_file.write_text(MINE)
    monkeypatch.setenv("DASK_JOBQUEUE__BIG__CORES", "2")
    assert "$DASK_JOBQUEUE__BIG__CORES" in cli.error("profile", "modify", "big", "cores=4")


def test_a_profile_that_another_refers_to_is_not_removed(cli, user_file):
    user_file.write_text(text := MINE.replace("big:", "big: &big") + "  other: *big\n")
    assert "edit it by hand" in cli.error("profile", "remove", "big")
    assert user_file.read_text() == text


def test_editors_that_run_at_once_lose_no_profile(cli, user_file):
    adding = [subprocess.Popen([cli.path, "profile", "add", name, "local"]) for name in "abc"]
    assert [process.wait() for process in adding] == [0, 0, 0]
    assert sorted(sections(user_file)) == ["a", "b", "c"]


def test_the_list_shows_text_as_it_is_and_hides_what_mappings_hold(cli, user_file):
    assert cli.json("profile", "list") == []
    more = "    queue: '[bold]q'\n    security: {tls-key: hush}\n  default-profile: big\n"
    user_file.write_text(MINE + more)
    table = cli("profile", "list")
    assert "big (default)" in table
    assert "queue=[bold]q" in table
    assert "hush" not in table
    [entry] = cli.json("profile", "list")
    assert (entry["name"], entry["type"], entry["default"]) == ("big", "slurm", True)
    assert (entry["options"]["cores"], entry["source"]) == (8, str(user_file))
