"""Puts a job together from records of what each rank had in each step."""

import numpy as np
from numpy.typing import ArrayLike

from embbench.errors import UserError
from embbench.notes.inputs import InputNote
from embbench.notes.note import Note
from embbench.units import first_few
from embbench.workload.draws import Ints
from embbench.workload.steps import StepSizes, check_steps


def assemble_steps(steps: Ints, ranks: Ints, sizes: Ints) -> tuple[StepSizes, list[Note]]:
    """Record i says that in step `steps[i]`, rank `ranks[i]` had the features' `sizes[i]`.

    A restarted job repeats steps, and the last record counts. A step that some rank lacks is left
    out, since zeros in its place would be made up. The notes count both kinds.
    """
    present = np.unique(ranks)
    if len(present) != present[-1] + 1:
        missing = int(np.argmax(present != np.arange(len(present))))
        raise UserError(f"there are sizes for rank {present[-1]}, but none for rank {missing}")
    numbers, positions = np.unique(steps, return_inverse=True)
    check_steps(len(numbers), sizes.shape[1], len(present))
    cells = positions * len(present) + ranks
    counts = np.bincount(cells, minlength=len(numbers) * len(present)).reshape(len(numbers), -1)
    is_whole = counts.all(axis=1)
    if not is_whole.any():
        raise UserError(f"no step has sizes for all {len(present)} ranks")
    last = np.zeros(counts.size, dtype=np.int64)
    np.maximum.at(last, cells, np.arange(len(cells)))
    matrices = sizes[last.reshape(counts.shape)[is_whole]].transpose(0, 2, 1)
    notes = step_notes(numbers, is_whole, (counts > 1).any(axis=1))
    return StepSizes.checked(matrices, numbers[is_whole]), notes


def step_notes(numbers: Ints, is_whole: ArrayLike, is_repeated: ArrayLike) -> list[Note]:
    notes = []
    if lacking := numbers[np.logical_not(is_whole)].tolist():
        facts = {"count": len(lacking), "steps": len(numbers), "named": first_few(lacking)}
        notes.append(InputNote.STEPS_LEFT_OUT.note(0, **facts))
    if repeated := numbers[np.asarray(is_repeated)].tolist():
        notes.append(InputNote.STEPS_REPEATED.note(count=len(repeated), named=first_few(repeated)))
    return notes
