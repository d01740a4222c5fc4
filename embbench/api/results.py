"""What the Python API returns: the stored records, which can also display, tabulate and save."""

import io
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from embbench.analysis.compare import comparison
from embbench.analysis.compare.sizes import SizeComparison
from embbench.analysis.history import History
from embbench.commands.answers import Answer, Front, of_comparison, of_params, of_report
from embbench.commands.params import Described, of_sharding
from embbench.commands.stored import of_history, of_sizes
from embbench.errors import blaming
from embbench.formats import PARAMS_FORMAT
from embbench.notes import sentences
from embbench.render.blocks import Block, Row
from embbench.render.formats import html, terminal
from embbench.render.views.rows import rank_rows
from embbench.report import records
from embbench.report.writing import save_json
from embbench.workload import summary
from embbench.workload.spec import FIELDS, Workload
from embbench.workload.values import choice

if TYPE_CHECKING:
    import pandas


class _Result:
    _answer: ClassVar[Callable[[Any, Front], Answer]]

    def _blocks(self) -> Sequence[Block]:
        return self._answer(Front()).view().answer_first()

    def _rows(self) -> Sequence[Row]:
        return self._answer(Front()).rows()

    def _stored(self) -> dict[str, object]:
        return vars(self)

    def to_frame(self) -> "pandas.DataFrame":
        import pandas  # slow to import

        return pandas.DataFrame(self._rows())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the JSON that the command prints under `--format json`."""
        save_json(Path(path), {"format": PARAMS_FORMAT} | self._stored())

    def __repr__(self) -> str:
        return terminal.to_text(self._blocks(), io.StringIO()).rstrip()

    def _repr_html_(self) -> str:
        return html.for_notebook(self._blocks())


@dataclass(frozen=True, repr=False)
class Report(_Result, records.Report):
    """A report. Its attributes are the JSON keys; `to_frame()` has a row for each case."""

    _answer = of_report

    def _rows(self) -> Sequence[Row]:
        by_workload = {name: _workload_columns(record) for name, record in self.workloads.items()}
        return [row | by_workload[row["workload"]] for row in super()._rows()]


def _workload_columns(record: records.WorkloadRecord) -> Row:
    """A field that is the same for every table or feature is one value, so it can be grouped by."""
    columns: Row = {"features": record.params.features, "ranks": record.params.ranks}
    if record.part:
        columns |= {"model": record.part.model, "owner": record.part.owner}
    for name, value in record.spec.items():
        info = FIELDS.get(name)
        if info and info.per and all(item == value[0] for item in value):
            value = value[0]
        if name != "name":
            columns[name] = _hashable(value)
    return columns


def _hashable(value: object) -> object:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


@dataclass(frozen=True, repr=False, kw_only=True)
class Comparison(_Result, comparison.Comparison):
    """Verdicts. After `ab`, `reports` holds the base's report and the head's."""

    reports: tuple[Report, ...] = ()

    _answer = of_comparison

    def _stored(self) -> dict[str, object]:
        return {key: value for key, value in vars(self).items() if key != "reports"}


@dataclass(frozen=True, repr=False)
class HistoryResult(_Result, History):
    """Each case across commits. `to_frame()` has a row for each case and commit."""

    _answer = of_history


@dataclass(frozen=True, repr=False)
class SizeComparisonResult(_Result, SizeComparison):
    _answer = of_sizes


@dataclass(frozen=True, repr=False, kw_only=True)
class DescribedResult(_Result):
    """What one workload's params and those of several have in common."""

    described: Described = field(compare=False)

    @property
    def notes(self) -> list[str]:
        return sentences(self.described.stored.caveats)

    @property
    def models(self) -> dict[str, summary.Params]:
        """Each captured model as a whole, by its name."""
        return self.described.stored.models

    @property
    def model(self) -> summary.Params | None:
        return next(iter(self.models.values())) if len(self.models) == 1 else None

    def to_frame(self, by: str = "feature") -> "pandas.DataFrame":
        """A row for each "feature", "rank" or "step"."""
        import pandas  # slow to import

        with blaming("by"):
            by = choice("feature", "rank", "step")(by)
        if by == "step":
            frames = [pandas.DataFrame(_step_columns(each)) for each in self.described.workloads]
            return pandas.concat(frames, ignore_index=True)
        return pandas.DataFrame(rank_rows(self.described.stored) if by == "rank" else self._rows())

    def _stored(self) -> dict[str, object]:
        return self.described.stored.json_keys()

    def _answer(self, front: Front) -> Answer:
        return of_params(self.described.stored, front, {})


def _step_columns(workload: Workload) -> dict[str, object]:
    from embbench.params.reporter import columns_by_step  # imports torch

    return {"workload": workload.name, **columns_by_step(workload)}


@dataclass(frozen=True, repr=False, kw_only=True)
class ParamsResult(DescribedResult, summary.Params):
    name: str


@dataclass(frozen=True, repr=False, kw_only=True)
class SuiteResult(DescribedResult):
    workloads: dict[str, ParamsResult]


@dataclass(frozen=True, repr=False)
class ShardingResult(_Result, summary.Sharding):
    _answer = of_sharding
