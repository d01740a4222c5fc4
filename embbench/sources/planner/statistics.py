"""Reads the table, framed by #, that TorchRec's planner logs. Its columns vary by release."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from embbench.errors import UserError, blaming, brief
from embbench.lists import listed
from embbench.notes import InputNote, Note
from embbench.sources.documents import without_colours
from embbench.units import counted
from embbench.workload.model import SHARDINGS
from embbench.workload.summary import Prediction
from embbench.workload.values import MAX_CELLS, MAX_FEATURES, check_features, label, number, whole

T = TypeVar("T")

MAX_RANKS = 2**16
# How the names of TorchRec's compute kernels end, by --placement.
KERNEL_ENDINGS = {"device": "", "uvm": "_uvm", "uvm-cached": "_uvm_caching"}
_EARLIER_TITLES = {  # of columns, with what they are called today
    "Pooling Factor": "Sum Pooling Factor",
    "Num Poolings": "Sum Num Poolings",
    "Number of Poolings": "Sum Num Poolings",
    "Weighing": "Weighted",
}
_TITLE = "--- Planner Statistics ---"

_NO_BREAK_SPACE = "\u00a0"  # as copied from a web page
_GAP = re.compile(r"\s{2,}|\t")


@dataclass(frozen=True)
class PlannedTable:
    module: str
    name: str
    sharding: str
    kernel: str
    cache_ratio: float | None
    rows: int
    dim: int  # of a quantised table, the log gives the width of its stored rows
    column_shards: int
    ranks: tuple[int, ...]  # of each shard
    features: int
    batch_sizes: tuple[int, ...]  # of each feature, where they are not the model's
    bags_per_sample: float  # in the mean feature
    bag_sizes: tuple[float, ...]  # of each feature; the log gives only their mean
    is_pooled: bool
    is_weighted: bool
    has_processor: bool  # which makes weights for the features

    @property
    def is_quantised(self) -> bool:
        return self.kernel.startswith("quant")


@dataclass(frozen=True)
class Statistics:
    tables: list[PlannedTable]
    world_size: int
    batch_size: int | None
    predictions: dict[int, Prediction]  # by rank
    notes: list[Note]
    missing: dict[int, str]  # how a rank's tables fail to add up


@dataclass(frozen=True)
class _Row:
    line: int
    cells: dict[str, str]  # by the column's title, less anything in brackets
    unread: set[str]

    def read(self, parse: Callable[[str], T], title: str, default: str | None = None) -> T:
        self.unread.discard(title)
        if (text := self.cells.get(title, default)) is None:
            raise UserError(f"its tables have no column {title!r}")
        with blaming(f"line {self.line}, {title}"):
            return parse(text)


def is_statistics(text: str) -> bool:
    text = text.replace(_NO_BREAK_SPACE, " ")
    return _TITLE in text or ("FQN" in text and "Compute Kernel" in text)


def parse(text: str) -> Statistics:
    text, notes = text.replace(_NO_BREAK_SPACE, " "), []
    start = max(0, text.rfind(_TITLE))
    if text.count(_TITLE) > 1:
        notes.append(InputNote.LAST_PLAN.note(count=text.count(_TITLE)))
    lines = list(_framed_lines(text, start))
    # Several ranks may have logged the same plan into one file. Names alone can repeat.
    distinct = {tuple(row.cells.values()): row for row in _rows(lines, "FQN")}
    by_rank = {row.read(whole(0, MAX_RANKS), "Rank"): row for row in _rows(lines, "Rank")}
    if not distinct:
        raise UserError(
            "these planner statistics list no tables: they are cut off, their columns' spacing "
            "was lost, or the planner ran with debug=False"
        )
    tables = _tables(list(distinct.values()))
    unread = set[str]().union(*(row.unread for row in distinct.values())) - {"Perf", "Storage"}
    if unread:
        notes.append(InputNote.UNKNOWN_COLUMNS.note(columns=listed(sorted(map(repr, unread)))))

    world_size = 1 + max([*by_rank, *(max(table.ranks) for table in tables)])
    if not by_rank:
        notes.append(InputNote.NO_RANK_TABLE.note(world_size=world_size))
    batch_size = _batch_size(lines)  # which follows the tables
    if missing := by_rank and _mismatches(tables, by_rank, world_size):
        first = next(iter(missing.values()))
        if batch_size is None:
            raise UserError(f"it is cut off: {first}")
        notes.append(InputNote.MISSING_SHARDS.note(missing=first))
    predictions = {
        rank: row.read(_time, "Perf") for rank, row in by_rank.items() if "Perf" in row.cells
    }
    return Statistics(tables, world_size, batch_size, predictions, notes, missing or {})


def _framed_lines(text: str, start: int) -> Iterator[tuple[int, list[str]]]:
    """Each line's number and cells, without the frame and whatever a logger put around it."""
    lines = without_colours(text[start:]).split("\n")
    for line_number, line in enumerate(lines, 1 + text.count("\n", 0, start)):
        if frame := re.search(r"#\s", line):
            content = line[frame.end() :].rsplit("#", 1)[0].strip()
            yield line_number, _GAP.split(content)


def _rows(lines: list[tuple[int, list[str]]], first_title: str) -> Iterator[_Row]:
    are_ranks = first_title == "Rank"
    titles: list[str] = []
    for line, cells in lines:
        if cells[0] == first_title:
            titles = [title.partition(" (")[0] for title in cells]
            titles = [_EARLIER_TITLES.get(title, title) for title in titles]
        elif titles and _is_row(cells, are_ranks):
            # The last cell of a rank is blank if it holds no shards.
            if len(cells) not in (len(titles), len(titles) - are_ranks):
                raise UserError(
                    f"line {line} has {len(cells)} columns, but its table has {len(titles)}; "
                    "is it cut off or wrapped?"
                )
            yield _Row(line, dict(zip(titles, cells, strict=False)), set(titles))


def _is_row(cells: list[str], are_ranks: bool) -> bool:
    if are_ranks:
        return cells[0].isdecimal()
    return len(cells) > 1 and bool(re.fullmatch("[A-Z]{2,4}", cells[1]))


def _tables(rows: list[_Row]) -> list[PlannedTable]:
    check_features(sum(row.read(whole(1), "Features") for row in rows))
    tables, shards = [], 0
    for row in rows:
        tables.append(_table(row))
        shards += len(tables[-1].ranks)  # a few characters, such as 0-4095, can be many
        if shards > MAX_CELLS:
            raise UserError(f"its tables have more shards than the limit of {MAX_CELLS:,}")
    return tables


def _table(row: _Row) -> PlannedTable:
    module, _, name = row.read(label, "FQN").rpartition(".")
    kind = row.read(_kind, "Sharding")
    ranks = row.read(_ranks, "Ranks")
    features = row.read(whole(1, MAX_FEATURES), "Features")
    dim, shard_dim = row.read(_dims, "Emb Dim")
    column_shards = len(ranks) if kind in ("CW", "TWCW") else dim // shard_dim
    if dim // shard_dim not in (1, column_shards):
        raise UserError(f"line {row.line}: dim {dim} does not divide over its {len(ranks)} ranks")

    # These three are sums over the table's features.
    lengths = row.read(number(), "Sum Pooling Factor")
    bags = row.read(number(), "Sum Num Poolings", default=str(features))
    indices = row.read(number(), "Num Indices", default=str(lengths * bags / features))
    batch_sizes = row.read(_batch_sizes, "Batch Sizes", default="n/a")
    if len(batch_sizes) not in (0, features):
        raise UserError(f"line {row.line}: {features} features have {len(batch_sizes)} batch sizes")
    return PlannedTable(
        module,
        name,
        SHARDINGS[kind],
        kernel=row.read(label, "Compute Kernel"),
        cache_ratio=row.read(_cache_ratio, "Cache Load Factor", default="None"),
        rows=row.read(whole(1), "Hash Size"),
        dim=dim,
        column_shards=column_shards,
        ranks=_by_column_shard(ranks) if kind == "GS" else ranks,
        features=features,
        batch_sizes=batch_sizes,
        bags_per_sample=bags / features,
        bag_sizes=(indices / bags if bags else 0.0,) * features,
        is_pooled=row.read(str, "Output") == "pooled",
        is_weighted=row.read(str, "Weighted", default="") == "weighted",
        has_processor="FeatureProcessed" in row.read(str, "Sharder", default=""),
    )


def _cache_ratio(text: str) -> float | None:
    return None if text == "None" else number(0, 1)(text)


def _by_column_shard(ranks: tuple[int, ...]) -> tuple[int, ...]:
    """The log sorts them, so a host that holds two column shards has each rank twice running."""
    turns = [ranks[:place].count(rank) for place, rank in enumerate(ranks)]
    return tuple(rank for _, rank in sorted(zip(turns, ranks, strict=True)))


def _kind(text: str) -> str:
    if text not in SHARDINGS:
        raise UserError(f"{text!r} is none of {', '.join(SHARDINGS)}")
    return text


def _ranks(text: str) -> tuple[int, ...]:
    """Reads a cell such as 0-95, or 3,7,7, where rank 7 owns two shards."""
    if text == "None":
        raise UserError("the planner found no plan, so the table has no ranks")
    rank = whole(0, MAX_RANKS)
    first, _, last = text.partition("-")
    ranks = tuple(range(rank(first), rank(last) + 1) if last else map(rank, text.split(",")))
    if not ranks:
        raise UserError(f"{brief(text)} runs backwards")
    return ranks


def _dims(text: str) -> tuple[int, int]:
    """Reads a cell such as 1280 (128): the table's dim, and a column shard's."""
    dim, _, shard_dim = text.removesuffix(")").partition("(")
    whole_dim = whole(1, 2**20)(dim)
    return whole_dim, whole(1, whole_dim)(shard_dim or dim)


def _batch_sizes(text: str) -> tuple[int, ...]:
    """Reads a cell such as `512 * 2, 64`: two features of 512 samples, and one of 64."""
    sizes: list[int] = []
    for item in [] if text == "n/a" else text.split(","):
        size, _, times = item.partition("*")
        sizes += [whole()(size)] * whole(1, MAX_FEATURES - len(sizes))(times or 1)
    return tuple(sizes)


def _time(text: str) -> Prediction:
    """In ms: the total, then forward's compute and communication, and backward's."""
    total, _, parts = text.removesuffix(")").partition("(")
    each_us = [1000 * number()(part) for part in parts.split(",") if part]
    compute_us = (each_us[0], each_us[2]) if len(each_us) >= 4 else ()
    return Prediction(1000 * number()(total), *compute_us)


def _batch_size(lines: list[tuple[int, list[str]]]) -> int | None:
    for line, cells in lines:
        if cells[0].startswith("Batch Size:"):
            with blaming(f"line {line}"):
                return whole(1)(cells[0].partition(":")[2])
    return None


def _mismatches(tables: list[PlannedTable], rows: dict[int, _Row], ranks: int) -> dict[int, str]:
    """For each rank, how its line differs from what the tables say it holds."""
    held = Counter(rank for table in tables for rank in table.ranks)
    found = {}
    for rank in range(ranks):
        if rank not in rows:
            found[rank] = f"rank {rank} has no line in the table of ranks"
        elif (shards := rows[rank].cells.get("Shards")) is not None:
            stated = sum(map(int, re.findall(r": (\d{1,9})", shards)))
            if stated != held[rank]:
                found[rank] = (
                    f"rank {rank} is said to hold {counted(stated, 'shard')}, and the tables list "
                    f"{held[rank]:,}"
                )
    return found
