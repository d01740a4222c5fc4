"""A file of batches as a WORKLOAD. Its batches are read later, as flags say how to divide them."""

from pathlib import Path

from embbench.sources.entries import Reader, Source, WorkloadEntry, named_after
from embbench.sources.traces.capture_meta import CapturePlace
from embbench.sources.traces.trace_files import holds_batches, read_capture_meta
from embbench.workload.build import Fields
from embbench.workload.values import label


def _read(source: Source, changes: Fields) -> list[WorkloadEntry]:
    meta = read_capture_meta(source.path)
    name = short_name(source.path, meta.place if meta else CapturePlace())
    return [WorkloadEntry({"name": name, "trace": str(source.path)})]


def short_name(path: Path, place: CapturePlace) -> str:
    stem = named_after(path)
    return label(
        stem.replace(f".{place.module}", f".{place.short_module}") if place.module else stem
    )


READER = Reader(lambda source: holds_batches(source.path), _read)
