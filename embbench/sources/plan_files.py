"""Plans that are written down: in a file, or in the capture of a job that ran under one."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from embbench.errors import UserError, blaming, brief, suggestion
from embbench.formats import OWNERS_HEADING, PARAMS_FORMAT, REPORT_FORMAT
from embbench.sources.documents import KIND_BY_SUFFIX, MAX_TEXT_BYTES, parse_document
from embbench.sources.planner import statistics
from embbench.sources.traces.joined_trace import read_joined
from embbench.textfile import content_suffix, read_text
from embbench.workload.sharding import ShardOwners
from embbench.workload.spec import Workload
from embbench.workload.values import distinct_names, listed, whole

# TorchRec prints a ShardingPlan as two tables for each module: its tables, and their shards.
_TORCHREC_TABLE = re.compile(r"^ *(\S.*?) *\| (\w+) *\| (\w+) *\| (\[[\d, ]*\]|None) *$", re.M)
_TORCHREC_SHARD = re.compile(r"^ *(\S.*?) *\| \[\d+, \d+\] *\| \[\d+, (\d+)\] *\|", re.M)
_TORCHREC_WHOLE_ROWS = ("table_wise", "column_wise", "table_column_wise")
_WHAT_TO_SAVE = "save what `embbench params --plan` prints, or TorchRec's str(plan)"


def was_captured_on_ranks(workload: Workload) -> bool:
    if not (workload.trace and workload.trace_files):
        return False
    return read_joined(workload.trace, workload.trace_files).files[0].meta.place.rank is not None


def captured_owners(workload: Workload) -> ShardOwners:
    if not (workload.trace and was_captured_on_ranks(workload)):
        raise UserError(
            "only the folder of a capture on ranks has a captured plan; "
            "give a --plan such as balanced"
        )
    trace = read_joined(workload.trace, workload.trace_files)
    if workload.ranks != trace.ranks:
        raise UserError(
            f"the job was captured on {trace.ranks} ranks, so {workload.ranks} need another --plan"
        )
    with blaming("the captured plan"):
        owners = {}
        for name in trace.tables.keys() & set(_names(workload)):
            _check_even(name, [shard.dim for shard in trace.tables[name]])
            owners[name] = [shard.file.rank for shard in trace.tables[name]]
        return _owners(owners, workload)


def read_owners(path: Path, workload: Workload) -> ShardOwners:
    text = read_text(path, MAX_TEXT_BYTES)
    if statistics.is_statistics(text):
        return _owners(_in_statistics(text, workload), workload)
    if _TORCHREC_TABLE.search(text):
        return _owners(_in_torchrec_plan(text, workload), workload)
    return _owners(_placed(_document(text, content_suffix(path)), workload), workload)


def _document(text: str, suffix: str) -> Any:
    """What `params --plan` prints is a table of loads, and then TOML."""
    printed = re.search(rf"^ *{re.escape(OWNERS_HEADING)}[ \t]*$", text, re.M)
    if not printed:
        is_json = text.lstrip()[:1] in ("", "[", "{")
        if not is_json and suffix not in KIND_BY_SUFFIX:
            raise UserError(f"it holds no plan; {_WHAT_TO_SAVE}")
        return parse_document(text, suffix)
    blank_lines = "\n" * text.count("\n", 0, printed.start())  # so that an error has the right line
    owners = re.sub(r" \\[ \t]*\n", " ", text[printed.start() :])  # a narrow log continues lines
    return parse_document(blank_lines + owners, ".toml")


def _in_statistics(text: str, workload: Workload) -> dict[str, Any]:
    pooled = [table for table in statistics.parse(text).tables if table.is_pooled]
    by_name = dict(zip(distinct_names([table.name for table in pooled]), pooled, strict=True))
    owners = {}
    for name in by_name.keys() & set(_names(workload)):
        if not by_name[name].has_whole_rows:
            raise UserError(f"table {name} is {by_name[name].sharding}, not table- or column-wise")
        _check_kernel(name, by_name[name].kernel, workload)
        owners[name] = by_name[name].ranks
    return owners


def _in_torchrec_plan(text: str, workload: Workload) -> dict[str, Any]:
    """It may also place tables that the workload leaves out, such as those of sequences."""
    names, owners, dims = set(_names(workload)), {}, defaultdict(list)
    for name, dim in _TORCHREC_SHARD.findall(text):
        dims[name].append(int(dim))
    for name, sharding, kernel, ranks in _TORCHREC_TABLE.findall(text):
        if name not in names:
            continue
        if name in owners:
            raise UserError(f"it places table {name} twice")
        if sharding not in _TORCHREC_WHOLE_ROWS:
            raise UserError(
                f"table {name} is {sharding}, not table- or column-wise; the planner's "
                "ParameterConstraints(sharding_types=...) can keep it to those"
            )
        _check_kernel(name, kernel, workload)
        _check_even(name, dims[name])
        owners[name] = ranks
    return owners


def _check_kernel(table: str, kernel: str, workload: Workload) -> None:
    """A table that a plan moves to slower memory would otherwise be timed in the faster one."""
    ending = statistics.KERNEL_ENDINGS[workload.placement]
    if kernel not in (f"fused{ending}", f"quant{ending}", f"dense{ending}"):
        raise UserError(
            f"it runs table {table} on {kernel}, but the workload has --placement "
            f"{workload.placement}, and --plan changes only ranks; the planner's "
            f"ParameterConstraints(compute_kernels=...) can keep the table to fused{ending}"
        )


def _check_even(table: str, dims: list[int]) -> None:
    if len(set(dims)) > 1:
        raise UserError(
            f"table {table} has shards of {min(dims)} and of {max(dims)} columns, but embbench "
            "splits columns evenly; give another --plan"
        )


def _names(workload: Workload) -> list[str]:
    return list(map(workload.table_name, range(workload.tables)))


def _placed(document: Any, workload: Workload) -> Any:
    """The ranks in a document: bare, under `owners`, or as `params` and `dist` store them."""
    if not isinstance(document, dict):
        return document
    is_result = document.get("format") in (REPORT_FORMAT, PARAMS_FORMAT)
    if is_result and not (document.get("sharding") or document.get("shard_owners")):
        raise UserError(f"it is a result that holds no plan; {_WHAT_TO_SAVE}")
    stored = document["sharding"] if isinstance(document.get("sharding"), dict) else document
    placed = stored.get("shard_owners") or stored.get("owners", stored)
    names = stored.get("table_names")
    if not (isinstance(names, list) and isinstance(placed, list)) or names == _names(workload):
        return placed
    return dict(zip(map(str, names), placed, strict=False))


def _owners(placed: Any, workload: Workload) -> ShardOwners:
    """A rank or a list of ranks for each table: in order, or by name."""
    names = _names(workload)
    if isinstance(placed, list):
        if len(placed) != len(names):
            raise UserError(f"it places {len(placed)} tables, but the workload has {len(names)}")
        in_order = placed
    elif isinstance(placed, dict):
        placed = {str(name): ranks for name, ranks in placed.items()}
        if not workload.table_names and all(name.isdecimal() for name in placed):
            names = list(map(str, range(workload.tables)))
        for name in sorted(placed.keys() - set(names)):
            raise UserError(f"there is no table {name!r}. {suggestion(name, names)}")
        in_order = [placed.get(name) for name in names]
    else:
        raise UserError(f"{brief(placed)} is not a list of ranks, nor a rank for each table's name")
    owners = []
    for name, dim, given in zip(names, workload.dim, in_order, strict=True):
        with blaming(f"table {name}"):
            if given is None:
                raise UserError("it has no rank")
            ranks = listed(whole())(given)
            if max(ranks) >= workload.ranks:
                raise UserError(f"there is no rank {max(ranks)} in a world of {workload.ranks}")
            if dim % len(ranks):
                raise UserError(f"its {dim} columns do not divide into {len(ranks)} shards")
            owners.append(ranks)
    return owners
