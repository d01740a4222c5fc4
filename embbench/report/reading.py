"""Opens stored reports, and says what is wrong with a file that is not one."""

from pathlib import Path
from typing import Any

import msgspec

from embbench.errors import UserError, blaming
from embbench.formats import REPORT_FORMAT, check_version
from embbench.report.records import Case, Report
from embbench.textfile import read_text

_MAX_REPORT_BYTES = 2**31


class _Header(msgspec.Struct):
    format: Any = None
    version: Any = None


def read_report(path: Path) -> Report:
    with blaming(path):
        return decode_report(read_text(path, _MAX_REPORT_BYTES))


def read_reports(path: Path, *, recursive: bool = False) -> list[Report]:
    """One report, or all those in a folder."""
    if not path.is_dir():
        return [read_report(path)]
    pattern = "**/*.json" if recursive else "*.json"
    files = sorted(file for file in path.glob(pattern) if not file.name.startswith("."))
    if not files:
        raise UserError(f"{path}: the folder holds no .json reports")
    return [read_report(file) for file in files]


def decode_report(text: str) -> Report:
    _check_header(text)
    try:
        report = msgspec.json.decode(text, type=Report)
    except msgspec.ValidationError as error:
        raise UserError(f"the report is damaged: {error}") from None
    if len({case.id for case in report.cases}) < len(report.cases):
        raise UserError("the report is damaged: two cases have the same id")
    if report.pairing and min(report.pairing.looks, report.pairing.pairs_per_server) < 1:
        raise UserError("the report is damaged: its pairing has a count below 1")
    for case in report.cases:
        _check_case(case, report)
    return report


def _check_header(text: str) -> None:
    try:
        header = msgspec.json.decode(text, type=_Header)
    except msgspec.ValidationError:
        header = _Header()
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(_why_not_json(text, error)) from None
    if header.format != REPORT_FORMAT:
        raise UserError(f'not an embbench report (it lacks "format": "{REPORT_FORMAT}")')
    check_version("report", header.version)


def _why_not_json(text: str, error: Exception) -> str:
    if not text.strip():
        return "the file is empty"
    if "truncated" in str(error):
        return "the file is cut off before the end of its JSON"
    if REPORT_FORMAT in text and ("NaN" in text or "Infinity" in text):
        return "it holds NaN or Infinity, which no measured report does"
    return f"not an embbench report ({error})"


def _check_case(case: Case, report: Report) -> None:
    if case.workload not in report.workloads:
        raise UserError(
            f"the report is damaged: case {case.id} names a workload that it does not hold"
        )
    if case.status != "ok":
        return
    has_samples = bool(case.samples_us) and all(case.samples_us + case.device_samples_us)
    has_median = case.median_us is not None and case.median_us > 0
    if not (has_samples and has_median):
        raise UserError(
            f"the report is damaged: case {case.id} is ok but has no samples or no median"
        )
    if any(
        min(times, default=1) <= 0
        for times in (*case.samples_us, *case.device_samples_us, *case.probes_us.values())
    ):
        raise UserError(f"the report is damaged: case {case.id} has a time that is not positive")


def report_schema() -> dict[str, Any]:
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **msgspec.json.schema(Report),
    }
