"""Results as rows, for CSV and for pandas."""

from dataclasses import asdict

from embbench.notes.note import sentences
from embbench.render.view import Row
from embbench.report.records import Case, Report
from embbench.workload.summary import Params


def report_rows(report: Report) -> list[Row]:
    commit = report.environment.git.commit if report.environment.git else None
    where = {"device": report.environment.device, "commit": commit}
    swept = {
        name: {f"swept_{key}": record.swept[key] for key in record.swept}
        for name, record in report.workloads.items()
    }
    return [_case_row(case) | where | swept[case.workload] for case in report.cases]


def _case_row(case: Case) -> Row:
    """Every field that is one number or word, and the chief figures of the others."""
    nested = ("interval", "device_interval", "bytes", "straggler")
    row = {
        name: value
        for name, value in vars(case).items()
        if name not in nested and not isinstance(value, list | dict)
    }
    row |= {
        name: getattr(case.interval, name, None) for name in ("low_us", "high_us", "confidence")
    }
    row |= {f"{name}_bytes": getattr(case.bytes, name, None) for name in ("weights", "total")}
    return row | {"processes": len(case.samples_us), "warnings": "; ".join(sentences(case.caveats))}


def params_rows(params: Params) -> list[Row]:
    rows = []
    for feature in params.per_feature:
        row: Row = {}
        for name, value in asdict(feature).items():
            if isinstance(value, dict):
                row |= {f"{name}_{key}": item for key, item in value.items()}
            elif not isinstance(value, list):
                row[name] = value
        rows.append(row)
    return rows
