"""What a capture's file says of itself, as JSON under the key `meta`."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, Self

import msgspec

from embbench.backends.registry import INFERENCE_BACKEND
from embbench.errors import UserError
from embbench.formats import CAPTURE_FORMAT, VERSIONS, check_version
from embbench.notes.inputs import InputNote
from embbench.notes.note import Note
from embbench.workload.build import Fields
from embbench.workload.spec import BOUNDS_CHECK_MODES, DENSE, DTYPE_BITS, Workload
from embbench.workload.values import MAX_COUNT

# Each key is followed by the number of the first step in that array.
CALLS_KEY = "calls/"  # a row for each call: its step and its lookups
SIZES_KEY = "sizes/"  # a matrix for each call
Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_COUNT)]
Size = Annotated[int, msgspec.Meta(ge=1, le=MAX_COUNT)]
_FIXED_WORDINGS = {
    "global decay": InputNote.CAPTURED_GLOBAL_DECAY,
    "output_dtype": InputNote.CAPTURED_OUTPUT,
    "remapping": InputNote.CAPTURED_REMAPPING,
}
_READ_AS_FIELDS = ("bounds check", "weights_dtype", "dense")


@dataclass(frozen=True)
class CapturePlace:
    module: str = ""  # the module's path in the model, as the file's name has it
    short_module: str = ""  # a shorter path, for the workload's name
    rank: Count | None = None
    world_size: Size | None = None
    modules: int | None = None  # how many the rank's model holds, recorded or not
    tag: str = ""  # which of the module's calls, such as "eval" or "call2"
    idle_ranks: tuple[int, ...] = ()  # that hold no table, and so write no file

    @property
    def name_ending(self) -> str:
        """What the file's name has between the capture's own name and .npz."""
        parts = [self.module, self.tag, "" if self.rank is None else f"rank{self.rank}"]
        return "".join(f".{part}" for part in parts if part)


@dataclass(frozen=True)
class FeatureOrigin:
    """A feature of a module, and the whole table of which the module holds a shard."""

    feature: str
    table: str
    rows: Size
    dim: Size
    first_row: Count | None  # of the shard; None for a data-parallel copy
    first_column: Count = 0
    # Since 0.4. A mean table's row shards sum, so its module does not show the pooling.
    sharding: str | None = None
    pooling: str | None = None


@dataclass(frozen=True)
class CapturedJob:
    """What version 2 adds."""

    run: str = ""  # a token that the files of one capture share
    started_ns: int = 0
    steps: Count = 0  # that the job had taken when the file was written
    trains: bool = True
    origins: tuple[FeatureOrigin, ...] = ()  # for each feature, if TorchRec sharded the model
    replica: tuple[Count, ...] = ()  # the ranks that the module is sharded over, if not all


@dataclass(frozen=True)
class CaptureMeta:
    fields: dict[str, Any]
    statistics_only: bool = False
    place: CapturePlace = field(default_factory=CapturePlace)
    notes: dict[str, str] = field(default_factory=dict)  # by the field that overrules each
    table_dtypes: tuple[str, ...] = ()
    is_inference: bool = False
    job: CapturedJob | None = field(default=None, kw_only=True)

    def to_json(self) -> str:
        return json.dumps({"format": CAPTURE_FORMAT, "version": VERSIONS["capture"]} | asdict(self))

    @classmethod
    def of(cls, arrays: Mapping[Any, Any]) -> Self | None:
        """None for a file that is no capture."""
        text = str(arrays.get("meta"))
        has_steps = any(str(key).startswith((CALLS_KEY, SIZES_KEY)) for key in arrays)
        if CAPTURE_FORMAT not in text and not has_steps:
            return None
        with suppress(msgspec.MsgspecError, LookupError, RecursionError, TypeError):
            document = msgspec.json.decode(text)
            check_version("capture", document["version"])
            meta = msgspec.convert(document, cls)
            if has_steps == bool(meta.job) and meta._counts_agree():
                return meta
        raise UserError("the capture is damaged: its meta is not as embbench writes it")

    def _counts_agree(self) -> bool:
        if not (self.table_dtypes or self.job):  # the earliest captures have only their fields
            return True
        feature_tables, place, job = self.fields["feature_tables"], self.place, self.job
        tables = {len(self.fields["rows"]), len(self.fields["dim"]), len(self.table_dtypes)}
        ranks = (place.rank or 0, *(job.replica if job else ()))
        return (
            tables == {max(feature_tables, default=0) + 1}
            and len(job.origins if job else ()) in (0, len(feature_tables))
            and (place.world_size is None or max(ranks) < place.world_size)
        )

    def settings(self, features: Sequence[int]) -> tuple[Fields, list[Note]]:
        """For some features or all: the fields that it holds only in words or table by table, and
        notes on what the module did that no workload can. Those decline the phases affected.
        """
        fields, notes = self._row_type(features)
        if mode := re.search(r"mode ([0-6])\b", self.notes.get("bounds check", "")):
            fields["bounds_check_mode"] = BOUNDS_CHECK_MODES[int(mode[1])]
        if "dense" in self.notes:
            fields |= DENSE | {"bounds_check_mode": Workload.bounds_check_mode}  # it has no mode
        optimizer = self.fields.get("optimizer")
        for key, text in self.notes.items():
            notes += substitute_notes(key, text, optimizer or Workload.optimizer)
        if not self.table_dtypes and not optimizer:  # the earliest captures have no notes
            fact = "The module's optimizer is one that embbench lacked at capture"
            notes.append(InputNote.CAPTURED_OPTIMIZER.note(fact=fact, nearest=Workload.optimizer))
        if self.job and not self.job.trains and not self.is_inference:
            notes.append(InputNote.NOT_TRAINED.note())
        return fields, notes

    def _row_type(self, features: Sequence[int]) -> tuple[Fields, list[Note]]:
        """The inference module's tables may differ in type, and a workload's may not."""
        if not self.table_dtypes:
            return {}, []
        tables = self.fields["feature_tables"]
        features_of = defaultdict(list)
        for feature in features or range(len(tables)):
            features_of[self.table_dtypes[tables[feature]]].append(str(feature))
        known = [dtype for dtype in features_of if dtype in DTYPE_BITS]
        nearest = max(known, key=lambda dtype: len(features_of[dtype]), default="fp16")
        if list(features_of) == [nearest]:
            return {"weights_dtype": nearest}, []
        advice = "".join(
            f" --select-features {','.join(features_of[dtype])} replays the {dtype} tables alone."
            for dtype in known
        )
        dtypes = " and ".join(sorted(features_of))
        note = InputNote.CAPTURED_DTYPES.note(dtypes=dtypes, nearest=nearest, advice=advice)
        return {"weights_dtype": nearest}, [note]

    def how_to_run(self) -> dict[str, Any]:
        """The backends and phases of a replay, where they are not the default ones."""
        if self.is_inference:
            return {"backends": (INFERENCE_BACKEND,), "phases": ("forward",)}
        return {"phases": ("forward",)} if self.job and not self.job.trains else {}


def substitute_notes(key: str, text: str, optimizer: str) -> Iterator[Note]:
    """Before 0.3, a text goes on after a semicolon to say what was replayed in its place."""
    fact = text.partition(";")[0]
    if key in _FIXED_WORDINGS:
        yield _FIXED_WORDINGS[key].note()
    elif key == "optimizer":
        yield InputNote.CAPTURED_OPTIMIZER.note(fact=fact, nearest=optimizer)
    elif key == "placement":
        yield InputNote.OTHER_PLACEMENT.note(tables=fact)
    elif key == "optimizer extras":  # of captures before 0.3, which name them without their values
        if "gradient_clipping" in text:
            yield InputNote.CAPTURED_CLIPPING.note()
        if "weight_decay" in text and optimizer in ("rowwise-adagrad", "adam"):
            yield InputNote.CAPTURED_DECAY.note()
        if "max_norm" in text and optimizer == "rowwise-adagrad":
            fact = "The module's optimizer has a max_norm, which embbench lacks"
            yield InputNote.CAPTURED_OPTIMIZER.note(fact=fact, nearest=optimizer)
    elif key not in _READ_AS_FIELDS:
        yield InputNote.CAPTURE.note(sentence=text)
