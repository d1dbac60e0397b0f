"""Run a test as another user, for a scheduler that takes no jobs from root."""

import os
import shutil
import subprocess
import sys


def rerun_as(user, request, open_folder):
    """Replace the body of the test that is being set up with a pytest of its own."""

    def runtest():
        root = request.config.rootpath  # which that user may be unable to reach
        shutil.copy(root / "pyproject.toml", open_folder)
        shutil.copytree(root / "tests", open_folder / "tests")
        environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
        environment |= {"USER": user, "LOGNAME": user, "HOME": str(open_folder)}
        environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # for a quicker start
        flags = ["-q", "--tb=short", "-p", "pytest_timeout", f"--basetemp={open_folder}/tmp"]
        done = subprocess.run(
            [sys.executable, "-m", "pytest", *flags, request.node.nodeid],
            cwd=open_folder,
            env=environment,
            user=user,
            group=user,
            extra_groups=[],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout

    request.node.runtest = runtest
