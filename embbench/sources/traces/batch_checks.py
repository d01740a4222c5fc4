"""One batch as NumPy arrays, and the checks that its parts fit together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embbench.errors import UserError, blaming, brief
from embbench.workload import values
from embbench.workload.batches import starts_of
from embbench.workload.draws import Ints
from embbench.workload.spec import MAX_INDICES

MATRIX_KEY = "batch_size_per_feature_per_rank"


@dataclass(frozen=True, eq=False)
class UnpackedBatch:
    """One checked batch, as NumPy arrays. The matrix is None where the source does not say."""

    indices: NDArray[np.integer[Any]]
    offsets: Ints
    per_sample_weights: NDArray[np.float32] | None = None
    batch_size_per_feature_per_rank: Ints | None = None
    feature_names: tuple[str, ...] = ()
    # Where a rank dropped repeated bags: by feature and sample, the kept bag that stands for it.
    inverse_indices: Ints | None = None


def check_entries(name: str, shape: Sequence[int]) -> None:
    if (entries := math.prod(shape)) > MAX_INDICES:
        raise UserError(f"{name} has {entries:,} entries, above the limit of {MAX_INDICES:,}")


def as_array(value: Any, name: str) -> np.ndarray:
    if not getattr(value, "is_nested", False):  # such a tensor has no shape, and is refused below
        check_entries(name, getattr(value, "shape", ()))
    try:
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            value = (value.float() if value.is_floating_point() else value).numpy()
        array = np.asarray(
            [values.plain(item) for item in value] if isinstance(value, list | tuple) else value
        )
    except (TypeError, ValueError, RuntimeError):
        raise UserError(f"{name} is not a dense array of numbers") from None
    if array.dtype.kind not in "iuf":
        raise UserError(f"{name} is {brief(value)}, not an array of numbers")
    return array


def _integers(value: Any, name: str) -> np.ndarray:
    array = as_array(value, name)
    if array.size and array.dtype.kind == "f":
        raise UserError(f"{name} must be integers, not {array.dtype}")
    return array if array.dtype in (np.int32, np.int64) else array.astype(np.int64)


def checked_batch(
    indices: Any,
    offsets: Any,
    lengths: Any = None,
    weights: Any = None,
    matrix: Any = None,
    names: Any = None,
    inverse: Any = None,
) -> UnpackedBatch:
    if indices is None or (offsets is None and lengths is None):
        raise UserError("a batch needs indices, and offsets or lengths")
    indices = _integers(indices, "indices").reshape(-1)
    lengths = None if lengths is None else _integers(lengths, "lengths")
    if offsets is None:
        offsets = starts_of(lengths.reshape(-1))
    else:
        offsets = _integers(offsets, "offsets").reshape(-1)
    check_offsets(offsets, len(indices))
    if len(indices) and indices.min() < 0:
        raise UserError(f"indices[{indices.argmin()}] is {indices.min()}, which is out of range")
    if lengths is not None and not np.array_equal(lengths.reshape(-1), np.diff(offsets)):
        raise UserError(
            f"the {lengths.size:,} lengths are not the differences of the {len(offsets):,} offsets"
        )
    if matrix is None and lengths is not None and lengths.ndim == 2:
        matrix = [[lengths.shape[1]]] * len(lengths)
    if matrix is not None:
        with blaming(MATRIX_KEY):
            matrix = np.array(values.matrix(matrix, may_be_zero=True), dtype=np.int64)
        check_matrix(matrix, offsets)
    names = tuple(map(str, values.plain(names))) if names is not None and matrix is not None else ()
    if names and len(names) != len(matrix):
        raise UserError(
            f"there are {len(names)} feature names, but the matrix has {len(matrix)} features"
        )
    return UnpackedBatch(
        indices,
        offsets.astype(np.int64, copy=False),
        _weights(weights, len(indices)),
        matrix,
        names,
        _inverse_indices(inverse, matrix),
    )


def _inverse_indices(value: Any, matrix: Ints | None) -> Ints | None:
    if value is None or matrix is None:
        return None
    inverse = _integers(value, "inverse_indices").astype(np.int64, copy=False)
    if inverse.ndim != 2 or len(inverse) != len(matrix) or inverse.min(initial=0) < 0:
        raise UserError("inverse_indices must have a row of bag numbers for each feature")
    return inverse


def check_offsets(offsets: np.ndarray, indices: int) -> None:
    if len(offsets) == 0 or offsets[0] != 0:
        raise UserError(f"offsets must start at 0, not with {offsets[:1].tolist()}")
    falls = offsets[1:] < offsets[:-1]
    if falls.any():
        at = int(falls.argmax())
        raise UserError(
            f"offsets fall from {offsets[at]} to {offsets[at + 1]} at position {at + 1}"
        )
    if offsets[-1] != indices:
        raise UserError(
            f"offsets end at {offsets[-1]:,}, but there are {indices:,} indices; "
            "the last must be that count"
        )


def check_matrix(matrix: Ints, offsets: np.ndarray) -> None:
    if matrix.sum() != len(offsets) - 1:
        raise UserError(
            f"the matrix adds up to {matrix.sum():,} bags, "
            f"but the offsets hold {len(offsets) - 1:,}"
        )


def _weights(value: Any, indices: int) -> NDArray[np.float32] | None:
    if value is None:
        return None
    weights = as_array(value, "weights").reshape(-1).astype(np.float32, copy=False)
    if len(weights) != indices:
        raise UserError(f"there are {len(weights):,} weights for {indices:,} indices")
    if not np.isfinite(weights).all():
        raise UserError("the weights hold NaN or infinity")
    return weights
