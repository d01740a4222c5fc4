"""The wording of notes on what was measured and compared."""

from embbench.notes.note import Wording


class CaseNote(Wording):
    """About one case's time."""

    SIMULATED = "verified under an interpreter, so its times are meaningless"
    ONE_PROCESS = "one process gives no interval; use --processes 5"
    NOISY = (
        "noisy: its processes' times differ by {size:.2f}x; "
        "use more --processes or a quieter machine"
    )
    DRIFT = "samples still drifted by {change:+.0%} within a process; raise --time"
    LAUNCH_BOUND = (
        "launch-bound: the host takes about as long to enqueue the work as the whole call takes"
    )
    NO_DEVICE_TIME = (
        "no device time: the backend waits for the GPU inside its call, "
        "so GB/s and verdicts go by the call's time"
    )
    UNWATCHED = "NVML did not answer, so the GPU's clock and throttling were not watched"
    THROTTLED = (
        "the GPU was throttled ({reasons}) in {size:,.0f} of {samples:,} samples; they are kept"
    )


class CheckNote(Wording):
    """About how far one case was verified."""

    EDGES_DECLINED = "not verified on edge batches with {corners}, which it declines: {reasons}"


# Any other kind of note on a case follows from what its backend declares.
MEASURED_KINDS = {wording.kind for wording in CaseNote}
# The kind by which a backend says that its VBE on a CPU is mostly metadata work. Views mark it.
CPU_VBE = "cpu-vbe"


class RunNote(Wording):
    """About a whole run."""

    NOT_INSTALLED = "Going on without the {backend} backend: {library} is not installed."
    NO_COMMIT = "The report names no commit, since git declines this checkout: {reason}"
    UNCOMMITTED_WORK = (
        "This side lacks your uncommitted changes; a python: side runs the working tree."
    )
    SOME_TABLES = "Of {tables:,} tables, the {timed} with most bytes or bags were timed alone."
    TABLES_OF_FAILED = "The ranking may lack the tables of {workloads}, which failed."
    TABLES_NOT_TIMED = "The tables were not timed alone on {backend}: {reason}"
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
    NOT_CONFIRMED = "Not confirmed: {reason}."
    OTHER_CONDITIONS = "The pairs were not measured as the head report was: {differences}."
    SEVERAL_METHODS = (
        "The reports were measured by different versions of embbench's method ({methods}), "
        "which alone can move a time; measure the older ones again."
    )
    OTHER_BRANCHES = (
        "Left out, as they lie on other branches: {commits} ({names}). "
        "To follow a branch, run this where it is checked out."
    )
    INCOMPLETE_REPORTS = "{count:,} of the reports are incomplete."
