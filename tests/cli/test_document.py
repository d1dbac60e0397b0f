import copy

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from jobqueue.cli import document

SITE = """\
# Ours
distributed:
    worker: {memory: {spill: no}}   # odd spacing

jobqueue:
    # The big one
    big: &big
        type: slurm
        memory: 1TB   # a whole node
        walltime: 12:00:00
        job_script_prologue: |
            module load x
            # shell, and no comment of YAML's

    # The small one
    small:
        <<: *big
        job-extra:
        - --qos=low
        # queue: debug
    same: *big
    flat: {type: pbs, cores: 2}
    empty:

# The end
array:
    chunk-size: 1MB
"""


def changed_lines(after):
    before, after = SITE.splitlines(), after.splitlines()
    return [x for x in before if x not in after], [x for x in after if x not in before]


def test_setting_a_value_changes_its_line_alone_and_keeps_its_remark():
    after = document.put(SITE, ("jobqueue", "big", "memory"), "2TB")
    assert after == SITE.replace("1TB", "2TB")


def test_a_new_key_goes_before_the_comment_that_heads_the_next_section():
    after = document.put(SITE, ("jobqueue", "big", "queue"), "no")
    assert after == SITE.replace("YAML's\n", "YAML's\n        queue: 'no'\n")


def test_deleting_a_section_keeps_the_comments_that_follow_it():
    after = document.delete(SITE, ("jobqueue", "small"))
    gone = ["    small:", "        <<: *big", "        job-extra:", "        - --qos=low"]
    assert changed_lines(after) == (gone, [])


def test_renaming_changes_the_key_alone():
    assert document.rename(SITE, ("jobqueue", "big"), "huge") == SITE.replace(" big:", " huge:")


def test_hyphens_and_underscores_name_the_same_key():
    after = document.put(SITE, ("jobqueue", "big", "job-script-prologue"), "true")
    assert changed_lines(after)[1] == ["        job_script_prologue: 'true'"]


def test_editing_an_alias_leaves_its_anchor_alone():
    after = yaml.safe_load(document.put(SITE, ("jobqueue", "same", "memory"), "1GB"))["jobqueue"]
    assert (after["same"]["memory"], after["big"]["memory"]) == ("1GB", "1TB")


def test_a_section_left_empty_goes_too_since_null_would_hide_the_sites():
    text = "# mine\njobqueue:\n  only:\n    type: pbs\n  # slurm:\n  #   cores: 2\n"
    assert document.delete(text, ("jobqueue", "only")) == "# mine\n  # slurm:\n  #   cores: 2\n"


@pytest.mark.parametrize(
    "text", ["", "# only\n#   comments", "---\n", "{}", "{a: 1}\n# end\n", "a: 1", "jobqueue:\n"]
)
def test_a_file_with_no_sections_gains_one_and_loses_nothing(text):
    after = document.put(text, ("jobqueue", "x"), {"type": "pbs"})
    assert yaml.safe_load(after) == (yaml.safe_load(text) or {}) | {
        "jobqueue": {"x": {"type": "pbs"}}
    }
    assert all(line in after for line in text.splitlines() if line.startswith("#"))


texts = st.text() | st.sampled_from(["12:00:00", "no", "007", "1e3", "~", "a: b", "x\n\n# y\n"])
sections = st.sampled_from(["small", "same", "flat", "empty", "new", "2024"])
keys = st.sampled_from(["type", "memory", "job-extra", "other"])
values = texts | st.integers() | st.none() | st.lists(texts, max_size=2)


@given(st.lists(st.tuples(sections, keys, values), max_size=3))
def test_dask_reads_back_what_was_put_and_all_else_as_before(edits):
    text, expected = SITE, yaml.safe_load(SITE)
    for section, key, value in edits:
        text = document.put(text, ("jobqueue", section, key), value)
        content = copy.copy(expected["jobqueue"].get(section)) or {}
        expected["jobqueue"][section] = content | {key: value}
    assert yaml.safe_load(text) == expected
    assert all(line in text for line in SITE.splitlines() if "#" in line)
