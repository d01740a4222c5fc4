"""The process that workers are forked from, so that torch is imported once and not for each of
them.

It runs no kernel and never starts CUDA. It leads a process group, which it kills when the runner
goes away.
"""

import gc
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

import numpy.ma  # noqa: F401  # or np.unique would import it again in every worker

from embbench.worker import service


def main(descriptor: int) -> None:
    connection = Connection(descriptor)
    try:
        while True:
            name, arguments = connection.recv()
            if name == "fork":
                connection.send(_fork(connection))
            elif name == "reap":
                connection.send(_reap(*arguments))
            else:
                _preload(*arguments)
    except (EOFError, OSError):
        os.killpg(0, signal.SIGKILL)


def _preload(module: str) -> None:
    """Only for CPU runs: importing FBGEMM starts the CUDA driver, which a forked child could not
    use.
    """
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with suppress(Exception):  # a worker meets the same error, and reports it
        import_module(module)


def _fork(connection: Connection) -> int:
    channel = recv_handle(connection)
    gc.freeze()  # or each child's first collection would copy every page of the imports
    pid = os.fork()
    if pid:
        os.close(channel)
        return pid
    try:
        connection.close()
        gc.enable()
        with suppress(EOFError):
            service.serve(Connection(channel))
    finally:
        sys.stderr.flush()
        os._exit(1)


def _reap(pid: int) -> int:
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
