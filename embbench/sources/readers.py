"""The table of readers, which says which one takes which file."""

from embbench.sources import reports, specs
from embbench.sources.captures import folder as capture_folder
from embbench.sources.entries import Reader, Source
from embbench.sources.fbgemm_config import reader as fbgemm_config
from embbench.sources.kineto import kernel_calls as kineto
from embbench.sources.planner import kernel_calls as planner
from embbench.sources.sizes import files as size_files
from embbench.sources.sizes import reporter_folder
from embbench.sources.traces import reader as traces

# The first that takes a source reads it, so a narrow reader goes above a broad one.
_READERS = (
    size_files.ARRAYS_READER,  # .npy, and a .pt or .npz of sizes alone
    capture_folder.READER,  # a capture's folder or files, or the folders of one job's hosts
    reporter_folder.READER,
    kineto.FILES_READER,  # several profiles, or their folder
    size_files.FILES_READER,  # any other folder, several files of one job, and Parquet
    traces.READER,  # .pt, .pt.gz and .npz; the readers below see only text files
    kineto.READER,
    planner.READER,
    size_files.READER,  # a matrix in a document, and any text that is no document
    reports.READER,
    fbgemm_config.READER,
    specs.READER,  # any other document
)


def reader_for(source: Source, *, is_for_a_plan: bool = False) -> Reader:
    reader = next(reader for reader in _READERS if reader.takes(source))
    if is_for_a_plan and reader is capture_folder.READER:
        return capture_folder.JOINING_READER
    return reader
