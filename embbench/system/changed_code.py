"""The importable names whose code may differ between two commits."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from embbench.system.git import git

_COMPILED = (".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".h", ".hpp", ".hip", ".pyx", ".rs")
_BUILD_FILES = ("CMakeLists.txt", "setup.py")


def changed_names(working_tree: Path, commits: Sequence[str], checkout: Path) -> list[str]:
    """Top-level packages, and single modules as NAME.py. A single commit is compared with the
    working tree.
    """
    names: set[str] = set()
    changed = _files(working_tree, "diff", "--name-only", "-z", *commits, "--")
    for file in changed:
        names.update(_name_of(checkout, file))
    submodules = [checkout / file for file in changed if (checkout / file).is_dir()]
    for submodule in submodules:
        names.update(_names_in(submodule))
    if submodules or any(file.suffix in _COMPILED or file.name in _BUILD_FILES for file in changed):
        # The changed file may be built into any of the packages.
        names.update(_packages_in(checkout))
    return sorted(name for name in names if _is_importable(name.removesuffix(".py")))


def _files(folder: Path, *arguments: str) -> list[Path]:
    return [Path(name) for name in (git(folder, *arguments) or "").split("\0") if name]


def _name_of(root: Path, file: Path) -> Iterator[str]:
    packages = [folder for folder in file.parents[:-1] if (root / folder / "__init__.py").exists()]
    if packages:
        yield packages[-1].name
    elif file.suffix == ".py":
        yield file.name


def _names_in(submodule: Path) -> Iterator[str]:
    if (submodule / "__init__.py").exists():
        yield submodule.name
    if (submodule / ".git").exists():
        for file in _files(submodule, "ls-files", "-z", "*.py"):
            yield from _name_of(submodule, file)


def _packages_in(root: Path) -> Iterator[str]:
    for file in _files(root, "ls-files", "-z", "*/__init__.py"):
        yield from _name_of(root, file)


def _is_importable(name: str) -> bool:
    return name.isidentifier() and name not in sys.stdlib_module_names
