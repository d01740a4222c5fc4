"""Checks a backend on the edge batches of its workload.

Each edge batch gets an instance of its own, since a right backend may size itself by its workload.
"""

import torch

from embbench.backends.protocol import Backend, decline
from embbench.backends.tables import Tables
from embbench.notes.note import Note
from embbench.notes.results import CheckNote
from embbench.worker.kernel import LoadedBackend
from embbench.worker.phases import Phase
from embbench.worker.verify.inference import InferenceChecks
from embbench.worker.verify.tolerance import WrongResultError
from embbench.worker.verify.training import TrainingChecks
from embbench.workload.edges import Edge, edges_of


def check_edges(kernel: LoadedBackend, phase: Phase) -> None:
    backend, device = type(kernel.backend), kernel.device
    for edge in edges_of(kernel.workload):
        if _why_declined(backend, edge, device, phase):
            continue
        sizes = ";".join(",".join(map(str, row)) for row in edge.workload.batch_sizes or ())
        where = f"on an edge batch with {edge.corners} (batch sizes {sizes})"
        try:
            _check(backend, edge, device, phase)
        except WrongResultError as error:
            raise WrongResultError(f"{where}, {error}") from None
        except Exception as error:
            error.add_note(f"{where}. A kernel that is not meant for those can decline them")
            raise


def _check(backend: type[Backend], edge: Edge, device: torch.device, phase: Phase) -> None:
    tables = Tables(edge.workload, device)
    kernel = LoadedBackend(backend, edge.workload, tables, [edge.batch()], device)
    if phase.trains:
        TrainingChecks(kernel, 0, 0).before_timing()
    else:
        InferenceChecks(kernel, 0).before_timing()


def edge_notes(
    backend: type[Backend], edges: list[Edge], device: torch.device, phase: Phase
) -> list[Note]:
    """Says which edge batches the backend declines, if any."""
    reasons = {edge.corners: _why_declined(backend, edge, device, phase) for edge in edges}
    declined = {corners: reason for corners, reason in reasons.items() if reason}
    if not declined:
        return []
    return [
        CheckNote.EDGES_DECLINED.note(
            corners=", or with ".join(declined), reasons="; ".join(dict.fromkeys(declined.values()))
        )
    ]


def _why_declined(
    backend: type[Backend], edge: Edge, device: torch.device, phase: Phase
) -> str | None:
    reasons = (decline(backend, edge.workload, device, name) for name in phase.passes)
    return next(filter(None, reasons), None)
