"""A note is a fact that qualifies a figure. Each is worded here, and code goes by its kind."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache
from itertools import chain

from embbench.errors import UserError
from embbench.lists import distinct, listed_up_to


@dataclass(frozen=True)
class Note:
    kind: str
    text: str
    # How large the effect is. Where many cases have a note of one kind, the largest is shown.
    size: float = 0.0
    side: str | None = None  # in a comparison, if only "base" or only "head" has it


class Wording(Enum):
    """A member's name is a kind of note, and its value is the sentence with places for facts."""

    @property
    def kind(self) -> str:
        return self.name.lower().replace("_", "-")

    def is_among(self, notes: Iterable[Note]) -> bool:
        return any(note.kind == self.kind for note in notes)

    def note(self, size: float = 0.0, **facts: object) -> Note:
        return Note(self.kind, self.value.format(size=size, **facts), round(size, 4))


def untyped(text: str) -> Note:
    """A sentence from a stored file that does not say its kind."""
    return Note("other", text)


def sentences(notes: Iterable[Note]) -> list[str]:
    return distinct(note.text for note in notes)


class InputNote(Wording):
    """About a workload's input: what its file does not hold, and what a flag has changed."""

    # Any file.
    NOT_IN_FILE = (
        "Some facts are not in {source}. Until a flag gives them, embbench assumes: {assumptions}."
    )
    SIZES_REDRAWN = (
        "The workload's batch sizes are replaced by a draw around each feature's mean, "
        "so their skew over ranks is lost."
    )
    SOME_FEATURES = "These figures are of the selected features alone."
    SWITCH_NOT_SET = (
        "The report was measured with {name}={value}; set that variable yourself to match it."
    )

    # Jobs.
    STEPS_TIMED = (
        "The times are of {timed}, out of the job's {steps:,}. Step {typical} is the typical "
        "one{worst}."
    )
    STEP_TIMED = "The times are of the job's step {step}."
    OF_THE_TYPICAL_STEP = (
        "This is for step {step}, the typical one of the job's {steps:,}. --step picks another."
    )
    STEPS_LEFT_OUT = "Left out, as it is unfinished: step {named}."
    LINES_CUT_OFF = "Lines that are cut off: {count:,}. The first is {first}."
    SOME_RANKS = "Only some of the job's ranks printed their sizes: {ranks}."
    OTHER_RANKS = (
        "The number of ranks went from {base} to {head}. The batch sizes are those of one rank."
    )
    BAGS_OF_ONE_STEP = "Bag sizes and skew are those of step {step}."
    NOT_DRAWN = (
        "No ids are drawn for a whole model, so its bag sizes and unique rows are estimates."
    )

    # Traces and captures.
    CAPTURE = "{sentence}"
    NO_MATRIX = (
        "The file does not give its batch sizes; {assumed} assumed. "
        "--features or --batch-sizes sets them."
    )
    NO_ROWS = "Each table's rows are inferred from its largest index; --rows sets them."
    NO_DIMS = "The file has no dims; {dim} is assumed. --dim sets them."
    NO_IDS = "This capture holds no ids; indices are drawn with a skew fitted to the real ones."
    NO_ROOM_FOR_IDS = (
        "The capture kept no ids, as no step fitted in its max_bytes. Batch sizes and numbers of "
        "lookups are real, but the bags are of even size and their ids are drawn."
    )
    IDS_BORROWED = (
        "The capture kept no ids of step {steps}. Its sizes and its count of lookups are real, and "
        "its bags are filled from the nearest steps that have ids."
    )
    IDS_OF_SOME_STEPS = (
        "The capture has the sizes of every step, but the ids of only some. A feature's lookups "
        "and bag sizes come from those, and its other figures that need ids are estimates."
    )
    IDS_SCALED = (
        "The scaled batches are filled with real bags, from as many steps as that takes. Where "
        "those run out, ids are drawn with a skew fitted to the real ones."
    )
    ENDED_EARLY = (
        "The capture ended early, so it lacks the job's later steps. The job failed, was killed or "
        "is still running, or the capture could hold no more."
    )
    FILES_END_APART = (
        "Only the first {steps:,} of {most:,} steps are read, since {file} holds no more."
    )
    NOT_TRAINED = (
        "These calls ran without gradients, as in validation, so only their forward is timed."
    )
    EARLIER_CAPTURE = "Left out, as they remain from an earlier capture to the same path: {files}."
    RANKS_EVEN = "The samples are divided evenly over the --ranks."
    FIXED_BATCH_SPLIT = (
        "Without VBE, a capture sees only the sum of the ranks' batch sizes, "
        "so they are assumed to be equal."
    )
    NO_WHOLE_MODEL = "{model} is not described as a whole: {why}."
    INDICES_WRAPPED = (
        "Indices beyond --max-rows are wrapped around, so this is not an exact replay."
    )
    MISSING_MODULES = (
        "Rank {rank} of {model} lacks {what}. Their files are gone, or they had no bags, ran "
        "without gradients or could not be recorded; see the capture's problems."
    )
    MISSING_RANKS = "There is nothing of {count:,} of the job's {world_size:,} ranks: {ranks}."

    # FBGEMM's TBEDataConfig.
    NO_MIXED_DIMS = (
        "The file says mixed_dim but has no Ds; every table gets dim {dim:g}. --dim sets them."
    )
    NO_RANK_SPLIT = (
        "The file lost the split over ranks{why}, so each feature's total is spread evenly over "
        "{ranks}. --ranks sets their number."
    )
    NO_BATCH_SIZES = (
        "The file has no Bs, so each feature's size on each rank is drawn from B and sigma_B."
    )
    MEAN_KEPT = (
        "embbench draws with a mean of {key}. FBGEMM's generator would give a higher mean, because "
        "it raises the negative draws that so large a sigma_{key} produces."
    )
    UNIFORM_BOUNDS = "As in FBGEMM, {key} and sigma_{key} are the bounds of a uniform draw."
    NO_BAG_SPREADS = (
        "The file has one sigma_L for all features, so each feature's spread of bag sizes is "
        "estimated: normal, and in proportion to its mean."
    )
    NO_FEATURE_SKEW = "The file has no per-feature skew; every feature gets the overall one."
    NO_INDEX_ORDER = (
        "Indices follow the file's skew, but FBGEMM's generator also brings a row's repeats "
        "close together, which embbench does not."
    )

    # What is lost when a workload is written as a TBEDataConfig.
    CONFIG_REDRAWS = (
        "FBGEMM's generator draws VBE batch sizes anew, from B and sigma_B. It gives all of a "
        "feature's bags one size, rounded down, and a feature without samples gets one empty bag."
    )
    CONFIG_LACKS_FLAGS = "A TBEDataConfig has no place for {flags}."

    # Planner statistics and plans.
    LAST_PLAN = "The file holds {count} plans; the last one is read."
    NO_RANK_TABLE = "The file lacks its table of ranks; {world_size} ranks are assumed."
    UNKNOWN_COLUMNS = "Of the planner's columns, embbench does not know or read {columns}."
    MISSING_SHARDS = "The file does not add up: {missing}."
    UNSHARDED = "These are the tables whole, before sharding; --owner N gives what rank N holds."
    PLAN_SCALED = "The plan is scaled or changed by flags, so its times are not the real model's."
    IDLE_RANK = "{name} has no work under {side}."

    # Kineto traces.
    NO_STEP_MARKS = (
        "The profile marks no steps, so they are inferred from the order of its calls. "
        "Give the profiler a schedule to mark them."
    )
    SOME_PROFILES = "The profile of rank {rank} lacks steps that others have: {steps}."

    # What a file holds and no workload can. See `SUBSTITUTES`.
    OTHER_PLACEMENT = (
        "{tables}, which embbench cannot reproduce from this file; "
        "--placement says where to put them all instead."
    )
    OTHER_DTYPE = (
        "{tables}, but embbench times one type of row at once; --weights-dtype says which."
    )
    CAPTURED_OPTIMIZER = "{fact}; --optimizer {nearest} times the nearest one instead."
    CAPTURED_GLOBAL_DECAY = (
        "The module has global weight decay, which changes forward too, and which embbench lacks; "
        "--optimizer rowwise-adagrad times it without."
    )
    CAPTURED_DECAY = (
        "The capture does not say how large the module's weight decay is; "
        "--weight-decay sets it, and 0 times the module without."
    )
    CAPTURED_CLIPPING = (
        "The capture does not say where the module clips gradients; "
        "--max-gradient sets that, and 0 times the module without."
    )
    CAPTURED_DTYPES = (
        "The module has {dtypes} rows, which one workload cannot have; "
        "--weights-dtype {nearest} times them all as that type.{advice}"
    )
    CAPTURED_OUTPUT = (
        "The module's output is quantised, which embbench lacks; "
        "--output-dtype fp16 times the nearest type instead."
    )
    CAPTURED_REMAPPING = (
        "The module remaps its ids, which embbench cannot time; "
        "--index-remapping none times the lookup of the remapped ids alone."
    )


# A model with one of these notes has no slowest rank, worst step or plan.
INCOMPLETE_KINDS = {
    InputNote.MISSING_MODULES.kind,
    InputNote.MISSING_RANKS.kind,
    InputNote.MISSING_SHARDS.kind,
    InputNote.SOME_PROFILES.kind,
}

# While a workload has a note of one of these kinds, timing it would time something else than its
# file describes. Each kind has the field whose flag asks for that, and the passes that it spoils.
_BACKWARD, _BOTH = {"backward"}, {"forward", "backward"}
SUBSTITUTES = {
    InputNote.NOT_TRAINED.kind: ("", _BACKWARD),  # no flag asks to train on these
    InputNote.IDLE_RANK.kind: ("", _BOTH),
    "other-optimizer": ("optimizer", _BACKWARD),  # in reports before 0.4
    InputNote.OTHER_PLACEMENT.kind: ("placement", _BOTH),
    InputNote.OTHER_DTYPE.kind: ("weights_dtype", _BOTH),
    InputNote.CAPTURED_OPTIMIZER.kind: ("optimizer", _BACKWARD),
    InputNote.CAPTURED_GLOBAL_DECAY.kind: ("optimizer", _BOTH),
    InputNote.CAPTURED_DECAY.kind: ("weight_decay", _BACKWARD),
    InputNote.CAPTURED_CLIPPING.kind: ("max_gradient", _BACKWARD),
    InputNote.CAPTURED_DTYPES.kind: ("weights_dtype", _BOTH),
    InputNote.CAPTURED_OUTPUT.kind: ("output_dtype", _BOTH),
    InputNote.CAPTURED_REMAPPING.kind: ("index_remapping", {"forward"}),
}


def with_subjects(
    holders: Sequence[tuple[Sequence[str], Sequence[Note]]],
) -> list[tuple[Note, ...]]:
    """The notes of each of a model's calls or tables, which are given with their names.

    A note that only some have begins with the names of them all, so it need be shown only once.
    """

    @cache
    def named(note: Note) -> Note:
        having = [names for names, notes in holders if note in notes]
        if len(having) == len(holders):
            return note
        return replace(note, text=f"{listed_up_to(chain(*having))}: {note.text}")

    return [tuple(map(named, notes)) for _, notes in holders]


def missing_parts(notes: Iterable[Note]) -> list[Note]:
    return [note for note in notes if note.kind in INCOMPLETE_KINDS]


def check_whole(notes: Iterable[Note], wanted: str) -> None:
    if missing := missing_parts(notes):
        raise UserError(f"{wanted} needs the whole model. {missing[0].text}")


def is_settled(note: Note, given_fields: Collection[str]) -> bool:
    """Whether the user has asked for the substitute that the note names."""
    return note.kind in SUBSTITUTES and SUBSTITUTES[note.kind][0] in given_fields


def substitute_needed(notes: Iterable[Note], passes: Collection[str]) -> str | None:
    """Why these passes cannot be timed as the workload's file describes them."""
    reasons = [
        note.text
        for note in notes
        if note.kind in SUBSTITUTES and SUBSTITUTES[note.kind][1].intersection(passes)
    ]
    return " ".join(reasons) or None


class CaseNote(Wording):
    """About one case's time."""

    SIMULATED = "verified under an interpreter, so its times are meaningless"
    ONE_PROCESS = "one process gives no interval; use --processes 5"
    NOISY = "noisy times, {size:.2f}x apart between processes; raise --processes"
    DRIFT = "the time drifted by {change:+.0%} during sampling; a longer --time may steady it"
    LAUNCH_BOUND = (
        "launch-bound: the CPU needs about as long to launch the work as the whole call takes"
    )
    NO_DEVICE_TIME = (
        "the backend waits for the GPU inside its call, so there is no device time; "
        "GB/s and verdicts use the time of the whole call"
    )
    UNWATCHED = "NVML did not answer, so the GPU's clock and throttling were not watched"
    THROTTLED = (
        "the GPU was throttled ({reasons}) in {size:,.0f} of {samples:,} samples, which still count"
    )


class CheckNote(Wording):
    """About how far one case was verified."""

    EDGES_DECLINED = "not verified on batches with {corners}, which it declines: {reasons}"


# Any other kind of note on a case follows from what its backend declares.
MEASURED_KINDS = {wording.kind for wording in CaseNote}
# The kind by which a backend says that its VBE on a CPU is mostly metadata work. Views mark it.
CPU_VBE = "cpu-vbe"


class RunNote(Wording):
    """About a whole run."""

    NOT_INSTALLED = "Going on without the {backend} backend: {library} is not installed."
    NO_COMMIT = "The report names no commit, because git cannot read this checkout: {reason}"
    UNCOMMITTED_WORK = (
        "Your uncommitted changes are not in this commit. Commit them, or give python:PATH as the "
        "side, which runs the working tree."
    )
    NO_COSTS = "{backend} has no costs for the tables of {workloads}: {reason}"
    PARTIAL_TABLES = "Only some shards of {tables} were seen, so only those are in the costs."
    NO_REPEATED_BAGS = (
        "VBE would save no lookups in {calls}: in the step that was searched, no ids repeat as a "
        "whole bag within a rank's batch."
    )
    REPEATS_UNKNOWN = (
        "Cannot tell whether VBE would pay in {calls}: that takes real ids, unscaled, and all the "
        "row shards of a table. A capture's folder has them."
    )
    VBE_ON_A_CPU = (
        "On a CPU, VBE in {backends} spends much of its time on metadata, so whether it pays here "
        "says nothing of a GPU."
    )
    REPEATS_NOT_TIMED = "{name} was not compared with repeated lookups: {reason}"
    NOT_PROFILED = "{case} was not profiled: {reason}"
    NO_BANDWIDTH = "The machine's bandwidth was not measured: {reason}"
    SELFTEST_FAILED = "selftest failed, {check}: {detail}"


class ComparisonNote(Wording):
    """About times that are set against each other."""

    UNEQUAL_WORK = "{compared} compares unequal work: {differences}."
    RENAMED = "{old} was renamed to {new}: they have the same inputs, and are compared."
    INCOMPLETE = "{side} is incomplete: its run stopped early, so it lacks cases or processes."
    SEVERAL_COMMITS = "{side} pools reports from {commits} different commits."
    NOT_CONFIRMED = "--confirm measured nothing: {reason}."
    OTHER_CONDITIONS = "--confirm measured in other conditions than the head report: {differences}."
    SEVERAL_METHODS = (
        "These reports come from versions of embbench that time kernels differently (methods "
        "{methods}), which alone can move a time. Measure the older ones again."
    )
    OTHER_BRANCHES = (
        "Left out, as they lie on other branches: {commits} ({names}). "
        "To follow a branch, run this where it is checked out."
    )
    INCOMPLETE_REPORTS = "{count:,} of the reports are incomplete."
