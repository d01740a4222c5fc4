import json
import subprocess
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

import pytest

from embbench.backends.registry import target_of
from embbench.commands.selftest import EDGE_SHAPES  # noqa: F401  # for the tests
from embbench.report.settings import Settings
from embbench.sources.load import load
from embbench.sources.options import Reading, WorkloadOptions
from embbench.sources.plans import plan_of
from embbench.worker import service
from embbench.worker.clocks import host_time
from embbench.worker.messages import Task
from embbench.worker.phases import PHASES
from embbench.worker.sampling import Sampler
from embbench.worker.survey import survey_backend
from embbench.worker.verify.tolerance import WrongResultError
from embbench.workload.build import build, parse_fields
from embbench.workload.inputs import batches_of
from embbench.workload.model import Model, count_sharding

TINY = ("--batch-sizes", "2,1;1,3", "--rows", "50", "--dim", "8", "--bag-size", "3")
QUICK = ("--processes", "1", "--time", "0.001", "--device", "cpu")


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def said(self):
        """stdout and stderr, with their wrapped lines joined again."""
        return " ".join((self.out + self.err).replace("\\\n", "").split())

    @property
    def cases(self):
        return {case["id"].split("/", 1)[1]: case for case in self.json["cases"]}

    def is_refusal(self, *words):
        """Exit 2, and one line that holds all the words."""
        assert (self.code, self.out, len(self.err.splitlines())) == (2, "", 1), self
        assert all(word in self.err for word in words), self.err
        return True


def git(*arguments):
    identity = [
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "-c",
        "commit.gpgsign=false",
    ]
    return subprocess.run(
        ["git", *identity, *arguments], capture_output=True, text=True, check=True
    ).stdout


def workload(**fields):
    return build(parse_fields(fields))


def tiny(**fields):
    shape = {} if "features" in fields else {"batch_sizes": [[2, 1], [1, 3]]}
    return workload(**(shape | {"rows": 50, "dim": 8, "bag_size": 3} | fields))


def load_workloads(sources, fields):
    overrides = dict(fields)
    sweeps = tuple(overrides.pop("sweeps", ()))
    reading = Reading(overrides.pop("match", None), overrides.pop("restarted", False))
    return load(WorkloadOptions(tuple(sources), overrides, sweeps, reading=reading))


def task(backend, workload, phases=PHASES, device="cpu", **settings):
    settings = Settings(**{"device": device, "cache": "warm", "time_s": 0} | settings)
    return Task(workload, backend, target_of(backend), tuple(phases), settings)


def surveyed(backend, workload, phases=PHASES, device="cpu"):
    """The planned cases, in the order of the phases."""
    asked = task(backend, workload, phases, device)
    return list(survey_backend(asked.target, [asked]).cases.values())


def measured(backend, workload, phases=PHASES, device="cpu", process=0, **settings):
    """Verifies and samples in this process, as a worker would. Gives measurements by phase."""
    return service.measure(task(backend, workload, phases, device, **settings), process)


def verified(backend, workload, phases=PHASES, device="cpu"):
    """The last phase's measurement."""
    return measured(backend, workload, phases, device).popitem()[1]


def failure(backend, workload, phases=PHASES, **settings):
    """The error of a kernel that must be found wrong."""
    with pytest.raises(WrongResultError) as raised:
        measured(backend, workload, phases, **settings)
    return raised.value


def is_a_sample():
    """A kernel can tell, and so no check may rest on its not knowing."""
    return any(frame.f_code is Sampler.take.__code__ for frame, _ in traceback.walk_stack(None))


def fake_cpu_clock(monkeypatch, now_ns, waited_ns=lambda: 0, computed_ns=lambda: 0):
    monkeypatch.setattr(host_time, "perf_counter_ns", now_ns)
    monkeypatch.setattr(host_time, "thread_wait_ns", waited_ns)
    monkeypatch.setattr(host_time, "process_time_ns", computed_ns)


def read_size_table(path):
    (table,) = load_workloads([str(path)], {})
    return table


def parse_size_table(text, suffix):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"sizes{suffix}")
        path.write_text(text)
        return read_size_table(path)


def numbered_batches(workload):
    batches = batches_of(workload)
    return {step: batches.batch(step) for step in batches.steps.numbers.tolist()}


def plan_sharding(workload, plan):
    model = Model.of(workload)
    return count_sharding(model, *plan_of(model, plan))
