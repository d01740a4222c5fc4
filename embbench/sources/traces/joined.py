"""The files of a captured model as one trace, in which each table is whole again.

This undoes `calls_of`. Column shards all see the same ids, so the first stands for them. Row shards
see the same bags and share their ids. Copies and replicas each see the samples of some ranks.
"""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

from embbench.errors import UserError
from embbench.lists import by_number, grouped
from embbench.notes import InputNote, Note
from embbench.sources.traces.capture_file import CaptureFile
from embbench.sources.traces.capture_meta import KIND_TAG
from embbench.sources.traces.trace import Trace
from embbench.workload import model
from embbench.workload.batches import (
    Batches,
    FeatureInput,
    of_ranks,
    one_after_another,
    starts_of,
)
from embbench.workload.spec import DENSE, KERNEL_FIELDS, Fields, Workload
from embbench.workload.steps import (
    StepSizes,
    check_steps,
    kept_by_all,
    steps_of_model,
)
from embbench.workload.summary import Shard
from embbench.workload.values import distinct_names, dotted

_OF_A_FUSED_MODULE = (*DENSE, "weight_decay_mode", "stochastic_rounding", "bounds_check_mode")


@dataclass(frozen=True)
class _Held:
    """One table of one file."""

    file: CaptureFile
    features: list[int]  # that read it, by their numbers in the file
    shard: Shard
    served: tuple[int, ...] = ()  # the ranks whose samples it gets
    feature: int = 0  # where it stands for just one of its `features`


class JoinedCapture(Trace, Batches):
    """Tables are in the order of their names, so that it does not depend on the captured plan."""

    def __init__(self, folder: Path, files: Sequence[CaptureFile]) -> None:
        self.path, self._files = folder, files
        self.sha256 = hashlib.sha256(str([file.checksums for file in files]).encode()).hexdigest()
        if not all(file.meta.job for file in files):
            raise UserError(
                "captures before embbench 0.3 do not say which step a call belongs to, so their "
                "files cannot be joined; capture the job again"
            )
        self.has_ids = files[0].has_ids
        if any(file.has_ids != self.has_ids for file in files):
            raise UserError(
                "only some of its files have ids; capture the job again, with a larger max_bytes "
                "or the same statistics_only on all ranks"
            )
        self.ranks = files[0].place.world_size or max(
            max(_columns(file), file.rank + 1) for file in files
        )
        self.replicas = sorted({self._replica_of(file) for file in files})
        if sorted(chain(*self.replicas)) != list(range(self.ranks)):
            raise UserError("its modules are sharded over different groups of ranks")
        self._tables = self._whole_tables()
        # For each feature of the model, all the shards that it reads.
        self._features = [
            [replace(held, feature=held.features[reader]) for held in table]
            for table in self._tables
            for reader in range(len(table[0].features))
        ]
        self.model_names = [_name_of(shards[0]) for shards in self._features]
        self.fields = self._fields()
        self.steps = kept_by_all(self._steps(), (file.steps for file in files))

    def _replica_of(self, file: CaptureFile) -> tuple[int, ...]:
        return file.job.replica or tuple(range(self.ranks))

    def _whole_tables(self) -> list[list[_Held]]:
        by_table: dict[tuple[str, str, str], list[_Held]] = defaultdict(list)
        with_all_samples = {(f.rank, f.place.module) for f in self._files if _columns(f) > 1}
        for file in self._files:
            for features, shard in zip(file.module.features_by_table(), file.shards, strict=True):
                shard = replace(shard, call=KIND_TAG.sub("", shard.call))
                if not (file.job.origins or file.module.table_names):
                    # A module that gets every rank's samples has tables of its own. Any other may
                    # be a copy.
                    has_all_samples = (file.place.rank, file.place.module) in with_all_samples
                    rank = f"rank{file.rank}" if has_all_samples else ""
                    name = dotted(rank, file.place.module and shard.module, shard.table)
                    shard = replace(shard, table=name)
                by_table[shard.table, shard.module, shard.call].append(_Held(file, features, shard))
        names = list(by_table)
        if len(self._files) > 1:
            names.sort(key=lambda name: list(map(by_number, name)))
        return [self._placed(by_table[name]) for name in names]

    def _placed(self, table: list[_Held]) -> list[_Held]:
        """With each shard's sharding and served ranks, once it is known that none is missing."""
        shards = [held.shard for held in table]
        if not table[0].file.job.origins:
            # A rank may have a file for each kind of call, and the widest shows whom it serves.
            by_width = sorted(table, key=lambda held: (held.shard.rank, _columns(held.file)))
            widest = {held.shard.rank: held for held in by_width}
            by_rank = {s.rank: s for s in _shards_without_torchrec([*widest.values()], self.ranks)}
            shards = [by_rank[shard.rank] for shard in shards]
        distinct, first = set(shards), shards[0]
        row_shards = max(1, len(distinct) // len(self.replicas) // model.column_shards_of(shards))
        sharding = first.sharding
        if sharding == model.TABLE_WISE and len(distinct) > len(self.replicas):  # before 0.4
            if all(shard.share == 1 for shard in shards):
                sharding = model.COLUMN_WISE
            elif model.column_shards_of(shards) > 1:
                sharding = model.GRID
            else:
                sharding = model.ROW_WISE if row_shards == self.ranks else model.TABLE_ROW_WISE
        columns_held = sum(shard.share * shard.width for shard in distinct)
        times = round(columns_held / first.dim / len(self.replicas), 9)
        if times != 1 or len({len(held.features) for held in table}) > 1:
            raise UserError(f"its files hold table {first.table} {times:.3g} times, and not once")
        placed = []
        for held, shard in zip(table, shards, strict=True):
            replica = self._replica_of(held.file)
            shard = replace(shard, sharding=sharding, rank=replica.index(shard.rank))
            served = model.served_ranks(shard, row_shards, replica)
            if _columns(held.file) not in (1, len(served)):
                raise UserError(
                    f"{held.file.path.name} has the samples of {_columns(held.file)} ranks, but "
                    f"its table {shard.table} serves {len(served)}"
                )
            placed.append(replace(held, shard=shard, served=served))
        return sorted(placed, key=lambda held: (held.shard.column_range, held.shard.row_range))

    def _fields(self) -> Fields:
        firsts = [table[0] for table in self._tables]
        return {
            "table_names": distinct_names(held.shard.table for held in firsts),
            "rows": tuple(held.shard.rows for held in firsts),
            "dim": tuple(held.shard.dim for held in firsts),
            "feature_tables": tuple(n for n, held in enumerate(firsts) for _ in held.features),
            "feature_names": distinct_names(self.model_names),
            "zipf": tuple(
                held.file.module.zipf[feature] for held in firsts for feature in held.features
            ),
            "weighted": any(file.module.weighted for file in self._files),
        }

    def _pieces(self, feature: int) -> Iterable[list[_Held]]:
        """The row shards of each call that saw some ranks' samples of its table's first columns."""
        firsts = (held for held in self._features[feature] if held.shard.column_range[0] == 0)
        return grouped(firsts, lambda held: (held.served, held.file.place.tag)).values()

    def _steps(self) -> StepSizes:
        """Its worst step is the one whose busiest rank had most work under the captured plan."""
        calls = [(file.rank, file.steps) for file in self._files]
        work = steps_of_model(calls, self.ranks, min(file.end for file in self._files))
        numbers = work.numbers
        check_steps(len(numbers), len(self._features), self.ranks)
        sizes, lookups = np.zeros((2, len(numbers), len(self._features), self.ranks), np.int64)
        of_file = {file: file.steps.padded_to(numbers) for file in self._files}
        for feature in range(len(self._features)):
            for piece in self._pieces(feature):
                for held in piece:
                    seen = of_file[held.file].of_features([held.feature])
                    seen = seen.over_ranks(len(held.served))  # a fixed batch has only their sum
                    assert seen.lookups is not None
                    lookups[:, feature, held.served] += seen.lookups[:, 0]
                sizes[:, feature, held.served] += seen.sizes[:, 0]
        return StepSizes(sizes, numbers, lookups, work.by_owner)

    def batches(self, given: Fields) -> tuple[Batches, list[Note]]:
        notes = [note for file in self._files for note in file.batches(given)[1]]
        if any(_columns(held.file) < len(held.served) for held in chain(*self._tables)):
            notes.append(InputNote.FIXED_BATCH_SPLIT.note())
        return self, notes

    def feature(self, step: int, number: int) -> FeatureInput:
        parts, ranks = [], list[int]()
        for piece in self._pieces(number):
            if piece := [held for held in piece if step in held.file.steps.numbers]:
                parts.append(_with_all_rows(piece, step))
                ranks += piece[0].served
        feature = one_after_another(parts)
        if ranks == sorted(ranks):
            return feature
        return of_ranks(feature, self.matrix(step)[number, ranks], np.argsort(ranks))

    def as_model(self) -> model.Model:
        modules = grouped(chain(*self._tables), lambda held: held.shard.module)
        # TorchRec gives all of a module's tables the same kind of batch.
        vbe_steps = defaultdict[str, frozenset[int]](frozenset)
        for file in self._files:
            if file.module.layout == "vbe":
                vbe_steps[file.shards[0].module] |= set(file.steps.numbers.tolist())
        tables = [
            _table(table, modules[name := table[0].shard.module], vbe_steps[name])
            for table in self._tables
        ]
        return model.Model(Workload(table_names=self.fields["table_names"]), tables, self.replicas)

    def numbered_in_their_calls(self, numbers: Collection[object]) -> tuple[int, ...]:
        """The features that have one of these numbers in some file."""
        return tuple(
            feature
            for feature, shards in enumerate(self._features)
            if any(held.feature in numbers for held in shards)
        )

    def distinct_features(self) -> Fields:
        """Selects each feature once, however many tables read it, in the order of the files."""
        places = {file: place for place, file in enumerate(self._files)}
        readers = []
        for feature, shards in enumerate(self._features):
            held = min(shards, key=lambda held: places[held.file])
            readers.append((places[held.file], held.feature, feature, held))
        first: dict[object, tuple[int, str]] = {}
        for *_, feature, held in sorted(readers):
            # With other sizes it is another input. Only TorchRec says which feature is which.
            name = _name_of(held)
            identity = name, self.steps.sizes[:, feature].sum(axis=1).tobytes()
            first.setdefault(identity if held.file.job.origins else feature, (feature, name))
        features, names = zip(*first.values(), strict=True)
        return {"select_features": features, "feature_names": distinct_names(names)}


def _table(table: list[_Held], of_module: list[_Held], vbe_steps: frozenset[int]) -> model.Table:
    """With the settings that it would have under any plan."""
    file, features, shard = table[0].file, table[0].features, table[0].shard
    fields, notes = file.settings(features)
    del fields["shards"]
    settings = {name: getattr(file.module, name) for name in KERNEL_FIELDS} | fields
    if file.job.origins and (pooling := file.job.origins[features[0]].pooling):
        settings["pooling"] = pooling
    if shard.is_copy and settings["dense"]:  # it would be fused as the module's other tables are
        like = next((other.file.module for other in of_module if not other.shard.is_copy), Workload)
        settings |= {name: getattr(like, name) for name in _OF_A_FUSED_MODULE}
    settings["weighted"] = any(held.file.module.weighted for held in table)
    settings["layout"] = "vbe" if vbe_steps else "padded"
    was_on_ranks = file.place.rank is not None
    shards = tuple(dict.fromkeys(held.shard for held in table)) if was_on_ranks else ()
    return model.Table(
        shard.module, settings, tuple(notes), shards, shard.call, vbe_steps=vbe_steps
    )


def _columns(file: CaptureFile) -> int:
    return int(file.steps.sizes.shape[2])


def _name_of(held: _Held) -> str:
    file, feature = held.file, held.feature
    if file.job.origins:
        return file.job.origins[feature].feature
    is_bare = file.place.module and not file.module.feature_names
    return (f"{file.place.short_module}." if is_bare else "") + file.module.feature_name(feature)


def _shards_without_torchrec(table: list[_Held], ranks: int) -> list[Shard]:
    """Namesakes on several ranks are copies if each sees one batch, and else column shards."""
    first = table[0].shard
    if len(table) == 1:
        return [first]
    if any(held.shard.rows != first.rows for held in table):
        raise UserError(f"its tables named {first.table} differ in their rows, so they are not one")
    if all(_columns(held.file) == 1 for held in table):
        copies = model.split(first, model.DATA_PARALLEL, range(ranks))
        return [copies[held.shard.rank] for held in table]
    for held in table[1:]:
        if in_both := set(held.file.steps.kept or ()).intersection(table[0].file.steps.kept or ()):
            one, other = (
                each.file.feature(min(in_both), each.features[0]) for each in (table[0], held)
            )
            if not np.array_equal(one.ids(), other.ids()):
                raise UserError(
                    f"{table[0].file.path.name} and {held.file.path.name} both have a table "
                    f"{first.table}, with different ids, so they are not its column shards"
                )
    starts = starts_of(np.array([held.shard.dim for held in table])).tolist()
    whole = replace(first, dim=starts[-1])
    return [
        model.shard_of(whole, model.COLUMN_WISE, held.shard.rank, first.row_range, (start, end))
        for held, start, end in zip(table, starts, starts[1:], strict=False)
    ]


def _with_all_rows(piece: list[_Held], step: int) -> FeatureInput:
    """Each bag with the ids that it has in all these row shards."""
    parts = [held.file.feature(step, held.feature) for held in piece]
    if len(parts) == 1:
        return parts[0]
    if len({len(part.lengths) for part in parts}) > 1:
        raise UserError(f"the shards of {piece[0].shard.table} differ in the bags of step {step}")
    shifted = [
        replace(part, index_chunks=[(part.ids() + held.shard.row_range[0]) % held.shard.rows])
        for held, part in zip(piece, parts, strict=True)
    ]
    together, bags = one_after_another(shifted), np.arange(len(parts[0].lengths))
    by_bag = np.tile(bags, len(parts)).repeat(together.lengths).argsort(kind="stable")
    weights = None if together.weights is None else together.weights[by_bag]
    lengths = np.sum([part.lengths for part in parts], axis=0)
    return FeatureInput(lengths, [together.ids()[by_bag]], weights)
