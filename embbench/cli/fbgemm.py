"""`run`, under the flags of FBGEMM's benchmark scripts.

Each flag of a script has one of three fates. It is followed, and becomes a workload field or a
setting. It is accepted, where it would not change the timed work. Or it is refused, in one error
with all the others that are.

FBGEMM has an older and a newer script named `device`, whose flags often differ only in name. So a
flag here has the names of both, and is known by the first.
"""

import math
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import click

from embbench.cli.flags import ClickCommand, Flag, field_flags
from embbench.commands import catalog
from embbench.commands.answers import Front
from embbench.commands.options import MeasureOptions
from embbench.errors import UserError
from embbench.options import OptionGroup
from embbench.report.settings import Settings
from embbench.sources.options import WorkloadOptions
from embbench.system.cards import find_card
from embbench.units import counted
from embbench.workload import spec

_SEED = 42  # of every script
_PLACEMENTS = {
    "device": "device",
    "managed": "uvm",
    "managed_caching": "uvm-cached",
    "host": "device",
}
_MAY_BE_BLANK = (
    "bag_size_sigma_list",
    "alpha_list",
    "tbe_indices_hitters",
    "start_script",
    "end_script",
)
_BOUNDS_CHECKS = {str(number): mode for number, mode in enumerate(spec.BOUNDS_CHECK_MODES)}


class _ScriptFlag(Flag):
    """`sets` names the workload field that takes its value. Without `text`, --help omits it."""

    def __init__(self, names: str, text: str = "", sets: str = "", **keywords: Any) -> None:
        super().__init__(
            "FBGEMM's flags",
            *names.split(),
            help=text,
            hidden=not text,
            show_default=True,
            **keywords,
        )
        self.sets = sets


def _switch(names: str, text: str = "", sets: str = "") -> _ScriptFlag:
    return _ScriptFlag(names, text, sets, is_flag=True)


def _list(names: str, text: str, sets: str) -> _ScriptFlag:
    return _ScriptFlag(names, text, sets, metavar="N,N...")


def _unlisted(with_values: str, switches: str = "") -> list[_ScriptFlag]:
    """Flags that are accepted, unless a function below refuses them."""
    return [*map(_ScriptFlag, with_values.split()), *map(_switch, switches.split())]


_EVERY_SCRIPT = (
    _ScriptFlag("--weights-precision --emb-weights-dtype", "Type of the rows.", "weights_dtype"),
    _ScriptFlag("--output-dtype --emb-output-dtype", "Type of the output.", "output_dtype"),
    _ScriptFlag("--pooling --emb-pooling-mode", "sum, mean or none.", "pooling", default="sum"),
    _switch("--weighted --tbe-weighted", "Give every index a weight.", "weighted"),
    _ScriptFlag(
        "--iters --bench-iterations",
        "Samples of each case, shared among the processes.",
        type=click.IntRange(min=1),
        default=100,
    ),
    _ScriptFlag(
        "--warmup-runs --bench-warmup-iterations",
        "Warm-up calls in each process.",
        type=click.IntRange(min=0),
        default=0,
    ),
)
_TABLES = _ScriptFlag("--num-tables --tbe-num-tables", "Tables.", "features", default=32)
_BATCH = (
    _ScriptFlag("--batch-size --tbe-batch-size", "Bags of each table.", "batch_size", default=512),
    _ScriptFlag(
        "--alpha", "Zipf exponent of the indices; 1 or less is uniform.", "zipf", default=1.0
    ),
    _ScriptFlag("--reuse", default=0.0),
)
_EQUAL_TABLES = (
    _TABLES,
    _ScriptFlag(
        "--num-embeddings --tbe-num-embeddings", "Rows of a table.", "rows", default=100_000
    ),
    _ScriptFlag("--embedding-dim --tbe-embedding-dim", "Columns of a table.", "dim", default=128),
    _ScriptFlag("--bag-size --tbe-pooling-size", "Indices in a bag.", "bag_size", default=20),
    _switch("--mixed --tbe-mixed-dim", "Draw each table's dim around --embedding-dim."),
    *_BATCH,
    _ScriptFlag("--requests_data_file", "Replay this saved batch.", metavar="FILE"),
    _ScriptFlag("--tables"),
)
# A list comes after the flag for all tables, and so replaces it.
_TABLE_LISTS = (
    _list("--num-embeddings-list --tbe-num-embeddings-list", "Rows of each table.", "rows"),
    _list("--embedding-dim-list --tbe-embedding-dim-list", "Columns of each table.", "dim"),
    _list("--bag-size-list", "Mean indices in each table's bags.", "bag_size"),
    _list("--bag-size-sigma-list --tbe-pooling-vl-sigma", "Spread of the bag sizes.", "bag_std"),
)
_BATCH_LIST = _list("--batch-size-list --tbe-batch-sizes-list", "Bags of each table.", "batch_size")
_LOCATION = _ScriptFlag(
    "--managed --emb-location",
    "Where the tables live: device, managed, managed_caching or host.",
    default="device",
)
_ON_A_DEVICE = (
    _ScriptFlag(
        "--bounds-check-mode --emb-bounds-check",
        "The check of the indices, by FBGEMM's number or name.",
    ),
    _switch("--export-trace --bench-export-trace"),
    _ScriptFlag("--trace-url --bench-trace-url"),
)
_TRAINING = (
    *_ON_A_DEVICE,
    _switch(
        "--stoc --emb-stochastic-rounding",
        "Round updated fp16 rows stochastically.",
        "stochastic_rounding",
    ),
    _ScriptFlag(
        "--flush-gpu-cache-size-mb --bench-flush-gpu-cache-size",
        "If not 0, flush a GPU's cache before each sample.",
        default=0,
    ),
    _ScriptFlag("--num-requests --bench-num-requests", "Batches to draw; -1 draws 3.", default=-1),
    _ScriptFlag("--cache-precision --emb-cache-dtype"),
    _switch("--uvm-host-mapped --emb-uvm-host-mapped"),
    *_unlisted("--ssd-prefix", "--ssd --upload-perf-data"),
)
_ROW_WISE = _ScriptFlag("--row-wise/--no-row-wise", "Rowwise or plain Adagrad.", default=True)
_DEVICE_ONLY = (
    _ScriptFlag("--tbe-config", "A TBEDataConfig, in place of the flags of shape.", metavar="FILE"),
    _ScriptFlag("--tbe-indices-zipf", "Skew, as (k + Q)^-S.", type=(float, float), metavar="Q S"),
    _list("--tbe-indices-hitters", "Probabilities of the hottest rows.", ""),
    _ScriptFlag("--tbe-batch-vbe-sigma", "Draw VBE sizes with this standard deviation.", type=int),
    _ScriptFlag("--tbe-batch-vbe-ranks", "Ranks of those sizes.", default=1),
    _ScriptFlag("--tbe-batch-vbe-dist", type=click.Choice(["normal", "uniform"])),
    _ScriptFlag("--tbe-pooling-vl-dist", type=click.Choice(["normal", "uniform"])),
    _ScriptFlag("--tbe-embedding-specs", "Each table, as (ROWS,DIM),(ROWS,DIM)."),
    _list("--tbe-feature-table-map", "The table that each feature reads.", "feature_tables"),
    _ScriptFlag("--indices-dtype --tbe-indices-dtype", "Bits of an index.", default=64),
    _ScriptFlag("--cache-load-factor", "The share of rows that are cached.", default=0.2),
    _switch(
        "--dense/--no-dense", "Time the dense module. The newer script says --emb-op-type dense."
    ),
    _ScriptFlag("--emb-op-type", type=click.Choice(["split", "dense", "ssd"], False)),
    _ScriptFlag("--weighted-num-requires-grad", type=int),
    # The module casts the offsets to the type of the indices.
    *_unlisted("--indices-file --offsets-file --tbe-max-indices --tbe-offsets-dtype"),
)
_FP8_FORMAT = {"fp8_exponent_bits": "4", "fp8_exponent_bias": "7"}  # FBGEMM's default
_INFERENCE = (*_EQUAL_TABLES, *_unlisted("--fp8-exponent-bits --fp8-exponent-bias"))

# Flags that ask for more than a time. They are accepted, and the user is told what is not done.
_NOT_DONE = {
    "export_trace": "no trace is written. To get one, run `embbench explain REPORT --trace FILE`",
    "print_kernel_summary": "no kernels are listed; `embbench explain REPORT --details` does that",
    "upload_perf_data": "embbench uploads nothing",
    "report_aibench": "--format json prints the results for a program",
    "run_reference": "`embbench device --backend torch` times torch's kernel",
    "warmup_ms": "--warmup-runs and --time lengthen the warm-up",
}

# Flags that are refused whenever they ask for anything.
_REFUSED = {
    "ssd": "there is no SSD backend",
    "merge_output": "every call allocates its output",
    "indices_file": "save it with the offsets as one tuple, and give that as --requests_data_file",
    "offsets_file": "save it with the indices as one tuple, and give that as --requests_data_file",
    "index_remapping": "ids are not remapped",
    "pruning_ratio": "ids are not remapped",
    "start_script": "run it before this command instead",
    "end_script": "run it after this command instead",
}


class _Line:
    """A typed command line, and the workload that it is found to mean."""

    def __init__(
        self, ctx: click.Context, flags: Sequence[_ScriptFlag], arguments: list[str]
    ) -> None:
        self.device: str = ctx.params["device"] or "auto"
        self.files: list[str] = []  # the fields are laid over these
        self.fields: dict[str, Any] = {"name": ctx.info_name, "layout": "padded"}
        self.refused: dict[str, str] = {}  # why, by what was typed
        self.remarks: list[str] = []
        self.set_by: dict[str, str] = {}  # the flag that has set each field
        self.flags = {flag.name or "": flag for flag in flags}
        self.values = {name: ctx.params[name] for name in self.flags}
        self.typed = dict(self._spellings(arguments))
        for name, value in self.values.items():
            if name in _MAY_BE_BLANK and value in ("", "None"):
                self.values[name] = None
            elif value == "":
                self.refuse(name, "it needs a value")
            elif value and name in _REFUSED:
                self.refuse(name, _REFUSED[name])
        if ctx.args:
            self.refused[shlex.join(ctx.args)] = f"unknown; see `{ctx.command_path} --help`"

    def _spellings(self, arguments: list[str]) -> Iterator[tuple[str, str]]:
        for start, argument in enumerate(arguments):
            spelling, equals, _ = argument.partition("=")
            for name, flag in self.flags.items():
                if spelling in flag.opts:
                    end = start + 1 + (0 if flag.is_flag else flag.nargs - len(equals))
                    yield name, shlex.join(arguments[start:end])

    def __getitem__(self, name: str) -> Any:
        """None where the flag is not given, or the script has no such flag."""
        return self.values.get(name)

    def refuse(self, name: str, why: str) -> None:
        """Only a flag that was typed can be refused, or ignored."""
        if name in self.typed:
            self.refused[self.typed[name]] = why

    def ignore(self, name: str, why: str) -> None:
        if name in self.typed:
            self.remarks.append(f"{self.typed[name]} has no effect: {why}.")

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """An error in the block refuses that flag."""
        try:
            yield
        except UserError as error:
            self.refused[self.typed.get(name, name)] = str(error)

    def set(self, field_name: str, value: object, flag: str) -> None:
        self.set_by[field_name] = flag
        with self.reading(flag):
            self.fields[field_name] = spec.FIELDS[field_name].parse(value)


def _read_plain_flags(line: _Line) -> None:
    """Those whose value is a field's."""
    for name, flag in line.flags.items():
        is_replaced = line["tbe_config"] and flag.sets not in spec.KERNEL_FIELDS
        if flag.sets and line[name] is not None and not is_replaced:
            line.set(flag.sets, line[name], name)
    fields = line.fields
    if "zipf" in fields:
        fields["zipf"] = [alpha if alpha > 1 else 0 for alpha in fields["zipf"]]
    if line["tbe_embedding_specs"] and not line["tbe_config"]:
        shapes = re.findall(r"\(([^,)]*),([^,)]*)", line["tbe_embedding_specs"])
        for column, name in enumerate(("rows", "dim")):
            line.set(name, [shape[column] for shape in shapes], "tbe_embedding_specs")
    _count_features(line)


def _count_features(line: _Line) -> None:
    """Refuses the lists of another length."""
    fields, set_by = line.fields, line.set_by
    lists = {name: fields[name] for name in set_by if spec.FIELDS[name].per and name in fields}
    if not lists:
        return
    # As in FBGEMM, the list of rows decides how many tables there are, except in `vbe`.
    has_row_list = set_by["rows"] != "num_embeddings" and fields["name"] != "vbe"
    longest = max(map(len, lists.values()))
    if has_row_list or (longest > 1 and "num_tables" not in line.typed):
        fields["features"] = longest
    counts = dict.fromkeys(("table", "feature"), fields.get("features", longest))
    if tables := fields.get("feature_tables"):
        counts = {"table": max(tables) + 1, "feature": len(tables)}
    fields["features"] = counts["feature"]
    for name, items in lists.items():
        per = str(spec.FIELDS[name].per)
        if len(items) not in (1, counts[per]):
            line.refuse(set_by[name], f"it has {len(items)} values for {counted(counts[per], per)}")


def _draw_dims(line: _Line, multiple: int, *, as_torch: bool = False) -> None:
    """--mixed: the very dims that the script draws, with NumPy's generator or with torch's."""
    import numpy as np  # which --help does not need

    tables, dims = line.fields.get("features", 0), line.fields.get("dim")
    if not (line["mixed"] and dims):
        return
    if (mean := sum(dims) // len(dims)) < 2:
        line.refuse("mixed", f"no dims can be drawn around {mean}")
        return
    low, high, generator = int(0.5 * mean), int(1.5 * mean), np.random.RandomState(_SEED)
    # The script may first use its generator to choose the tables whose weights get a gradient.
    has_chosen = bool(line["weighted_num_requires_grad"])
    if as_torch:  # it has the same 32-bit numbers, and takes each modulo the range
        numbers = generator.randint(2**32, size=tables + has_chosen * (tables - 1))
        drawn = (low + numbers[-tables:] % (high - low)).tolist()
    else:
        generator.permutation(has_chosen * tables)
        drawn = [generator.randint(low, high) for _ in range(tables)]
    line.fields["dim"] = [math.ceil(width / multiple) * multiple for width in drawn]


def _read_saved_batch(line: _Line) -> None:
    if line["requests_data_file"]:
        line.refuse("tables", "`embbench run FILE --features N --select-features ...` takes some")
        line.files.append(line["requests_data_file"])
        for name in ("batch_size", "bag_size", "bag_std", "zipf"):
            line.fields.pop(name, None)
    elif line["reuse"]:
        line.refuse("reuse", "every batch is drawn afresh")


def _read_location(line: _Line, *, has_cache: bool) -> None:
    location = line["managed"].lower()
    if location == "managed_caching" and not has_cache:
        line.remarks.append(f"{line.typed['managed']} means managed here, as it does in FBGEMM.")
        location = "managed"
    if location not in _PLACEMENTS:
        line.refuse("managed", f"the locations are {', '.join(_PLACEMENTS)}")
    elif location == "host":
        if line.device.startswith("cuda"):
            line.refuse("managed", f"that is the CPU, and --device is {line.device}")
        line.device = "cpu"
    elif location != "device":
        if line.device == "cpu" or (line.device == "auto" and not find_card()):
            line.refuse("managed", "that memory exists only on a GPU; on a CPU, say device")
        line.refuse("uvm_host_mapped", "managed memory always comes from cudaMallocManaged")
    line.fields["placement"] = _PLACEMENTS.get(location)
    if location == "managed_caching":
        line.set("cache_ratio", line["cache_load_factor"], "cache_load_factor")
        if line["cache_precision"] != line.fields.get("weights_dtype"):
            line.refuse("cache_precision", "the cache always has the type of the rows")


def _read_bounds_check(line: _Line, default: str, exported: str | None = None) -> None:
    """As in FBGEMM's training module, an `exported` mode replaces the default."""
    asked = line["bounds_check_mode"] or exported or default
    mode = _BOUNDS_CHECKS.get(asked, asked)
    if exported and _BOUNDS_CHECKS.get(exported, exported) != mode:
        why = f"{spec.BOUNDS_CHECK_VARIABLE}={exported} would overrule it; unset that"
        line.refuse("bounds_check_mode", why)
    line.set("bounds_check_mode", mode, "bounds_check_mode")


def _read_training(line: _Line, bounds_check: str) -> None:
    _read_bounds_check(line, bounds_check, os.environ.get(spec.BOUNDS_CHECK_VARIABLE))
    line.fields["optimizer"] = "adagrad" if line["row_wise"] is False else "rowwise-adagrad"
    if line["weighted"]:  # the scripts pass no mask, so the module computes them
        line.fields["weight_gradients"] = True
    if line["num_requests"] != -1:
        line.set("batches", line["num_requests"], "num_requests")
    if line["emb_op_type"] == "ssd":
        line.refuse("emb_op_type", _REFUSED["ssd"])


def _use_batch_sizes(line: _Line) -> None:
    """VBE on one rank."""
    if sizes := line.fields.pop("batch_size", None):
        repeats = line.fields["features"] if len(sizes) == 1 else 1
        line.set("batch_sizes", sizes * repeats, "batch_size_list")
    line.fields["layout"] = "vbe"


def _vbe(line: _Line) -> None:
    for name in (
        "num_tables",
        "batch_size_list",
        "embedding_dim_list",
        "num_embeddings_list",
        "bag_size_list",
    ):
        if name not in line.typed:
            raise click.MissingParameter(param=line.flags[name])
    _read_training(line, "warning")
    _use_batch_sizes(line)
    if line["managed"].lower() != "device":
        line.ignore("managed", "FBGEMM's vbe keeps its tables on the device too")


def _device_with_spec(line: _Line) -> None:
    _read_training(line, "none")
    _read_saved_batch(line)
    _read_location(line, has_cache=False)


def _device(line: _Line) -> None:
    is_newer = any(
        text.startswith(("--tbe-", "--emb-", "--bench-")) for text in line.typed.values()
    )
    _read_training(line, "warning" if is_newer else "none")
    if line["tbe_config"]:
        _read_config(line)
    else:
        line.set("index_dtype", f"int{line['indices_dtype']}", "indices_dtype")
        _draw_dims(line, 4, as_torch=is_newer)
        _read_newer_shape(line, is_newer)
    _read_saved_batch(line)
    with_gradients = line["weighted_num_requires_grad"]
    if line.fields.get("weight_gradients") and with_gradients not in (
        0,
        line.fields.get("features"),
    ):
        line.refuse("weighted_num_requires_grad", "the weights of all tables get a gradient")
    if line["dense"] or line["emb_op_type"] == "dense":
        line.fields |= spec.DENSE | {"weights_dtype": "fp32", "output_dtype": "fp32"}
        for name in ("weights_precision", "output_dtype", "managed"):
            line.ignore(name, "FBGEMM's benchmark keeps the dense module in fp32, on the device")
    else:
        _read_location(line, has_cache=True)


def _read_config(line: _Line) -> None:
    """As in FBGEMM, it takes the place of the other flags of shape."""
    from embbench.sources.entries import Source  # imports NumPy

    path = Path(line["tbe_config"])
    line.files.append(line["tbe_config"])
    line.refuse("requests_data_file", "--tbe-config says what the batches are")
    line.fields |= dict.fromkeys(("name", "layout", "weighted", "weight_gradients"))
    with line.reading("tbe_config"):
        if path.is_file() and Source((path,)).top_level().get("weighted"):  # a pipe is read once
            line.fields["weight_gradients"] = True


def _read_newer_shape(line: _Line, is_newer: bool) -> None:
    fields, sigma = line.fields, line["tbe_batch_vbe_sigma"]
    if is_newer:
        if line["alpha"] > 1:
            line.refuse("alpha", "with the newer script's flags, use --tbe-indices-zipf Q S")
        line.set("heavy_hitters", [line["tbe_indices_hitters"] or []], "tbe_indices_hitters")
        offset, exponent = line["tbe_indices_zipf"] or (0.1, 0.1)
        # The other rows' ranks count on from the heavy hitters'.
        hottest = len(fields.get("heavy_hitters", [()])[0])
        line.set("zipf_offset", offset + hottest, "tbe_indices_zipf")
        line.set("zipf", exponent, "tbe_indices_zipf")
    if line["tbe_pooling_vl_dist"] == "uniform" and line["bag_size_sigma_list"]:
        line.refuse("tbe_pooling_vl_dist", "bag sizes are drawn only from a normal distribution")
    sizes = fields.get("batch_size", [0])
    if len(set(sizes)) > 1 or (line["batch_size_list"] and sigma is not None):
        _use_batch_sizes(line)
    elif sigma is not None:
        fields |= {"layout": "vbe", "batch_dist": line["tbe_batch_vbe_dist"]}
        line.set("ranks", line["tbe_batch_vbe_ranks"], "tbe_batch_vbe_ranks")
        if fields["batch_dist"] == "uniform":  # FBGEMM takes B and sigma for the bounds
            if sigma < sizes[0]:
                line.refuse("tbe_batch_vbe_sigma", "as an upper bound, it is below the batch size")
            fields["batch_size"] = (sizes[0] + sigma) / 2
            sigma = math.sqrt(abs((sigma - sizes[0] + 1) ** 2 - 1) / 12)
        line.set("batch_std", sigma, "tbe_batch_vbe_sigma")


def _read_inference(line: _Line) -> None:
    _draw_dims(line, 8)
    _read_saved_batch(line)
    line.fields |= {"index_dtype": "int32", "stochastic_rounding": False}
    for name, usual in _FP8_FORMAT.items():
        if line.fields.get("weights_dtype") == "fp8" and line[name] != usual:
            line.refuse(name, "fp8 rows always have 4 exponent bits and a bias of 7")


def _nbit_cpu(line: _Line) -> None:
    _read_inference(line)
    line.device = "cpu" if line.device == "auto" else line.device
    for name in ("copies", "num_threads"):
        if line[name] != "1":
            line.refuse(name, "one copy runs, on as many threads as --threads says")


def _nbit_device(line: _Line) -> None:
    _read_inference(line)
    _read_bounds_check(line, "none")
    _read_location(line, has_cache=False)


@dataclass(frozen=True)
class _Script:
    what_it_times: str
    example: str
    flags: Sequence[_ScriptFlag]
    read: Callable[[_Line], None]
    defaults: Mapping[str, object] = field(default_factory=dict)
    is_inference: bool = False


_SCRIPTS = {
    "vbe": _Script(
        "the training module with a batch size for each table, on one rank",
        "--num-tables 2 --batch-size-list 8,2 --embedding-dim-list 8 --bag-size-list 5 "
        "--num-embeddings-list 99",
        (
            _TABLES,
            _BATCH_LIST,
            *_TABLE_LISTS,
            _list("--alpha-list", "Zipf exponent of each table; 1 or less is uniform.", "zipf"),
            *_TRAINING,
            _ScriptFlag("--managed --emb-location", default="device"),
            *_unlisted(
                "--merge-output-num-ranks --merge-output-num-tbe-ops",
                "--merge-output --print-kernel-summary",
            ),
        ),
        _vbe,
        {"num_tables": None},
    ),
    "device": _Script(
        "the training module, with the flags of either script of that name",
        "--num-tables 4 --batch-size 64 --alpha 1.15",
        (
            *_EQUAL_TABLES,
            *_TABLE_LISTS,
            _BATCH_LIST,
            *_TRAINING,
            _LOCATION,
            _ROW_WISE,
            *_DEVICE_ONLY,
        ),
        _device,
    ),
    "device-with-spec": _Script(
        "the training module on one fixed batch, with a shape for each table",
        "--num-embeddings-list 300,700 --embedding-dim-list 8,16 --bag-size-list 3,10",
        (*_TABLE_LISTS, *_BATCH, *_TRAINING, _LOCATION, _ROW_WISE),
        _device_with_spec,
        {"num_embeddings_list": "100000", "embedding_dim_list": "128", "bag_size_list": "20"},
    ),
    "nbit-cpu": _Script(
        "the inference module on the CPU, on one fixed batch with int32 indices",
        "--num-tables 4 --batch-size 64 --weights-precision int8",
        (
            *_INFERENCE,
            *_unlisted(
                "--managed --copies --num-threads --start-script --end-script",
                "--stoc --row-wise --no-row-wise --index-remapping --sweep",
            ),
        ),
        _nbit_cpu,
        is_inference=True,
    ),
    "nbit-device": _Script(
        "the inference module on one fixed batch with int32 indices",
        "--num-tables 4 --batch-size 64 --weights-precision int8",
        (
            *_INFERENCE,
            *_ON_A_DEVICE,
            _LOCATION,
            _ScriptFlag("--pruning-ratio", type=float),
            *_unlisted(
                "--pruning-hash-load-factor --runs-of-iters --warmup-ms",
                "--use-array-for-index-remapping --check-median --report-aibench --run-reference",
            ),
        ),
        _nbit_device,
        {"warmup_runs": 2},
        is_inference=True,
    ),
}


class ScriptCommand(ClickCommand):
    ignore_unknown_options = allow_extra_args = True  # so that they are refused with the others

    def __init__(self, name: str) -> None:
        self._script = script = _SCRIPTS[name]
        self._flags = (*script.flags, *_EVERY_SCRIPT)
        measuring = MeasureOptions(("fbgemm",), settings=Settings(time_s=0, cache="warm"))
        dtypes = {"weights_precision": "fp32", "output_dtype": "fp32"}
        if script.is_inference:
            measuring = replace(measuring, backends=("fbgemm-nbit",), phases=("forward",))
            dtypes = {"weights_precision": "int4", "output_dtype": "fp16"}
        taken = {spelling for flag in self._flags for spelling in flag.opts}
        self._overrides = [flag for flag in field_flags(hidden=True) if flag.opts[0] not in taken]
        command = replace(
            catalog.run,
            examples=[script.example],
            sources=None,
            options=[OptionGroup(measuring, "Measuring", without=("case",))],
            common=" ".join(flag.opts[0] for flag in self._flags[:6]),
        )
        super().__init__(name, command, [*self._flags, *self._overrides])
        self.context_settings = {"default_map": dtypes | dict(script.defaults)}
        self.help = (
            f"`run`, with the flags of FBGEMM's {name} benchmark.\n\n"
            f"It times {script.what_it_times}. Flags that would not change the work are accepted, "
            "and those that embbench cannot follow are refused. The workload flags of `run`, such "
            "as --max-rows, work here too."
        )

    def run(self, ctx: click.Context, front: Front, parsed: list[Any]) -> int:
        (measuring,) = parsed
        line = _Line(ctx, self._flags, self.typed)
        _read_plain_flags(line)
        self._script.read(line)
        if line.refused:
            reasons = "; ".join(f"{typed} ({why})" for typed, why in line.refused.items())
            raise UserError(f"`{ctx.command_path}` cannot follow {reasons}")
        for name, instead in _NOT_DONE.items():
            line.ignore(name, instead)
        for remark in line.remarks:
            front.say(remark, "warning")
        settings = replace(
            measuring.settings,
            device=line.device,
            min_samples=math.ceil(line["iters"] / measuring.settings.processes),
            warmup_calls=line["warmup_runs"],
        )
        if line["flush_gpu_cache_size_mb"] and not ctx.params["cache"]:
            settings = replace(settings, cache="auto")  # FBGEMM too flushes only on a GPU
        overrides = [(str(flag.name), ctx.params[str(flag.name)]) for flag in self._overrides]
        fields = {name: v for name, v in (*line.fields.items(), *overrides) if v is not None}
        sources = WorkloadOptions(line.files, fields)
        return catalog.run.run(front, sources, replace(measuring, settings=settings))
