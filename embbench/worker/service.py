"""A worker process: answers the runner's calls until the connection closes."""

import signal
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from embbench.worker import survey
from embbench.worker.bench import Bench
from embbench.worker.clocks import cuda, devices
from embbench.worker.distributed.rank_bench import RankBench
from embbench.worker.failures import failure_of
from embbench.worker.profile import bandwidth, load

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "why_no_gpu": cuda.why_no_gpu,
    "find_device": devices.find_device,
    "survey_backend": survey.survey_backend,
    "describe": survey.describe,
    "count_load": load.count_load,
    "measure_limits": bandwidth.measure_limits,
}
_BENCHES: dict[str, Callable[..., Any]] = {"open": Bench, "open_rank": RankBench}


def serve(connection: Connection) -> None:
    """A call names one of the functions above, or opens a bench, or then names a method of that bench."""
    with suppress(
        OSError
    ):  # if memory runs out, the kernel should take this process and not the run
        Path("/proc/self/oom_score_adj").write_text("1000")
    bench = None
    while True:
        name, arguments = connection.recv()
        try:
            if name in _BENCHES:
                bench, answer = _BENCHES[name](*arguments), None
            else:
                answer = (_FUNCTIONS.get(name) or getattr(bench, name))(*arguments)
        except Exception as error:
            traceback.print_exc()
            connection.send(failure_of(error))
            signal.pause()  # calls that are already on their way must not run; the runner ends this process
        connection.send(answer)
