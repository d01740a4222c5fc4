"""The workloads that `selftest` verifies, and those that it times."""

from dataclasses import replace

from embbench.workload.build import build, parse_fields
from embbench.workload.spec import Fields, Workload

# Workloads that every backend that takes them must get right.
EDGE_SHAPES: dict[str, Fields] = {
    "one cell": {"batch_sizes": [[1]]},
    "one feature": {"batch_sizes": [[3, 0, 2]]},
    "one rank": {"batch_sizes": [4, 1, 2]},
    "zero cell": {"batch_sizes": [[2, 0], [1, 3]]},
    "zero rank": {"batch_sizes": [[0, 2], [0, 3]]},
    "zero feature": {"batch_sizes": [[2, 1], [0, 0], [1, 1]], "dim": [8, 4, 8]},
    "empty bags": {"bag_size": 0.6},
    "no indices": {"bag_size": 0},
    "three rows under zipf": {"rows": 3, "zipf": 1.2, "bag_size": 40},
    "shared tables": {"batch_sizes": [[2, 1], [1, 3], [2, 2]], "feature_tables": [0, 0, 1]},
    "mixed dims": {"batch_sizes": [[2, 1], [1, 3], [2, 2]], "dim": [4, 12, 4], "bag_std": 2},
    "redrawn": {"features": 3, "ranks": 2, "batch_size": 4, "batch_std": 3, "redraw": True},
    "rows past the pattern's period": {"rows": 2500, "bag_size": 20},
}
EDGE_OPTIONS: dict[str, Fields] = {
    "mean": {"pooling": "mean", "optimizer": "sgd"},
    "mean, fp16 output": {"pooling": "mean", "output_dtype": "fp16"},
    "weighted fp16": {"weighted": True, "weights_dtype": "fp16", "output_dtype": "fp16"},
    "bf16 rows": {"weights_dtype": "bf16"},
    "bf16 output, int32": {"output_dtype": "bf16", "index_dtype": "int32"},
    "weight gradients": {"weighted": True, "weight_gradients": True},
    "adagrad": {"optimizer": "adagrad"},
    "adam": {"optimizer": "adam"},
    # The shared table takes FBGEMM's CPU step that has weight decay.
    "l2 decay": {"weight_decay": 0.01, "weight_decay_mode": "l2", "feature_tables": [0, 0]},
    "decoupled decay": {"weight_decay": 0.1, "weights_dtype": "fp16"},
    "adam with decay": {"optimizer": "adam", "weight_decay": 0.01},
    "clipped, unchecked": {"max_gradient": 0.5, "bounds_check_mode": "none"},
    "hot wide rows": {
        "batch_sizes": [[300, 7], [0, 90]],
        "dim": [128, 320],
        "bag_size": 20,
        "zipf": 1.3,
    },
    "padded": {"layout": "padded"},
    "unpooled": {"layout": "padded", "pooling": "none"},
    "uvm": {"placement": "uvm"},
    "uvm-cached": {"placement": "uvm-cached", "rows": 5000},
    **{
        dtype: {"layout": "padded", "weights_dtype": dtype, "dim": 32}
        for dtype in ("fp8", "int8", "int4", "int2")
    },
}


def edge_cases() -> list[list[Workload]]:
    """A backend runs the first workload of each case that it takes: some take only padded ones."""
    return [
        [_tiny(name, fields), _tiny(f"{name}, padded", fields | {"layout": "padded"})]
        for name, fields in (EDGE_SHAPES | EDGE_OPTIONS).items()
    ]


def _tiny(name: str, fields: Fields) -> Workload:
    shape = {} if "features" in fields else {"batch_sizes": [[2, 1], [1, 3]]}
    workload = build(parse_fields({"rows": 50, "dim": 8, "bag_size": 3, **shape, **fields}))
    return replace(workload, name=name)


def timed_workloads(scale: float) -> list[Workload]:
    """At scale 1 the largest tables take 2 GB: far above any L2 cache, and within a small card."""
    shared: Fields = {"features": 8, "ranks": 8, "rows": int(500_000 * scale), "batches": 2}
    shapes: list[Fields] = [
        {
            "name": "uniform-128",
            "dim": 128,
            "bag_size": 32,
            "batch_size": 4096 * scale,
            "batch_std": 1024 * scale,
        },
        {
            "name": "short-8",
            "dim": 8,
            "bag_size": 1,
            "zipf": 1.05,
            "batch_size": 32768 * scale,
            "batch_std": 8192 * scale,
        },
        {
            "name": "int8-128",
            "dim": 128,
            "bag_size": 32,
            "batch_size": 1024 * scale,
            "weights_dtype": "int8",
            "layout": "padded",
        },
    ]
    return [build(parse_fields(shared | fields)) for fields in shapes]
