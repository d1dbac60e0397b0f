"""A cluster on real Slurm, in a real JupyterLab."""

import re
import uuid

import pytest
from support import output, until
from support.lab import jupyterlab


@pytest.fixture
def lab(slurm, tmp_path):
    with jupyterlab(tmp_path) as lab:
        yield lab


@pytest.fixture
def job_name():
    return f"lab-{uuid.uuid4().hex[:8]}"


def making(job_name, **options):
    options = {"cores": 1, "memory": "1GB", "walltime": "20m", "job_name": job_name, **options}
    return f"from jobqueue import SLURMCluster\ncluster = SLURMCluster(**{options})\ncluster"


def queue(job_name):
    return sorted(output("squeue", "-h", "-r", "-n", job_name, "-o", "%T %i").splitlines())


def see(area, text):
    area.get_by_text(text).filter(visible=True).first.wait_for()


def press(view, button, **fields):
    for label, value in fields.items():
        view.get_by_label(label, exact=True).fill(value)
    view.get_by_role("button", name=button).click()


def open_dashboard(view):
    """Follow the link, wait for Bokeh to draw what the scheduler sends it, and give the address."""
    with view.page.context.expect_page() as opened:
        view.get_by_role("link", name="Dashboard").click()
    with opened.value as dashboard:
        dashboard.locator("canvas").first.wait_for()
        dashboard.wait_for_function(
            """() => [...window.Bokeh?.documents[0]?.all_models ?? []]
                .some(model => model.data?.worker?.length > 0)"""
        )
        return dashboard.url


def test_press_scale_see_workers_open_the_dashboard_and_close(lab, job_name):
    lab.open(making(job_name), "cluster.close()")
    view = lab.run(0)
    press(view, "Scale", Jobs="many")
    see(view, "Invalid jobs='many': expected a number")
    press(view, "Scale", Jobs="2")
    see(view, "2 workers · 2 threads")
    see(view, "2 running")
    see(view, re.compile(r"\d+ min left"))
    assert [line.split()[0] for line in queue(job_name)] == ["RUNNING"] * 2
    assert re.fullmatch(r"http://127.0.0.1:\d+/status", open_dashboard(view))
    assert view.inner_text().count("2 running") == 1

    lab.run(1)
    see(view, re.compile("^closed$"))
    see(view, "As of")
    assert "widget-view" not in lab.save()


def test_the_dashboard_opens_through_the_jupyter_proxy(lab, job_name):
    link = "import dask\ndask.config.set({'distributed.dashboard.link': '/proxy/{port}/status'})"
    lab.open(f"{link}\n{making(job_name, n_workers=1)}")
    view = lab.run(0)
    see(view, "1 worker · 1 thread")
    server = lab.page.url.partition("/lab")[0]
    assert re.fullmatch(rf"{server}/proxy/\d+/status", open_dashboard(view))


def test_an_interrupt_cancels_nothing_and_a_restart_leaves_no_job_but_a_still_view(lab, job_name):
    pools = {"parked": {"queue": "parked"}}
    lab.open(
        making(job_name, n_workers=1, pools=pools),
        "cluster.scale(jobs=2, pool='parked')\ncluster.wait_for_workers(3)",
        "print(cluster.get_client().submit(pow, 6, 2).result(), 'is the answer')",
    )
    view, waiting = lab.run(0), lab.run(1)
    see(waiting, "1 of 3 jobs running, 2 queued: PartitionDown")
    see(view, "PartitionDown")  # the view is live while a cell runs
    see(view, "1 running")
    before = queue(job_name)
    assert len(before) == 3

    lab.command("notebook:interrupt-kernel")
    see(waiting, "KeyboardInterrupt")
    see(lab.run(2), "36 is the answer")
    assert queue(job_name) == before
    assert "jobs running" not in waiting.inner_text()

    lab.save()
    lab.restart_kernel()
    until(lambda: not queue(job_name))
    see(view, "As of")
    view.get_by_role("button", name="Scale").wait_for(state="hidden")

    lab.page.reload()
    view.get_by_text("Error displaying widget").wait_for(state="attached")
    assert "PartitionDown" in view.inner_text()
    assert "Error" not in view.inner_text()
