import os
import signal
import subprocess
import sys

import pytest

from workflow.locks import lock_path

HOLDER = """
import os, sys
from pathlib import Path
from workflow.locks import lock_path

with lock_path(Path(sys.argv[1])):
    is_child = os.fork() == 0
    if is_child and sys.argv[2] == "stays":
        print("forked", flush=True)
    if not is_child or sys.argv[2] == "stays":
        sys.stdin.read()
print("left", flush=True)
"""


def start_holder(path, child_action):
    command = [sys.executable, "-c", HOLDER, path, child_action]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_a_forked_child_does_not_keep_the_lock_of_a_killed_parent(tmp_path):
    with start_holder(tmp_path / "lock", "stays") as holder:
        assert holder.stdout.readline() == "forked\n"
        holder.send_signal(signal.SIGKILL)
        holder.wait()
        with lock_path(tmp_path / "lock", blocking=False) as descriptor:
            assert os.path.samestat(os.fstat(descriptor), (tmp_path / "lock").stat())


def test_a_forked_child_does_not_release_its_parents_lock(tmp_path):
    with start_holder(tmp_path / "lock", "leaves") as holder:
        assert holder.stdout.readline() == "left\n"
        with pytest.raises(BlockingIOError), lock_path(tmp_path / "lock", blocking=False):
            pass
