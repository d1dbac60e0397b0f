"""When to ask for status: soon after a change, then ever more rarely. Thousands share a queue."""

import math
from collections.abc import Callable

SHORTEST_PAUSE = 2.0
FIRST_PAUSE = 3.0  # after a submission: time for a job on a free machine to start, or to fail
LONGEST_PAUSE = 30.0


class Cadence:
    """``factor`` scales every pause."""

    def __init__(self, clock: Callable[[], float], factor: float) -> None:
        #: Status calls in a row that failed.
        self.errors = 0
        self._clock = clock
        self._factor = factor
        self._changed_at = self._answered_at = -math.inf
        self._wanted_at = math.inf

    def within(self, delay: float = LONGEST_PAUSE) -> None:
        self._wanted_at = min(self._wanted_at, self._clock() + delay * self._factor)

    def expect_change(self, delay: float = FIRST_PAUSE) -> None:
        self._changed_at = self._clock()
        self.within(delay)

    @property
    def since_change(self) -> float:
        return self._clock() - self._changed_at

    @property
    def due(self) -> float:
        pause = min(SHORTEST_PAUSE * 2 ** min(self.errors, 10), LONGEST_PAUSE)
        return max(self._wanted_at, self._answered_at + pause * self._factor)

    def asking(self) -> None:
        self._wanted_at = math.inf

    def answered(self, *, settled: bool) -> None:
        """``settled``: the next call could tell nothing that the Dask scheduler will not."""
        self._answered_at = self._clock()
        if not settled:
            self.within(self.since_change if self.since_change < 15 else LONGEST_PAUSE)
