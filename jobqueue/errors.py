"""What jobqueue raises."""

import textwrap


class JobQueueError(Exception):
    """Something went wrong with a cluster, its jobs or its batch scheduler."""


class OptionError(JobQueueError, ValueError):
    """An option or argument is missing, unknown, or has a value that cannot be used."""


class UnsupportedError(OptionError):
    """The back end lacks a capability that was asked for."""


def indented(words: str) -> str:
    """Somebody else's words, such as a scheduler's or a log's, as part of a message."""
    return textwrap.indent(words.strip()[-4000:], "    ")
