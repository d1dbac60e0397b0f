import asyncio
import os
import signal

import psutil
import pytest
from support import until

from jobqueue.batch.command import Command, CommandTimeoutError, run


def answer(*argv, timeout=60, **keywords):
    return asyncio.run(run(Command(argv, **keywords), timeout))


def test_arguments_stay_text_and_odd_bytes_do_no_harm():
    assert answer("printf", r"%s\351", "$(id); *").stdout == "$(id); *\ufffd"


def test_a_large_script_goes_in_and_a_large_answer_comes_out():
    assert answer("cat", stdin="x" * 10**7).stdout == "x" * 10**7


def test_a_command_that_hangs_is_killed_with_its_children(tmp_path):
    with pytest.raises(CommandTimeoutError, match="sh did not answer in 2 s"):
        answer("sh", "-c", f"sleep 600 & echo $! >{tmp_path}/pid; wait", timeout=2)
    until(lambda: not psutil.pid_exists(int((tmp_path / "pid").read_text())))


def test_a_daemon_that_keeps_the_pipes_open_is_not_waited_for():
    os.kill(int(answer("sh", "-c", "sleep 600 & echo $!").stdout), signal.SIGKILL)


def test_only_ssh_gets_quoted_arguments_and_the_environment():
    command = Command(["squeue", "-o", "%i|%T"], env={"A": "b c", "GONE": None})
    assert command.behind(["sudo"]).argv == ["sudo", "squeue", "-o", "%i|%T"]
    assert command.behind(["/bin/ssh", "h"]).argv[2:] == [
        "env",
        "A='b c'",
        "squeue",
        "-o",
        "'%i|%T'",
    ]
