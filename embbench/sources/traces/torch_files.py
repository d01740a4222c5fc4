"""Loads what torch.save wrote, with stand-ins for the classes of FBGEMM and TorchRec."""

import re
import warnings
from pathlib import Path
from typing import Any

from embbench.errors import UserError

_JAGGED_FIELDS = (
    "keys",
    "values",
    "lengths",
    "offsets",
    "weights",
    "stride_per_key_per_rank",
    "inverse_indices",
)


class _Request:
    """Takes the fields of a pickled TBERequest."""


class _Cached:
    """Takes the fields of the JaggedTensors that a KeyedJaggedTensor keeps after to_dict()."""


class _Jagged:
    """Takes the fields of a pickled KeyedJaggedTensor, and answers as one."""

    def __getattr__(self, name: str) -> Any:
        if name not in _JAGGED_FIELDS:
            raise AttributeError(name)
        return lambda: vars(self).get(f"_{name}")


def load_tensors(path: Path, *, mmap: bool) -> Any:
    import torch

    stand_ins: list[Any] = [
        (_Request, "fbgemm_gpu.tbe.utils.requests.TBERequest"),
        (_Jagged, "torchrec.sparse.jagged_tensor.KeyedJaggedTensor"),
        (_Cached, "torchrec.sparse.jagged_tensor.JaggedTensor"),
    ]
    try:
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception as error:  # a damaged pickle can raise anything
        if named := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise UserError(
                f"it holds a pickled {named[1]}, which is never loaded; save plain tensors"
            ) from None
        raise UserError("it is cut off, or was not written by torch.save") from None
