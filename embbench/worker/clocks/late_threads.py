"""Work that a call leaves running on another Python thread, which is charged to that call.

Native threads are not watched here, because an honest pool such as OpenMP's spins for a while after
its work, and no counter tells spinning from working. What they leave undone shows in the output,
which is read as soon as the call returns, or in the rows (`verify/deferred.py`).
"""

import os
import threading
from contextlib import suppress
from pathlib import Path

# By name, so that a kernel which replaces one of them in the module does not reach this clock.
from time import clock_gettime_ns, perf_counter_ns, process_time_ns, thread_time_ns

from embbench.errors import UnfairKernelError

_LONGEST_WAIT_S = 10


def finish_late_work_ns() -> int:
    """Wait until the other Python threads rest, and return how long they worked meanwhile."""
    if threading.active_count() == 1:
        return 0
    began, computed_before = perf_counter_ns(), _others_cpu_ns()
    late_ns, progress = 0, _progress()
    while True:
        # Looking lets go of the interpreter's lock, which wakes a thread that was waiting for it.
        is_running = any(map(_is_running, progress))
        earlier, progress = progress, _progress()
        if not is_running and progress == earlier:
            return min(late_ns, max(0, _others_cpu_ns() - computed_before))
        os.sched_yield()  # the thread may need this core
        late_ns = perf_counter_ns() - began
        if late_ns > _LONGEST_WAIT_S * 1e9:
            raise UnfairKernelError(
                f"a thread was still working {_LONGEST_WAIT_S} s after the kernel's call returned. "
                "Wait for it inside the call"
            )


def _others_cpu_ns() -> int:
    return process_time_ns() - thread_time_ns()


def _progress() -> dict[int, int]:
    """The CPU time of each other Python thread, by its id."""
    others = (thread for thread in threading.enumerate() if thread != threading.current_thread())
    return {thread.native_id: cpu_ns(thread.native_id) for thread in others if thread.native_id}


def cpu_ns(thread: int) -> int:
    """A thread's CPU time, or 0 once it has ended."""
    # This is Linux's id for a thread's clock. pthread_getcpuclockid gives the same, but may crash
    # on a thread that has just ended.
    with suppress(OSError):
        return clock_gettime_ns(~thread << 3 | 6)
    return 0


def _is_running(thread: int) -> bool:
    try:
        status = Path(f"/proc/self/task/{thread}/stat").read_bytes()
    except OSError:  # it has ended
        return False
    return status.rpartition(b")")[2].split()[0] in (b"R", b"D")
