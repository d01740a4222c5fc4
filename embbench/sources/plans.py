"""--plan: each table's shards, by a strategy, by a file, or as the source recorded them."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from embbench.errors import UserError, blaming, brief, suggestion
from embbench.formats import OWNERS_HEADING, PARAMS_FORMAT, REPORT_FORMAT
from embbench.notes import check_whole
from embbench.sources.documents import (
    KIND_BY_SUFFIX,
    MAX_TEXT_BYTES,
    parse_document,
    without_colours,
)
from embbench.sources.planner import statistics
from embbench.sources.sizes.logs import writer_of
from embbench.system import host
from embbench.system.privacy import file_name
from embbench.textfile import content_suffix, read_text
from embbench.units import size
from embbench.workload import model as models
from embbench.workload.inputs import batch_counts
from embbench.workload.model import Model, Plan
from embbench.workload.summary import Shard, Sharding
from embbench.workload.values import choice, listed, whole

PLANS = (*models.STRATEGIES, "captured")
# TorchRec prints two tables for each module: its tables, and their shards. These are the cells that
# follow a table's name. In a job's output, anything may stand before that name and after them.
_TORCHREC_CELLS = re.compile(
    r"module: ?(?P<module>[\w.-]*)|(?<![ |])[ |]++(?:"
    r"(?P<sharding>\w+_(?:wise|parallel|shard))[ |]+(?P<kernel>\w+)[ |]+(?P<ranks>\[[\d, ]*\]|None)"
    r"|\[(?P<row>\d+), (?P<column>\d+)\][ |]+\[(?P<rows>\d+), (?P<dim>\d+)\]"
    r"[ |]+rank:(?P<rank>\d+)/)"
)
_SHARDING = choice(*models.SHARDINGS.values())
_KEYS = ("sharding", "ranks", "column_shards")
_CUT_OFF = "some of its shards are not listed, so the file may be cut off"
_WHAT_TO_SAVE = "save what `embbench params --plan` prints, or TorchRec's str(plan)"


@dataclass(frozen=True)
class _Placement:
    """What a file says of one table."""

    sharding: str
    ranks: Sequence[int] = ()  # of each shard; none stands for all
    column_shards: int = 1
    kernel: str | None = None
    # Where the file has them, each shard's rank, first row and column, and rows and columns.
    exact: dict[tuple[int, ...], None] = field(default_factory=dict, compare=False)


def plan_of(model: Model, plan: str | None) -> tuple[str, Plan]:
    """Its name and its shards. Without a `plan`, tables stay where a planner or a job had them, or
    else are balanced.
    """
    recorded = [table.shards for table in model.tables]
    plan = plan or ("captured" if all(recorded) else "balanced")
    if plan not in PLANS and not os.path.exists(plan):
        raise UserError(f"--plan: {plan!r} is neither a plan nor a file. {suggestion(plan, PLANS)}")
    check_whole(model.whole.notes, "a plan")
    if not model.whole.is_whole_model:
        _check_bags_fit(model)
    if plan == "captured":
        if not all(recorded):
            raise UserError(
                "only the folder of a capture on ranks, or planner statistics, have a captured "
                "plan; give a --plan such as balanced"
            )
        if ranks := model.recorded_ranks:
            raise UserError(
                f"the job was captured on {ranks} ranks, so {model.whole.ranks} need another --plan"
            )
        return "planner" if model.whole.is_whole_model else "captured", recorded
    if plan in PLANS:
        return plan, models.planned(model, plan)
    with blaming(plan):
        return file_name(Path(plan).name), _read(Path(plan), model)


def _check_bags_fit(model: Model) -> None:
    """A plan counts each feature's lookups, for which it draws the length of every bag."""
    bags = max(int(each.max()) for each, _ in batch_counts(model.whole))
    needed, available = 8 * bags, host.available_memory()
    if needed > available:
        raise UserError(
            f"planning a feature of {bags:,} bags needs {size(needed)} of memory, "
            f"but {size(available)} is free; use smaller batch sizes"
        )


def _read(path: Path, model: Model) -> Plan:
    text = read_text(path, MAX_TEXT_BYTES)
    tables = list(map(model.unsharded, range(model.whole.tables)))
    by_name = _in_torchrec_plan(text, {table.table for table in tables})
    # A job's output may hold the planner's statistics too, and then the later of the two counts.
    is_printed = by_name and text.rfind("compute kernel") >= text.rfind("FQN")
    if not is_printed and statistics.is_statistics(text):
        by_name = {
            (table.module, table.name): _Placement(
                table.sharding, table.ranks, table.column_shards, table.kernel
            )
            for table in statistics.parse(text).tables
        }
    if by_name:
        entries = [_of_table(by_name, table) for table in tables]
    else:
        entries = _in_document(_document(text, content_suffix(path)), model)
    plan = []
    for number, (table, entry) in enumerate(zip(tables, entries, strict=True)):
        with blaming(f"table {model.whole.table_name(number)}"):
            if entry is None:
                raise UserError("it has no rank")
            placement = entry if by_name else _placement(entry)
            # Its shards may be uneven, and only the second table of a printed plan says so.
            is_split = len(placement.ranks) > 1 and placement.sharding != models.DATA_PARALLEL
            if is_printed and is_split and not placement.exact:
                raise UserError(_CUT_OFF)
            memory = model.tables[number].settings.get("placement", model.whole.placement)
            _check_kernel(placement.kernel, memory)
            plan.append(_shards(table, placement, model))
    return plan


def _of_table(by_name: dict[tuple[str, str], _Placement], table: Shard) -> _Placement | None:
    """Modules tell namesakes apart. Sources spell them differently, but end them alike."""
    namesakes = {module: found for (module, name), found in by_name.items() if name == table.table}
    if len(namesakes) > 1:
        ending = table.module.rpartition(".")[2]
        namesakes = {m: found for m, found in namesakes.items() if m.rpartition(".")[2] == ending}
        if len(namesakes) != 1:
            raise UserError(f"it places table {table.table} twice")
    return next(iter(namesakes.values()), None)


def _in_torchrec_plan(text: str, names: set[str]) -> dict[tuple[str, str], _Placement]:
    """By module and table. It may place tables that the model leaves out, and the lines of several
    ranks that printed it may be mixed.
    """
    placements: dict[tuple[str, str], _Placement] = {}
    # The last module, and each table's last placement: in the lines of one rank, and in any line.
    modules, latest = {"": ""}, {}
    for line in without_colours(text).split("\n"):
        # A collector of logs may escape a whole message into one line.
        for row in line.split("\\n"):
            for cells in _TORCHREC_CELLS.finditer(row):
                writer = writer_of(line)
                if cells["module"] is not None:
                    modules[writer] = modules[""] = cells["module"]
                    continue
                start = row[: cells.start()]
                endings = (start[edge.end() :] for edge in re.finditer(r"^|[^\w.]", start))
                name = next((ending for ending in endings if ending in names), "")
                if cells["sharding"]:
                    ranks = tuple(map(int, re.findall(r"\d+", cells["ranks"])))
                    sharding = _SHARDING(models.sharding_name(cells["sharding"]))
                    placed = _Placement(sharding, ranks, kernel=cells["kernel"])
                    known = placements.setdefault((modules.get(writer, modules[""]), name), placed)
                    if name and known != placed:
                        raise UserError(f"it places table {name} twice")
                    latest[writer, name] = latest["", name] = known
                elif table := latest.get((writer, name), latest.get(("", name))):
                    shard = map(int, cells.group("rank", "row", "column", "rows", "dim"))
                    table.exact[tuple(shard)] = None
    return placements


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


def _in_document(placed: Any, model: Model) -> list[Any]:
    """What it says of each table, in order or by name: bare, under `owners`, or as `params` and
    `dist` store them.
    """
    names = list(map(model.whole.table_name, range(model.whole.tables)))
    if isinstance(placed, dict):
        placed = _under_its_key(placed, names)
    if isinstance(placed, dict):
        if not model.whole.table_names and all(name.isdecimal() for name in placed):
            names = list(map(str, range(len(names))))
        if unknown := sorted(placed.keys() - set(names)):
            raise UserError(f"there is no table {unknown[0]!r}. {suggestion(unknown[0], names)}")
        placed = [placed.get(name) for name in names]
    if not isinstance(placed, list) or len(placed) != len(names):
        raise UserError(f"{brief(placed)} does not place each of the {len(names)} tables once")
    return placed


def _under_its_key(document: dict[str, Any], names: list[str]) -> Any:
    if document.get("format") not in (REPORT_FORMAT, PARAMS_FORMAT):
        return document.get("owners", document)
    try:
        stored = msgspec.convert(document.get("sharding", document), Sharding)
    except msgspec.ValidationError:
        raise UserError(f"it is a result that holds no plan; {_WHAT_TO_SAVE}") from None
    placed: list[Any] = stored.shard_owners or stored.owners
    each = zip(stored.shardings, placed, stored.column_shards, strict=False)
    placed = [dict(zip(_KEYS, table, strict=True)) for table in each] or placed
    has_other_names = stored.table_names not in ([], names)
    return dict(zip(stored.table_names, placed, strict=False)) if has_other_names else placed


def _placement(given: Any) -> _Placement:
    """A rank, a list of ranks for column shards, a sharding over all ranks, or a table of keys."""
    ranks = listed(whole())
    if isinstance(given, dict):
        if unknown := sorted(given.keys() - _KEYS):
            raise UserError(f"{brief(unknown[0])} is none of sharding, ranks and column_shards")
        named = ranks(given["ranks"]) if "ranks" in given else ()
        return _Placement(
            _SHARDING(given.get("sharding")), named, whole(1)(given.get("column_shards", 1))
        )
    if isinstance(given, str) and given[:1].isalpha():
        return _Placement(_SHARDING(given))
    is_split = isinstance(given, list) or len(ranks(given)) > 1
    return _Placement(models.COLUMN_WISE if is_split else models.TABLE_WISE, ranks(given))


def _shards(table: Shard, placement: _Placement, model: Model) -> list[Shard]:
    # With replica groups, a plan may name the ranks of any one of them.
    places = {rank: place for replica in model.replicas for place, rank in enumerate(replica)}
    ranks = placement.ranks
    if not ranks or placement.sharding == models.DATA_PARALLEL:
        ranks = range(model.replica_ranks)
    if (last := max([*ranks, *(exact[0] for exact in placement.exact)])) not in places:
        raise UserError(f"there is no rank {last} in a world of {model.ranks}")
    if last < model.replica_ranks:
        places = {rank: rank for rank in range(model.replica_ranks)}
    if placement.sharding == models.TABLE_WISE and len(ranks) > 1:
        raise UserError("a table-wise table is on one rank")
    if not placement.exact:
        return models.split(
            table, placement.sharding, [places[rank] for rank in ranks], placement.column_shards
        )
    planned = replace(
        table,
        rows=max(row + rows for _, row, _, rows, _ in placement.exact),
        dim=max(column + dim for _, _, column, _, dim in placement.exact),
    )
    if sum(rows * dim for *_, rows, dim in placement.exact) != planned.rows * planned.dim or (
        placement.sharding != models.GRID and len(placement.exact) != len(ranks)
    ):
        raise UserError(_CUT_OFF)
    if len(placement.exact) != len(ranks):  # else they count, since a shard on a CPU may say rank 0
        ranks = [rank for rank, *_ in placement.exact]
    return [
        models.shard_of(
            planned, placement.sharding, places[rank], (row, row + rows), (column, column + dim)
        )
        for rank, (_, row, column, rows, dim) in zip(ranks, placement.exact, strict=True)
    ]


def _check_kernel(kernel: str | None, placement: str) -> None:
    """A table that a plan moves to slower memory would otherwise be timed in the faster one."""
    ending = statistics.KERNEL_ENDINGS[placement]
    if kernel and kernel not in (f"fused{ending}", f"quant{ending}", "dense"):
        raise UserError(
            f"it runs on {kernel}, but the workload has --placement {placement}, and --plan "
            "changes only ranks; the planner's ParameterConstraints(compute_kernels=...) can keep "
            f"the table to fused{ending}"
        )
