"""Opens stored reports, and says what is wrong with a file that is not one."""

from pathlib import Path
from typing import Any

import msgspec

from embbench.errors import UserError, blaming
from embbench.formats import (
    COMPARISON_FORMAT,
    HISTORY_FORMAT,
    PARAMS_FORMAT,
    REPORT_FORMAT,
    SIZE_COMPARISON_FORMAT,
    TRACE_FORMAT,
    check_version,
)
from embbench.report.records import Case, Report
from embbench.report.stored_params import StoredParams, decode_params
from embbench.textfile import read_text

_MAX_REPORT_BYTES = 2**31
_OTHER_FORMATS = (
    PARAMS_FORMAT,
    TRACE_FORMAT,
    COMPARISON_FORMAT,
    SIZE_COMPARISON_FORMAT,
    HISTORY_FORMAT,
)


class _Header(msgspec.Struct):
    format: Any = None
    version: Any = None
    shard_owners: Any = None  # only in a file of `params --plan`


def read_report(path: Path) -> Report:
    with blaming(path):
        return decode_report(read_text(path, _MAX_REPORT_BYTES))


def read_stored(path: Path) -> Report | StoredParams:
    with blaming(path):
        text = read_text(path, _MAX_REPORT_BYTES)
        return decode_params(text) if _header(text).format == PARAMS_FORMAT else decode_report(text)


def read_all(path: Path, *, recursive: bool = False) -> list[Report | StoredParams]:
    """What a file holds, or the reports in a folder. What else embbench wrote there is passed over,
    but a folder without reports gives its params.
    """
    if not path.is_dir():
        return [read_stored(path)]
    pattern = "**/*.json" if recursive else "*.json"
    files = sorted(file for file in path.glob(pattern) if not file.name.startswith("."))
    reports: list[Report | StoredParams] = []
    params_files = []
    for file in files:
        with blaming(file):
            text = read_text(file, _MAX_REPORT_BYTES)
            header = _header(text)
            if header.format not in _OTHER_FORMATS:
                reports.append(decode_report(text))
            elif header.format == PARAMS_FORMAT and header.shard_owners is None:
                params_files.append(file)
    if not (reports or params_files):
        raise UserError(f"{path}: the folder holds no .json reports")
    return reports or list(map(read_stored, params_files))


def decode_report(text: str) -> Report:
    header = _header(text)
    if header.format != REPORT_FORMAT:
        raise UserError(f'not an embbench report (it lacks "format": "{REPORT_FORMAT}")')
    check_version("report", header.version)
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


def _header(text: str) -> _Header:
    try:
        return msgspec.json.decode(text, type=_Header)
    except msgspec.ValidationError:
        return _Header()
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(_why_not_json(text, error)) from None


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
