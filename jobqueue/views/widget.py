"""The live view, and its controls. Importing this needs ipywidgets."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import dask.config
from dask.utils import parse_timedelta
from IPython.display import update_display
from ipywidgets import HTML, Button, Dropdown, HBox, Text, VBox

from jobqueue.snapshot import PoolSnapshot, Snapshot
from jobqueue.views import page

_INTERVAL_KEY = "distributed.deploy.cluster-repr-interval"
_PAUSE_PER_JOB = 0.0005  # seconds; a large cluster takes longer to look at, so look less often


class LiveView:
    """Follows a cluster until it closes. A part that has not changed is not sent again."""

    def __init__(
        self, snapshot: Callable[[], Snapshot], scale: Callable[..., Any], adapt: Callable[..., Any]
    ) -> None:
        self._snapshot = snapshot
        self._pressed = threading.Event()
        first = snapshot()
        self.stopped = False
        self._sections = [HTML(section) for section in page.sections(first)]
        self._controls = Controls(scale, adapt, self._pressed.set)
        self._controls.follow(first.pools)
        self.box = VBox([*self._sections, self._controls.box, self._controls.error])
        self.box.add_class("jobqueue-live")
        threading.Thread(target=self._run, args=[first], name="jobqueue-view", daemon=True).start()

    def _run(self, seen: Snapshot) -> None:
        # This has a thread of its own so that it draws while a cell runs, off the scheduler's loop.
        interval = parse_timedelta(dask.config.get(_INTERVAL_KEY, "500ms"), default="ms")
        try:
            while seen.status != "closed":
                self._pressed.wait(interval + len(seen.jobs) * _PAUSE_PER_JOB)
                self._pressed.clear()
                seen = self._snapshot()
                for widget, section in zip(self._sections, page.sections(seen), strict=True):
                    widget.value = section
                self._controls.follow(seen.pools)
        except Exception as error:
            self._stop(seen, f"This view has stopped following the cluster: {error}")
        else:
            self._stop(seen)

    def _stop(self, last: Snapshot, why: str = "") -> None:
        """Put plain HTML in the widget's place, which a saved notebook can show with no kernel."""
        self._controls.error.value = page.alert(why)
        self.box.children = [*self._sections, self._controls.error]
        still = {
            "text/plain": why or f"{last.type}({last.name}, closed)",
            "text/html": page.html(last) + page.alert(why),
        }
        self.stopped = True
        update_display(still, raw=True, display_id=self.box.model_id)


class Controls:
    """What is typed goes to the cluster as text, to be checked as any other argument is."""

    def __init__(
        self, scale: Callable[..., Any], adapt: Callable[..., Any], on_press: Callable[[], None]
    ) -> None:
        self._on_press = on_press
        self._pools: dict[str, PoolSnapshot] = {}
        self._filled_from: object = None
        self._pool = Dropdown(description="Pool", layout={"width": "auto"})
        self._pool.observe(lambda _: self._fill(), "value")
        self._jobs, self._least, self._most = _field("Jobs"), _field("Min"), _field("Max")
        self._least.placeholder, self._most.placeholder = "0", "no limit"
        scaling = self._button("Scale", lambda pool: scale(jobs=self._jobs.value, pool=pool))
        adapting = self._button(
            "Adapt",
            lambda pool: adapt(
                minimum_jobs=self._least.value.strip() or 0,
                maximum_jobs=self._most.value.strip() or math.inf,
                pool=pool,
            ),
        )
        self.error = HTML()
        self.box = HBox(
            [self._pool, HBox([self._jobs, scaling]), HBox([self._least, self._most, adapting])]
        )
        self.box.add_class("jq-controls")

    def _button(self, label: str, action: Callable[[str], object]) -> Button:
        def press(_: Button) -> None:
            try:
                action(self._pool.value)
            except Exception as error:  # one that is raised here shows only in Jupyter's log
                self.error.value = page.alert(str(error))
            else:
                self.error.value = ""
            self._on_press()

        button = Button(description=label, layout={"width": "72px"})
        button.on_click(press)
        return button

    def follow(self, pools: Sequence[PoolSnapshot]) -> None:
        self._pools = {pool.name: pool for pool in pools}
        if self._pool.options != tuple(self._pools):
            chosen = self._pool.value or pools[0].name
            self._pool.options = tuple(self._pools)
            self._pool.value = chosen
            self._pool.layout.display = None if len(pools) > 1 else "none"
        self._fill()

    def _fill(self) -> None:
        """Show the chosen pool's setting when it changes, and otherwise leave what was typed."""
        pool = self._pools.get(self._pool.value)
        if pool is None or self._filled_from == (
            setting := (pool.name, pool.adaptive or pool.target)
        ):
            return
        self._filled_from = setting
        least, most = pool.adaptive or (0, math.inf)
        self._jobs.value = str(pool.target)
        self._least.value = str(least or "")
        self._most.value = "" if most == math.inf else f"{most:.0f}"


def _field(label: str) -> Text:
    # If each key were sent, a busy kernel could get the press of a button before the last digit.
    return Text(description=label, continuous_update=False, layout={"width": "auto"})
