"""FBGEMM's TBEDataConfig, as a WORKLOAD and as what `params --format fbgemm` writes.

People type such a config, and in a job FBGEMM's params reporter fills a folder with one for each
module and step.
"""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np

from embbench.errors import UserError, blaming
from embbench.notes import InputNote, Note
from embbench.sources.entries import Reader, Source, WorkloadEntry, lacking_note, named_after
from embbench.sources.traces.capture_meta import Count
from embbench.units import counted
from embbench.workload import values
from embbench.workload.build import parse_fields
from embbench.workload.draws import Ints, fit_exponent
from embbench.workload.spec import Fields, Workload, as_flags
from embbench.workload.steps import StepSizes, check_steps, choose_steps, split_evenly
from embbench.workload.summary import FeatureParams, Params

_FILE_NAME = re.compile(r"(tbe-.*)-config-estimation-(\d{1,15})\.json(?:\.gz)?")
_TABLE_FIELDS = ("feature_tables", "rows", "dim")


T = TypeVar("T")
Amount = Annotated[float, msgspec.Meta(ge=0, le=values.MAX_COUNT)]
Distribution = Literal["normal", "uniform"] | None

_NOT_HELD = (
    "pooling",
    "weights_dtype",
    "output_dtype",
    "optimizer",
    "placement",
    "weight_decay",
    "weight_decay_mode",
    "max_gradient",
    "bounds_check_mode",
)
_ZIPF_Q = 1.0
_NEARLY_UNIFORM = 0.001  # FBGEMM takes only a positive exponent
_FEWEST_HITS = 10  # a row with fewer hits may be among the hottest only by chance


class _Section(msgspec.Struct, forbid_unknown_fields=True):
    pass


class _Batch(_Section):
    B: Amount | None = None
    sigma_B: Amount | None = None
    vbe_distribution: Distribution = None
    vbe_num_ranks: Count | None = None
    Bs: list[Count] | None = None


class _Pooling(_Section):
    L: Amount | None = None
    sigma_L: Amount | None = None
    length_distribution: Distribution = None
    Ls: list[Amount] | None = None


class _Indices(_Section):
    heavy_hitters: list[Amount] | None = None
    zipf_q: Amount | None = None
    zipf_s: Amount | None = None
    index_dtype: Any = None
    offset_dtype: Any = None


class _Config(_Section):
    T: Annotated[int, msgspec.Meta(ge=1, le=values.MAX_FEATURES)]
    batch_params: _Batch
    pooling_params: _Pooling
    indices_params: _Indices | None = None
    indices_params_list: list[_Indices] | None = None
    E: Amount | None = None
    D: Amount | None = None
    Es: list[Amount] | None = None
    Ds: list[Amount] | None = None
    embedding_specs: list[tuple[Amount, Amount]] | None = None
    feature_table_map: list[Count] | None = None
    mixed_dim: bool | None = None
    weighted: bool | None = None
    use_cpu: Any = None
    max_indices: Any = None


def _per_feature(
    config: _Config, keys: str, each: Sequence[T] | None, one: T | None = None
) -> Sequence[T]:
    """The list, or else the one value for all. `keys` names the two."""
    given = each or ([] if one is None else [one] * config.T)
    if len(given) != config.T:
        raise UserError(f"it has {len(given)} values under {keys}, but T is {config.T}")
    return given


def _takes(source: Source) -> bool:
    return "batch_params" in source.top_level() or "pooling_params" in source.top_level()


def _read(source: Source, flags: Fields) -> list[WorkloadEntry]:
    """The workload, with notes on what the file lost and what is assumed in its place."""
    try:
        config = msgspec.convert(source.document, _Config, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"it is not a TBEDataConfig: {error}") from None
    notes: list[Note] = []
    fields = _tables(config, notes)
    fields |= _batch_sizes(config, notes, flags, "-config-estimation-" in source.path.name)
    fields |= _bags(config, notes, flags, fields.get("batch_sizes", [[1]] * config.T))
    fields |= _skew(config, notes, flags)
    fields |= {
        "name": named_after(source.path),
        "features": config.T,
        "weighted": config.weighted,
        # FBGEMM computes it unless it gets a mask, which neither TorchRec nor its benchmark passes.
        "weight_gradients": flags.get("weighted", True) and bool(config.weighted),
    }
    notes += lacking_note("a TBEDataConfig", flags, "weights_dtype", "pooling", "optimizer")
    return [WorkloadEntry(parse_fields(fields), notes=tuple(notes))]


def _tables(config: _Config, notes: list[Note]) -> Fields:
    tables = _per_feature(
        config, "feature_table_map", config.feature_table_map or [*range(config.T)]
    )
    if not (shapes := config.embedding_specs):
        rows = _per_feature(config, "Es or E", config.Es, config.E)
        dims = _per_feature(config, "Ds or D", config.Ds, config.D)
        by_table = {table: (rows[n], dims[n]) for n, table in enumerate(tables)}
        shapes = [by_table[table] for table in sorted(by_table)]
        if config.mixed_dim and len(set(dims)) == 1:
            notes.append(InputNote.NO_MIXED_DIMS.note(dim=dims[0]))
    whole_rows, whole_dims = np.ceil(shapes).T
    return {"feature_tables": tables, "rows": whole_rows, "dim": whole_dims}


def _batch_sizes(
    config: _Config, notes: list[Note], flags: Fields, has_reporters_name: bool
) -> Fields:
    batch, ranks = config.batch_params, flags.get("ranks")
    stated = batch.vbe_num_ranks or 1
    totals = np.array(_per_feature(config, "Bs or B", batch.Bs, batch.B))
    is_reported = stated == config.T  # which is what the reporter writes there
    if batch.Bs and batch.B is not None:
        # The reporter writes a feature's total in B, but FBGEMM's generator reads a rank's share.
        is_reported &= abs(batch.B - totals.mean()) <= abs(batch.B - totals.mean() / stated)
    elif not batch.Bs and batch.sigma_B is not None:
        is_reported = is_reported and (has_reporters_name or _is_an_older_reporters(config, flags))
        if not is_reported:
            notes.append(InputNote.NO_BATCH_SIZES.note())
            shape = batch.vbe_distribution or "normal"
            mean, std = _moments(notes, "B", totals[0], batch.sigma_B, shape)
            drawn = {"batch_size": mean, "batch_std": std, "batch_dist": shape}
            return drawn | {"ranks": ranks or stated}
    is_fixed = batch.sigma_B is None and len(set(totals)) == 1
    chosen = ranks or (1 if is_reported or is_fixed else stated)
    values.check_cells(config.T, chosen)
    with blaming("B"):
        fields = {"batch_sizes": split_evenly(np.array(list(map(values.whole(), totals))), chosen)}
    if is_fixed:  # so FBGEMM does not take its VBE path
        return fields | {"layout": "padded"}
    why = " (its vbe_num_ranks is the number of features)" if is_reported and stated > 1 else ""
    notes.append(InputNote.NO_RANK_SPLIT.note(why=why, ranks=counted(chosen, "rank")))
    return fields


def _is_an_older_reporters(config: _Config, flags: Fields) -> bool:
    """For a config with as many ranks as features and no Bs, which the reporter once wrote."""
    # The reporter always estimates heavy hitters, and always calls its sizes normal.
    batch, skew = config.batch_params, config.indices_params or _Indices()
    if not skew.heavy_hitters or batch.vbe_distribution == "uniform" or "batch_size" in flags:
        return False
    if config.T > 1 and not flags.keys() & {"ranks", "batch_sizes"}:
        raise UserError(
            "B has two possible meanings here. If FBGEMM's older reporter wrote this file, B is "
            f"a feature's total over all ranks, and vbe_num_ranks ({config.T}) is really "
            "the number of features: pass --ranks with the job's number of ranks. If B is one "
            f"rank's batch size, pass --batch-size {batch.B:.15g}"
        )
    return True


def _moments(
    notes: list[Note], key: str, first: float, second: float, shape: str | None
) -> tuple[float, float]:
    """Under "uniform", FBGEMM takes the two numbers for the lower and the upper bound."""
    if shape != "uniform":
        if second > first / 2:
            notes.append(InputNote.MEAN_KEPT.note(key=key))
        return first, second
    if second < first:
        raise UserError(
            f"sigma_{key} is below {key}, but in a uniform distribution it is the upper bound"
        )
    notes.append(InputNote.UNIFORM_BOUNDS.note(key=key))
    return (first + second) / 2, math.sqrt(((second - first + 1) ** 2 - 1) / 12)


def _bags(config: _Config, notes: list[Note], flags: Fields, matrix: Ints) -> Fields:
    pooling = config.pooling_params
    is_uniform = pooling.length_distribution == "uniform"
    means = np.array(_per_feature(config, "Ls or L", pooling.Ls, pooling.L))
    if pooling.sigma_L is not None and not pooling.Ls:
        mean, std = _moments(notes, "L", means[0], pooling.sigma_L, pooling.length_distribution)
        if is_uniform and std and "bag_std" not in flags:
            raise UserError(
                "its bag sizes are uniform, but embbench can only draw them from a normal "
                f"distribution. Pass --bag-std {std:.4g} to accept one with the same mean and std"
            )
        return {"bag_size": mean, "bag_std": std}
    bags, overall = np.sum(matrix, axis=1), 0 if is_uniform else pooling.sigma_L or 0
    # sigma_L is over all features together, and rounded up, so part or all of it is the spread
    # between their means. These two are variances.
    between = np.cov(means, fweights=bags) if bags.sum() > 1 and config.T > 1 else 0
    within = overall**2 - between if overall > math.ceil(math.sqrt(between) - 1e-9) else 0
    mean_square = bags @ means**2 / max(1, bags.sum())
    if overall:
        notes.append(InputNote.NO_BAG_SPREADS.note())
    stds = means * math.sqrt(within / mean_square if mean_square else 0)
    return {"bag_size": means, "bag_std": stds.round(4)}


def _skew(config: _Config, notes: list[Note], flags: Fields) -> Fields:
    each = config.indices_params_list
    laws = _per_feature(config, "indices_params_list", each, config.indices_params or _Indices())
    dtype = {
        "index_dtype": "int32" if any("int32" in str(law.index_dtype) for law in laws) else None
    }
    if "zipf" in flags:  # which replaces the file's law, with its heavy hitters
        return dtype
    if not each and config.T > 1:
        notes.append(InputNote.NO_FEATURE_SKEW.note())
    notes.append(InputNote.NO_INDEX_ORDER.note())
    return dtype | {
        "zipf": [law.zipf_s or 0 for law in laws],
        # The other rows' ranks count on from the heavy hitters'.
        "zipf_offset": [(law.zipf_q or 1) + len(law.heavy_hitters or ()) for law in laws],
        "heavy_hitters": [law.heavy_hitters or () for law in laws],
    }


def _modules(folder: Path) -> dict[str, dict[int, Path]]:
    modules: dict[str, dict[int, Path]] = defaultdict(dict)
    for file in sorted(folder.rglob("tbe-*")):
        if named := _FILE_NAME.fullmatch(file.name):
            module = ".".join([*file.parent.relative_to(folder).parts, named[1]])
            modules[module][int(named[2])] = file
    return {module: dict(sorted(files.items())) for module, files in modules.items()}


def _takes_folder(source: Source) -> bool:
    return source.path.is_dir() and bool(_modules(source.path))


def _read_folder(source: Source, flags: Fields) -> list[WorkloadEntry]:
    return [_module(source, name, files, flags) for name, files in _modules(source.path).items()]


def _module(folder: Source, name: str, files: dict[int, Path], flags: Fields) -> WorkloadEntry:
    """The sizes are every step's. The bags and the skew are those of one step."""
    entries: list[WorkloadEntry] = []
    for path in files.values():
        with blaming(path.name):
            entries += _read(folder.once(Source.of_file, path), flags)
            first, last = entries[0].fields, entries[-1].fields
            if "batch_sizes" not in last or any(last[key] != first[key] for key in _TABLE_FIELDS):
                raise UserError("it lacks batch sizes, or has other tables than the first step")
        check_steps(len(files), *np.shape(first["batch_sizes"]))
    every = [entry.fields for entry in entries]
    # The ranks take turns at the rest of an even split, or rank 0 would seem the busiest.
    sizes = np.array([np.roll(fields["batch_sizes"], n, axis=1) for n, fields in enumerate(every)])
    job = StepSizes.checked(sizes, list(files))
    if "bag_size" not in flags:
        job = job.with_bag_sizes(np.array([fields["bag_size"] for fields in every]))
    step = choose_steps(job, flags, flags.get("bag_size", (1.0,))).typical
    entry = entries[job.position_of(step)]
    layout = "padded" if all("layout" in fields for fields in every) else "vbe"
    return replace(
        entry,
        fields=entry.fields | parse_fields({"name": name, "batch_sizes": job, "layout": layout}),
        notes=(*entry.notes, InputNote.BAGS_OF_ONE_STEP.note(step=step)),
    )


READER = Reader(_takes, _read)
FOLDER_READER = Reader(_takes_folder, _read_folder)


def to_config(workload: Workload, params: Params) -> dict[str, Any]:
    features = params.per_feature
    assert params.bag_size, "a config is written from a workload with all its defaults"
    rows, dims = [workload.rows[feature.table] for feature in features], workload.feature_dims
    laws = [_indices_params(feature, workload.index_dtype) for feature in features]
    bags = [max(1, feature.batch_size.total) for feature in features]
    batch_params = {
        "B": max(1, round(params.batch_size.mean)),
        "sigma_B": math.ceil(params.batch_size.std or 0),
        "vbe_distribution": "normal",
        "vbe_num_ranks": params.ranks,
    }
    if workload.layout == "padded":
        bags, batch_params = [max(bags)] * len(bags), {"B": max(bags)}
    busiest = max(range(len(features)), key=lambda number: features[number].indices or 0)
    return {
        "T": params.features,
        "E": math.ceil(fmean(rows)),
        "D": math.ceil(fmean(dims)),
        "mixed_dim": len(set(dims)) > 1,
        "weighted": workload.weighted,
        "batch_params": batch_params | {"Bs": bags},
        # FBGEMM reads this one only where there is no list, and then over E rows.
        "indices_params": laws[busiest] | {"heavy_hitters": []},
        "pooling_params": {
            "L": max(1, math.ceil(params.bag_size.mean)),
            "sigma_L": math.ceil(params.bag_size.std or 0) or None,
            "length_distribution": "normal",
            "Ls": [(feature.indices or 0) / bags[n] for n, feature in enumerate(features)],
        },
        "use_cpu": False,
        "Es": rows,
        "Ds": dims,
        "max_indices": None,
        "embedding_specs": list(zip(workload.rows, workload.dim, strict=True)),
        "feature_table_map": list(workload.feature_tables),
        "indices_params_list": laws,
    }


def what_is_lost(workload: Workload) -> list[Note]:
    lost = [InputNote.CONFIG_REDRAWS.note()]
    settings = [name for name in _NOT_HELD if getattr(workload, name) != getattr(Workload, name)]
    if settings:
        lost.append(InputNote.CONFIG_LACKS_FLAGS.note(flags=as_flags(workload, settings)))
    return lost


def _indices_params(feature: FeatureParams, index_dtype: str) -> dict[str, Any]:
    """The rows that stand out, and a Zipf law that gives the others as many distinct rows."""
    hottest: list[float] = []
    exponent = feature.zipf or 0.0
    if exponent and feature.rows and feature.indices and feature.unique_rows:
        often = [share for share in feature.hottest_rows if share * feature.indices >= _FEWEST_HITS]
        hottest = often[: min(feature.rows, feature.unique_rows) // 2]
        exponent = fit_exponent(
            feature.rows - len(hottest),
            feature.indices * (1 - sum(hottest)),
            feature.unique_rows - len(hottest),
            _ZIPF_Q + len(hottest),
        )
    return {
        "heavy_hitters": hottest,
        "zipf_q": _ZIPF_Q,
        "zipf_s": max(exponent, _NEARLY_UNIFORM),
        "index_dtype": f"torch.{index_dtype}",
        "offset_dtype": f"torch.{index_dtype}",
    }
