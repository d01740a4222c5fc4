"""Lets a worker find the user's kernels: the caller's, or those of a git: side's commit.

It is loaded before torch or any kernel, and imports neither.
"""

import mmap
import os
import pkgutil
import random
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from embbench import backends
from embbench.worker import own_code

_padding: list[object] = []


def before_harness_imports() -> None:
    if checkout := os.environ.get("EMBBENCH_CHECKOUT"):
        own_code.keep_to(Path(checkout), Path(os.environ["EMBBENCH_WORKING_TREE"]))
        os.chdir(os.environ["EMBBENCH_FOLDER"])  # so that a relative path is the commit's too


def after_harness_imports() -> None:
    if checkout := os.environ.get("EMBBENCH_CHECKOUT"):
        # In embbench's own repository a git: side brings its kernels. The harness is the same for
        # both sides, and has been imported by now. Its folder leaves the path, so that a kernel
        # that the commit lacks fails to load.
        if (kernels := Path(checkout, "embbench", "backends")).is_dir():
            backends.__path__[:] = [str(kernels)]
    else:
        # For --backend module:name. They come last, so that they hide no installed package.
        callers_path = filter(None, os.environ.get("EMBBENCH_CALLER_PATH", "").split(os.pathsep))
        sys.path += [str(Path.cwd()), *callers_path]


def enter_side(variables: Mapping[str, str], import_path: Sequence[Path]) -> None:
    """Turn a worker of a server that both sides share into one side's."""
    _vary_memory_layout()
    os.environ.update(variables)
    tempfile.tempdir = None  # it remembers TMPDIR
    sys.path[:0] = map(str, import_path)
    before_harness_imports()
    after_harness_imports()


def _vary_memory_layout() -> None:
    """Every fork would otherwise put a side's objects and libraries at the same addresses. Lucky
    ones would then favour that side in every pair, and look like a real difference.
    """
    chance = random.SystemRandom()
    _padding.append(mmap.mmap(-1, chance.randint(1, 512) * mmap.PAGESIZE))
    _padding.extend(bytearray(int(2 ** chance.uniform(3, 13))) for _ in range(256))
    _padding.append(bytearray(chance.randrange(2**18)))


def replaces_loaded_modules(import_path: Sequence[Path]) -> bool:
    """Whether this side's commit has its own version of a module that the server has imported."""
    modules = {
        name: getattr(module, "__dict__", {}).get("__file__")
        for name, module in list(sys.modules.items())
        if not name.startswith("__") and name.partition(".")[0] != "embbench"
    }
    loaded = {name.partition(".")[0] for name in modules} | {"sitecustomize", "usercustomize"}
    if any(module.name in loaded for module in pkgutil.iter_modules(map(str, import_path))):
        return True
    folders = {Path(file).parent for file in modules.values() if file and os.path.isabs(file)}
    return any(own_code.in_commit(folder) != folder for folder in folders)
