"""Results as rows, for CSV and for pandas."""

from collections.abc import Iterable
from typing import Any

from embbench.notes import Note, sentences
from embbench.render.blocks import Row
from embbench.report.records import Case, Report
from embbench.report.stored_params import StoredParams
from embbench.workload.summary import Stats

_OF_THE_JOB = ("steps", "typical_step", "worst_step", "busiest_rank")
_STATS = Stats.__annotations__


def report_rows(report: Report) -> list[Row]:
    return [_case_row(case, report) for case in report.cases]


def _case_row(case: Case, report: Report) -> Row:
    """Every field that is one number or word, and the chief figures of the others."""
    record = report.workloads[case.workload]
    nested = ("interval", "device_interval", "bytes", "straggler")
    row = {
        name: value
        for name, value in vars(case).items()
        if name not in nested and not isinstance(value, list | dict)
    }
    row |= picked(case.interval, ("low_us", "high_us", "confidence"))
    row |= picked(case.bytes, ("weights", "total"), "{}_bytes")
    return row | {
        "processes": len(case.samples_us),
        "warnings": in_one_cell(case.caveats),
        "extra_work": in_one_cell(case.extra_work),
        "notes": in_one_cell(record.caveats + report.caveats),
        "device": report.environment.device,
        "commit": report.commit,
        **{f"swept_{field}": value for field, value in record.swept.items()},
    }


def in_one_cell(notes: Iterable[Note]) -> str:
    return "; ".join(sentences(notes))


def params_rows(stored: StoredParams) -> list[Row]:
    """A row for each feature, which repeats the figures of its whole job."""
    rows = []
    for name, params in stored.workloads.items():
        job = picked(params, _OF_THE_JOB) | picked(params.batch_size, _STATS, "all_{}")
        job["notes"] = in_one_cell(stored.caveats)
        rows += [{"workload": name} | _flat(feature) | job for feature in params.per_feature]
    return rows


def rank_rows(stored: StoredParams) -> list[Row]:
    return [
        {"workload": name, "rank": rank} | _flat(of_rank)
        for name, params in stored.workloads.items()
        for rank, of_rank in enumerate(params.per_rank)
    ]


def _flat(record: Any) -> Row:
    row: Row = {}
    for name, value in vars(record).items():
        if name in ("batch_size", "bag_size", "lookups"):  # a table keeps its columns, known or not
            row |= picked(value, _STATS, name + "_{}")
        elif not isinstance(value, list):
            row[name] = value
    return row


def picked(record: object, fields: Iterable[str], title: str = "{}") -> Row:
    """Each field's name goes into the `title`. A record that is None gives empty cells."""
    return {title.format(name): getattr(record, name, None) for name in fields}
