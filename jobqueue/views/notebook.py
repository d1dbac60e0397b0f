"""Show a cluster in a notebook: live where ipywidgets is installed, and otherwise as it is now."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jobqueue.snapshot import Snapshot
from jobqueue.views.page import html

if TYPE_CHECKING:
    from jobqueue.views.widget import LiveView


class NotebookView:
    """Every display of one cluster, which share one widget."""

    def __init__(
        self, snapshot: Callable[[], Snapshot], scale: Callable[..., Any], adapt: Callable[..., Any]
    ) -> None:
        self._snapshot, self._scale, self._adapt = snapshot, scale, adapt
        self._live: LiveView | None = None

    def html(self) -> str:
        return html(self._snapshot())

    def widget(self) -> Any:
        """None without ipywidgets, and once the cluster has closed."""
        if self._snapshot().status == "closed":
            return None
        if self._live is None or self._live.stopped:
            try:
                from jobqueue.views.widget import LiveView
            except ImportError:
                return None
            self._live = LiveView(self._snapshot, self._scale, self._adapt)
        return self._live.box

    def display(self, text: str) -> None:
        from IPython.display import display

        # A saved notebook keeps no widget, so its readers get these.
        still = {"text/plain": text, "text/html": self.html()}
        if widget := self.widget():
            display({**widget._repr_mimebundle_(), **still}, raw=True, display_id=widget.model_id)
        else:
            display(still, raw=True)
