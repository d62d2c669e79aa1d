"""Starts kernels by forking a process that has done their imports, which would be most of a test's time.

In such a kernel JAX is out of sight until the kernel imports it. Run as a script, this file is that parent process.
"""

import contextlib
import functools
import gc
import importlib.util
import json
import os
import runpy
import signal
import subprocess
import sys

import psutil
from jupyter_client.provisioning import LocalProvisioner


class ForkingProvisioner(LocalProvisioner):
    async def launch_kernel(self, cmd, *, env, cwd, stderr, **_):
        parent = _parent(env["PYTHONPATH"], _jax_settings(env))
        print(json.dumps([cmd, env | {"JPY_PARENT_PID": str(parent.pid)}, cwd, stderr.name]), file=parent.stdin)
        self.pid = self.pgid = int(parent.stdout.readline())
        self.process = _Fork(self.pid)
        return self.connection_info


class _Fork:
    """As much of a Popen as a provisioner uses. The exit status goes to the parent."""

    stdin = stdout = stderr = None

    def __init__(self, pid):
        self._process, self.pid = psutil.Process(pid), pid

    def poll(self):
        return None if self._process.is_running() else 0

    def wait(self):
        return 0

    def send_signal(self, number):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.send_signal(number)


def _jax_settings(env):
    """JAX reads these as it is imported."""
    return frozenset((name, value) for name, value in env.items() if name.startswith("JAX_"))


@functools.cache
def _parent(path, settings):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "XLA_", "JAX_"))}
    env |= dict(settings, PYTHONPATH=path, OPENBLAS_NUM_THREADS="1")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    return subprocess.Popen([sys.executable, "-m", __name__], env=env, **pipes)


class _HiddenJax:
    def __init__(self):
        before = dict(os.environ)
        importlib.import_module("jax.numpy")
        self._env, self._settings = dict(os.environ.items() - before.items()), _jax_settings(os.environ)
        self._modules = {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "jax"}
        self._spec = self._modules["jax"].__spec__

    def find_spec(self, name, *_):
        return importlib.util.spec_from_loader(name, self, origin=self._spec.origin) if name == "jax" else None

    def create_module(self, spec):
        assert _jax_settings(os.environ) == self._settings, "a test that sets JAX's variables needs fresh=True"
        return self._modules["jax"]

    def exec_module(self, module):
        module.__spec__ = self._spec
        sys.meta_path.remove(self)
        sys.modules.update(self._modules)
        os.environ.update(self._env | os.environ)
        importlib.util.find_spec("jax.none")  # import hooks hear of a submodule, as in a real import


def _reap(*_):
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _serve():
    """Returns only in a fork, or once the tests have ended."""
    for name in ("ipykernel.kernelapp", "convmagic.notebook.magic"):
        importlib.import_module(name)
    sys.meta_path.insert(0, _HiddenJax())
    gc.freeze()  # so that a kernel's shutdown does not search all of this for garbage
    signal.signal(signal.SIGCHLD, _reap)
    for request in sys.stdin:
        if not os.fork():
            return json.loads(request)
    return None


def _become_kernel(command, env, folder, log):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    print(os.getpid(), flush=True)
    with open(os.devnull) as nothing, open(log, "ab") as file:
        for descriptor, source in enumerate((nothing, file, file)):
            os.dup2(source.fileno(), descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    sys.modules["tempfile"].tempdir = None
    sys.orig_argv, sys.argv, sys.path[0] = command, command[2:], folder
    runpy.run_module(command[2], run_name="__main__", alter_sys=True)


if __name__ == "__main__" and (request := _serve()):
    _become_kernel(*request)
