"""A running worker process: calls against a deadline, and the cause when it dies.

A call names a function of the worker's, as in `worker.call(remote.survey.describe, workload)`.
"""

import os
import pkgutil
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import wait
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

import psutil

from embbench.errors import UserError
from embbench.launch.fork_server import ForkServer, Interpreter
from embbench.system.privacy import scrub
from embbench.worker.messages import Failure

P = ParamSpec("P")
T = TypeVar("T")

_LIFE_CHECK_S = 0.2  # how often a silent worker is checked for death and timeout
_STOPPING_S = 0.0005
_BUSY = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
_SENT_BY_OTHERS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)


@dataclass(frozen=True)
class _Remote:
    """Stands for something in a module that this process must not import, since that module
    imports torch. It becomes the real thing as the worker unpickles it.
    """

    _prefix: str

    def __getattr__(self, name: str) -> "_Remote":
        return _Remote(f"{self._prefix}{name}.")

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._prefix.removesuffix("."),)


if TYPE_CHECKING:  # so that mypy checks each call against the function that it reaches
    import embbench.worker.service

    remote = embbench.worker.service
else:
    remote = _Remote("embbench.worker.service:")


class WorkerError(Exception):
    """A worker raised, died or hung. Its words are scrubbed here, before anything stores them."""

    def __init__(self, reason: str) -> None:
        super().__init__(scrub(reason))


class WorkerDiedError(WorkerError):
    pass


class WorkerKilledError(WorkerDiedError):
    """By another process, or by Linux for want of memory. The kernel may not be to blame."""


class WorkerTimeoutError(WorkerError):
    pass


CALL_FAILURES = (WorkerError, UserError)


def error_of(failure: Failure) -> Exception:
    if failure.is_users_mistake:
        return UserError(scrub(failure.reason))
    return WorkerError(failure.reason)


@dataclass(frozen=True)
class Client:
    """Gives fresh workers under one interpreter.

    If that is not the server's, the two sides of an `ab` share the server. A side's variables and
    import path then take effect in each worker, after torch has been imported.
    """

    server: ForkServer
    interpreter: Interpreter

    @property
    def shares_its_server(self) -> bool:
        return self.interpreter is not self.server.interpreter

    def worker(self, timeout_s: float) -> "closing[Worker]":
        return closing(Worker(self, timeout_s))

    def call(
        self, timeout_s: float, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """One call, in a worker that does nothing else."""
        with self.worker(timeout_s) as worker:
            return worker.call(function, *args, **kwargs)


@contextmanager
def start_client(
    threads: int, verbose: bool = False, interpreter: Interpreter | None = None
) -> Iterator[Client]:
    """Does not wait, so that the caller can go on while the server imports torch."""
    with closing(ForkServer(threads, verbose, interpreter or Interpreter())) as server:
        yield Client(server, server.interpreter)


class Worker:
    """Its process makes the calls that it is sent in order, and none after one that fails."""

    def __init__(self, client: Client, timeout_s: float) -> None:
        self._client, self._server, self._timeout_s = client, client.server, timeout_s
        self._start()

    def _start(self) -> None:
        ours, theirs = Pipe()
        with theirs:
            self._pid = self._server.fork(theirs)
        self.connection = ours
        self._unanswered = 0
        self._error: Exception | None = None
        self.restart_timeout()
        if self._client.shares_its_server:
            side = self._client.interpreter
            self.send(remote.users_code.enter_side, side.environment(), side.import_path)

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """It has the whole timeout. If an earlier call has failed, a fresh process makes it."""
        if self._error:
            self.close()
            self._start()
        self.restart_timeout()
        self.send(function, *args, **kwargs)
        return cast(T, self.answer())

    def send(self, function: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        """Start a call without waiting for it."""
        if not self._unanswered:
            self._log_start = self._server.log_size()
        with suppress(OSError):  # waiting for the answer tells how the worker died
            self.connection.send((function, args, kwargs))
        self._unanswered += 1

    def answer(self) -> Any:
        """What the last call returned. It raises if that call failed, or an earlier one."""
        while not self.is_ready(_LIFE_CHECK_S):
            pass
        if self._error:
            raise self._error
        return self._answer

    def is_ready(self, wait_s: float = 0) -> bool:
        """Whether `answer` has nothing left to wait for."""
        while self._unanswered and not self._error:
            try:
                if self.connection.poll(min(wait_s, self.seconds_left())):
                    self._receive()
                # A child of the worker keeps the connection open after the worker's death.
                elif self._status() == psutil.STATUS_ZOMBIE and not self.connection.poll():
                    raise EOFError
                elif self.seconds_left():
                    return False
                else:
                    self._error = WorkerTimeoutError(
                        "timed out: the worker gave no result within "
                        f"--timeout {self._timeout_s:g} s"
                    )
            except (EOFError, OSError):
                self._error = self._death()
        return True

    def _receive(self) -> None:
        self._answer = self.connection.recv()
        self._unanswered -= 1
        if isinstance(self._answer, Failure):
            self._error = error_of(self._answer)

    def restart_timeout(self) -> None:
        self._deadline = time.monotonic() + self._timeout_s

    def seconds_left(self) -> float:
        return max(0.0, self._deadline - time.monotonic())

    def keep_to(self, cores: set[int]) -> None:
        with suppress(OSError):
            os.sched_setaffinity(self._pid, cores)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The worker uses no core meanwhile, and the time does not count towards its timeout."""
        self.signal(signal.SIGSTOP)
        # Linux first finishes a long call, such as one that gives a table its pages.
        while self._status() in _BUSY and self.seconds_left():
            time.sleep(_STOPPING_S)
        left_s = self.seconds_left()
        try:
            yield
        finally:
            self._deadline = time.monotonic() + left_s
            self.signal(signal.SIGCONT)

    def signal(self, number: int) -> None:
        if not self.connection.closed:
            with suppress(OSError):
                os.kill(self._pid, number)

    def close(self) -> int | None:
        """Ends the process. The first call gives its exit code, if that is known."""
        if self.connection.closed:
            return None
        with self.connection:
            return self._server.reap(self._pid)

    def _status(self) -> str:
        try:
            return str(psutil.Process(self._pid).status())
        except psutil.NoSuchProcess:
            return psutil.STATUS_ZOMBIE

    def _death(self) -> WorkerDiedError:
        code = self.close()
        cause = describe_exit(code)
        if last_words := self._server.last_words(self._log_start):
            cause += f": {last_words}"
        is_from_outside = code is None or -code in _SENT_BY_OTHERS
        kind = WorkerKilledError if is_from_outside else WorkerDiedError
        return kind(f"the worker {cause}")


def wait_for_any(workers: Sequence[Worker]) -> None:
    """Returns when one of them has an answer, or else soon."""
    wait([worker.connection for worker in workers], _LIFE_CHECK_S)


def describe_exit(code: int | None) -> str:
    if code is None:
        return "was lost with the process that started it"
    if code >= 0:
        return f"exited with code {code}"
    if code != -signal.SIGKILL:
        names = {known.value: known.name for known in signal.Signals}
        return "crashed with " + names.get(-code, f"signal {-code}")
    return "was killed by SIGKILL, which most often means that memory ran out (try --max-rows)"
