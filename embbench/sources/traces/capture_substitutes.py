"""What a captured module did that no workload can, as notes that decline the phases affected.

A capture stores each such fact as text under a key. Captures before 0.3 go on, after a semicolon,
to say what was replayed in its place, and hold some settings only in these words.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

from embbench.notes.inputs import InputNote, is_settled
from embbench.notes.note import Note
from embbench.sources.traces.capture_meta import CaptureMeta
from embbench.workload.build import Fields
from embbench.workload.spec import BOUNDS_CHECK_MODES, DTYPE_BITS, Workload

_FIXED_WORDINGS = {
    "dense": InputNote.DENSE_MODULE,
    "global decay": InputNote.CAPTURED_GLOBAL_DECAY,
    "output_dtype": InputNote.CAPTURED_OUTPUT,
    "remapping": InputNote.CAPTURED_REMAPPING,
}
_READ_AS_FIELDS = ("bounds check", "weights_dtype")


def as_captured(capture: CaptureMeta, given: Fields) -> tuple[Fields, list[Note]]:
    """Fields to lay over the capture's own, and its notes. Neither overrules what is `given`."""
    fields, notes = _row_type(capture, given)
    if mode := re.search(r"mode ([0-6])\b", capture.notes.get("bounds check", "")):
        fields["bounds_check_mode"] = BOUNDS_CHECK_MODES[int(mode[1])]
    optimizer = capture.fields.get("optimizer")
    if given.get("optimizer", optimizer) != optimizer:  # the decay belongs to the optimizer
        fields |= {name: getattr(Workload, name) for name in ("weight_decay", "weight_decay_mode")}
    for key, text in capture.notes.items():
        notes += substitute_notes(key, text, optimizer or Workload.optimizer)
    if not capture.table_dtypes and not optimizer:  # the earliest captures have no notes
        fact = "The module's optimizer is one that embbench lacked at capture"
        notes.append(InputNote.CAPTURED_OPTIMIZER.note(fact=fact, nearest=Workload.optimizer))
    return (
        {name: value for name, value in fields.items() if name not in given},
        [note for note in notes if not is_settled(note, given)],
    )


def substitute_notes(key: str, text: str, optimizer: str) -> Iterator[Note]:
    fact = text.partition(";")[0]
    if key in _FIXED_WORDINGS:
        yield _FIXED_WORDINGS[key].note()
    elif key == "optimizer":
        yield InputNote.CAPTURED_OPTIMIZER.note(fact=fact, nearest=optimizer)
    elif key == "placement":
        yield InputNote.OTHER_PLACEMENT.note(tables=fact)
    elif key == "optimizer extras":  # of captures before 0.3, which name them without their values
        if "gradient_clipping" in text:
            yield InputNote.CAPTURED_CLIPPING.note()
        if "weight_decay" in text and optimizer in ("rowwise-adagrad", "adam"):
            yield InputNote.CAPTURED_DECAY.note()
        if "max_norm" in text and optimizer == "rowwise-adagrad":
            fact = "The module's optimizer has a max_norm, which embbench lacks"
            yield InputNote.CAPTURED_OPTIMIZER.note(fact=fact, nearest=optimizer)
    elif key not in _READ_AS_FIELDS:
        yield InputNote.CAPTURE.note(sentence=text)


def _row_type(capture: CaptureMeta, given: Fields) -> tuple[Fields, list[Note]]:
    """The inference module's tables may differ in type, and a workload's may not."""
    if not capture.table_dtypes:
        return {}, []
    tables = capture.fields["feature_tables"]
    features_of = defaultdict(list)
    for feature in given.get("select_features") or range(len(tables)):
        features_of[capture.table_dtypes[tables[feature]]].append(str(feature))
    known = [dtype for dtype in features_of if dtype in DTYPE_BITS]
    nearest = max(known, key=lambda dtype: len(features_of[dtype]), default="fp16")
    if list(features_of) == [nearest]:
        return {"weights_dtype": nearest}, []
    advice = "".join(
        f" --select-features {','.join(features_of[dtype])} replays the {dtype} tables alone."
        for dtype in known
    )
    dtypes = " and ".join(sorted(features_of))
    note = InputNote.CAPTURED_DTYPES.note(dtypes=dtypes, nearest=nearest, advice=advice)
    return {"weights_dtype": nearest}, [note]
