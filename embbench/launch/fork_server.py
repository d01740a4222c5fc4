"""Starts the fork server, and workers from it."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from embbench.errors import UserError
from embbench.launch.client import Client, Interpreter, Worker
from embbench.launch.workers import WorkerProcess
from embbench.system import scratch
from embbench.worker.messages import Service

_BOOTSTRAP = Path(__file__).parents[1] / "worker" / "bootstrap.py"
_SERVER_TIMEOUT_S = 1800.0  # importing torch from a cold network disk, or unpacking a trace
# Left alone, glibc hands a call's temporaries back to the system or not, by chance of what the
# process did before, and the page faults can triple a CPU time. MALLOC_MMAP_THRESHOLD_ would cover
# only blocks up to 32 MB.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**30)}


def worker_environment(threads: int) -> dict[str, str]:
    pools = {
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
        "OPENBLAS_NUM_THREADS": "1",
    }
    return _KEEP_FREED_MEMORY | dict(os.environ) | pools


def _import_variables(interpreter: Interpreter) -> dict[str, str]:
    if interpreter.checkout:
        paths = filter(None, [*map(str, interpreter.import_path), os.environ.get("PYTHONPATH")])
        return {
            "EMBBENCH_CHECKOUT": str(interpreter.checkout),
            "PYTHONPATH": os.pathsep.join(paths),
        }
    if interpreter.python == sys.executable:  # workers find the backends that a script finds
        return {"EMBBENCH_CALLER_PATH": os.pathsep.join(map(str, sys.path))}
    return {}


def start_client(
    threads: int, *, verbose: bool = False, interpreter: Interpreter | None = None
) -> AbstractContextManager[Client]:
    """Returns at once, so that the caller can go on while the server imports torch."""
    return ForkServer(threads, verbose, interpreter or Interpreter())


@contextmanager
def start_shared(
    threads: int, sides: Sequence[Interpreter], variables: Mapping[str, str], *, verbose: bool
) -> Iterator[list[Client]]:
    """A client for each side, all on one server that starts with `variables`. The sides' own
    variables and import paths take effect only after torch has been imported.
    """
    common = Interpreter(sides[0].python, variables={**variables, "EMBBENCH_SHARED_SERVER": "1"})
    with ForkServer(threads, verbose, common) as server:
        yield [_SideOfServer(server, side) for side in sides]


class _SideOfServer(Client):
    def __init__(self, server: Client, interpreter: Interpreter) -> None:
        self._server = server
        self.interpreter = interpreter

    @contextmanager
    def worker(self, timeout_s: float) -> Iterator[Worker]:
        side = self.interpreter
        with self._server.worker(timeout_s) as worker:
            variables = {**_import_variables(side), **side.variables}
            worker.send(Service.enter_side, variables, side.import_path)
            yield worker

    def preload(self, module: str) -> None:
        self._server.preload(module)

    def hold_trace(self, path: str) -> None:
        self._server.hold_trace(path)

    def restart(self) -> None:
        """Each worker varies its own layout as it enters the side."""


class ForkServer(Client):
    """The process that workers are forked from. What it and they print goes to a log, or with
    `verbose` to stderr.
    """

    def __init__(self, threads: int, verbose: bool, interpreter: Interpreter) -> None:
        self.interpreter = interpreter
        self._command = [interpreter.python, "-P", str(_BOOTSTRAP)]
        self._environment = worker_environment(threads) | _import_variables(interpreter)
        self._environment |= interpreter.variables
        self._log = None if verbose else _scratch_file()
        self._preparations: dict[tuple[str, str], None] = {}
        self._start()
        scratch.remove_abandoned()  # while the server imports torch

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [*self._command, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2 if self._log is None else self._log,
                stderr=subprocess.STDOUT,
                env=self._environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._stop()
        if self._log is not None:
            os.close(self._log)

    def _stop(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._connection.close()
        self._process.wait()

    def preload(self, module: str) -> None:
        self._prepare("preload", module)

    def hold_trace(self, path: str) -> None:
        self._prepare("hold", path)

    def _prepare(self, name: str, argument: str) -> None:
        self._preparations[name, argument] = None
        with suppress(OSError):
            self._connection.send((name, (argument,)))

    def restart(self) -> None:
        self._stop()
        self._start()
        for preparation in list(self._preparations):
            self._prepare(*preparation)

    @contextmanager
    def worker(self, timeout_s: float) -> Iterator[Worker]:
        ours, theirs = Pipe()
        with ours:
            with theirs:
                worker = WorkerProcess(self, ours, self._fork(theirs), timeout_s)
            try:
                yield worker
            finally:
                worker.end()

    def _fork(self, channel: Connection) -> int:
        for _ in range(2):
            try:
                pid: int = self._ask("fork", handle=channel.fileno())
                return pid
            except (EOFError, OSError):
                last_words = self.last_words(0)
                # If an import crashed, let it cost only the workers that need it.
                self._preparations = {}
                self.restart()
        raise UserError(
            f"{self._command[0]} cannot start a worker: {last_words or 'it ended without a word'}"
        )

    def reap(self, pid: int) -> int | None:
        try:
            code: int = self._ask("reap", pid)
        except (EOFError, OSError):
            return None
        return code

    def _ask(self, name: str, *arguments: Any, handle: int | None = None) -> Any:
        self._connection.send((name, arguments))
        if handle is not None:
            send_handle(self._connection, handle, self._process.pid)
        if not self._connection.poll(_SERVER_TIMEOUT_S):
            raise TimeoutError
        return self._connection.recv()

    def log_size(self) -> int:
        return 0 if self._log is None else os.fstat(self._log).st_size

    def last_words(self, since: int) -> str:
        if self._log is None:
            return ""
        text = os.pread(self._log, 4096, max(since, self.log_size() - 4096)).decode(
            errors="replace"
        )
        lines = re.sub(r"\x1b\[[0-9;]*m", "", text).strip().splitlines()
        return lines[-1].strip()[:300] if lines else ""


def _scratch_file() -> int:
    """In memory where that can be, so that a full disk does not stop a run."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("embbench-log")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
