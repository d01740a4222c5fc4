"""A running worker: calls against a deadline, and the cause when it dies."""

import os
import signal
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from embbench.errors import UserError
from embbench.system import host
from embbench.worker.messages import Failure

if TYPE_CHECKING:
    from embbench.launch.fork_server import Server


class WorkerError(Exception):
    """A worker raised, died or hung."""


class WorkerDiedError(WorkerError):
    pass


class WorkerTimeoutError(WorkerError):
    pass


class Worker:
    def __init__(
        self, server: "Server", connection: Connection, pid: int, timeout_s: float
    ) -> None:
        self._server = server
        self._connection = connection
        self._pid: int | None = pid
        self._timeout_s = timeout_s
        self._unanswered = 0
        self._answer: Any = None
        self._oom_kills = host.oom_kills()
        self.restart_timeout()

    def pin(self, cores: set[int]) -> None:
        if self._pid is not None:
            with suppress(OSError):
                os.sched_setaffinity(self._pid, cores)

    def restart_timeout(self) -> None:
        self._deadline = time.monotonic() + self._timeout_s

    def call(self, name: str, *arguments: Any) -> Any:
        self.send(name, *arguments)
        return self.receive()

    def send(self, name: str, *arguments: Any) -> None:
        if not self._unanswered:
            self._log_start = self._server.log_size()
        self._unanswered += 1
        with suppress(OSError):  # receive() tells how it died
            self._connection.send((name, arguments))

    def receive(self) -> Any:
        """The answer to the last call sent, once those before it have succeeded."""
        while not self.is_answered(self._timeout_s):
            pass
        return self._answer

    def is_answered(self, wait_s: float) -> bool:
        try:
            while self._unanswered and self._connection.poll(min(wait_s, self.seconds_left())):
                self._answer = self._connection.recv()
                self._unanswered -= 1
                if isinstance(self._answer, Failure):
                    raise (UserError if self._answer.is_users_mistake else WorkerError)(
                        self._answer.reason
                    )
        except (EOFError, OSError):
            raise WorkerDiedError(self._cause_of_death()) from None
        if self._unanswered and not self.seconds_left():
            raise WorkerTimeoutError(
                f"timed out: the worker gave no result within --timeout {self._timeout_s:g} s"
            )
        return not self._unanswered

    def seconds_left(self) -> float:
        return max(0.0, self._deadline - time.monotonic())

    def end(self) -> int | None:
        pid, self._pid = self._pid, None
        return None if pid is None else self._server.reap(pid)

    def _cause_of_death(self) -> str:
        cause = describe_exit(self.end(), out_of_memory=host.oom_kills() > self._oom_kills)
        last_words = self._server.last_words(self._log_start)
        return f"the worker {cause}" + (f": {last_words}" if last_words else "")


def describe_exit(code: int | None, *, out_of_memory: bool) -> str:
    if code is None:
        return "was lost with the process that started it"
    if code >= 0:
        return f"exited with code {code}"
    if code != -signal.SIGKILL:
        return f"crashed with {signal.Signals(-code).name}"
    if out_of_memory:
        return "was killed for running out of memory (try --max-rows or a smaller batch)"
    return "was killed by SIGKILL, which most often means that memory ran out"
