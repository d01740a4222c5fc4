"""The typed client through which the runner speaks to workers.

A call names a method of `Service`, as in `worker.call(Service.describe, workload)`.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Concatenate, ParamSpec, Protocol, TypeVar, cast

from embbench.errors import UserError
from embbench.system.privacy import scrub
from embbench.worker.messages import Failure, Service

LIFE_CHECK_S = 0.2  # how often a silent worker is checked for death and timeout
P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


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


def error_of(failure: Failure) -> Exception:
    if failure.is_users_mistake:
        return UserError(scrub(failure.reason))
    return WorkerError(failure.reason)


@dataclass(frozen=True)
class Interpreter:
    """The Python that workers run under."""

    python: str = sys.executable
    checkout: Path | None = None  # a worktree
    import_path: tuple[Path, ...] = ()  # searched before all else
    variables: Mapping[str, str] = field(default_factory=dict)  # of the environment


class Reply(Protocol[T_co]):
    """Both methods raise if this call failed, or one that was sent before it."""

    def is_ready(self, wait_s: float) -> bool: ...

    def result(self) -> T_co: ...


class Worker(ABC):
    @abstractmethod
    def send(
        self, method: Callable[Concatenate[Service, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> Reply[T]:
        """Start a call without waiting for it."""

    def call(
        self, method: Callable[Concatenate[Service, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return self.send(method, *args, **kwargs).result()

    @abstractmethod
    def fileno(self) -> int:
        """Of the connection that its answers arrive on."""

    @abstractmethod
    def restart_timeout(self) -> None: ...

    @abstractmethod
    def seconds_left(self) -> float: ...

    @abstractmethod
    def kill(self) -> None:
        """Does not wait, so that several workers can free their memory at the same time."""

    @abstractmethod
    def paused(self) -> AbstractContextManager[None]:
        """The worker uses no core meanwhile, and the time does not count towards its timeout."""

    @abstractmethod
    def pinned(self, core: int) -> AbstractContextManager[None]:
        """Keeps the worker on one core for a while."""


class Client(ABC):
    """Gives fresh workers under one interpreter."""

    interpreter: Interpreter

    @abstractmethod
    def worker(self, timeout_s: float) -> AbstractContextManager[Worker]: ...

    def call(
        self,
        timeout_s: float,
        method: Callable[Concatenate[Service, P], T],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """One call in a worker of its own."""
        with self.worker(timeout_s) as worker:
            return worker.call(method, *args, **kwargs)

    def wait_for_any(self, workers: Sequence[Worker]) -> None:
        """Returns when one of them has an answer, or else soon."""
        wait(cast(list[Connection], workers), LIFE_CHECK_S)

    @abstractmethod
    def preload(self, module: str) -> None:
        """Import a module once, for all later workers. Only for runs on a CPU."""

    @abstractmethod
    def hold_trace(self, path: str) -> None:
        """Read a file of batches once, for all later workers."""

    @abstractmethod
    def restart(self) -> None:
        """Give later workers a new memory layout."""
