"""Starts real fork servers from a process that has already imported torch and FBGEMM.

Those imports take seconds, and most tests of workers take less than that for all else. Each server
is still a process of its own, which runs bootstrap.py under the environment and in the folder that
the product chose. The helper imports nothing of embbench, so no test can leave state in it.
"""

import fcntl
import gc
import os
import runpy
import subprocess
import sys
import tempfile
import traceback
from importlib import import_module
from importlib.util import find_spec
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from types import SimpleNamespace

IMPORTED = ("numpy.ma", "torch", "fbgemm_gpu.split_table_batched_embeddings_ops_training")
# A test that brings its own copy of one of these needs a new interpreter to see it.
READ_AT_START = ("sitecustomize.py", "numpy", "torch", "fbgemm_gpu", "fbgemm_gpu.py")


def import_path(environment):
    folders = environment.get("PYTHONPATH", "").split(os.pathsep)
    return [os.path.abspath(folder) for folder in folders if folder]


class WarmStarter:
    """Stands in for the `subprocess` module in launch/fork_server.py."""

    DEVNULL, STDOUT = subprocess.DEVNULL, subprocess.STDOUT

    def __init__(self, environment):
        self.environment = {
            name: value for name, value in environment.items() if name != "PYTHONPATH"
        }
        # The ranks of `dist` are forks of the test, and take turns on the one connection.
        self.turn = tempfile.TemporaryFile()  # noqa: SIM115
        self.connection, theirs = Pipe()
        with theirs:
            self.helper = subprocess.Popen(
                [sys.executable, "-P", __file__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                env=self.environment,
                pass_fds=[theirs.fileno()],
            )

    def close(self):
        self.helper.kill()
        self.helper.wait()
        self.turn.close()

    def suits(self, python, environment):
        folders = import_path(environment)
        return (
            python == sys.executable
            and environment["OMP_NUM_THREADS"] == self.environment["OMP_NUM_THREADS"]
            and not any(Path(folder, name).exists() for folder in folders for name in READ_AT_START)
        )

    def Popen(self, command, **options):
        python, _, script, channel = command
        if not self.suits(python, options["env"]):
            return subprocess.Popen(command, **options)
        pid = self.ask(
            "start", (script, options["env"], os.getcwd()), int(channel), options["stdout"]
        )
        return SimpleNamespace(pid=pid, wait=lambda: self.ask("wait", pid))

    def ask(self, request, argument, *descriptors):
        fcntl.lockf(self.turn, fcntl.LOCK_EX)
        try:
            self.connection.send((request, argument))
            for descriptor in descriptors:
                send_handle(self.connection, descriptor, self.helper.pid)
            return self.connection.recv()
        finally:
            fcntl.lockf(self.turn, fcntl.LOCK_UN)


def become_server(connection, channel, log, script, environment, folder):
    os.setsid()
    connection.send(os.getpid())  # only now can its process group be killed
    connection.close()
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = import_path(environment)
    sys.argv = [script, str(channel)]
    runpy.run_path(script, run_name="__main__")


def serve(connection):
    gc.disable()
    for module in IMPORTED:
        if find_spec(module.partition(".")[0]):  # FBGEMM is optional
            import_module(module)
    while True:
        request, argument = connection.recv()
        if request == "wait":
            connection.send(os.waitpid(argument, 0)[1])
            continue
        channel, log = recv_handle(connection), recv_handle(connection)
        if os.fork() == 0:
            try:
                become_server(connection, channel, log, *argument)
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        os.close(channel)
        os.close(log)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
