"""What stands out in a job's batch sizes."""

import math

from embbench.workload.summary import FeatureParams, Params

_NOTABLE_DRIFT = 1.1
_P95_IN_STDS = 1.645


def drifting_features(params: Params) -> list[FeatureParams]:
    """Those whose sizes drifted by a tenth or more, and by more than their spread explains.

    The furthest comes first.
    """
    cells = max(1, (params.steps or 1) // 10) * params.ranks  # in each of the two tenths

    def distance(feature: FeatureParams) -> float:
        return abs(math.log(feature.drift)) if feature.drift else math.inf

    def is_notable(feature: FeatureParams) -> bool:
        if feature.drift is None:
            return False
        sizes = feature.batch_size
        # One spike inflates the std, so the spread is judged by the percentiles where they show it.
        spread = ((sizes.p95 or 0) - (sizes.p50 or 0)) / _P95_IN_STDS or sizes.std
        # The standard error of the ratio of two means.
        noise = spread / sizes.mean * math.sqrt(2 / cells)
        # Among many features one will drift far by chance, so the bar rises with their number.
        beyond_chance = noise * math.sqrt(2 * math.log(20 * params.features))
        return distance(feature) >= max(math.log(_NOTABLE_DRIFT), beyond_chance)

    return sorted(filter(is_notable, params.per_feature), key=distance, reverse=True)


def late_features(params: Params) -> list[FeatureParams]:
    """Those that have no drift, as the first tenth of the job lacks them, but are usual later."""
    return [
        feature
        for feature in params.per_feature
        if params.worst and feature.drift is None and feature.batch_size.p95
    ]


def notable_features(params: Params, most: int) -> list[int]:
    """The worst step's feature, those that drifted, and then the largest; in the matrix's order."""
    names = [params.worst.feature] if params.worst else []
    changing = late_features(params) + drifting_features(params)
    names += [feature.name for feature in changing[: most // 2]]
    features = params.per_feature
    ranked = sorted(
        range(len(features)),
        key=lambda n: (features[n].name not in names, -features[n].batch_size.mean),
    )
    return sorted(ranked[:most])
