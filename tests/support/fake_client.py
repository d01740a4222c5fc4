"""A worker client that starts no process. Its kernels take whatever time a test chooses."""

from collections import Counter, defaultdict
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace

import torch

from embbench.launch import fork_server
from embbench.launch.client import Client, Interpreter, Worker, WorkerError, error_of
from embbench.report.records import RankTimes
from embbench.worker.failures import failure_of
from embbench.worker.loading import load_backend
from embbench.worker.messages import BackendSurvey, DeviceFacts, Measurement
from embbench.worker.phases import PHASES
from embbench.worker.service import WorkerService
from embbench.worker.survey import add_declarations


@dataclass
class Answer:
    value: object = None
    error: Exception | None = None

    def is_ready(self, wait_s):
        self.result()
        return True

    def result(self):
        if self.error:
            raise self.error
        return self.value


class InProcessWorker(Worker):
    def __init__(self, service):
        self.service = service
        self.error = None

    def send(self, method, *args, **kwargs):
        if not self.error:  # as in a process, nothing runs after a failure
            try:
                return Answer(getattr(self.service, method.__name__)(*args, **kwargs))
            except WorkerError as error:
                self.error = error
            except Exception as error:
                self.error = error_of(failure_of(error))
        return Answer(error=self.error)

    def restart_timeout(self):
        pass

    def seconds_left(self):
        return 60.0

    def kill(self):
        pass

    def fileno(self):
        raise NotImplementedError

    def paused(self):
        return nullcontext()

    def pinned(self, core):
        return nullcontext()


class InProcessClient(Client):
    def __init__(self, make_service, interpreter):
        self.make_service = make_service
        self.interpreter = interpreter or Interpreter()

    @contextmanager
    def worker(self, timeout_s):
        service = self.make_service()
        service.interpreter = self.interpreter
        yield InProcessWorker(service)

    def wait_for_any(self, workers):
        pass

    def preload(self, module):
        pass

    def hold_trace(self, path):
        pass

    def restart(self):
        pass


def serve_in_process(monkeypatch, make_service):
    def start_client(threads, *, verbose=False, interpreter=None):
        return nullcontext(InProcessClient(make_service, interpreter))

    def start_shared(threads, sides, variables, *, verbose):
        return nullcontext([InProcessClient(make_service, side) for side in sides])

    monkeypatch.setattr(fork_server, "start_client", start_client)
    monkeypatch.setattr(fork_server, "start_shared", start_shared)


@dataclass
class Call:
    backend: str
    phase: str
    process: int
    rank: int | None
    workload: object
    interpreter: Interpreter


@dataclass
class Script:
    """`time_us(call)` is a process's time, or raises. `declined` holds backends and phases."""

    time_us: object
    declined: set = field(default_factory=set)
    measured: Counter = field(default_factory=Counter)  # processes, by case id


class ScriptedService(WorkerService):
    def __init__(self, script):
        self.script = script

    def why_no_gpu(self, index):
        return "scripted"

    def find_device(self, wanted):
        return DeviceFacts("cpu", "scripted", {"torch": "2.13.0"})

    def survey_backend(self, target, workloads, device):
        declined = {
            (workload.name, phase): "declined by the script"
            for workload in workloads
            for phase in PHASES
            if (target, phase) in self.script.declined
        }
        survey = BackendSurvey({}, defaultdict(lambda: None, declined), uses_checkout=True)
        if target.startswith("embbench."):
            for workload in workloads:
                add_declarations(survey, load_backend(target), workload, torch.device(device))
        return replace(survey, declined=declined)

    def open(self, job, member):
        self.job, self.member = job, member

    def verify(self, phases, process):
        rank = self.member.rank if self.member else None
        self.times_us = {
            phase: float(
                self.script.time_us(
                    Call(
                        self.job.backend, phase, process, rank, self.job.workload, self.interpreter
                    )
                )
            )
            for phase in phases
        }

    def sample(self, steady_errors=None):
        assert self.times_us, "sampled before it was verified"

    def warm_up(self):
        return 0.05

    def take_turn(self, samples, is_last):
        self.sample()

    def finish(self):
        self.script.measured.update(map(self.job.case_id, self.times_us))
        return {phase: self._measurement(time_us) for phase, time_us in self.times_us.items()}

    def _measurement(self, time_us):
        ranks = [RankTimes(time_us, 0, 0)] if self.member else None
        return Measurement([time_us] * 3, {}, None, ranks=ranks)


def scripted(monkeypatch, time_us, declined=()):
    script = Script(time_us, set(declined))
    serve_in_process(monkeypatch, lambda: ScriptedService(script))
    return script
