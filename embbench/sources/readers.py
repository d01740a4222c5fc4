"""The table of readers, which says which one takes which file."""

from embbench.sources import captures, reports, specs
from embbench.sources.entries import Reader, Source
from embbench.sources.fbgemm_config import reader as fbgemm_config
from embbench.sources.kineto import kernel_calls as kineto
from embbench.sources.planner import reader as planner
from embbench.sources.sizes import files as size_files
from embbench.sources.sizes import reporter_folder

# The first that takes a source reads it, so a narrow reader goes above a broad one.
_READERS = (
    size_files.ARRAYS_READER,  # .npy, and a .pt or .npz of sizes alone
    captures.FOLDER_READER,  # a capture's folder or files, or the folders of one job's hosts
    reporter_folder.READER,
    kineto.FILES_READER,  # several profiles, or their folder
    size_files.FILES_READER,  # any other folder, several files of one job, and Parquet
    captures.FILE_READER,  # .pt, .pt.gz and .npz; the readers below see only text files
    kineto.READER,
    planner.READER,
    size_files.READER,  # a matrix in a document, and any text that is no document
    reports.READER,
    fbgemm_config.READER,
    specs.READER,  # any other document
)


def reader_for(source: Source) -> Reader:
    return next(reader for reader in _READERS if reader.takes(source))
