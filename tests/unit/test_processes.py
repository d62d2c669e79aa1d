"""The names of the GPU's users, and the list of this process's descendants."""

import os
import subprocess
import sys

import psutil
import pytest
from support.kernel import wait_for

from convmagic.probes import processes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.mark.parametrize(
    ("argument", "env", "name"),
    [
        ("ipykernel_launcher", {"JPY_SESSION_NAME": "/home/a/train.ipynb"}, "kernel of train.ipynb"),
        ("ipykernel", {}, "Jupyter kernel"),
        ("jobs/train.py", {}, "sh train.py"),
        (b"caf\xe9.py", {}, "sh caf\ufffd.py"),
    ],
)
def test_a_gpu_user_is_named_by_its_notebook_or_script(monkeypatch, argument, env, name):
    monkeypatch.setattr(os, "readlink", lambda path: "/dev/nvidia0")
    command = ["/bin/sh", "-c", "echo; read line", argument]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        assert processes.describe_gpu_user(child.pid) == name


def test_descendants_include_grandchildren_but_not_the_dead():
    command = ["/bin/sh", "-c", "cat; true"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as child:
        (grandchild,) = wait_for(psutil.Process(child.pid).children)
        assert {(child.pid, child.pid, False), (grandchild.pid, child.pid, False)} <= set(processes.descendants())
        child.stdin.close()
        wait_for(lambda: psutil.Process(child.pid).status() == psutil.STATUS_ZOMBIE)
        assert child.pid not in [descendant.pid for descendant in processes.descendants()]
