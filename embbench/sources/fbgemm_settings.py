"""FBGEMM's settings, which captures and profiles both hold, as workload fields and notes."""

from collections.abc import Iterator, Mapping
from typing import Any

from embbench.notes import InputNote, Note
from embbench.workload.spec import DENSE, Workload
from embbench.workload.values import MAX_COUNT

OUTPUT_DTYPES: dict[int | None, str] = {0: "fp32", 1: "fp16", 5: "bf16"}  # by FBGEMM's SparseType
# The dense module has no bounds check, and so no mode for it.
DENSE_MODULE = DENSE | {"bounds_check_mode": Workload.bounds_check_mode}
OPTIMIZERS = {  # by FBGEMM's name, without its prefix "exact_"
    "sgd": "sgd",
    "rowwise_adagrad": "rowwise-adagrad",
    "adagrad": "adagrad",
    "adam": "adam",
}
_DECAY_MODES = {1: "l2", 2: "decouple"}  # by FBGEMM's WeightDecayMode, as are the next two
_COUNTING_MODES = (3, 4)
_GLOBAL_MODE = 5

_FIXED_WORDINGS = {
    "global decay": InputNote.CAPTURED_GLOBAL_DECAY,
    "output_dtype": InputNote.CAPTURED_OUTPUT,
    "remapping": InputNote.CAPTURED_REMAPPING,
}


_READ_AS_FIELDS = ("bounds check", "weights_dtype", "dense")


# Some fields, and by subject a fact on what they lack. A capture stores those facts as text, and
# `substitute_notes` makes notes of them.
Settings = tuple[dict[str, Any], dict[str, str]]


def optimizer_settings(
    name: str,
    others: Mapping[str, object],
    max_gradient: float | None = None,  # None without clipping
    weight_decay: float = 0.0,
    mode: int = 0,  # of the decay
    max_norm: float = 0.0,
    has_bias_correction: bool = False,
) -> Settings:
    """`others` names further things that no workload has, each with whether it applies.

    A setting that FBGEMM ignores under this optimizer was no part of the job, and is dropped.
    """
    optimizer = OPTIMIZERS.get(name.removeprefix("exact_"))
    fields: dict[str, Any] = {"optimizer": optimizer or _nearest_optimizer(name)}
    if max_gradient is not None:
        fields["max_gradient"] = min(max_gradient, MAX_COUNT)  # it may be infinite
    if optimizer is None:
        return fields, {"optimizer": f"The module's optimizer is {name}, which embbench lacks"}
    is_rowwise = optimizer == "rowwise-adagrad"
    if is_rowwise and mode == _GLOBAL_MODE:
        return fields, {"global decay": "The module has global weight decay"}
    has_decay = optimizer == "adam" or (is_rowwise and mode in _DECAY_MODES)
    decay = weight_decay if has_decay else 0.0
    if 0 < decay <= 1:
        fields["weight_decay"] = decay
        fields["weight_decay_mode"] = _DECAY_MODES[mode] if is_rowwise else "decouple"
    extras = {
        "a max_norm": is_rowwise and max_norm,
        "counter-based weight decay": is_rowwise and mode in _COUNTING_MODES,
        f"a weight decay of {decay:g}": not 0 <= decay <= 1,
        "a max_gradient of 0": max_gradient == 0,
        "rowwise bias correction": has_bias_correction,
        **others,
    }
    if lacking := " and ".join(extra for extra, applies in extras.items() if applies):
        return fields, {"optimizer": f"The module's optimizer has {lacking}, which embbench lacks"}
    return fields, {}


def _nearest_optimizer(name: str) -> str:
    if "adam" in name or "lamb" in name:
        return "adam"
    return "sgd" if "sgd" in name or name == "none" else "rowwise-adagrad"


def substitute_notes(facts: Mapping[str, str], optimizer: str) -> Iterator[Note]:
    for subject, text in facts.items():
        fact = text.partition(";")[0]  # before 0.3, it goes on to say what was replayed instead
        if subject in _FIXED_WORDINGS:
            yield _FIXED_WORDINGS[subject].note()
        elif subject == "optimizer":
            yield InputNote.CAPTURED_OPTIMIZER.note(fact=fact, nearest=optimizer)
        elif subject == "placement":
            yield InputNote.OTHER_PLACEMENT.note(tables=fact)
        elif subject == "optimizer extras":  # before 0.3, which names them without their values
            if "gradient_clipping" in text:
                yield InputNote.CAPTURED_CLIPPING.note()
            if "weight_decay" in text and optimizer in ("rowwise-adagrad", "adam"):
                yield InputNote.CAPTURED_DECAY.note()
            if "max_norm" in text and optimizer == "rowwise-adagrad":
                fact = "The module's optimizer has a max_norm, which embbench lacks"
                yield InputNote.CAPTURED_OPTIMIZER.note(fact=fact, nearest=optimizer)
        elif subject not in _READ_AS_FIELDS:
            yield InputNote.CAPTURE.note(sentence=text)
