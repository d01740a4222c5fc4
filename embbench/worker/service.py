"""The fork server, and the workers that it forks, so that torch is imported only once.

The server runs no kernel and never starts CUDA. It leads a process group, which it kills when the
runner goes away.

A worker calls the functions that the runner sends, until the connection closes. The runner reaches
them through this module's names, as in `remote.survey.describe`.
"""

import gc
import os
import signal
import sys
import sysconfig
import traceback
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path

import numpy.ma  # noqa: F401  # or np.unique would import it again in every worker

from embbench.errors import UnfairKernelError, UserError
from embbench.report.records import Profile
from embbench.worker import machine, profiler, survey, users_code
from embbench.worker.bench import Bench
from embbench.worker.clocks import devices
from embbench.worker.messages import Failure, Measurements, Membership, Task
from embbench.worker.phases import phase_groups
from embbench.worker.profiler import Event
from embbench.worker.verify.tolerance import WrongResultError

__all__ = ["devices", "machine", "survey", "users_code"]

_LIBRARIES = (
    str(Path(__file__).parents[1]),
    *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
    "<",
)

bench: Bench  # of the task that this worker has opened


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
            _serve(Connection(channel))
    finally:
        sys.stderr.flush()
        os._exit(1)


def _reap(pid: int) -> int:
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def open_bench(task: Task, member: Membership | None) -> None:
    """For a task whose steps the runner will call one by one."""
    global bench
    bench = Bench(task, member)


def measure(task: Task, process: int) -> Measurements:
    """A whole task at once. The worker can then take another, as it is slow to start on a GPU."""
    gc.collect()  # the last task's tables must be gone before the next ones are made
    whole = Bench(task)
    measurements: Measurements = {}
    for phases in phase_groups(task.phases, task.settings):
        whole.verify(phases, process)
        whole.sample()
        measurements |= whole.finish()
    return measurements


def profile(task: Task, phase: str, keep_events: bool) -> tuple[Profile, list[Event]]:
    events = _verified(task, phase).record()
    return profiler.attribute(events), events if keep_events else []


def operator_times(task: Task, phase: str, call_us: float) -> dict[str, float]:
    return profiler.operator_times(_verified(task, phase).record, call_us)


def _verified(task: Task, phase: str) -> Bench:
    verified = Bench(task)
    verified.verify((phase,), process=1)  # the first process of the run has checked it all
    return verified


def _serve(connection: Connection) -> None:
    # If memory runs out, Linux should take this process and not the whole run.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    while True:
        function, arguments, keywords = connection.recv()
        try:
            answer = function(*arguments, **keywords)
        except Exception as error:
            traceback.print_exc()
            connection.send(failure_of(error))
            # Calls that are already on their way must not run. The runner ends this process.
            signal.pause()
        connection.send(answer)


def failure_of(error: Exception) -> Failure:
    """An exception as the one line that a report keeps."""
    if isinstance(error, UserError):
        return Failure(str(error), is_users_mistake=True)
    if isinstance(error, UnfairKernelError):
        return Failure(str(error))
    if isinstance(error, WrongResultError):
        return Failure(f"wrong result: {error}")
    message = _one_line(error)
    if error.__cause__ and _one_line(error.__cause__) not in message:
        message += (
            f" ({_one_line(error.__cause__)})"  # torch names a missing shared library only there
        )
    if (
        isinstance(error, MemoryError)
        or "out of memory" in message
        or "can't allocate memory" in message
    ):
        return Failure(f"ran out of memory: {message}")
    reason = f"{type(error).__name__}: {message}{_place_in_users_code(error)}"
    return Failure(", ".join([reason, *map(_one_line, getattr(error, "__notes__", ()))]))


def _one_line(error: BaseException | str) -> str:
    return " ".join(str(error).split())[:500]


def _place_in_users_code(error: Exception) -> str:
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(_LIBRARIES)
    ]
    return f" (at {Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
