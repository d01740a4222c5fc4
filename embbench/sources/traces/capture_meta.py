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


@dataclass(frozen=True)
class CaptureMeta:
    fields: dict[str, Any]
    statistics_only: bool = False
    place: CapturePlace = field(default_factory=CapturePlace)
    notes: dict[str, str] = field(default_factory=dict)  # by the field that overrules each
    table_dtypes: tuple[str, ...] = ()
    is_inference: bool = False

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
            return cls(
                dict(meta.get("fields", {})),
                bool(meta.get("statistics_only")),
                CapturePlace(names[0], names[1], rank, world_size, modules),
                {key: label(note) for key, note in meta.get("notes", {}).items()},
                listed(label, may_be_empty=True)(meta.get("table_dtypes", [])),
                bool(meta.get("is_inference")),
            )
        except (AttributeError, TypeError, ValueError):
            raise UserError(
                "the capture is damaged: its meta is not as embbench writes it"
            ) from None
