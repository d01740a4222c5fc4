"""Reports with chosen samples, for the code that reads them."""

from dataclasses import replace
from functools import cache

from embbench.analysis.models import model_times
from embbench.analysis.summary import summarise
from embbench.analysis.upgrade import with_backend_notes
from embbench.formats import REPORT_FORMAT, VERSIONS
from embbench.notes import Note
from embbench.report.records import Case, Environment, Git, Hardware, Report
from embbench.report.settings import Settings
from embbench.report.writing import to_json
from embbench.worker.survey import describe
from embbench.workload.summary import ModelPart
from tests.support.helpers import tiny

ENVIRONMENT = Environment(
    "cpu",
    Hardware("Some CPU", "x86_64", 2, 8 * 10**9),
    1,
    "warm",
    {"torch": "2.13.0"},
    Git("a" * 40, False),
    {},
)


@cache
def description(name):
    return describe(tiny(name=name))


def case(medians, backend="torch", phase="forward", workload="w", **fields):
    described = description(workload)
    measured = {
        "samples_us": [[float(time)] * 3 for time in medians],
        "bytes": described.traffic[phase],
        "lookups": 21,
    }
    fields = {"status": "ok"} | (measured if len(medians) else {}) | fields
    return Case(f"{workload}/{backend}/{phase}", workload, backend, phase, **fields)


def report(*cases, created="2026-01-01T00:00:00+00:00", complete=True, **environment):
    workloads = {one.workload: description(one.workload).record for one in cases}
    where = replace(ENVIRONMENT, **environment)
    stored = Report(
        REPORT_FORMAT,
        VERSIONS["report"],
        complete,
        created,
        where,
        Settings("cpu"),
        workloads,
        list(cases),
    )
    noted = [with_backend_notes(case, stored) if case.status == "ok" else case for case in cases]
    checks = [Note("bounds-check", "fbgemm checks bounds in a separate pass")]
    noted = [replace(case, extra_work=checks * (case.backend == "fbgemm")) for case in noted]
    return summarise(replace(stored, cases=noted))


def model_report(
    ranks, frequencies=None, notes=(), backends=("torch",), phases=("step",), **fields
):
    """`ranks` has the processes' medians, by rank and then by module. No medians: declined."""
    cases, parts = [], {}
    for rank, calls in ranks.items():
        for module, medians in calls.items():
            name = f"m.{module}.rank{rank}"
            frequency = (frequencies or {}).get(module, 1.0)
            parts[name] = ModelPart("m", rank, len(calls), frequency=frequency)
            declined = {} if medians else {"status": "unsupported", "reason": "no"}
            cases += [
                case(medians, backend, phase, name, **fields, **declined)
                for backend in backends
                for phase in phases
            ]
    stored = report(*cases)
    workloads = {
        name: replace(record, part=parts[name], caveats=list(notes))
        for name, record in stored.workloads.items()
    }
    stored = replace(stored, workloads=workloads)
    return replace(stored, models=model_times(stored))


def saved(path, one):
    path.parent.mkdir(exist_ok=True)
    path.write_text(to_json(one))
    return path


def summarise_case(measured):
    return report(measured).cases[0]
