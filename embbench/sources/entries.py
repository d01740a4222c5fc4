"""What a file's reader gives for each workload, before the flags are laid over it."""

from collections.abc import Mapping
from dataclasses import dataclass

from embbench.notes.inputs import InputNote
from embbench.notes.note import Note
from embbench.workload.build import Fields
from embbench.workload.spec import flag
from embbench.workload.summary import ModelPart

OPTIMIZERS = {  # by FBGEMM's name, without its prefix "exact_"
    "sgd": "sgd",
    "rowwise_adagrad": "rowwise-adagrad",
    "adagrad": "adagrad",
    "adam": "adam",
}
OUTPUT_DTYPES = {0: "fp32", 1: "fp16", 5: "bf16"}  # by FBGEMM's SparseType.as_int()
POOLINGS = ("sum", "mean", "none")  # by its PoolingMode
DENSE_NOTE = (
    "FBGEMM's dense module returns a gradient for an optimizer outside it; "
    "it is replayed on the fused module with SGD, so backward is not its own."
)


@dataclass(frozen=True)
class Entry:
    """A workload's fields, and what its file says in place of --backend, --phase and --sweep."""

    fields: Fields
    backends: tuple[str, ...] = ()
    phases: tuple[str, ...] = ()
    sweeps: tuple[str, ...] = ()
    notes: tuple[Note, ...] = ()
    part: ModelPart | None = None
    planned_owners: tuple[tuple[int, ...], ...] = ()


def lacking_note(source: str, assumed: Mapping[str, str], changes: Fields) -> tuple[Note, ...]:
    """One note on what `source` does not say, by field, and no flag has supplied."""
    lacking = [f"{text} ({flag(name)})" for name, text in assumed.items() if name not in changes]
    if not lacking:
        return ()
    return (InputNote.NOT_IN_FILE.note(source=source, assumptions="; ".join(lacking)),)


def distinct_names(names: list[str]) -> list[str]:
    """A name that repeats is numbered from its second use on."""
    uses: dict[str, int] = {}
    distinct = []
    for name in names:
        uses[name] = uses.get(name, 0) + 1
        distinct.append(name if uses[name] == 1 else f"{name}.{uses[name]}")
    return distinct
