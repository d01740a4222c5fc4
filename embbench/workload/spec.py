"""The workload. Each field is declared once, here, and gives its flag, its file key and its sweep
name.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from embbench.errors import UserError, brief, suggestion
from embbench.notes import Note
from embbench.options import Option, flag_of, option
from embbench.workload import values
from embbench.workload.summary import NO_MODEL, ModelPart, Shard
from embbench.workload.values import MAX_FEATURES, Matrix, listed, number, whole

if TYPE_CHECKING:  # they import NumPy, which --help does not need
    from embbench.workload.batches import Batches
    from embbench.workload.steps import StepSizes

DTYPE_BITS = {
    "fp32": 32,
    "fp16": 16,
    "bf16": 16,
    "fp8": 8,
    "int8": 8,
    "int4": 4,
    "int2": 2,
    "int32": 32,
    "int64": 64,
}
POOLINGS = ("sum", "mean", "none")  # in the order of FBGEMM's PoolingMode
OPTIMIZERS = ("rowwise-adagrad", "sgd", "adam", "adagrad")
FLOAT_DTYPES = ("fp32", "fp16", "bf16")
INTEGER_ROW_DTYPES = ("int8", "int4", "int2")
# In the order of FBGEMM's BoundsCheckMode, which its variable gives as a number.
BOUNDS_CHECK_MODES = ("fatal", "warning", "ignore", "none", "v2-ignore", "v2-warning", "v2-fatal")
BOUNDS_CHECK_VARIABLE = "FBGEMM_TBE_BOUNDS_CHECK_MODE"
# FBGEMM's dense module has none of the fused one's settings.
DENSE = {
    "dense": True,
    "optimizer": "sgd",
    "weight_decay": 0.0,
    "max_gradient": 0.0,
    "placement": "device",
}
MAX_BATCHES = 10_000
MAX_INDICES = 2**32  # in one batch


_of_a_file = partial(option, group="file")
_of_the_kernel = partial(option, group="kernel")


def _each(per: str, default: float, parse: Callable[[Any], Any], help: str) -> Any:
    return option(
        (default,), listed(parse), f"{help} One value, or one per {per}.", "N[,N...]", per=per
    )


def _choice(options: tuple[str, ...], help: str, group: str = "kernel") -> Any:
    return option(options[0], values.choice(*options), help, "|".join(options), group=group)


@dataclass(frozen=True)
class Workload:
    """All that fixes a benchmark's inputs.

    Per-table and per-feature fields hold one entry for each.
    """

    name: str = option("custom", values.label, "The workload's name in tables and reports.", "TEXT")
    batch_sizes: Matrix | None = option(
        None,
        values.matrix,
        "Batch sizes, with a row per feature and a column per rank: '1,2;3,4', '[[1,2],[3,4]]', "
        "a flat list for one rank, or a file.",
        "MATRIX",
    )
    features: int = option(1, whole(1, MAX_FEATURES), "Draw batch sizes for N features.")
    ranks: int = option(1, whole(1, values.MAX_CELLS), "Draw batch sizes for N ranks.")
    batch_size: tuple[float, ...] = _each(
        "feature", 128.0, number(), "Mean of the drawn batch sizes."
    )
    batch_std: tuple[float, ...] = _each(
        "feature", 0.0, number(), "Standard deviation of the drawn batch sizes."
    )
    batch_dist: str = _choice(
        ("normal", "uniform", "lognormal"), "Distribution of the drawn batch sizes.", "shape"
    )
    redraw: bool = option(False, values.boolean, "Draw new batch sizes for every batch.")
    rows: tuple[int, ...] = _each("table", 100_000, whole(1), "Rows of a table.")
    dim: tuple[int, ...] = _each("table", 64, whole(1, 2**20), "Embedding dimension.")
    max_rows: int | None = option(None, whole(1), "Cap every table at this many rows.")
    feature_tables: tuple[int, ...] = option(
        (),
        listed(whole(0, MAX_FEATURES)),
        "The table that each feature reads, such as 0,0,1.",
        "N,N...",
    )
    bag_size: tuple[float, ...] = _each(
        "feature", 10.0, number(), "Mean indices in a bag; may be fractional."
    )
    bag_std: tuple[float, ...] = _each(
        "feature", 0.0, number(), "Standard deviation of the bag size."
    )
    zipf: tuple[float, ...] = _each(
        "feature", 0.0, number(0, 1000), "Zipf exponent of the indices; 0 is uniform."
    )
    zipf_offset: tuple[float, ...] = _of_a_file(
        (1.0,),
        listed(number(1e-9)),
        "q in (k + q)^-zipf, with k from 0.",
        per="feature",
    )
    heavy_hitters: tuple[tuple[float, ...], ...] = _of_a_file(
        ((),),
        listed(listed(number(0, 1), may_be_empty=True, most=values.MAX_CELLS)),
        "Probabilities of each feature's hottest rows.",
        per="feature",
    )
    feature_names: tuple[str, ...] = _of_a_file(
        (), listed(values.label), "A name for each feature."
    )
    table_names: tuple[str, ...] = _of_a_file((), listed(values.label), "A name for each table.")
    trace: str | None = _of_a_file(None, values.label, "A file of real batches to replay.")
    trace_files: tuple[str, ...] = _of_a_file(
        (), listed(values.label), "If that is a capture's folder, the files to join."
    )
    trace_sha256: str | None = _of_a_file(None, values.label, "That file's digest.")
    trace_features: int | None = _of_a_file(
        None, whole(1, MAX_FEATURES), "Features in a trace that has no matrix."
    )
    trace_batch_sizes: Matrix | None = _of_a_file(
        None, values.matrix, "The matrix of such a trace."
    )
    select_features: tuple[int, ...] = option(
        (),
        values.features,
        "Only these features, by name or number, such as user,item or 0-9,42.",
        "FEATURES",
    )
    # A rank's call is a selection from its model's batches. These say which.
    draw_features: tuple[int, ...] = _of_a_file(
        (), listed(whole()), "The number under which each feature's ids are drawn."
    )
    draw_tables: tuple[int, ...] = _of_a_file(
        (), listed(whole()), "The number under which each table's hot rows are."
    )
    row_ranges: tuple[tuple[int, int, int], ...] = _of_a_file(
        (),
        listed(values.row_range),
        "Each table's first row and end in a whole table, and that one's rows.",
    )
    served_ranks: tuple[int, ...] = _of_a_file(
        (), listed(whole()), "The ranks whose samples are looked up, in order."
    )
    batch_scale: float | None = option(
        None,
        number(1e-9),
        "Multiply every batch size. With --ranks, further ranks get the sizes of the present ones.",
        "X",
    )
    owner: int | None = option(
        None,
        whole(),
        "Only the tables on this rank. Needs planner statistics, a capture's folder or a --plan.",
    )
    step: int | str | None = option(
        None,
        values.step,
        "Only this step of a job. typical has the median work; worst has the most on one rank.",
        "N|typical|worst",
    )
    steps: tuple[int, ...] = _of_a_file(
        (), listed(whole()), "The numbers of the steps that the batches are."
    )
    step_sizes: tuple[Matrix, ...] = _of_a_file(
        (), lambda matrices: matrices, "A matrix for each step."
    )
    step_lookups: tuple[Matrix, ...] = _of_a_file(
        (),
        listed(partial(values.matrix, may_be_zero=True), most=MAX_BATCHES),
        "The lookups in each cell of those, which take the place of bag_size.",
    )
    batches: int = option(3, whole(1, MAX_BATCHES), "How many different batches to time.")
    seed: int = option(0, whole(0, 2**64 - 1), "Seed of all drawn inputs.")
    pooling: str = _choice(
        POOLINGS, "How a bag's rows are combined; none gives a row for each index."
    )
    weighted: bool = _of_the_kernel(False, values.boolean, "Give every index a weight.")
    weight_gradients: bool = _of_the_kernel(
        False,
        values.boolean,
        "Backward also computes the gradient of the --weighted weights.",
    )
    weights_dtype: str = _choice(
        (*FLOAT_DTYPES, "fp8", *INTEGER_ROW_DTYPES), "Type of the table rows."
    )
    output_dtype: str = _choice(FLOAT_DTYPES, "Type of the output and of its gradient.")
    index_dtype: str = _choice(("int64", "int32"), "Type of indices and offsets.")
    optimizer: str = _choice(OPTIMIZERS, "The optimizer, whose update is part of backward.")
    dense: bool = _of_the_kernel(
        False,
        values.boolean,
        "fbgemm runs its dense module, as for data-parallel tables. Needs --optimizer sgd.",
    )
    weight_decay: float = _of_the_kernel(
        0.0, number(0, 1), "Decay of looked-up rows, for rowwise Adagrad or Adam."
    )
    weight_decay_mode: str = _choice(
        ("decouple", "l2"), "decouple shrinks the row itself; l2 adds to its gradient."
    )
    max_gradient: float = _of_the_kernel(
        0.0, number(), "Clip each element of the output's gradient; 0 is off."
    )
    bounds_check_mode: str = _of_the_kernel(
        "warning",
        values.choice(*BOUNDS_CHECK_MODES),
        "FBGEMM's check of the indices: warning, ignore, fatal or none.",
        "MODE",
    )
    index_remapping: str = _choice(("none",), "For pruned tables: leave their remapping untimed.")
    layout: str = _choice(
        ("vbe", "padded"),
        "padded runs the same lookups as one fixed batch, filled up with empty bags.",
    )
    placement: str = _choice(
        ("device", "uvm", "uvm-cached"), "Where the tables live on a GPU machine."
    )
    cache_ratio: float = _of_the_kernel(
        0.2, number(1e-9, 1), "The share of rows in the GPU cache of uvm-cached."
    )
    stochastic_rounding: bool = _of_the_kernel(
        True,
        values.boolean,
        "Round updated fp16 rows stochastically, as FBGEMM does by default.",
    )
    experimental_tbe: bool = _of_the_kernel(
        False, values.boolean, "FBGEMM's use_experimental_tbe, a forward for CUDA."
    )
    row_alignment: int = _of_the_kernel(
        1, whole(1, 4096), "fbgemm-nbit pads each row to a multiple of N bytes."
    )
    # The rest is no part of its spec.
    # Its batches, unless the fields draw them. Use `inputs.batches_of`, which gives either.
    inputs: "Batches | None" = field(default=None, compare=False, repr=False)
    # Where `row_ranges` or `served_ranks` cut the batches, the fields above describe what is left.
    # These are their values before the cut.
    uncut: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    job: "StepSizes | None" = field(default=None, compare=False, repr=False)  # every step
    typical_step: int = field(default=0, compare=False)  # its number
    swept: tuple[tuple[str, str], ...] = field(default=(), compare=False)
    notes: tuple[Note, ...] = field(default=(), compare=False)
    note_on_steps: Note | None = field(default=None, compare=False)  # for a command that times
    # Where its source has only sizes, the fields that stand at their defaults for want of a flag.
    assumed: tuple[str, ...] = field(default=(), compare=False)
    backends: tuple[str, ...] = field(default=(), compare=False)  # that its file asks for
    phases: tuple[str, ...] = field(default=(), compare=False)
    part: ModelPart = field(default=NO_MODEL, compare=False)
    shards: tuple[Shard, ...] = field(default=(), compare=False)  # what each table is a part of

    @property
    def tables(self) -> int:
        return len(self.rows)

    @property
    def feature_dims(self) -> list[int]:
        return [self.dim[table] for table in self.feature_tables]

    @property
    def has_steps(self) -> bool:
        """Whether each batch is a step with a matrix of its own."""
        return bool(self.trace or self.step_sizes or self.redraw)

    @property
    def is_whole_model(self) -> bool:
        """A planner's tables before sharding, whose batch may be far too large to draw."""
        return self.part.is_unsharded

    def feature_name(self, feature: int) -> str:
        return self.feature_names[feature] if self.feature_names else f"f{feature}"

    def table_name(self, table: int) -> str:
        return self.table_names[table] if self.table_names else f"t{table}"

    def features_by_table(self) -> list[list[int]]:
        readers: list[list[int]] = [[] for _ in self.rows]
        for feature, table in enumerate(self.feature_tables):
            readers[table].append(feature)
        return readers

    def before_the_cut(self) -> "Workload":
        return replace(self, **self.uncut, uncut={})

    def without_job(self) -> "Workload":
        """For workers, which need no sizes of a job that may have millions of steps."""
        return replace(self, job=None, uncut=self.uncut and {**self.uncut, "job": None})

    def to_spec(self) -> dict[str, Any]:
        """The fields as a report stores them: enough to build this workload again."""
        whole = self.before_the_cut()
        unused = DRAW_FIELDS if whole.batch_sizes else ()
        spec = {name: getattr(whole, name) for name in FIELDS if name not in unused}
        return {name: _as_lists(value) for name, value in spec.items() if value not in (None, ())}


def _as_lists(value: Any) -> Any:
    if not isinstance(value, tuple):
        return value
    is_nested = value and isinstance(value[0], tuple)
    return list(map(_as_lists, value) if is_nested else value)


FIELDS: dict[str, Option] = {
    item.name: item.metadata["option"] for item in fields(Workload) if item.metadata
}
# The fields with an entry for each table or feature. Those that are named here may be empty too.
LISTS = {
    "feature_tables": "feature",
    "feature_names": "feature",
    "draw_features": "feature",
    "table_names": "table",
    "draw_tables": "table",
    "row_ranges": "table",
} | {name: info.per for name, info in FIELDS.items() if info.per}
KERNEL_FIELDS = tuple(name for name, info in FIELDS.items() if info.group == "kernel")
SKEW_FIELDS = ("zipf", "zipf_offset", "heavy_hitters")
DRAW_FIELDS = ("features", "ranks", "batch_size", "batch_std", "batch_dist", "redraw")


def flag(name: str) -> str:
    """A field's name as messages spell it."""
    return name if FIELDS[name].group == "file" else flag_of(name)


def field_name(key: object, other_keys: Sequence[str] = ()) -> str:
    name = str(key).strip().lstrip("-").replace("-", "_")
    if name not in FIELDS:
        raise UserError(
            f"{brief(key)} is not a workload field. {suggestion(name, [*FIELDS, *other_keys])}"
        )
    return name


Fields = dict[str, Any]


def as_flags(workload: object, names: Iterable[str]) -> str:
    """These fields of a workload, as they would be typed."""
    return " ".join(f"{flag(name)} {getattr(workload, name)}" for name in names)
