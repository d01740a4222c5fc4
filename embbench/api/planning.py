"""`embbench.planner`: TorchRec's own planner, with the costs that `explain` measured."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from embbench.analysis.cost_model import LARGEST_USABLE_ERROR, is_usable
from embbench.errors import UserError, brief
from embbench.lists import distinct, listed
from embbench.notes import InputNote
from embbench.report.reading import read_report
from embbench.report.records import Explanation, Report

_TORCHRECS_KERNELS = ("fbgemm", "fbgemm-nbit")


def planner(
    report: Report | str | os.PathLike[str],
    topology: Any,
    *,
    backend: str | None = None,
    **keywords: Any,
) -> Any:
    """An `EmbeddingShardingPlanner` that plans with the tables' costs in a report of `explain`.

    `backend` chooses among the report's backends, by default FBGEMM. The other keywords are
    TorchRec's, such as `batch_size` and `constraints`.
    """
    if find_spec("torchrec") is None:
        raise UserError(
            "embbench.planner returns TorchRec's planner, and TorchRec is not installed"
        )
    from embbench.api.torchrec_costs import measured_planner  # imports TorchRec

    if isinstance(report, str | os.PathLike):
        report = read_report(Path(report))
    if not isinstance(report, Report):
        raise UserError(f"{brief(report)} is neither a report of `explain` nor its path")
    explanation = _explanation(report)
    backend = _chosen_backend(explanation, backend)
    measured = report.environment.device.partition(":")[0]
    if getattr(topology, "compute_device", None) != measured:
        raise UserError(
            f"the costs were measured on {measured}, and hold only for a TorchRec Topology of that "
            "device. Run `embbench explain` on the kind of device that you plan for"
        )
    return measured_planner(explanation, backend, topology, keywords)


def _explanation(report: Report) -> Explanation:
    for record in report.workloads.values():
        # --plan selects features too, but it gives each rank whole tables and records which.
        is_selected = record.spec.get("select_features") and not record.in_model.origins
        if is_selected or InputNote.SOME_FEATURES.is_among(record.caveats):
            raise UserError(
                "the report's costs are of only some features; "
                "run `embbench explain` without --select-features"
            )
    if report.explanation and report.explanation.cost_models:
        return report.explanation
    raise UserError(
        "the report holds no costs of tables; `embbench explain` measures them for a backend "
        "that fails no case"
    )


def _chosen_backend(explanation: Explanation, wanted: str | None) -> str:
    known = distinct(model.backend for model in explanation.cost_models)
    usual = [name for name in _TORCHRECS_KERNELS if name in known]
    if wanted is None and (usual or len(known) == 1):
        wanted = (usual or known)[0]
    if wanted is None or wanted not in known:
        raise UserError(f"the report has costs on {listed(known)}; choose one with backend=")
    for model in explanation.cost_models:
        if model.backend == wanted and not is_usable(model):
            raise UserError(
                f"the cost model of {model.name} on {wanted} is off by {model.error:.0%} on the "
                f"calls that were held back, and a plan needs {LARGEST_USABLE_ERROR:.0%} or less. "
                "Run `embbench explain` again, on a quieter machine or with a longer --time"
            )
    return wanted
