"""What the name of an instance type says about its cores and memory."""

import re
from typing import NamedTuple

_GIB_PER_CORE = {"c": 2, "m": 4, "r": 8, "D": 4, "E": 8, "F": 2}
_BURSTABLE_GIB = {"micro": 1, "small": 2, "medium": 4, "large": 8, "xlarge": 16, "2xlarge": 32}


class Size(NamedTuple):
    cores: int
    gibibytes: int


def size_of(instance_type: str) -> Size | None:
    """None outside the families in which memory is in proportion to cores."""
    if name := re.fullmatch(r"t(?:3|3a|4g)\.(\w+)", instance_type):
        gibibytes = _BURSTABLE_GIB.get(name[1])
        return Size(max(2, gibibytes // 4), gibibytes) if gibibytes else None
    if name := re.fullmatch(
        r"([cmr])[5-9][a-z-]*\.(medium|large|([1-9]\d?)?xlarge)", instance_type
    ):
        cores = {"medium": 1, "large": 2}.get(name[2]) or 4 * int(name[3] or 1)
        return Size(cores, cores * _GIB_PER_CORE[name[1]])
    if name := re.fullmatch(r"Standard_([DEF])([1-9]\d?)([adlps]*)_v([2-9])", instance_type):
        family, cores, features, version = name[1], int(name[2]), name[3], name[4]
        # The F family changed its proportion after version 2, and the others before version 3.
        if (family == "F") == (version == "2"):
            halved = 2 if "l" in features else 1
            # The large sizes of E, and of D on Arm, have less than their share.
            if cores <= 16 or not (family == "E" or "p" in features):
                return Size(cores, cores * _GIB_PER_CORE[family] // halved)
    return None
