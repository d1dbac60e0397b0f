from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.terraform import AZURE_SUBNET, SMALL

from jobqueue import OptionError, TerraformCluster
from jobqueue.backends.terraform.sizes import size_of

AWS = {"cloud": "aws", "instance_type": "m7i.4xlarge"}
AZURE = {"cloud": "azure", "instance_type": "Standard_D4s_v5", "subnet": AZURE_SUBNET}


def options(**keywords):
    return TerraformCluster.unstarted(**keywords).options


@pytest.mark.parametrize(
    ("instance_type", "size"),
    [
        ("m7i.4xlarge", (16, 64)),
        ("c7g.medium", (1, 2)),
        ("r6id.xlarge", (4, 32)),
        ("t3.small", (2, 2)),
        ("Standard_D16s_v5", (16, 64)),
        ("Standard_D8lds_v5", (8, 16)),
        ("Standard_E8as_v5", (8, 64)),
        ("Standard_F4s_v2", (4, 8)),
        ("Standard_D2_v2", None),
        ("Standard_E64s_v3", None),
        ("Standard_E16-4s_v5", None),
        ("p5.48xlarge", None),
        ("m7i.metal-24xl", None),
    ],
)
def test_an_instance_types_name_gives_its_size_where_its_family_is_regular(instance_type, size):
    assert size_of(instance_type) == size


def test_an_instance_type_is_enough_and_leaves_memory_for_the_system():
    job = options(**AWS)
    assert (job.cores, job.memory) == (16, int(0.9 * 64 * 2**30))
    assert options(**AWS, cores=4, memory="8GiB").memory == 8 * 2**30


def test_a_pool_with_another_instance_type_has_its_own_size():
    cluster = TerraformCluster.unstarted(**AWS, pools={"small": {"instance_type": "c7i.large"}})
    assert cluster.pool_options["small"].cores == 2


def test_variables_become_plain_values():
    given = {"key": Path("/a b"), "zones": ("a", "b"), "size": 2}
    assert options(**SMALL, variables=given).variables == {
        "key": "/a b",
        "zones": ["a", "b"],
        "size": 2,
    }


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "either cloud"),
        ({**SMALL, **AWS}, "either cloud"),
        ({"cloud": "gcp"}, "expected aws or azure"),
        ({"cloud": "aws"}, "instance_type is required"),
        ({**AWS, "instance_type": "p5.48xlarge"}, "cores and memory of instance_type='p5"),
        ({**AWS, "image": '${file("/etc/passwd")}'}, "Invalid image"),
        ({**AWS, "variables": {"a": 1}}, "variables is for terraform_dir"),
        ({**AWS, "python": "python3", "packages": "zarr"}, "packages cannot be added"),
        ({**AWS, "packages": ["--pre"]}, "Invalid packages"),
        ({**AWS, "nodes": 2}, "no way to ask for nodes=2"),
        ({**AWS, "scheduler_job": {"cores": 1}}, "Use detach=True"),
        ({**AWS, "pools": {"far": {"region": "eu-west-1"}}}, "cannot set region"),
        ({**AZURE, "subnet": "workers"}, "Azure needs the subnet"),
        ({**AZURE, "image": "ubuntu"}, "PUBLISHER:OFFER:SKU:VERSION"),
        ({**SMALL, "spot": True}, "spot=True is for cloud="),
        ({**SMALL, "variables": {"name": "x"}}, "the cluster sets name itself"),
        ({**SMALL, "variables": {"token": "hunter2", "x": object()}}, "Invalid variables: exp"),
    ],
)
def test_bad_options_are_refused_by_name(keywords, message):
    with pytest.raises(OptionError, match=message) as refusal:
        options(**keywords)
    assert "hunter2" not in str(refusal.value)


@given(
    st.sampled_from([AWS, AZURE, SMALL]),
    st.sampled_from(
        ["cloud", "region", "subnet", "instance_type", "image", "packages", "variables"]
    ),
    st.recursive(
        st.text() | st.floats() | st.binary() | st.booleans(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=4,
    ),
)
def test_any_value_is_refused_or_cannot_become_terraform_code(base, name, value):
    with suppress(OptionError):
        job = options(**{**base, name: value})
        assert "{" not in f"{job.region}{job.subnet}{job.instance_type}{job.image}"
