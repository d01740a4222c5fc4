import pytest

from tests.support.helpers import surveyed, tiny, verified

pytestmark = pytest.mark.needs_fbgemm
DENSE = {"dense": True, "optimizer": "sgd", "batch_sizes": [[8, 4], [2, 16], [0, 3]]}


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"layout": "padded", "pooling": "mean"},
        {"weighted": True, "weight_gradients": True},
        {"feature_tables": [1, 0, 0], "dim": [8, 16], "weights_dtype": "fp16"},
    ],
)
def test_the_dense_module_verifies_forward_and_backward(fields):
    assert verified("fbgemm", tiny(**DENSE | fields)).samples_us


@pytest.mark.parametrize(
    "fields", [{"pooling": "none", "layout": "padded"}, {"output_dtype": "fp16"}]
)
def test_what_its_cpu_kernel_ignores_is_declined(fields):
    cases = surveyed("fbgemm", tiny(**DENSE | fields))
    assert all("--no-dense" in case.record.reason for case in cases)
