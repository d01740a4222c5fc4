"""Starts the process that workers are forked from."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path

from embbench.errors import UserError
from embbench.system import scratch

_BOOTSTRAP = Path(__file__).parents[1] / "worker" / "bootstrap.py"
_SERVER_TIMEOUT_S = 1800.0  # importing torch from a cold network disk
# Left alone, glibc hands a call's temporaries back to the system or not, by chance of what the
# process did before, and the page faults can triple a CPU time. MALLOC_MMAP_THRESHOLD_ would cover
# only blocks up to 32 MB.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**60)}


@dataclass(frozen=True)
class Interpreter:
    """The Python that workers run under."""

    python: str = sys.executable
    checkout: Path | None = None  # a worktree
    import_path: tuple[Path, ...] = ()  # searched before all else
    variables: Mapping[str, str] = field(default_factory=dict)  # of the environment

    def environment(self) -> dict[str, str]:
        """Its variables, and those by which workers find the user's kernels."""
        found = {}
        if self.checkout:
            paths = filter(None, [*map(str, self.import_path), os.environ.get("PYTHONPATH")])
            found = {"EMBBENCH_CHECKOUT": str(self.checkout), "PYTHONPATH": os.pathsep.join(paths)}
        elif self.python == sys.executable:  # workers find the backends that a script finds
            found = {"EMBBENCH_CALLER_PATH": os.pathsep.join(map(str, sys.path))}
        return {**found, **self.variables}


def worker_environment(threads: int) -> dict[str, str]:
    pools = {f"{name}_NUM_THREADS": str(threads) for name in ("OMP", "MKL", "NUMBA", "RAYON")}
    return _KEEP_FREED_MEMORY | dict(os.environ) | pools | {"OPENBLAS_NUM_THREADS": "1"}


class ForkServer:
    """The process that workers are forked from. What it and they print goes to a log, or with
    `verbose` to stderr.
    """

    def __init__(self, threads: int, verbose: bool, interpreter: Interpreter) -> None:
        self.interpreter = interpreter
        self._environment = worker_environment(threads) | interpreter.environment()
        self._log = os.memfd_create("embbench-log")  # in memory, so a full disk does not stop a run
        self._output = 2 if verbose else self._log
        self._preloaded: dict[str, None] = {}
        self._start()
        scratch.remove_abandoned()  # while the server imports torch

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [self.interpreter.python, "-P", str(_BOOTSTRAP), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                env=self._environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def close(self) -> None:
        self._stop()
        os.close(self._log)

    def _stop(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._connection.close()
        self._process.wait()

    def preload(self, module: str) -> None:
        """Import a module once, for all later workers. Only for runs on a CPU."""
        self._preloaded[module] = None
        with suppress(OSError):
            self._connection.send(("preload", (module,)))

    def restart(self) -> None:
        """Give later workers a new memory layout."""
        self._stop()
        self._start()
        for module in list(self._preloaded):
            self.preload(module)

    def log_size(self) -> int:
        return os.fstat(self._log).st_size

    def last_words(self, since: int = 0) -> str:
        tail = os.pread(self._log, 4096, max(since, self.log_size() - 4096))
        lines = re.sub(r"\x1b\[[0-9;]*m", "", tail.decode(errors="replace")).strip().splitlines()
        return lines[-1].strip()[:300] if lines else ""

    def fork(self, channel: Connection) -> int:
        """Gives the pid of a worker that serves the channel."""
        for _ in range(2):
            try:
                return self._ask("fork", handle=channel.fileno())
            except (EOFError, OSError):
                last_words = self.last_words() or "it ended without a word"
                # If an import crashed, let it cost only the workers that need it.
                self._preloaded = {}
                self.restart()
        raise UserError(f"{self.interpreter.python} cannot start a worker: {last_words}")

    def reap(self, pid: int) -> int | None:
        """Ends a worker, and gives its exit code unless the server is gone."""
        with suppress(EOFError, OSError):
            return self._ask("reap", pid)
        return None

    def _ask(self, name: str, *arguments: int, handle: int | None = None) -> int:
        self._connection.send((name, arguments))
        if handle is not None:
            send_handle(self._connection, handle, self._process.pid)
        if not self._connection.poll(_SERVER_TIMEOUT_S):
            raise TimeoutError
        return int(self._connection.recv())
