"""Folders where compilers keep what they have built, for one side of an `ab` alone.

Many of these caches go by a kernel's name or path and not by its source, so two commits that shared
one would load each other's binaries.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from embbench.system import scratch

_VARIABLES = (
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "PYTORCH_KERNEL_CACHE_PATH",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "CUPY_CACHE_DIR",
    "CUTE_DSL_CACHE_DIR",
    "CYTHON_CACHE_DIR",
    "NUMBA_CACHE_DIR",
    "TILELANG_CACHE_DIR",
    "TVM_FFI_CACHE_DIR",
    # For any other tool, and for a kernel that builds itself.
    "XDG_CACHE_HOME",
    "TMPDIR",
)
_IN_THE_HOME = (".cache", ".pyxbld")  # the second is that of Cython's pyximport


@contextmanager
def private_caches() -> Iterator[dict[str, str]]:
    """The variables that name them. They start empty, and are removed afterwards."""
    with scratch.folder() as root:
        folders = {name: Path(root, name.lower()) for name in _VARIABLES}
        for folder in folders.values():
            folder.mkdir()
        folders["HOME"] = _home_without_caches(Path(root, "home"))
        yield {name: str(folder) for name, folder in folders.items()}


def _home_without_caches(home: Path) -> Path:
    """For a tool that spells out ~/.cache. All else in the user's home is reached by links."""
    home.mkdir()
    with suppress(OSError, RuntimeError):  # there may be no home
        for entry in Path.home().absolute().iterdir():
            if entry.name not in _IN_THE_HOME:
                (home / entry.name).symlink_to(entry)
    return home
