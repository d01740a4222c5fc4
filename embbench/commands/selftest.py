"""`selftest`: check the timers and every built-in backend, then benchmark those that run."""

import platform
import re
import textwrap
from dataclasses import replace
from functools import partial

from embbench import exits
from embbench.backends.registry import BUILT_IN, library_of
from embbench.commands.answers import Answer, Front
from embbench.commands.run import Collector, claimed, planned
from embbench.launch.workers import CALL_FAILURES, Client, remote, start_client
from embbench.notes import RunNote
from embbench.render.views.selftest import selftest_view
from embbench.report.records import Check, SelfTest, TimerReading
from embbench.report.settings import Settings
from embbench.runner.planning import survey_backend
from embbench.runner.readiness import is_absent, prepare_device
from embbench.system.privacy import scrub
from embbench.units import duration, significant
from embbench.version import VERSION
from embbench.worker.messages import Survey, Task
from embbench.worker.phases import PHASES
from embbench.workload.build import build, parse_fields
from embbench.workload.spec import Fields, Workload

_MOST_FAILURES = 3  # of one backend. Each costs a new worker, and perhaps a whole timeout
_TIMER_TOLERANCE = 0.05
_TIMEOUT_S = 120.0
_GPU_SCALE, _CPU_SCALE = 1.0, 0.005
_ROW_BYTES = 512  # of the widest timed workload
_LONGEST_DETAIL = 500
_FOLDERS = re.compile(r"(?<![\w/])~?/(?:[^\s/]+/)*(?=\S)")


def selftest(front: Front, asked: Settings) -> int:
    front.begin("Starting")
    with start_client(threads=1) as client, claimed(front, "selftest") as collector:
        device = prepare_device(client, asked, BUILT_IN)
        scale, processes = (_GPU_SCALE, 2) if device.gpu else (_CPU_SCALE, 1)
        settings = Settings(device.device, processes=processes, time_s=0.05, timeout_s=_TIMEOUT_S)
        front.say(f"Checking the timers on {device.device}")
        readings, checks = _check_timers(client, settings)

        versions, runnable = {"embbench": VERSION} | device.versions, []
        for name in BUILT_IN:
            front.say(f"Checking the {name} backend")
            quick = replace(settings, cache="warm", time_s=0)
            cases = [[_task(each, name, quick) for each in case] for case in edge_cases()]
            try:
                survey = survey_backend(client, [task for case in cases for task in case])
            except CALL_FAILURES as error:
                checks.append(_not_loaded(client, name, str(error)))
                continue
            versions |= survey.versions
            if obstacle := _obstacle(name, survey, device.device):
                checks.append(obstacle)
            else:
                checks.append(_check_edge_cases(client, name, cases, survey))
                runnable.append(name)

        timed = [
            _task(each, name, settings) for each in timed_workloads(scale) for name in runnable
        ]
        checks = list(map(_shareable, checks))
        checks.append(_shareable(_benchmark(client, timed, checks, collector)))
    if collector.is_interrupted:
        checks.append(Check("benchmark", "failed", "interrupted"))
    why_no_gpu = "--device cpu was given" if asked.device == "cpu" else _without_paths(device.why)
    result = SelfTest(
        passed=all(check.status != "failed" for check in checks),
        device=device.device,
        gpu=device.gpu,
        why_no_gpu=None if device.gpu else why_no_gpu,
        system=f"{platform.system()} {platform.machine()}",
        versions=versions,
        checks=checks,
        timer_readings=readings,
        report=collector.reports[0] if collector.reports else None,
    )
    code = collector.conclude(Answer(result, partial(selftest_view, result, details=front.details)))
    return code or (exits.OK if result.passed else exits.FAILED)


def _task(workload: Workload, backend: str, settings: Settings) -> Task:
    return Task(workload, backend, BUILT_IN[backend].target, tuple(PHASES), settings)


def _check_timers(client: Client, settings: Settings) -> tuple[list[TimerReading], list[Check]]:
    try:
        readings = client.call(settings.timeout_s, remote.machine.read_timers, settings)
    except CALL_FAILURES as error:
        return [], [Check("timers", "failed", str(error))]
    return readings, [_judge_timer(timer, readings) for timer in ("call", "device")]


def _judge_timer(timer: str, readings: list[TimerReading]) -> Check:
    taken = [reading for reading in readings if reading.timer == timer]
    if not taken:
        return Check(f"{timer} time", "skipped", "it exists only on a GPU")
    is_right, details = True, []
    for each in taken:
        is_right &= abs((each.read_us or 0) / each.expected_us - 1) <= _TIMER_TOLERANCE
        read = duration(each.read_us) if each.read_us else "nothing"
        details.append(f"{each.work} measured {read}, and should be {duration(each.expected_us)}")
    return Check(f"{timer} time", "ok" if is_right else "failed", "; ".join(details))


def _not_loaded(client: Client, name: str, error: str) -> Check:
    if (library := library_of(name)) and is_absent(library, error, client):
        return Check(name, "skipped", f"{library.name} is not installed")
    return Check(name, "failed", f"it does not load (see `embbench doctor`): {error}")


def _obstacle(name: str, survey: Survey, device: str) -> Check | None:
    """Why the backend would run no kernel."""
    if survey.needs_gpu and device == "cpu":
        return Check(name, "skipped", "it needs a GPU")
    records = [case.record for case in survey.cases.values()]
    if any(case.simulated for case in records):
        return Check(name, "failed", "it ran no kernel: unset TRITON_INTERPRET")
    if all(case.reason for case in records):
        return Check(
            name, "failed", f"it ran no kernel, and declined every case: {records[0].reason}"
        )
    return None


def _check_edge_cases(client: Client, name: str, cases: list[list[Task]], survey: Survey) -> Check:
    """Of each case, the backend runs the first task that it takes."""
    verified = 0
    failures: list[str] = []
    with client.worker(_TIMEOUT_S) as worker:
        for case in cases:
            for task in case:
                phases = tuple(p for p in PHASES if survey.cases[task.case_id(p)].is_open)
                if phases and len(failures) < _MOST_FAILURES:
                    try:
                        worker.call(remote.measure, replace(task, phases=phases), process=0)
                        verified += 1
                    except CALL_FAILURES as error:
                        failures.append(f"{task.workload.name}: {error}")
                    break
    if failures:
        return Check(name, "failed", "; ".join(failures))
    return Check(name, "ok", f"{verified} cases verified, {len(cases) - verified} declined")


def _benchmark(
    client: Client, tasks: list[Task], checks: list[Check], collector: Collector
) -> Check:
    result = partial(Check, "benchmark")
    if not tasks:
        return result("failed", "no backend can run")
    try:
        results = planned(client, tasks)
        limits = client.call(
            _TIMEOUT_S, remote.machine.measure_limits, results.blank.settings, _ROW_BYTES
        )
    except CALL_FAILURES as error:  # such as too little memory; the other checks are still shown
        return result("failed", str(error))
    results.blank = replace(results.blank, limits=limits)
    # The times must not be trusted later by someone who has only the report.
    results.blank.caveats.extend(
        RunNote.SELFTEST_FAILED.note(check=check.name, detail=check.detail)
        for check in checks
        if check.status == "failed"
    )
    collector.collect([results])
    if failed := results.records("failed"):
        return result("failed", f"{failed[0].id}: {failed[0].reason}")
    return result("ok", f"a copy moves {significant(limits.stream_gb_per_s)} GB/s")


def _shareable(check: Check) -> Check:
    return replace(check, detail=textwrap.shorten(_without_paths(check.detail), _LONGEST_DETAIL))


def _without_paths(text: str) -> str:
    """A file's own name stays, since it often names the library at fault."""
    return _FOLDERS.sub("", scrub(text))


# Workloads that every backend that takes them must get right.
EDGE_SHAPES: dict[str, Fields] = {
    "one cell": {"batch_sizes": [[1]]},
    "one feature": {"batch_sizes": [[3, 0, 2]]},
    "one rank": {"batch_sizes": [4, 1, 2]},
    "zero cell": {"batch_sizes": [[2, 0], [1, 3]]},
    "zero rank": {"batch_sizes": [[0, 2], [0, 3]]},
    "zero feature": {"batch_sizes": [[2, 1], [0, 0], [1, 1]], "dim": [8, 4, 8]},
    "empty bags": {"bag_size": 0.6},
    "no indices": {"bag_size": 0},
    "three rows under zipf": {"rows": 3, "zipf": 1.2, "bag_size": 40},
    "shared tables": {"batch_sizes": [[2, 1], [1, 3], [2, 2]], "feature_tables": [0, 0, 1]},
    "mixed dims": {"batch_sizes": [[2, 1], [1, 3], [2, 2]], "dim": [4, 12, 4], "bag_std": 2},
    "redrawn": {"features": 3, "ranks": 2, "batch_size": 4, "batch_std": 3, "redraw": True},
    "rows past the pattern's period": {"rows": 2500, "bag_size": 20},
}
EDGE_OPTIONS: dict[str, Fields] = {
    "mean": {"pooling": "mean", "optimizer": "sgd"},
    "mean, fp16 output": {"pooling": "mean", "output_dtype": "fp16"},
    "weighted fp16": {"weighted": True, "weights_dtype": "fp16", "output_dtype": "fp16"},
    "bf16 rows": {"weights_dtype": "bf16"},
    "bf16 output, int32": {"output_dtype": "bf16", "index_dtype": "int32"},
    "weight gradients": {"weighted": True, "weight_gradients": True},
    "adagrad": {"optimizer": "adagrad"},
    "adam": {"optimizer": "adam"},
    # The shared table takes FBGEMM's CPU step that has weight decay.
    "l2 decay": {"weight_decay": 0.01, "weight_decay_mode": "l2", "feature_tables": [0, 0]},
    "decoupled decay": {"weight_decay": 0.1, "weights_dtype": "fp16"},
    "adam with decay": {"optimizer": "adam", "weight_decay": 0.01},
    "clipped, unchecked": {"max_gradient": 0.5, "bounds_check_mode": "none"},
    "hot wide rows": {
        "batch_sizes": [[300, 7], [0, 90]],
        "dim": [128, 320],
        "bag_size": 20,
        "zipf": 1.3,
    },
    "padded": {"layout": "padded"},
    "unpooled": {"layout": "padded", "pooling": "none"},
    "uvm": {"placement": "uvm"},
    "uvm-cached": {"placement": "uvm-cached", "rows": 5000},
    **{
        dtype: {"layout": "padded", "weights_dtype": dtype, "dim": 32}
        for dtype in ("fp8", "int8", "int4", "int2")
    },
}


def edge_cases() -> list[list[Workload]]:
    """A backend runs the first workload of each case that it takes: some take only padded ones."""
    return [
        [_tiny(name, fields), _tiny(f"{name}, padded", fields | {"layout": "padded"})]
        for name, fields in (EDGE_SHAPES | EDGE_OPTIONS).items()
    ]


def _tiny(name: str, fields: Fields) -> Workload:
    shape = {} if "features" in fields else {"batch_sizes": [[2, 1], [1, 3]]}
    workload = build(parse_fields({"rows": 50, "dim": 8, "bag_size": 3, **shape, **fields}))
    return replace(workload, name=name)


def timed_workloads(scale: float) -> list[Workload]:
    """At scale 1 the largest tables take 2 GB: far above any L2 cache, and within a small card."""
    shared: Fields = {"features": 8, "ranks": 8, "rows": int(500_000 * scale), "batches": 2}
    shapes: list[Fields] = [
        {
            "name": "uniform-128",
            "dim": 128,
            "bag_size": 32,
            "batch_size": 4096 * scale,
            "batch_std": 1024 * scale,
        },
        {
            "name": "short-8",
            "dim": 8,
            "bag_size": 1,
            "zipf": 1.05,
            "batch_size": 32768 * scale,
            "batch_std": 8192 * scale,
        },
        {
            "name": "int8-128",
            "dim": 128,
            "bag_size": 32,
            "batch_size": 1024 * scale,
            "weights_dtype": "int8",
            "layout": "padded",
        },
    ]
    return [build(parse_fields(shared | fields)) for fields in shapes]
