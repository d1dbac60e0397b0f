import math
import sys
import threading

import dask.config
import pytest
from ipywidgets import HTML, Widget
from support import until
from support.snapshots import NOW, jobs, snapshot

from jobqueue import LocalQueueCluster
from jobqueue.jobs import RUNNING
from jobqueue.snapshot import Sample
from jobqueue.views.notebook import NotebookView


@pytest.fixture(autouse=True)
def displayed(monkeypatch):
    """Each bundle that is sent to the notebook, with the id of its display."""
    sent = []

    def record(bundle, raw, display_id=None):
        sent.append((bundle, display_id))

    monkeypatch.setattr("IPython.display.display", record)
    monkeypatch.setattr("jobqueue.views.widget.update_display", record)
    dask.config.set({"distributed.deploy.cluster-repr-interval": "10ms"})
    yield sent
    until(lambda: not following())


@pytest.fixture
def cluster():
    never_connects = {"job_script_prologue": ["exec sleep 600"]}
    with LocalQueueCluster(slots=1, **never_connects) as cluster:
        yield cluster


def following():
    return [thread for thread in threading.enumerate() if thread.name == "jobqueue-view"]


def parts(widget):
    yield widget
    for child in getattr(widget, "children", ()):
        yield from parts(child)


def control(widget, label):
    return next(part for part in parts(widget) if getattr(part, "description", "") == label)


def press(widget, button, **fields):
    for label, value in fields.items():
        control(widget, label).value = value
    control(widget, button).click()


def shown(widget):
    return "".join(part.value for part in parts(widget) if isinstance(part, HTML))


def goals(cluster):
    return {pool.name: pool.adaptive or pool.target for pool in cluster.snapshot().pools}


def test_the_controls_scale_and_adapt_the_chosen_pool(cluster):
    widget = cluster._widget()
    press(widget, "Scale", Jobs=" 3")
    until(lambda: "2 queued" in shown(widget) and "all slots are busy" in shown(widget))
    assert control(widget, "Pool").layout.display == "none"

    cluster.add_pool("big")
    until(lambda: control(widget, "Pool").layout.display is None)
    press(widget, "Adapt", Pool="big", Min="1", Max="4")
    assert goals(cluster) == {"default": 3, "big": (1, 4)}
    until(lambda: "(1 to 4)" in shown(widget))
    press(widget, "Adapt", Min="", Max="")
    assert goals(cluster) == {"default": 3, "big": (0, math.inf)}


def test_the_fields_follow_changes_from_code_and_otherwise_keep_what_was_typed(cluster):
    widget = cluster._widget()
    cluster.adapt(minimum_jobs=1, maximum_jobs=7)
    until(lambda: control(widget, "Max").value == "7")
    control(widget, "Max").value = "9"
    cluster.add_pool("other")
    until(lambda: len(control(widget, "Pool").options) == 2)
    assert [control(widget, label).value for label in ("Min", "Max")] == ["1", "9"]
    control(widget, "Pool").value = "other"
    assert [control(widget, label).value for label in ("Jobs", "Min", "Max")] == ["0", "", ""]


@pytest.mark.parametrize(
    ("button", "fields", "error"),
    [
        ("Scale", {"Jobs": "<b>"}, "Invalid jobs=&#39;&lt;b&gt;&#39;: expected a number"),
        ("Scale", {"Jobs": ""}, "expected a number"),
        ("Scale", {"Jobs": "-1"}, "expected a whole number, zero or more"),
        ("Scale", {"Jobs": "1e12"}, "the most that a pool takes"),
        ("Adapt", {"Min": "5", "Max": "2"}, "is more than maximum_jobs"),
    ],
)
def test_bad_input_is_explained_in_place_until_the_next_press(cluster, button, fields, error):
    widget = cluster._widget()
    press(widget, button, **fields)
    assert error in shown(widget)
    assert goals(cluster) == {"default": 0}
    press(widget, "Scale", Jobs="0")
    assert error not in shown(widget)


def test_displays_share_one_widget_and_become_plain_html_when_the_cluster_closes(
    cluster, displayed
):
    cluster.scale(2)
    cluster._ipython_display_()
    cluster._ipython_display_()
    assert len(following()) == 1
    (live, display_id), again = displayed
    assert again[1] == display_id
    assert set(live) == {"application/vnd.jupyter.widget-view+json", "text/html", "text/plain"}

    cluster.close()
    until(lambda: not following())
    cluster._ipython_display_()
    (replacement, replaced_id), (later, _) = displayed[2:]
    assert replaced_id == display_id
    for bundle in (replacement, later):
        assert set(bundle) == {"text/html", "text/plain"}
        assert ">closed<" in bundle["text/html"] and "<tr>" not in bundle["text/html"]


def test_without_ipywidgets_the_view_is_static(cluster, displayed, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    monkeypatch.delitem(sys.modules, "jobqueue.views.widget")
    cluster._ipython_display_()
    [(bundle, _)] = displayed
    assert bundle == {"text/plain": repr(cluster), "text/html": bundle["text/html"]}
    assert cluster.dashboard_link in bundle["text/html"]
    assert not following()


def test_a_quiet_cluster_sends_nothing_to_the_browser(monkeypatch):
    running, history = jobs(3, RUNNING, deadline=NOW + 3659), [Sample(NOW - 86_400, 0, 3)]
    looks, sent, counting = [], [], threading.Event()

    def look():
        if counting.is_set():
            looks.append(len(sent))
        status = "closed" if len(looks) > 20 else "running"
        return snapshot(time=NOW + len(looks), jobs=running, timeline=history, status=status)

    NotebookView(look, print, print).widget()
    monkeypatch.setattr(Widget, "send_state", lambda widget, key: sent.append(key))
    counting.set()
    until(lambda: not following())
    assert looks == [0] * 21
    assert sent  # the closing was news


def test_a_view_that_loses_its_cluster_says_so_and_stops(displayed):
    lost = threading.Event()

    def look():
        if lost.is_set():
            raise OSError("connection reset")
        return snapshot()

    widget = NotebookView(look, print, print).widget()
    lost.set()
    until(lambda: not following())
    words = "This view has stopped following the cluster: connection reset"
    assert words in shown(widget)
    assert words in displayed[-1][0]["text/html"]
