"""What a capture's file says of itself, as JSON under the key `meta`."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from embbench.errors import UserError
from embbench.formats import CAPTURE_FORMAT, VERSIONS, check_version
from embbench.workload.values import boolean, label, listed, whole

# Each key is followed by the number of the first step in that array.
CALLS_KEY = "calls/"  # a row for each call: its step and its lookups
SIZES_KEY = "sizes/"  # a matrix for each call


@dataclass(frozen=True)
class CapturePlace:
    module: str = ""  # the module's path in the model, as the file's name has it
    short_module: str = ""  # a shorter path, for the workload's name
    rank: int | None = None
    world_size: int | None = None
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
    rows: int
    dim: int
    first_row: int | None  # of the shard; None for a data-parallel copy
    first_column: int = 0


@dataclass(frozen=True)
class CapturedJob:
    """What version 2 adds."""

    run: str = ""  # a token that the files of one capture share
    started_ns: int = 0
    steps: int = 0  # that the job had taken when the file was written
    trains: bool = True
    origins: tuple[FeatureOrigin, ...] = ()  # for each feature, if TorchRec sharded the model

    @classmethod
    def parse(cls, job: dict[str, Any]) -> Self:
        origins = tuple(
            FeatureOrigin(
                label(origin.get("feature")),
                label(origin.get("table")),
                whole(1)(origin.get("rows")),
                whole(1)(origin.get("dim")),
                None if origin.get("first_row") is None else whole()(origin["first_row"]),
                whole()(origin.get("first_column", 0)),
            )
            for origin in job.get("origins", ())
        )
        started_ns, steps = whole(0, 2**63)(job.get("started_ns")), whole(1)(job.get("steps"))
        return cls(label(job["run"]), started_ns, steps, boolean(job["trains"]), origins)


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
        with _checking():
            document = json.loads(text)
            version = document["version"]
        check_version("capture", version)
        with _checking():
            meta = cls._parse(document)
            if has_steps != bool(meta.job):
                raise ValueError
            if meta.table_dtypes or meta.job:
                meta._check_counts()
        return meta

    @classmethod
    def _parse(cls, meta: dict[str, Any]) -> Self:
        """The earliest captures have only a format, a version, fields and `statistics_only`.

        The checks are by hand because workers read captures, and they may not import msgspec.
        """
        place = meta.get("place", {})
        module, short_module, tag = (
            str(place.get(key, "")) for key in ("module", "short_module", "tag")
        )
        numbers = [place.get(key) for key in ("rank", "world_size", "modules")]
        rank, world_size, modules = (
            None if number is None else whole()(number) for number in numbers
        )
        idle_ranks = listed(whole(), may_be_empty=True)(place.get("idle_ranks", []))
        return cls(
            dict(meta["fields"]),
            boolean(meta.get("statistics_only", False)),
            CapturePlace(module, short_module, rank, world_size, modules, tag, idle_ranks),
            {key: label(note) for key, note in meta.get("notes", {}).items()},
            listed(label, may_be_empty=True)(meta.get("table_dtypes", [])),
            boolean(meta.get("is_inference", False)),
            job=CapturedJob.parse(meta["job"]) if meta.get("job") else None,
        )

    def _check_counts(self) -> None:
        feature_tables, place = self.fields["feature_tables"], self.place
        origins = self.job.origins if self.job else ()
        tables = {len(self.fields["rows"]), len(self.fields["dim"]), len(self.table_dtypes)}
        if tables != {max(feature_tables) + 1} or len(origins) not in (0, len(feature_tables)):
            raise ValueError
        if place.world_size is not None and (place.rank or 0) >= place.world_size:
            raise ValueError


@contextmanager
def _checking() -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise UserError("the capture is damaged: its meta is not as embbench writes it") from None
