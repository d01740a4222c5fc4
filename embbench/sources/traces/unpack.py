"""Batches in all the shapes that people have them in."""

from collections.abc import Mapping, Sequence
from typing import Any

from embbench.errors import UserError, blaming
from embbench.sources.traces.batch_checks import MATRIX_KEY, UnpackedBatch, as_array, checked_batch
from embbench.workload import values
from embbench.workload.spec import MAX_BATCHES

_KEYS = {
    "indices": ("indices", "values"),
    "offsets": ("offsets",),
    "lengths": ("lengths",),
    "weights": ("per_sample_weights", "weights"),
    "matrix": (
        MATRIX_KEY,
        "Bs_per_feature_per_rank",
        "stride_per_key_per_rank",
        "batch_sizes",
        "matrix",
    ),
    "names": ("feature_names", "keys"),
    "inverse": ("inverse_indices",),
}
SIZES_KEYS = (*_KEYS["matrix"], "stride_per_key")


def unpack_batches(source: Any) -> list[UnpackedBatch]:
    """Unpack one batch, or a list of them, and check each.

    A batch is `(indices, offsets)`, optionally followed by weights and a matrix;
    `(indices, offsets, lengths)`; a dict; FBGEMM's TBERequest; or TorchRec's KeyedJaggedTensor.
    Anything else raises UserError.
    """
    stored = listed_batches(source)
    if stored is None:
        return [_unpack(source["batches"] if _has_batches(source) else source)]
    if len(stored) > MAX_BATCHES:
        raise UserError(f"{len(stored):,} batches are above the limit of {MAX_BATCHES:,}")
    batches = []
    for number, batch in enumerate(stored):
        with blaming(f"batch {number}"):
            batches.append(_unpack(batch))
    return batches


def listed_batches(source: Any) -> Sequence[Any] | None:
    """None where the source is one batch."""
    stored = source["batches"] if _has_batches(source) else source
    is_list = isinstance(stored, list | tuple) and stored and not _is_array(stored[0])
    return stored if is_list else None


def has_only_sizes(source: Any) -> bool:
    """Whether this is a matrix or a list of them, alone or in a dict, rather than batches."""
    if isinstance(source, Mapping):
        if source and all(isinstance(key, int) for key in source):  # by step
            return has_only_sizes(list(source.values()))
        has_ids = any(key in source for key in ("batches", "offsets", "lengths", *_KEYS["indices"]))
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


def _has_batches(source: Any) -> bool:
    return isinstance(source, Mapping) and "batches" in source


def _is_array(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(
            isinstance(item, int | float) or getattr(item, "ndim", 1) == 0 for item in value[:1]
        )
    return hasattr(value, "shape") or isinstance(value, int)


def _unpack(batch: Any) -> UnpackedBatch:
    if isinstance(batch, list | tuple) and 2 <= len(batch) <= 4:
        return checked_batch(**_from_sequence(*batch))
    if isinstance(batch, Mapping):
        return checked_batch(**_named(batch))
    if callable(getattr(batch, "values", None)) and callable(getattr(batch, "keys", None)):
        return checked_batch(**_from_jagged(batch))
    if hasattr(batch, "indices") and hasattr(batch, "offsets"):
        attributes = {key: getattr(batch, key, None) for keys in _KEYS.values() for key in keys}
        return checked_batch(**_named(attributes))
    what = f"a {type(batch).__name__}"
    if isinstance(batch, list | tuple):
        what += f" of {len(batch)} items"
    raise UserError(
        f"{what} is not a batch: "
        "give (indices, offsets), a dict, a TBERequest or a KeyedJaggedTensor"
    )


def _named(batch: Mapping[str, Any]) -> dict[str, Any]:
    return {
        part: next((batch[k] for k in keys if batch.get(k) is not None), None)
        for part, keys in _KEYS.items()
    }


def _from_sequence(
    indices: Any, offsets: Any, third: Any = None, matrix: Any = None
) -> dict[str, Any]:
    """The third item is weights if float, lengths if it has one for each bag, else the matrix."""
    parts = {"indices": indices, "offsets": offsets, "matrix": matrix}
    if third is None:
        return parts
    if isinstance(third, list | tuple) and third and isinstance(third[0], list | tuple):
        return parts | {"matrix": third}
    array = as_array(third, "the third item")
    if array.dtype.kind == "f":
        return parts | {"weights": third}
    if matrix is not None or array.size == as_array(offsets, "offsets").size - 1:
        return parts | {"lengths": third}
    return parts | {"matrix": third}


def _from_jagged(batch: Any) -> dict[str, Any]:
    def ask(*methods: str) -> Any:
        return next(
            (getattr(batch, method)() for method in methods if hasattr(batch, method)), None
        )

    names, lengths = list(batch.keys()), ask("lengths_or_none", "lengths")
    offsets = ask("offsets_or_none", "offsets")
    matrix = values.plain(ask("stride_per_key_per_rank"))
    if not matrix and names and (lengths is not None or offsets is not None):
        bags = len(offsets) - 1 if lengths is None else as_array(lengths, "lengths").size
        matrix = [[bags // len(names)]] * len(names)
    weights = ask("weights_or_none", "weights")
    return {
        "indices": batch.values(),
        "offsets": offsets,
        "lengths": lengths,
        "weights": weights,
        "matrix": matrix or None,  # KeyedJaggedTensor.empty() has no keys
        "names": names,
        "inverse": _in_order_of(names, ask("inverse_indices_or_none", "inverse_indices")),
    }


def _in_order_of(names: list[str], inverse: tuple[list[str], Any] | None) -> Any:
    """A KeyedJaggedTensor's inverse_indices have keys of their own."""
    rows = {name: row for row, name in enumerate(inverse[0])} if inverse else {}
    if inverse is None or not names or not rows.keys() >= set(names):
        return None
    return inverse[1][[rows[name] for name in names]]
