"""A comparison of batch sizes and lookups as blocks."""

from embbench.analysis.compare.sizes import FeatureChange, SizeComparison
from embbench.lists import grouped, listed_up_to
from embbench.notes import sentences
from embbench.render.blocks import Cells, Label, Row, Text, View, if_known, table_of, warnings
from embbench.render.views.rows import in_one_cell, picked
from embbench.units import counted, figure, times

_LISTED_FEATURES = 30


def size_comparison_view(comparison: SizeComparison) -> View:
    features = sorted(comparison.features, key=lambda feature: -feature.distance)
    title = f"Batch sizes: {comparison.base} -> {comparison.head}"
    tally = [
        f"{len(alike):,} {verdict} ({listed_up_to([feature.name for feature in alike], 2)})"
        for verdict, alike in grouped(features, lambda feature: feature.verdict).items()
    ]
    finding = f"{counted(len(features), 'feature')}: {', '.join(tally)}."
    if all(feature.base_lookups is None for feature in features):
        finding += " Lookups are not known on both sides, so only batch sizes are compared."
    return View(
        [table_of(title, map(_cells, features), most=_LISTED_FEATURES)],
        [Text(finding, "strong")],
        warnings(sentences(comparison.caveats)),
        title=title,
    )


def size_comparison_rows(comparison: SizeComparison) -> list[Row]:
    return [
        picked(feature, ("name", "verdict", "ratio"))
        | {
            f"{side}_{name}": getattr(getattr(feature, side), name, None)
            for name in ("mean", "p95", "max")
            for side in ("base", "head")
        }
        | picked(feature, ("lookups_ratio", "base_lookups", "head_lookups"))
        | {"notes": in_one_cell(comparison.caveats)}
        for feature in comparison.features
    ]


def _cells(feature: FeatureChange) -> Cells:
    return {
        Label("feature"): feature.name,
        "base mean": figure(feature.base.mean) if feature.base else None,
        "head mean": figure(feature.head.mean) if feature.head else None,
        "head/base": if_known(times, feature.ratio),
        "base lookups": if_known(figure, feature.base_lookups),
        "head lookups": if_known(figure, feature.head_lookups),
        "lookups ratio": if_known(times, feature.lookups_ratio),
        Label("verdict"): Text(feature.verdict, "bad" if feature.distance else "plain"),
    }
