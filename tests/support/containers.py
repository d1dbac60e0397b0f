"""An Apptainer image that is made with no registry, and has distributed but not jobqueue."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

from support import output, require


def build_image(folder):
    """A SIF file, and the flags with which it borrows this host's Python and its packages."""
    require(shutil.which("apptainer"), "Apptainer: see ci/tools/apptainer")
    box = folder / "box"
    for name in ("usr", "etc", "tmp", "var/tmp", "proc", "sys", "dev", "home", "root"):
        (box / name).mkdir(parents=True)
    for name in ("passwd", "group", "hosts", "resolv.conf"):
        (box / "etc" / name).touch()
    for name in ("bin", "sbin", "lib", "lib64"):
        (box / name).symlink_to(f"usr/{name}")

    # The image's own environment links to each of the host's packages but this one.
    environment = box / "opt/image"
    output(sys.executable, "-m", "venv", "--without-pip", environment)
    [packages] = environment.glob("lib/python*/site-packages")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if "jobqueue" not in package.name and package.suffix != ".pth":
            (packages / package.name).symlink_to(package)
    (box / ".singularity.d/env").mkdir(parents=True)
    (box / ".singularity.d/env/90-environment.sh").write_text("export PATH=/opt/image/bin:$PATH\n")

    output("apptainer", "build", folder / "image.sif", box)
    borrowed = ",".join(dict.fromkeys(["/usr", sys.prefix, sys.base_prefix]))
    return folder / "image.sif", [f"--bind {borrowed}", *["--userns"] * (os.getuid() == 0)]
