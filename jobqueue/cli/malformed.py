"""Say what is wrong with a configuration that makes importing Dask fail."""

import re
from pathlib import Path


def explain(error: Exception) -> str:
    if not isinstance(error, ValueError):
        return (
            f"Dask cannot read its configuration ({error}). In ~/.config/dask, $DASK_CONFIG and "
            "/etc/dask, put quotes around any key that YAML reads as a number, a date, yes or no."
        )
    # Dask names the file and quotes the parser, which blames the line after a no-break space.
    message = re.sub(r'\n+(?=\n)| in "<unicode string>",', "", str(error))
    named = re.search(r"file at '([^\\]*?)' is malformed", message)
    lines = Path(named[1]).read_text(errors="replace").splitlines() if named else []
    if odd := [number for number, line in enumerate(lines, 1) if "\xa0" in line]:
        message += f"\nLine {odd[0]} has a no-break space, which YAML does not take for a space."
    return message
