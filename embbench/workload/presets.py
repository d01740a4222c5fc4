"""Built-in workloads. Stored reports are compared with them, so a preset's fields never change."""

from dataclasses import dataclass
from typing import Any

from embbench.errors import UserError, suggestion
from embbench.workload.build import parse_fields
from embbench.workload.spec import Fields


@dataclass(frozen=True)
class Preset:
    description: str
    fields: dict[str, Any]


DEFAULT_PRESET = "small"

# fmt: off
PRESETS = {
    "small": Preset(
        "A quick VBE workload: uneven features and ranks, mixed dims, "
        "a shared table and skewed indices.",
        {
            "batch_sizes": [
                [256, 192, 320, 128], [256, 192, 320, 128], [64, 48, 96, 16],
                [16, 24, 8, 0], [128, 160, 112, 64], [32, 8, 48, 24],
            ],
            "feature_tables": [0, 0, 1, 2, 3, 4],
            "rows": [100_000, 50_000, 1_000, 20_000, 100],
            "dim": [64, 64, 32, 128, 16],
            "bag_size": [20, 5, 12, 1, 8, 0.6],
            "bag_std": [6, 2, 4, 0, 3, 0],
            "zipf": [1.05, 1.05, 1.15, 0, 0.8, 1.2],
        },
    ),
    "criteo-kaggle": Preset(
        "DLRM's 26 tables for Criteo Kaggle (MLCommons inference), dim 16, one index a bag. "
        "The model has one batch size: the spread over features and 8 ranks, and the skew, "
        "are embbench's.",
        {
            "features": 26, "ranks": 8, "batch_size": 64, "batch_std": 32,
            "batch_dist": "lognormal",
            "rows": [
                1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194,
                27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572,
            ],
            "dim": 16, "bag_size": 1, "zipf": 1.05,
        },
    ),
    "mlperf-dlrm-v2": Preset(
        "MLPerf DLRM-DCNv2's 26 multi-hot tables (MLCommons training), dim 128, "
        "global batch about 65,536. "
        "The model has one batch size: the spread over features and 8 ranks, and the skew, "
        "are embbench's.",
        {
            "features": 26, "ranks": 8, "batch_size": 8192, "batch_std": 2048,
            "rows": [
                40000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40000000, 3067956, 405282,
                10, 2209, 11938, 155, 4, 976, 14, 40000000, 40000000, 40000000, 590152, 12973, 108,
                36,
            ],
            "bag_size": [
                3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1,
            ],
            "dim": 128, "zipf": 1.05,
        },
    ),
    "production-vbe": Preset(
        "A production VBE shape from TorchRec's benchmark_triton_tbe.py: 25 M bags in one feature "
        "beside 4,000 in another, 128 ranks, dim 8, 10 GB of fp16 rows, one index a bag. "
        "The spread over ranks is embbench's.",
        {
            "features": 2, "ranks": 128, "batch_size": [195_000, 32], "batch_std": [18_000, 3],
            "rows": [395_000_000, 230_000_000], "dim": 8, "bag_size": 1, "weights_dtype": "fp16",
        },
    ),
    "production-vbe-small": Preset(
        "production-vbe cut down by embbench for a laptop: 20,000 bags beside about 100, "
        "still over 128 ranks, and a thousandth of the rows.",
        {
            "features": 2, "ranks": 128, "batch_size": [156, 1], "batch_std": [14, 0.5],
            "rows": [395_000, 230_000], "dim": 8, "bag_size": 1, "weights_dtype": "fp16",
        },
    ),
}
# fmt: on


def preset_fields(name: str) -> Fields:
    if name not in PRESETS:
        raise UserError(f"{name!r} is not a preset. {suggestion(name, PRESETS)}")
    return parse_fields(PRESETS[name].fields | {"name": name})
