"""The whole tables of which a capture's files hold the shards, or why they cannot be joined."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from embbench.errors import UserError
from embbench.sources.traces.capture_file import CaptureFile
from embbench.sources.traces.capture_meta import FeatureOrigin
from embbench.units import by_number, listed_up_to
from embbench.workload.build import Fields
from embbench.workload.spec import FIELDS, flag


@dataclass(frozen=True)
class HeldShard:
    """One table of one file."""

    file: CaptureFile
    table: int  # its number in the file
    features: list[int]
    origin: FeatureOrigin | None  # if TorchRec sharded the model

    @property
    def rows(self) -> int:
        return self.file.module.rows[self.table]

    @property
    def dim(self) -> int:
        return self.file.module.dim[self.table]


JoinedTables = dict[str, list[HeldShard]]  # by a table's name, its shards from the first column on


def ranks_of(files: Sequence[CaptureFile]) -> int:
    """Checks that each file has the samples of all these ranks."""
    place = files[0].meta.place
    ranks = place.world_size or max(max(file.source_ranks, file.rank + 1) for file in files)
    for file in files:
        if file.source_ranks not in (1, ranks):
            raise UserError(
                f"{file.path.name} has the samples of {file.source_ranks} ranks, but the job has "
                f"{ranks}, so a plan cannot say where their outputs go"
            )
    return ranks


def joined_tables(files: Sequence[CaptureFile], ranks: int) -> JoinedTables:
    tables: JoinedTables = defaultdict(list)
    for file in files:
        for table, features in enumerate(file.module.features_by_table()):
            origins = file.job.origins
            shard = HeldShard(file, table, features, origins[features[0]] if origins else None)
            tables[_table_name(shard)].append(shard)
    for shards in tables.values():
        shards.sort(key=lambda shard: shard.origin.first_column if shard.origin else 0)
    _check_whole_rows(tables, ranks)
    for name, shards in tables.items():
        _check_columns(name, shards)
    if len(files) == 1:
        return dict(tables)
    # By name, with t2 before t10, so that the order does not depend on the captured plan.
    return {name: tables[name] for name in sorted(tables, key=by_number)}


def _table_name(shard: HeldShard) -> str:
    file = shard.file
    if shard.origin:
        return shard.origin.table
    if file.module.table_names:
        return file.module.table_names[shard.table]
    # A module that gets every rank's samples has tables of its own. Any other may be a copy.
    is_own = file.meta.place.rank is not None and file.source_ranks > 1
    module = file.meta.place.module and file.meta.place.short_module
    return ".".join(filter(None, [f"rank{file.rank}" if is_own else "", module, f"t{shard.table}"]))


def _check_whole_rows(tables: JoinedTables, ranks: int) -> None:
    others = {name: kind for name, shards in tables.items() if (kind := _other_kind(shards, ranks))}
    if not others:
        return
    named = listed_up_to([f"{name} is {kind}" for name, kind in others.items()])
    problem = f"a plan moves pooled tables, whole or in column shards, but {named}"
    files = {shard.file for shards in tables.values() for shard in shards}
    unwanted = {shard.file for name in others for shard in tables[name]}
    # A folder that lacks a rank is refused, so the copy must keep a file of each.
    if {file.rank for file in files - unwanted} != {file.rank for file in files}:
        raise UserError(
            f"{problem}. Without a plan, `embbench explain` times every rank, and "
            "embbench.planner takes its report"
        )
    names = sorted(file.path.name for file in unwanted)
    raise UserError(
        f"{problem}. To reshard and time only the other tables, copy the folder without "
        f"{listed_up_to(names)}"
    )


def _other_kind(shards: list[HeldShard], ranks: int) -> str | None:
    for shard in shards:
        if shard.file.module.pooling == "none":
            return "a sequence table"
        if origin := shard.origin:
            if origin.first_row is None:
                return "data-parallel" if ranks > 1 else None
            if origin.first_row or shard.rows != origin.rows:
                return "row-wise"
        elif shard.rows != shards[0].rows:
            return "row-wise"
        elif shard.file.source_ranks == 1 and shard.file.rank != shards[0].file.rank:
            return "data-parallel"
    return None


def _check_columns(name: str, shards: list[HeldShard]) -> None:
    column = 0
    for shard in shards:
        is_repeated = shard.origin and shard.origin.first_column < column
        if is_repeated or len(shard.features) != len(shards[0].features):
            raise UserError(
                f"{shards[0].file.path.name} and {shard.file.path.name} both have a table {name}, "
                "and a plan needs a different name for each table"
            )
        column += shard.dim
    if (origin := shards[0].origin) and column != origin.dim:
        raise UserError(f"the files have only {column} of the {origin.dim} columns of table {name}")


def check_settings_agree(tables: JoinedTables, given: Fields) -> None:
    """Any two tables may come to share a kernel call. A flag that is `given` sets all alike."""
    if differences := list(_differences(tables, given)):
        facts, flags = zip(*differences, strict=True)
        raise UserError(
            f"a plan makes one kernel call of a rank's tables, but {'; '.join(facts)}. "
            f"{' '.join(flags)} makes them alike"
        )


def _differences(tables: JoinedTables, given: Fields) -> Iterator[tuple[str, str]]:
    for field, info in FIELDS.items():
        if info.group != "kernel" or field in given:
            continue
        by_value: dict[object, str] = {}
        for name, shards in tables.items():
            for module in (shard.file.module for shard in shards):
                has_weights = module.weighted and given.get("weighted", True)
                if field != "weight_gradients" or has_weights:
                    by_value.setdefault(getattr(module, field), name)
        if len(by_value) > 1:
            (value, first), (other_value, other), *_ = by_value.items()
            fact = f"{first} has {_as_flag(field, value)} and {other} has "
            alike = False if isinstance(value, bool) else "vbe" if field == "layout" else value
            yield fact + _as_flag(field, other_value), _as_flag(field, alike)


def _as_flag(field: str, value: object) -> str:
    if isinstance(value, bool):
        return flag(field) if value else flag(field).replace("--", "--no-")
    return f"{flag(field)} {value:g}" if isinstance(value, float) else f"{flag(field)} {value}"
