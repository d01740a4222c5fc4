"""The last step of loading: flags are laid over a reader's entry, and the result is checked."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from embbench.errors import UserError, blaming
from embbench.notes.inputs import InputNote, is_settled
from embbench.sources.entries import WorkloadEntry, lacking_note
from embbench.sources.reports import trace_of
from embbench.sources.traces.trace_workload import trace_workload
from embbench.workload.build import Fields, field_name, override, parse_fields
from embbench.workload.spec import Workload
from embbench.workload.step_choice import build_with_steps
from embbench.workload.sweeps import combinations, swept_name


def workloads_of(entry: WorkloadEntry, changes: Fields) -> Iterator[Workload]:
    """A workload for each combination of the entry's sweeps. A flag overrules its field's sweep."""
    sweeps = [text for text in entry.sweeps if field_name(text.partition("=")[0]) not in changes]
    for swept in combinations(sweeps):
        given = parse_fields(swept) | changes
        workload = _checked(entry.fields, given)
        notes = [note for note in entry.notes if not is_settled(note, given)]
        assumed = _assumed(entry.fields | given) if entry.has_sizes_alone else {}
        notes += lacking_note("the batch sizes", assumed, {})
        # An older report repeats its trace's notes without their kinds, so they match by text.
        by_text = {note.text: note for note in (*notes, *workload.notes)}
        yield replace(
            workload,
            name=swept_name(workload.name, swept),
            swept=tuple(swept.items()),
            notes=tuple(by_text.values()),
            assumed=tuple(assumed),
            backends=entry.backends or workload.backends,
            phases=entry.phases or workload.phases,
            part=entry.part,
            planned_owners=entry.planned_owners,
        )


def _assumed(fields: Fields) -> dict[str, str]:
    """Nothing, once flags have given the tables and the bags: then the user describes a model."""
    if fields.keys() >= {"rows", "dim", "bag_size"}:
        return {}
    assumed = {
        "rows": f"{Workload.rows[0]:,} rows in each table",
        "dim": f"dim {Workload.dim[0]}",
        "bag_size": f"{Workload.bag_size[0]:g} ids in each bag",
        "zipf": "uniform ids",
    }
    if "step_sizes" in fields and fields["step_sizes"].lookups is not None:
        del assumed["bag_size"]
    return {name: text for name, text in assumed.items() if name not in fields}


def stored_workload(spec: dict[str, Any], report_folders: Sequence[Path]) -> Workload:
    """The workload of a spec that a report holds."""
    fields = parse_fields(spec)
    if "trace" in fields:
        fields["trace"] = trace_of(fields["trace"], report_folders)
    return _checked(fields, {})


def _checked(base: Fields, changes: Fields) -> Workload:
    if "owner" in base | changes:
        raise UserError("--owner needs planner statistics, a capture's folder, or a --plan")
    if "trace" in changes and "trace" not in base:
        raise UserError(
            "trace cannot be swept or set on another workload; give traces as WORKLOAD arguments"
        )
    if "trace" in base:
        with blaming(base["trace"]):
            return trace_workload(base | changes)
    if "select_features" in base | changes:
        raise UserError(
            "--select-features picks features out of a trace, and this workload is not one"
        )
    workload = build_with_steps(override(base, changes))
    is_redrawn = "batch_sizes" in base and workload.batch_sizes is None
    if is_redrawn and "step_sizes" in base and "step" in base | changes:
        raise UserError(
            "--step picks one step's real batch sizes, but other flags ask for a drawn one. Use "
            "one or the other"
        )
    return replace(workload, notes=(InputNote.SIZES_REDRAWN.note(),)) if is_redrawn else workload
