"""Batches in all the shapes that people have them in, as checked NumPy arrays."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from embbench.errors import UserError, blaming, brief
from embbench.workload import values
from embbench.workload.batches import HostBatch, starts_of
from embbench.workload.draws import Ints
from embbench.workload.spec import MAX_BATCHES, MAX_INDICES

MATRIX_KEY = "batch_size_per_feature_per_rank"
_ID_KEYS = ("indices", "values")
_MATRIX_KEYS = (
    MATRIX_KEY,
    "Bs_per_feature_per_rank",
    "stride_per_key_per_rank",
    "batch_sizes",
    "matrix",
)
# The keys under which each part of a batch may be, in the order in which `_unpack` takes them.
_KEYS = (
    _ID_KEYS,
    ("offsets",),
    ("lengths",),
    ("per_sample_weights", "weights"),
    _MATRIX_KEYS,
    ("feature_names", "keys"),
    ("inverse_indices",),
)
JAGGED_FIELDS = (
    "keys",
    "values",
    "lengths",
    "offsets",
    "weights",
    "stride_per_key_per_rank",
    "inverse_indices",
)
SIZES_KEYS = (*_MATRIX_KEYS, "stride_per_key")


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

    def with_matrix(self, matrix: Ints) -> HostBatch:
        return HostBatch(matrix, self.offsets, cast(Ints, self.indices), self.per_sample_weights)


def unpack_batches(source: Any) -> list[UnpackedBatch]:
    """Unpack one batch, or a list of them, and check each.

    A batch is `(indices, offsets)`, optionally followed by weights and a matrix;
    `(indices, offsets, lengths)`; a dict; FBGEMM's TBERequest; or TorchRec's KeyedJaggedTensor.
    Anything else raises UserError.
    """
    stored = listed_batches(source)
    if stored is None:
        return [_unpack(_under_its_key(source))]
    if len(stored) > MAX_BATCHES:
        raise UserError(f"{len(stored):,} batches are above the limit of {MAX_BATCHES:,}")
    batches = []
    for number, batch in enumerate(stored):
        with blaming(f"batch {number}"):
            batches.append(_unpack(batch))
    return batches


def listed_batches(source: Any) -> Sequence[Any] | None:
    """None where the source is one batch."""
    stored = _under_its_key(source)
    is_list = isinstance(stored, list | tuple) and stored and not _is_array(stored[0])
    return stored if is_list else None


def has_only_sizes(source: Any) -> bool:
    """Whether this is a matrix or a list of them, alone or in a dict, rather than batches."""
    if isinstance(source, Mapping):
        if source and all(isinstance(key, int) for key in source):  # by step
            return has_only_sizes(list(source.values()))
        has_ids = any(key in source for key in ("batches", "offsets", "lengths", *_ID_KEYS))
        return not has_ids and any(key in source for key in SIZES_KEYS)
    if not isinstance(source, list | tuple) or not source:
        return getattr(source, "ndim", 0) > 1
    if all(isinstance(item, Mapping) for item in source):
        return all(map(has_only_sizes, source))
    are_tensors = all(getattr(item, "ndim", 0) == 2 for item in source)
    return are_tensors or _is_matrix(source) or _is_matrix(source[0])


def _is_matrix(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    if not all(isinstance(row, list) and row and isinstance(row[0], int | float) for row in value):
        return False
    # Indices and offsets may be lists of one length too.
    has_offsets = len(value) > 1 and value[1][0] == 0 and value[1][-1] == len(value[0])
    return len(set(map(len, value))) == 1 and not has_offsets


def _under_its_key(source: Any) -> Any:
    return source.get("batches", source) if isinstance(source, Mapping) else source


def _is_array(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(
            isinstance(item, int | float) or getattr(item, "ndim", 1) == 0 for item in value[:1]
        )
    return hasattr(value, "shape") or isinstance(value, int)


def _as_mapping(batch: Any) -> Mapping[str, Any]:
    if isinstance(batch, Mapping):
        return batch
    if isinstance(batch, list | tuple) and 2 <= len(batch) <= 4:
        return _from_sequence(*batch)
    if callable(getattr(batch, "values", None)) and callable(getattr(batch, "keys", None)):
        return _from_jagged(batch)
    if hasattr(batch, "indices") and hasattr(batch, "offsets"):
        return {key: getattr(batch, key, None) for key in chain(*_KEYS)}
    raise UserError(
        f"this {type(batch).__name__} is not a batch: give (indices, offsets) with up to two more "
        "items, a dict, a TBERequest or a KeyedJaggedTensor"
    )


def _from_sequence(
    indices: Any, offsets: Any, third: Any = None, matrix: Any = None
) -> dict[str, Any]:
    """The third item is weights if float, lengths if it has one for each bag, else the matrix."""
    parts = {"indices": indices, "offsets": offsets, "matrix": matrix}
    if third is None:
        return parts
    if isinstance(third, list | tuple) and third and isinstance(third[0], list | tuple):
        return parts | {"matrix": third}
    array = _as_array(third, "the third item")
    if array.dtype.kind == "f":
        return parts | {"weights": third}
    if matrix is not None or array.size == _as_array(offsets, "offsets").size - 1:
        return parts | {"lengths": third}
    return parts | {"matrix": third}


def _from_jagged(batch: Any) -> dict[str, Any]:
    # Where a method raises for what the batch lacks, a twin returns None.
    parts: dict[str, Any] = {
        name: getattr(batch, f"{name}_or_none", getattr(batch, name, lambda: None))()
        for name in JAGGED_FIELDS
    }
    keys, lengths, offsets = parts["keys"], parts["lengths"], parts["offsets"]
    matrix = values.plain(parts.pop("stride_per_key_per_rank"))
    if not matrix and keys and not (lengths is None and offsets is None):
        bags = len(offsets) - 1 if lengths is None else _as_array(lengths, "lengths").size
        matrix = [[bags // len(keys)]] * len(keys)
    inverse = in_order_of(keys, parts["inverse_indices"])
    # KeyedJaggedTensor.empty() has no keys, and so no matrix.
    return parts | {"matrix": matrix or None, "inverse_indices": inverse}


def in_order_of(names: list[str], inverse: tuple[list[str], Any] | None) -> Any:
    """A KeyedJaggedTensor's inverse_indices have keys of their own."""
    rows = {name: row for row, name in enumerate(inverse[0])} if inverse else {}
    if inverse is None or not names or not rows.keys() >= set(names):
        return None
    return inverse[1][[rows[name] for name in names]]


def check_entries(name: str, shape: Sequence[int]) -> None:
    if (entries := math.prod(shape)) > MAX_INDICES:
        raise UserError(f"{name} has {entries:,} entries, above the limit of {MAX_INDICES:,}")


def _as_array(value: Any, name: str) -> np.ndarray:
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
    array = _as_array(value, name)
    if array.size and array.dtype.kind == "f":
        raise UserError(f"{name} must be integers, not {array.dtype}")
    return array if array.dtype in (np.int32, np.int64) else array.astype(np.int64)


def _unpack(batch: Any) -> UnpackedBatch:
    given = _as_mapping(batch)
    parts: list[Any] = [
        next((given[key] for key in keys if given.get(key) is not None), None) for keys in _KEYS
    ]
    indices, offsets, lengths, weights, matrix, names, inverse = parts
    if indices is None or (offsets is None and lengths is None):
        raise UserError("a batch needs indices, and offsets or lengths")
    indices = _integers(indices, "indices").reshape(-1)
    if lengths is not None:
        lengths = _integers(lengths, "lengths")
    if offsets is None:
        offsets = starts_of(np.ravel(lengths))
    else:
        offsets = _integers(offsets, "offsets").reshape(-1)
    check_offsets(offsets, len(indices))
    if indices.min(initial=0) < 0:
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
    if weights is not None:
        weights = _as_array(weights, "weights").reshape(-1).astype(np.float32, copy=False)
        if len(weights) != len(indices):
            raise UserError(f"there are {len(weights):,} weights for {len(indices):,} indices")
        if not np.isfinite(weights).all():
            raise UserError("the weights hold NaN or infinity")
    offsets = offsets.astype(np.int64, copy=False)
    if inverse is None or matrix is None:
        return UnpackedBatch(indices, offsets, weights, matrix, names)
    inverse = _integers(inverse, "inverse_indices").astype(np.int64, copy=False)
    if inverse.ndim != 2 or len(inverse) != len(matrix) or inverse.min(initial=0) < 0:
        raise UserError("inverse_indices must have a row of bag numbers for each feature")
    return UnpackedBatch(indices, offsets, weights, matrix, names, inverse)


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
