import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from embbench.backends.protocol import to_device
from embbench.worker.kernel import Inputs
from embbench.worker.survey import describe
from embbench.workload.byte_counts import Counts, backward_traffic
from embbench.workload.draws import count_unique
from embbench.workload.inputs import timed_batches
from embbench.workload.summary import Traffic
from tests.support.helpers import tiny


def starts(workload):
    host = timed_batches(workload)[0]
    batch = to_device(workload, host, torch.device("cpu"))
    bags = torch.arange(host.bag_starts[-1])
    firsts, _ = Inputs(workload, host, batch).in_output(bags)
    return [part.tolist() for part in firsts.split(host.matrix.sum(axis=1).tolist())]


def test_output_is_rank_major():
    first, second = starts(tiny(dim=1))
    assert np.argsort(first + second).tolist() == [0, 1, 3, 2, 4, 5, 6]


@given(
    st.lists(
        st.tuples(st.integers(1, 5), st.lists(st.integers(0, 3), min_size=3, max_size=3)),
        max_size=4,
    )
)
def test_layout_matches_nested_loops(features):
    dims, matrix = zip((2, [1, 0, 0]), *features, strict=True)
    expected, position = [[] for _ in dims], 0
    for rank in range(3):
        for feature, dim in enumerate(dims):
            for _ in range(matrix[feature][rank]):
                expected[feature].append(position)
                position += dim
    assert starts(tiny(batch_sizes=matrix, dim=dims)) == expected


def test_bytes_come_from_each_features_own_sizes():
    forward = describe(tiny(batch_sizes=[1, 3], bag_size=[2, 5], dim=[4, 8])).traffic["forward"]
    assert (forward.weights, forward.indices, forward.offsets, forward.output) == (
        512,
        136,
        40,
        112,
    )
    assert forward.total == 800


def test_backward_counts_gradients_unique_rows_and_state():
    workload = tiny(batch_sizes=[1, 3], dim=[4, 8], weights_dtype="fp16", weighted=True)
    found = backward_traffic(workload, Counts([1, 3], [1, 3], [2, 15], [2, 10]))
    assert found == Traffic(176, 176, 136, 40, 68, 0, 512, 176, 96, total=1204, unique_total=804)


def test_a_shared_tables_rows_count_once():
    assert describe(tiny(feature_tables=[0, 0], rows=1)).traffic["forward"].unique_weights == 32


@given(
    st.lists(st.lists(st.integers(0, 9), max_size=20), max_size=4), st.sampled_from([10, 10**12])
)
def test_unique_rows(chunks, rows):
    arrays = [np.array(chunk, dtype=np.int64) for chunk in chunks]
    assert count_unique(arrays, sum(map(len, chunks)), rows) == len(
        {row for chunk in chunks for row in chunk}
    )


@pytest.mark.parametrize(("dtype", "row"), [("fp8", 8), ("int8", 12), ("int4", 8), ("int2", 6)])
def test_quantised_rows_count_their_scale_and_bias(dtype, row):
    assert describe(tiny(weights_dtype=dtype)).traffic["forward"].weights == 21 * row


def test_padding_adds_offsets_and_output_but_no_lookups():
    vbe, padded, unpooled = (
        describe(tiny(**fields)) for fields in ({}, {"layout": "padded"}, {"pooling": "none"})
    )
    assert vbe.record.inputs_sha256 == padded.record.inputs_sha256
    found = [
        (one.weights, one.offsets, one.output)
        for one in (x.traffic["forward"] for x in (vbe, padded, unpooled))
    ]
    assert found == [(672, 64, 224), (672, 72, 256), (672, 64, 672)]
    assert padded.traffic["backward"].unique_total - vbe.traffic["backward"].unique_total == 72 - 64


def test_weight_gradients_and_adagrad_state_are_counted():
    workload = tiny(
        batch_sizes=[1, 3],
        dim=[4, 8],
        weights_dtype="fp16",
        weighted=True,
        weight_gradients=True,
        optimizer="adagrad",
    )
    found = backward_traffic(workload, Counts([1, 3], [1, 3], [2, 15], [2, 10]))
    assert found == Traffic(432, 176, 136, 40, 136, 0, 512, 176, 704, total=2136, unique_total=1480)
