"""A worker client that starts no process. Its kernels take whatever time a test chooses."""

import pickle
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace

from embbench.launch import workers
from embbench.launch.fork_server import Interpreter
from embbench.launch.workers import WorkerError, error_of
from embbench.report.records import RankTimes
from embbench.runner import engine
from embbench.worker import service, survey
from embbench.worker.messages import DeviceFacts, Measurement, PlannedCase, Survey


class InProcessWorker:
    """A stand-in has a method for each function of the worker's that it replaces, by its name."""

    def __init__(self, client, timeout_s):
        self.client = client
        self.start()

    def start(self):
        self.process = object()
        self.stand_in = self.client.server.stand_in(self.client.interpreter)
        self.bench = self.error = None

    def close(self):
        pass

    def send(self, remote, *args, **kwargs):
        if self.error:  # as in a process, nothing runs after a failure
            return
        name = remote._prefix.replace(":", ".").split(".")[-2]
        try:
            function = getattr(self.stand_in, name, None) or self.real(remote)
            self.value = function(*args, **kwargs)
        except WorkerError as error:
            self.error = error
        except Exception as error:
            self.error = error_of(service.failure_of(error))
        self.bench = vars(service).pop("bench", self.bench)

    def real(self, remote):
        service.bench = self.bench  # all these workers share the module
        return pickle.loads(pickle.dumps(remote))

    def answer(self):
        if self.error:
            raise self.error
        return self.value

    def call(self, remote, *args, **kwargs):
        if self.error:
            self.start()
        self.send(remote, *args, **kwargs)
        return self.answer()

    def is_ready(self, wait_s=0):
        return True

    def restart_timeout(self):
        pass

    def seconds_left(self):
        return 60.0

    def signal(self, number):
        pass

    def keep_to(self, cores):
        pass

    def paused(self):
        return nullcontext()


def serve_in_process(monkeypatch, stand_in=lambda interpreter: None):
    def fork_server(threads, verbose, interpreter):
        server = SimpleNamespace(interpreter=interpreter, stand_in=stand_in)
        server.preload = server.restart = server.close = lambda *arguments: None
        return server

    monkeypatch.setattr(workers, "ForkServer", fork_server)
    monkeypatch.setattr(workers, "Worker", InProcessWorker)
    monkeypatch.setattr(engine, "wait_for_any", lambda workers: None)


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


class ScriptedWorker:
    def __init__(self, script, interpreter):
        self.script = script
        self.interpreter = interpreter

    def why_no_gpu(self, index):
        return "scripted"

    def find_device(self, wanted):
        return DeviceFacts("cpu", "scripted", {"torch": "2.13.0"})

    def survey_backend(self, target, tasks):
        """A built-in backend has its real notes and memory."""
        real = survey.survey_backend(target, tasks).cases if target.startswith("embbench.") else {}
        cases = {}
        for task in tasks:
            for phase in task.phases:
                case = real.get(task.case_id(phase))
                if (target, phase) in self.script.declined:
                    case = PlannedCase(task.case(phase, "unsupported", "declined by the script"))
                elif not (case and case.is_open):
                    case = PlannedCase(task.case(phase))
                case.uses_checkout = case.is_open
                cases[case.record.id] = case
        return Survey(cases)

    def open_bench(self, task, member):
        self.task, self.member = task, member

    def measure(self, task, process):
        self.open_bench(task, None)
        self.verify(task.phases, process)
        return self.finish()

    def verify(self, phases, process):
        rank, task = self.member.rank if self.member else None, self.task
        calls = [
            Call(task.backend, phase, process, rank, task.workload, self.interpreter)
            for phase in phases
        ]
        self.times_us = {call.phase: float(self.script.time_us(call)) for call in calls}

    def sample(self, steady_errors=None):
        assert self.times_us, "sampled before it was verified"

    def warm_up(self):
        return 0.05

    def take_turn(self, samples, is_last):
        self.sample()

    def finish(self):
        self.script.measured.update(map(self.task.case_id, self.times_us))
        return {phase: self._measurement(time_us) for phase, time_us in self.times_us.items()}

    def operator_times(self, task, phase, call_us):
        return {"lookup": call_us}

    def _measurement(self, time_us):
        ranks = [RankTimes(time_us, 0, 0)] if self.member else None
        return Measurement([time_us] * 3, {}, None, ranks=ranks)


def scripted(monkeypatch, time_us, declined=()):
    script = Script(time_us, set(declined))
    serve_in_process(monkeypatch, lambda interpreter: ScriptedWorker(script, interpreter))
    return script
