from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobqueue import OptionError
from jobqueue.cli.arguments import assignments, chosen_cluster


@pytest.mark.parametrize(
    ("pair", "value"),
    [
        ("cores=4", 4),
        ("account=007", "007"),
        ("account=1.10", "1.10"),
        ("queue=no", "no"),
        ("walltime=12:00:00", "12:00:00"),
        ("walltime=90", "90"),
        ("walltime=null", None),
        ("nanny=false", False),
        ("job_extra_directives=--qos=low", "--qos=low"),
        ("job_script_prologue=echo a: b # c", "echo a: b # c"),
        ("worker_extra_args=[--nthreads, 1]", ["--nthreads", "1"]),
        ("pools={a: {gpus: 2, walltime: 1:00:00}}", {"a": {"gpus": 2, "walltime": "1:00:00"}}),
    ],
)
def test_a_value_means_what_was_typed(pair, value):
    assert list(assignments([pair]).values()) == [value]


def test_a_repeated_key_makes_a_list_and_a_dotted_one_a_mapping():
    words = "local job-script-prologue=a job_script_prologue=b resources.x=1 resources.y=2"
    keywords = chosen_cluster(words.split())[1]
    assert keywords == {"job_script_prologue": ["a", "b"], "resources": {"x": 1, "y": 2}}


@pytest.mark.parametrize("pair", ["cores", "=4", "a..b=1", "queue=[a", "x=[ -f y ] && z"])
def test_what_is_no_assignment_is_refused(pair):
    with pytest.raises(OptionError, match=r"KEY=VALUE|YAML list"):
        assignments([pair])


@given(st.lists(st.text("a.=[]{}:,&*!?'\" 1-\n%") | st.text().map("k=[{}]".format), max_size=3))
def test_any_words_give_values_or_an_option_error(words):
    with suppress(OptionError):
        assert len(assignments(words)) <= len(words)
