from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobqueue import OptionError, SLURMCluster
from jobqueue.options.resources import Disk, GPUs

GiB = 2**30


def options(**keywords):
    return SLURMCluster.unstarted(**{"cores": 4, "memory": "4GB", **keywords}).options


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("100", Disk(100 * GiB)),
        (100, Disk(100 * GiB)),
        (np.int64(100), Disk(100 * GiB)),
        (0.5, Disk(GiB // 2)),
        (2**20 - 1, Disk((2**20 - 1) * GiB)),
        (2**20, Disk(2**20)),
        (2e9, Disk(2 * 10**9)),
        ("25 GiB", Disk(25 * GiB)),
        ("4GB", Disk(4 * 10**9)),
        ("  4   gb ", Disk(4 * 10**9)),
        ("1.5 TiB", Disk(1536 * GiB)),
        ("1.1 GB", Disk(1_100_000_000)),
        ("local-disk 100 SSD", Disk(100 * 10**9)),
        ("local-disk 100 HDD", Disk(100 * 10**9)),
        ("local-disk 10 LOCAL", Disk(10 * 10**9)),
        ("local-disk 10 GiB", Disk(10 * GiB)),
        ("/mnt/data 4 GiB", Disk(0, (("/mnt/data", 4 * GiB),))),
        ("/mnt/data 4", Disk(0, (("/mnt/data", 4 * GiB),))),
        ("/mnt/data 4 SSD", Disk(0, (("/mnt/data", 4 * GiB),))),
        ("/mnt//data/ 4MB", Disk(0, (("/mnt/data", 4 * 10**6),))),
        ([2, "/a 1", "/b 1 MiB"], Disk(2 * GiB, (("/a", GiB), ("/b", 2**20)))),
        ("local-disk 1 SSD, /a 2 HDD", Disk(10**9, (("/a", 2 * GiB),))),
        ([], None),
    ],
)
def test_disk_is_read_in_each_form(typed, expected):
    assert options(disk=typed, container="image.sif").disk == expected


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("/mnt/data 4 GiB SSD", "extra pieces"),
        ("local-disk 100 SSD fast", "extra pieces"),
        ("4 GiB more", "extra pieces"),
        ("/mnt/data", r"expected \[MOUNT_POINT\] SIZE"),
        ("1,000 GB", r"expected \[MOUNT_POINT\] SIZE"),
        ("4 furlongs", "'furlongs' is not a known unit"),
        ("100 SSD", "'SSD' is not a known unit"),
        (0, "above zero"),
        ("-4 GiB", "above zero"),
        ("local-disk 0 SSD", "above zero"),
        ("9e99 GB", "below 1 EiB"),
        (["/a 1", "/a/ 2"], "/a is mounted twice"),
        (["1", "2 GiB"], "two parts have no mount point"),
        (["1", "local-disk 2 SSD"], "two parts have no mount point"),
        ("001 15 GiB", "'001' is not an absolute path"),
        ("mnt/data 4", "'mnt/data' is not an absolute path"),
        ("/ 4", "hide the whole image"),
    ],
)
def test_a_bad_disk_is_quoted_with_what_is_wrong(typed, cause):
    with pytest.raises(OptionError, match=cause) as raised:
        options(disk=typed, container="image.sif")
    assert repr(str(typed[-1] if isinstance(typed, list) else typed)) in str(raised.value)


def test_a_mount_point_needs_a_container():
    with pytest.raises(OptionError, match=r"'/mnt/data 4 GiB'.*needs container="):
        options(disk="/mnt/data 4 GiB")


@given(st.lists(st.integers(1, 2**19), min_size=1, max_size=5), st.sampled_from(["", " GiB"]))
def test_the_disk_to_ask_for_is_the_sum_of_its_parts(sizes, unit):
    parts = [f"/mnt/{index} {size}{unit}" for index, size in enumerate(sizes[1:])]
    disk = options(disk=[f"{sizes[0]}{unit}", *parts], container="image.sif").disk
    assert disk.total == sum(sizes) * GiB


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        (2, GPUs(2)),
        ("2", GPUs(2)),
        (2.0, GPUs(2)),
        (np.int64(2), GPUs(2)),
        ("a100:2", GPUs(2, "a100")),
        ("a100_1g.5gb:1", GPUs(1, "a100_1g.5gb")),
        (0, None),
    ],
)
def test_gpus_are_a_count_with_or_without_a_model(typed, expected):
    assert options(gpus=typed).gpus == expected


@pytest.mark.parametrize("typed", [-1, 1.5, "a100", "a100:", ":2", "gpu:a100:2", "a 100:2", "$x:2"])
def test_bad_gpus_get_the_expected_form(typed):
    with pytest.raises(OptionError, match=r"gpus=.*MODEL:COUNT"):
        options(gpus=typed)


@pytest.mark.parametrize(
    ("keywords", "workers", "resources"),
    [
        ({"gpus": 2}, 2, {"GPU": 1}),
        ({"gpus": 2, "processes": 1}, 1, {"GPU": 2}),
        ({"gpus": 3, "processes": 2}, 2, {"GPU": 1}),
        ({"gpus": 2, "processes": 4}, 4, {"GPU": 0.5}),
        ({"gpus": 2, "processes": 4, "resources": {"GPU": 1}}, 4, {"GPU": 1}),
        ({"gpus": 1, "resources": "licence=2, a=0.5"}, 1, {"GPU": 1, "licence": 2, "a": 0.5}),
    ],
)
def test_workers_share_out_the_gpus(keywords, workers, resources):
    job = options(**keywords)
    assert (job.processes, job.worker_resources) == (workers, resources)


@pytest.mark.parametrize("typed", [{"a b": 1}, {"a": -1}, {"a": "x"}, {"a\0": 1}, "a", ["a"]])
def test_bad_dask_resources_are_refused(typed):
    with pytest.raises(OptionError, match="Invalid resources="):
        options(resources=typed)


PIECES = "local-disk / /a /a/.. a 0 1 -1 1. .5 1e9 1e99 ٣ GiB b e SSD , : = a100".split()  # noqa: SIM905
NEAR_MISSES = st.builds(
    str.join, st.sampled_from(["", " "]), st.lists(st.sampled_from(PIECES), max_size=5)
)
SCALARS = NEAR_MISSES | st.text() | st.integers() | st.floats() | st.booleans() | st.none()


@pytest.mark.parametrize(
    ("name", "is_usable"),
    [
        ("disk", lambda disk: disk.total > 0 and all(path[0] == "/" for path, _ in disk.mounts)),
        ("gpus", lambda gpus: gpus.count > 0 and options(gpus=str(gpus)).gpus == gpus),
        ("resources", lambda amounts: all(amount >= 0 for amount in amounts.values())),
    ],
)
@given(SCALARS | st.lists(SCALARS, max_size=3) | st.dictionaries(st.text(), SCALARS, max_size=2))
def test_any_input_gives_a_usable_value_or_an_option_error(name, is_usable, typed):
    with suppress(OptionError):
        value = getattr(options(container="image.sif", **{name: typed}), name)
        assert value is None or is_usable(value)
