"""Draw the history of queued and running jobs as two stacked areas."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jobqueue.snapshot import Sample

_SHORTEST_SPAN = 10.0
_GROWTH = 1.05


class Chart(NamedTuple):
    start: float
    peak: int
    #: SVG paths in a box of 1000 by 100. The area of all jobs goes behind that of running ones.
    total: str
    running: str


def chart(samples: Sequence[Sample], now: float) -> Chart | None:
    """None until there has been a job."""
    peak = max((sample.queued + sample.running for sample in samples), default=0)
    if not peak:
        return None
    start = samples[0].time
    # The axis grows in steps, so that a quiet cluster's chart is redrawn ever more rarely.
    age = max(now - start, _SHORTEST_SPAN)
    span = _GROWTH ** math.ceil(math.log(age, _GROWTH) + 0.2)

    def area(height: Callable[[Sample], int]) -> str:
        steps = (
            f"H{1000 * (sample.time - start) / span:.0f}V{100 - 100 * height(sample) / peak:.0f}"
            for sample in samples
        )
        return f"M0 100{''.join(steps)}H1000V100Z"

    return Chart(start, peak, area(lambda s: s.queued + s.running), area(lambda s: s.running))
