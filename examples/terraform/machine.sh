#!/usr/bin/env bash
# Start or stop the process group that stands for a machine. Terraform runs this in the machine's
# own folder.
set -eu

if [[ $1 == start ]]; then
    printf %s "$STARTUP_SCRIPT" >startup.sh
    unset STARTUP_SCRIPT
    set -m # gives it a process group of its own
    # Terraform waits for whatever holds on to its output.
    bash "$PWD/startup.sh" </dev/null >console.log 2>&1 &
    echo $! >pid
    exit
fi

[[ -e pid ]] || exit 0
pid=$(<pid)
# After a reboot, the number may be another process's.
is_running() { [[ $(ps -ww -o args= -p "$pid") == *"/${PWD##*/}/startup.sh" ]]; }
is_running || exit 0
kill -TERM -- "-$pid" || true
for _ in {1..50}; do
    is_running || break
    sleep 0.1
done
kill -KILL -- "-$pid" 2>/dev/null || true
