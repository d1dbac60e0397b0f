"""Forms that several schedulers use: XML documents, and ranges of array indices."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from itertools import groupby
from xml.etree import ElementTree

from jobqueue.batch.command import Answer
from jobqueue.errors import JobQueueError


def xml_elements(answer: Answer, root: str, tag: str) -> Iterator[ElementTree.Element]:
    """Each ``tag`` within ``root``, whatever banner is around it. They are read one at a time."""
    out = answer.checked()
    start, end = out.find(f"<{root}"), out.rfind(f"</{root}>")
    try:
        document = io.BytesIO(f"{out[start:end]}</{root}>".encode() if 0 <= start < end else b"")
        for _, element in ElementTree.iterparse(document):
            if element.tag == tag:
                yield element
                element.clear()
    except (ElementTree.ParseError, ValueError):
        raise JobQueueError(f"{answer.program} gave no list of jobs: {answer.words}") from None


def spans_by_array(ids: Iterable[str], separator: str) -> dict[str, list[str]]:
    """For ids such as ``7.1``, each array's ranges of indices. A plain job has none."""
    indices: dict[str, list[int]] = {}
    for array, _, index in (job_id.partition(separator) for job_id in ids):
        indices.setdefault(array, []).extend([int(index)] if index else [])
    return {array: list(index_ranges(own)) for array, own in indices.items()}


def index_ranges(indices: Iterable[int]) -> Iterator[str]:
    """``1-3`` and ``7``, for 1, 2, 3 and 7."""
    for _, run in groupby(enumerate(sorted(indices)), lambda pair: pair[1] - pair[0]):
        first, *rest = (index for _, index in run)
        yield f"{first}-{rest[-1]}" if rest else str(first)
