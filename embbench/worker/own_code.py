"""Keeps a git: side to its own commit's code, however the user's working tree is installed.

It is loaded before torch or any kernel, and imports neither.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType

from embbench.errors import UserError

_INSTALLED = ("site-packages", "dist-packages")  # a virtual environment may lie in the tree
_refused: dict[str, str] = {}  # why, by module


def keep_to(checkout: Path, working_tree: Path) -> None:
    finder = _Redirect(checkout, working_tree)
    paths = []
    for entry in sys.path:
        if (counterpart := finder.counterpart(entry)) is not None:
            paths.append(str(counterpart))
        paths.append(entry)
    sys.path[:] = paths
    sys.meta_path.insert(0, finder)


def check_imports() -> None:
    """A library may have swallowed a refusal, and gone on with a slower fallback."""
    for name in filter(None, os.environ.get("EMBBENCH_CHANGED_PACKAGES", "").split(",")):
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and not file.startswith(os.environ["EMBBENCH_CHECKOUT"]) and name != "embbench":
            _refused[name] = (
                f"the package {name} differs between the commits, but an installed copy of it is "
                "imported; install it as editable, or put the worktree's on the path with --build"
            )
    for reason in _refused.values():
        raise UserError(reason)


class _Redirect:
    """Asks the other finders, and turns what they find in the working tree into the commit's."""

    def __init__(self, checkout: Path, working_tree: Path) -> None:
        self._checkout = checkout
        self._working_tree = working_tree

    def counterpart(self, location: str) -> Path | None:
        path = Path(location).resolve()
        if not path.is_relative_to(self._working_tree) or path.is_relative_to(self._checkout):
            return None
        relative = path.relative_to(self._working_tree)
        pythons = (Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix))
        is_pythons_own = any(
            path.is_relative_to(prefix) and self._working_tree in prefix.parents
            for prefix in pythons
        )
        if is_pythons_own or any(folder in relative.parts for folder in _INSTALLED):
            return None
        return self._checkout / relative

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] == "embbench":  # the harness is the same for both sides
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or not spec.has_location or spec.origin is None:
            return spec  # a namespace package's modules come through here one by one
        if (own := self.counterpart(spec.origin)) is None:
            return spec
        if own.exists():
            return spec_from_file_location(name, own)
        _refused[name] = (
            f"the module {name} would come from the working tree, since this commit has no "
            f"{own.relative_to(self._checkout)}; commit it, or make it with --build"
        )
        raise ModuleNotFoundError(_refused[name], name=name)
