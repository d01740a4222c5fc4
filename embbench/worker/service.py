"""A worker process: answers the runner's calls until the connection closes."""

import gc
import signal
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from embbench.report.explanation import Limits, Loads
from embbench.report.selftest import TimerReading
from embbench.report.settings import Settings
from embbench.worker import own_code, survey, users_code
from embbench.worker.bench import Bench
from embbench.worker.clocks import cuda, devices, timer_check
from embbench.worker.failures import failure_of
from embbench.worker.messages import (
    BackendSurvey,
    DeduplicationTimes,
    Description,
    DeviceFacts,
    Job,
    Measurements,
    Membership,
    Profiled,
    Service,
)
from embbench.worker.phases import PhaseGroup
from embbench.worker.profile import bandwidth, deduplication, load
from embbench.workload.spec import Workload


class WorkerService(Service):
    _bench: Bench

    def enter_side(self, variables: dict[str, str], import_path: tuple[Path, ...]) -> None:
        users_code.enter_side(variables, import_path)

    def replaces_loaded_modules(self, import_path: tuple[Path, ...]) -> bool:
        return users_code.replaces_loaded_modules(import_path)

    def why_no_gpu(self, index: int) -> str | None:
        return cuda.why_no_gpu(index) or cuda.why_absent(index)

    def find_device(self, wanted: str) -> DeviceFacts:
        return devices.find_device(wanted)

    def survey_backend(self, target: str, workloads: list[Workload], device: str) -> BackendSurvey:
        return survey.survey_backend(target, workloads, device)

    def describe(self, workload: Workload) -> Description:
        return survey.describe(workload)

    def count_load(self, workload: Workload) -> Loads:
        return load.count_load(workload)

    def time_deduplication(self, job: Job, with_extremes: bool) -> DeduplicationTimes:
        return deduplication.time_deduplication(job, with_extremes)

    def measure_limits(self, settings: Settings, row_bytes: int) -> Limits:
        return bandwidth.measure_limits(settings, row_bytes)

    def read_timers(self, settings: Settings) -> list[TimerReading]:
        return timer_check.read_timers(settings)

    def open(self, job: Job, member: Membership | None) -> None:
        if hasattr(self, "_bench"):  # its tables must be gone before the next ones are made
            del self._bench
            gc.collect()
        self._bench = Bench(job, member)
        self._settings = job.settings

    def verify(self, phases: PhaseGroup, process: int) -> None:
        self._bench.verify(phases, process)

    def sample(self, steady_errors: dict[str, float]) -> None:
        self._bench.sample(steady_errors)

    def warm_up(self) -> float:
        return self._bench.warm_up()

    def take_turn(self, samples: int, is_last: bool) -> None:
        self._bench.take_turn(samples, is_last)

    def finish(self) -> Measurements:
        own_code.check_imports()  # a kernel may import its library only when it is called
        return self._bench.finish()

    def profile(self, keep_events: bool) -> Profiled:
        return self._bench.profile(keep_events)


def serve(connection: Connection) -> None:
    # If memory runs out, Linux should take this process and not the whole run.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    service = WorkerService()
    while True:
        method, arguments, keywords = connection.recv()
        try:
            answer = getattr(service, method)(*arguments, **keywords)
        except Exception as error:
            traceback.print_exc()
            connection.send(failure_of(error))
            # Calls that are already on their way must not run. The runner ends this process.
            signal.pause()
        connection.send(answer)
