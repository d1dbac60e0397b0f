"""The live view's fields and buttons. Importing this needs ipywidgets."""

import math
import queue
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ipywidgets import HTML, Button, Dropdown, HBox, Text

from jobqueue.snapshot import PoolSnapshot
from jobqueue.views import page


class Controls:
    """What is typed goes to the cluster as text, to be checked as any other argument is."""

    def __init__(self, scale: Callable[..., Any], adapt: Callable[..., Any]) -> None:
        self._scale, self._adapt = scale, adapt
        self._presses: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._pools: dict[str, PoolSnapshot] = {}
        self._filled_from: object = None
        self._pool = Dropdown(description="Pool", layout={"width": "auto", "display": "none"})
        self._pool.observe(lambda _: self._fill(), "value")
        self._jobs = _field("Jobs", "")
        self._least, self._most = _field("Min", "0"), _field("Max", "no limit")
        scaling = HBox([self._jobs, _button("Scale", self._press_scale)])
        adapting = HBox([self._least, self._most, _button("Adapt", self._press_adapt)])
        self.box = HBox([self._pool, scaling, adapting]).add_class("jq-controls")
        self.error = HTML()

    def _press_scale(self, _: Button) -> None:
        self._presses.put(partial(self._scale, jobs=self._jobs.value, pool=self._pool.value))

    def _press_adapt(self, _: Button) -> None:
        least, most = self._least.value.strip() or 0, self._most.value.strip() or math.inf
        self._presses.put(
            partial(self._adapt, minimum_jobs=least, maximum_jobs=most, pool=self._pool.value)
        )

    def serve(self, timeout: float) -> None:
        """Wait for a press, and act on it.

        Jupyter may report a press on an asynchronous cluster's own loop, where nothing can wait
        for the cluster's answer. So the caller's thread does the work.
        """
        try:
            self._presses.get(timeout=timeout)()
        except queue.Empty:
            return
        except Exception as error:  # whatever it is, it must not end the view
            self.error.value = page.alert(str(error))
        else:
            self.error.value = ""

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


def _field(label: str, blank: str) -> Text:
    # If each key were sent, a busy kernel could get the press of a button before the last digit.
    return Text(
        description=label, placeholder=blank, continuous_update=False, layout={"width": "auto"}
    )


def _button(label: str, on_press: Callable[[Button], None]) -> Button:
    button = Button(description=label, layout={"width": "72px"})
    button.on_click(on_press)
    return button
