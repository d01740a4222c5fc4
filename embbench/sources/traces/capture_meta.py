"""What a capture's file says of itself, as JSON under the key `meta`."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from embbench.errors import UserError
from embbench.formats import CAPTURE_FORMAT, VERSIONS, check_version
from embbench.workload.values import label, listed, whole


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
        return cls(str(job.get("run")), started_ns, steps, bool(job.get("trains")), origins)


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
    def parse(cls, text: object) -> Self | None:
        """None for a file that is no capture. The earliest have only the first two keys.

        The checks are by hand because workers read captures, and they may not import msgspec.
        """
        try:
            meta = json.loads(str(text))
        except (ValueError, RecursionError):
            return None
        if not isinstance(meta, dict) or meta.get("format") != CAPTURE_FORMAT:
            return None
        check_version("capture", meta.get("version"))
        try:
            place = meta.get("place", {})
            names = [str(place.get(key, "")) for key in ("module", "short_module")]
            numbers = [place.get(key) for key in ("rank", "world_size", "modules")]
            rank, world_size, modules = (
                None if number is None else whole()(number) for number in numbers
            )
            tag = str(place.get("tag", ""))
            idle_ranks = listed(whole(), may_be_empty=True)(place.get("idle_ranks", []))
            return cls(
                dict(meta.get("fields", {})),
                bool(meta.get("statistics_only")),
                CapturePlace(names[0], names[1], rank, world_size, modules, tag, idle_ranks),
                {key: label(note) for key, note in meta.get("notes", {}).items()},
                listed(label, may_be_empty=True)(meta.get("table_dtypes", [])),
                bool(meta.get("is_inference")),
                job=CapturedJob.parse(meta["job"]) if meta.get("job") else None,
            )
        except (AttributeError, TypeError, ValueError):
            raise UserError(
                "the capture is damaged: its meta is not as embbench writes it"
            ) from None
