"""A running worker process: calls against a deadline, and the cause when it dies."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Concatenate, Protocol

import psutil

from embbench.launch.client import (
    LIFE_CHECK_S,
    P,
    Reply,
    T,
    Worker,
    WorkerDiedError,
    WorkerKilledError,
    WorkerTimeoutError,
    error_of,
)
from embbench.system import host
from embbench.worker.messages import Failure, Service

_BUSY = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
_SENT_BY_OTHERS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)
_STOPPING_S = 0.0005


class Parent(Protocol):
    """The process that a worker was forked from."""

    def reap(self, pid: int) -> int | None: ...

    def log_size(self) -> int: ...

    def last_words(self, since: int) -> str: ...


class WorkerProcess(Worker):
    def __init__(self, parent: Parent, connection: Connection, pid: int, timeout_s: float) -> None:
        self._parent = parent
        self._connection = connection
        self._pid = pid
        self._has_ended = False
        self._timeout_s = timeout_s
        self._sent = 0
        self.answers: list[Any] = []
        self._oom_kills = host.oom_kills()
        self.restart_timeout()

    def send(
        self, method: Callable[Concatenate[Service, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> Reply[T]:
        if self._sent == len(self.answers):
            self._log_start = self._parent.log_size()
        with suppress(OSError):  # waiting for the reply tells how the worker died
            self._connection.send((method.__name__, args, kwargs))
        self._sent += 1
        return _Reply(self, self._sent - 1)

    def has_answered(self, call: int, wait_s: float) -> bool:
        try:
            while call >= len(self.answers):
                if not self._connection.poll(min(wait_s, self.seconds_left())):
                    self._check_alive_and_in_time()
                    return False
                self._take(self._connection.recv())
        except (EOFError, OSError):
            raise self._death() from None
        return True

    def _take(self, answer: object) -> None:
        if isinstance(answer, Failure):
            raise error_of(answer)
        self.answers.append(answer)

    def _check_alive_and_in_time(self) -> None:
        # A child of the worker keeps the connection open after the worker's death.
        if _status(self._pid) == psutil.STATUS_ZOMBIE and not self._connection.poll():
            raise EOFError
        if not self.seconds_left():
            raise WorkerTimeoutError(
                f"timed out: the worker gave no result within --timeout {self._timeout_s:g} s"
            )

    def restart_timeout(self) -> None:
        self._deadline = time.monotonic() + self._timeout_s

    def seconds_left(self) -> float:
        return max(0.0, self._deadline - time.monotonic())

    @contextmanager
    def pinned(self, core: int) -> Iterator[None]:
        self._set_cores({core})
        try:
            yield
        finally:
            self._set_cores(os.sched_getaffinity(0))

    def _set_cores(self, cores: set[int]) -> None:
        if not self._has_ended:
            with suppress(OSError):
                os.sched_setaffinity(self._pid, cores)

    def fileno(self) -> int:
        return self._connection.fileno()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._signal(signal.SIGSTOP)
        # Linux first finishes a long call, such as one that gives a table its pages.
        while _status(self._pid) in _BUSY and self.seconds_left():
            time.sleep(_STOPPING_S)
        left_s = self.seconds_left()
        try:
            yield
        finally:
            self._deadline = time.monotonic() + left_s
            self._signal(signal.SIGCONT)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        if not self._has_ended:
            with suppress(OSError):
                os.kill(self._pid, number)

    def end(self) -> int | None:
        if self._has_ended:
            return None
        self._has_ended = True
        return self._parent.reap(self._pid)

    def _death(self) -> WorkerDiedError:
        code = self.end()
        cause = describe_exit(code, out_of_memory=host.oom_kills() > self._oom_kills)
        last_words = self._parent.last_words(self._log_start)
        is_from_outside = code is None or -code in _SENT_BY_OTHERS
        kind = WorkerKilledError if is_from_outside else WorkerDiedError
        return kind(f"the worker {cause}: {last_words}" if last_words else f"the worker {cause}")


@dataclass(frozen=True)
class _Reply:
    worker: WorkerProcess
    call: int

    def is_ready(self, wait_s: float) -> bool:
        return self.worker.has_answered(self.call, wait_s)

    def result(self) -> Any:
        while not self.is_ready(LIFE_CHECK_S):
            pass
        return self.worker.answers[self.call]


def _status(pid: int) -> str:
    try:
        return str(psutil.Process(pid).status())
    except psutil.NoSuchProcess:
        return psutil.STATUS_ZOMBIE


def describe_exit(code: int | None, *, out_of_memory: bool) -> str:
    if code is None:
        return "was lost with the process that started it"
    if code >= 0:
        return f"exited with code {code}"
    if code != -signal.SIGKILL:
        names = {known.value: known.name for known in signal.Signals}
        return "crashed with " + names.get(-code, f"signal {-code}")
    if out_of_memory:
        return "was killed for running out of memory (try --max-rows or a smaller batch)"
    return "was killed by SIGKILL, which most often means that memory ran out"
