"""What every reader shares: it is given a `Source`, and returns an entry for each workload."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from embbench.errors import blaming
from embbench.lists import first_few, grouped
from embbench.notes import InputNote, Note
from embbench.sources.documents import KIND_BY_SUFFIX, MAX_TEXT_BYTES, parse_document
from embbench.sources.options import Reading
from embbench.sources.traces.archives import load_saved
from embbench.sources.traces.trace import Trace
from embbench.system.privacy import file_name
from embbench.textfile import content_suffix, read_text
from embbench.workload.model import Model
from embbench.workload.spec import Fields, Workload, flag
from embbench.workload.summary import NO_MODEL, ModelPart
from embbench.workload.values import label

T = TypeVar("T")
_DEFAULTS = {  # as a note words them
    "rows": f"{Workload.rows[0]:,} rows in each table",
    "dim": f"dim {Workload.dim[0]}",
    "bag_size": f"{Workload.bag_size[0]:g} ids in each bag",
    "bag_std": "bags of even size",
    "zipf": "uniform ids",
    "pooling": "sum pooling",
    "weights_dtype": "fp32 rows",
    "output_dtype": "fp32 output",
    "optimizer": "rowwise Adagrad",
    "bounds_check_mode": "warning as the bounds check",
    "weight_gradients": "no gradient for the per-sample weights",
    "max_gradient": "no clipping",
    "weight_decay": "no weight decay",
}
_RANK_IN_NAME = re.compile(r"(?<![a-z])(?<!node_)rank[_.=-]?(\d{1,9})(?!\d)")
_PROCESS_IN_NAME = re.compile(r"(?<![a-z])(?:trainer|worker|process|gpu)[_.=-]?(\d{1,9})(?!\d)")


@dataclass(frozen=True)
class Source:
    """The files or folders that are read together. The properties are those of the first.

    Text is read and parsed once, however many readers look at it.
    """

    paths: tuple[Path, ...]
    reading: Reading = Reading()
    prefix: str = ""  # of its models' names, where other sources have the same names
    _decoded: dict[object, Any] = field(default_factory=dict, compare=False)

    def once(self, decode: Callable[..., T], *arguments: object) -> T:
        """`decode(self, *arguments)`, which is remembered."""
        if (key := (decode, *arguments)) not in self._decoded:
            self._decoded[key] = decode(self, *arguments)
        decoded: T = self._decoded[key]
        return decoded

    @property
    def path(self) -> Path:
        return self.paths[0]

    @cached_property
    def place(self) -> Path:
        """What a message blames: the file, or the folder that several files share."""
        return Path(os.path.commonpath(self.paths))

    def of_file(self, path: Path) -> "Source":
        """One of its files."""
        return self if path == self.place else Source((path,))

    def blaming(self, path: Path) -> AbstractContextManager[None]:
        """A lone file needs no name, since the source's place is blamed already."""
        return nullcontext() if path == self.place else blaming(path.relative_to(self.place))

    @property
    def job_name(self) -> str:
        if len(self.paths) == 1 and not self.path.is_dir():
            return named_after(self.path)
        # The logs of ranks are named by what they share, such as "train" of train.rank0.log.
        names = [file_name(str(path.relative_to(self.place))) for path in self.paths]
        shared = os.path.commonprefix(names)  # noqa: RUF071
        shared = shared.rstrip("0123456789._-").removesuffix("rank").rstrip("._-")
        return label(shared or file_name(self.place.resolve().name) or "job")

    @property
    def model_name(self) -> str:
        return label(file_name(self.path.name).lstrip(".").partition(".")[0] or "model")

    @property
    def is_document(self) -> bool:
        return content_suffix(self.path) in KIND_BY_SUFFIX

    @cached_property
    def text(self) -> str:
        return read_text(self.path, MAX_TEXT_BYTES)

    @cached_property
    def document(self) -> Any:
        return parse_document(self.text, content_suffix(self.path))

    @cached_property
    def saved(self) -> Any:
        """What torch or NumPy saved in it."""
        return load_saved(self.path)

    def top_level(self) -> dict[str, Any]:
        """A document's keys and their values. Any other text has none."""
        return self.document if self.is_document and isinstance(self.document, dict) else {}


@dataclass(frozen=True)
class WorkloadEntry:
    """One kernel call, or one model's whole tables, as a file has it."""

    fields: Fields
    # What the file says in place of --backend, --phase and --sweep.
    backends: tuple[str, ...] = ()
    phases: tuple[str, ...] = ()
    sweeps: tuple[str, ...] = ()
    swept: dict[str, str] = field(default_factory=dict)  # one combination of those sweeps
    notes: tuple[Note, ...] = ()
    part: ModelPart = NO_MODEL
    # Of a profile's calls that share one module's tables: that module, and the kind of call.
    shared_module: tuple[str, str] | None = None
    has_sizes_alone: bool = False  # and says nothing of tables or ids
    is_typed: bool = False  # as flags, so its defaults need no note
    trace: Trace | None = None  # the file that `fields` name
    settled: frozenset[str] = frozenset()  # flags that the reader has worked into the fields
    # If these are a model's whole tables. Its `whole` only names them, until it is chosen.
    model: Model | None = None
    joined: Callable[[], "WorkloadEntry"] | None = None  # of a captured call: its model's tables


@dataclass(frozen=True)
class Reader:
    """`read` gets the flags too, for the facts that its format leaves open. It is called for each
    value of a sweep, so it decodes its files through `Source.once`.
    """

    takes: Callable[[Source], bool]
    read: Callable[[Source, Fields], list[WorkloadEntry]]


def named_after(path: Path) -> str:
    """A workload's name, where its file gives none."""
    return label(Path(file_name(path.name).removesuffix(".gz")).stem)


def rank_in_path(path: Path) -> int | None:
    """As in rank3.log, worker3.log, 3.log, rank_3/train.log, and torchrun's 3/stdout.log."""
    name, folder = path.name.lower(), path.absolute().parent.name.lower()
    bare = folder if name.startswith(("stdout", "stderr")) else name.partition(".")[0]
    match = (
        _RANK_IN_NAME.search(name)
        or _RANK_IN_NAME.fullmatch(folder)
        or _PROCESS_IN_NAME.search(name)
        or _PROCESS_IN_NAME.fullmatch(folder)
        or re.fullmatch(r"r?(\d{1,4})", bare)
    )
    return int(match[1]) if match else None


def lacking_note(source: str, flags: Fields, *defaults: str, **others: str) -> tuple[Note, ...]:
    """One note on the fields that `source` does not give, and no flag has supplied.

    Some stand at their `defaults`. Of the `others`, a phrase says what is assumed.
    """
    assumed = {name: _DEFAULTS[name] for name in defaults} | others
    lacking = [f"{text} ({flag(name)})" for name, text in assumed.items() if name not in flags]
    if not lacking:
        return ()
    return (InputNote.NOT_IN_FILE.note(source=source, assumptions="; ".join(lacking)),)


def missing_ranks(present: Collection[int], world_size: int) -> list[Note]:
    missing = list(islice((rank for rank in range(world_size) if rank not in present), 6))
    note = InputNote.MISSING_RANKS.note(
        count=world_size - len(present), world_size=world_size, ranks=first_few(missing)
    )
    return [note] if missing else []


def joined_by_job(
    groups: Sequence[tuple[str, ...]],
    files: list[str],
    are_one_job: Callable[[list[str]], bool],
    name_pattern: Callable[[str], object],
) -> list[tuple[str, ...]]:
    """The groups of WORKLOAD arguments, with those of `files` that are one job's put together.

    If they are not all of one job, the files whose names have the same pattern are tried together.
    """
    jobs = (
        [files]
        if are_one_job(files)
        else filter(are_one_job, grouped(files, name_pattern).values())
    )
    job_of = {file: tuple(job) for job in jobs for file in job}
    joined = [(group[0], job_of.get(group[0], group)) for group in groups]
    return [job for first, job in joined if first == job[0]]
