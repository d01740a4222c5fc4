"""A workload's params as a TBEDataConfig, for FBGEMM's own loader and generator."""

import math
from statistics import fmean
from typing import Any

from embbench.notes import InputNote, Note
from embbench.workload.spec import Workload, flag
from embbench.workload.summary import FeatureParams, Params
from embbench.workload.zipf import fit_exponent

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


def to_config(workload: Workload, params: Params) -> dict[str, Any]:
    features = params.per_feature
    assert params.bag_size, "a config is written from a workload with all its defaults"
    rows, dims = [workload.rows[feature.table] for feature in features], workload.feature_dims
    laws = [_indices_params(feature, workload.index_dtype) for feature in features]
    busiest = max(range(len(features)), key=lambda number: features[number].indices or 0)
    return {
        "T": params.features,
        "E": math.ceil(fmean(rows)),
        "D": math.ceil(fmean(dims)),
        "mixed_dim": len(set(dims)) > 1,
        "weighted": workload.weighted,
        "batch_params": _batch_params(workload, params),
        # FBGEMM reads this one only where there is no list, and then over E rows.
        "indices_params": laws[busiest] | {"heavy_hitters": []},
        "pooling_params": {
            "L": max(1, math.ceil(params.bag_size.mean)),
            "sigma_L": math.ceil(params.bag_size.std or 0) or None,
            "length_distribution": "normal",
            "Ls": [_mean_bag(workload, params, feature) for feature in features],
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
        flags = " ".join(f"{flag(name)} {getattr(workload, name)}" for name in settings)
        lost.append(InputNote.CONFIG_LACKS_FLAGS.note(flags=flags))
    return lost


def _bags(workload: Workload, params: Params, feature: FeatureParams) -> int:
    if workload.layout == "padded":
        return max(other.batch_size.total for other in params.per_feature)
    return max(1, feature.batch_size.total)


def _mean_bag(workload: Workload, params: Params, feature: FeatureParams) -> float:
    return (feature.indices or 0) / _bags(workload, params, feature)


def _batch_params(workload: Workload, params: Params) -> dict[str, Any]:
    totals = [_bags(workload, params, feature) for feature in params.per_feature]
    if workload.layout == "padded":
        return {"B": totals[0], "Bs": totals}
    return {
        "B": max(1, round(params.batch_size.mean)),
        "sigma_B": math.ceil(params.batch_size.std or 0),
        "vbe_distribution": "normal",
        "vbe_num_ranks": params.ranks,
        "Bs": totals,
    }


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
