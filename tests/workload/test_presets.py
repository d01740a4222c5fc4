import hashlib

import pytest

from embbench.workload.inputs import draw_matrices
from tests.support.helpers import load_workloads


@pytest.mark.parametrize(
    ("name", "rows", "bags", "digest"),
    [
        ("production-vbe", (395_000_000, 230_000_000), [25_445_505, 4_055], "e6ec8e74c20ad38f"),
        ("production-vbe-small", (395_000, 230_000), [20_344, 122], "fdb5240272378c8f"),
    ],
)
def test_the_production_shapes_never_change(name, rows, bags, digest):
    (preset,) = load_workloads([name], {})
    matrix = draw_matrices(preset)[0]
    assert (matrix.shape, matrix.sum(axis=1).tolist()) == ((2, 128), bags)
    assert hashlib.sha256(str(matrix.tolist()).encode()).hexdigest()[:16] == digest
    assert (preset.rows, preset.dim, preset.weights_dtype) == (rows, (8, 8), "fp16")
    assert (preset.bag_size, preset.bag_std, preset.zipf) == ((1, 1), (0, 0), (0, 0))
