"""Options: declared once, then resolved from keywords and YAML into frozen, checked values."""

from jobqueue.options.common import DEFAULT_POOL, MAX_JOBS, Options, QueueOptions
from jobqueue.options.declare import option
from jobqueue.options.resolve import resolve
from jobqueue.options.walltime import TimeForm, Walltime, walltime_option

__all__ = [
    "DEFAULT_POOL",
    "MAX_JOBS",
    "Options",
    "QueueOptions",
    "TimeForm",
    "Walltime",
    "option",
    "resolve",
    "walltime_option",
]
