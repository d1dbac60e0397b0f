"""Print tables and JSON. Text from users and schedulers is never read as markup."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click

from jobqueue.views.summary import printable

_IDS_SHOWN = 8


def print_json(content: Any) -> None:
    # JSON has no infinity, so the lack of a limit is null.
    finite = json.loads(json.dumps(content, default=str), parse_constant=lambda _: None)
    click.echo(json.dumps(finite, indent=2))


def print_table(rows: Iterable[Mapping[str, object]]) -> None:
    """Each row maps headings to cells. A column that is empty throughout is left out."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    cells = [{k: "" if v is None else printable(str(v)) for k, v in row.items()} for row in rows]
    headings = [heading for heading in cells[0] if any(row[heading] for row in cells)]
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in cells:
        table.add_row(*(Text(row[heading]) for heading in headings))
    # In a pipe a row stays on one line, for grep and awk.
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as capture:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in capture.get().splitlines()))


def ids(job_ids: Sequence[str]) -> str:
    return " ".join(job_ids[:_IDS_SHOWN]) + " ..." * (len(job_ids) > _IDS_SHOWN)


def brief(value: Any) -> str:
    """An option's value. Of a mapping, which may hold secrets, only the keys are shown."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: ..." for key in value) + "}"
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
