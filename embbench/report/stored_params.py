"""What `params` prints and stores."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from embbench.errors import UserError
from embbench.formats import PARAMS_FORMAT, VERSIONS, check_version
from embbench.notes import Note
from embbench.workload.summary import Params


@dataclass(frozen=True)
class StoredParams:
    workloads: dict[str, Params]
    caveats: list[Note] = field(default_factory=list)
    models: dict[str, Params] = field(default_factory=dict)  # of captures, each as a whole

    def json_keys(self) -> dict[str, Any]:
        """A single workload's params stand at the top level, beside its `name`."""
        keys: dict[str, Any] = {"format": PARAMS_FORMAT, "version": VERSIONS["params"]}
        if len(self.workloads) == 1:
            ((name, params),) = self.workloads.items()
            keys |= {"name": name} | vars(params)
        if len(self.models) == 1:
            ((name, params),) = self.models.items()
            keys["model"] = {"name": name} | vars(params)
        elif self.models:
            keys["models"] = self.models
        if len(self.workloads) > 1 or self.models:
            keys["workloads"] = self.workloads
        return keys | {"caveats": self.caveats}

    def whole_models(self) -> dict[str, Params]:
        """By their titles. A single workload is its own model, which is not given again."""
        models = self.models if len(self.workloads) > 1 else {}
        return {model_title(name): params for name, params in models.items()}


def model_title(name: str) -> str:
    return f"{name} (whole model)"


def decode_params(text: str) -> StoredParams:
    keys = msgspec.json.decode(text)
    if "shard_owners" in keys:
        raise UserError(
            "it was written by `params --plan`, whose output cannot be read back; save params "
            "without --plan"
        )
    check_version("params", keys.get("version"))
    if "workloads" not in keys:
        keys["workloads"] = {keys.get("name"): dict(keys)}
    if isinstance(model := keys.get("model"), dict):
        keys["models"] = {str(model.get("name")): model}
    try:
        stored = msgspec.convert(keys, StoredParams)
    except msgspec.ValidationError as error:
        raise UserError(f"the params are damaged: {error}") from None
    every = [*stored.workloads.values(), *stored.models.values()]
    if not stored.workloads or not all(map(is_whole, every)):
        raise UserError("the params are damaged: they lack a workload, a feature or a rank")
    return stored


def is_whole(params: Params) -> bool:
    matrix = params.batch_size_per_feature_per_rank
    has_features = len(params.per_feature) == len(matrix) == params.features > 0
    has_ranks = {*map(len, matrix), len(params.per_rank)} == {params.ranks}
    return has_features and has_ranks and params.ranks > 0
