"""FBGEMM and TorchRec are optional. A test that needs one is skipped where it is not installed.

Importing it says so, at the top of a file or within a test. A test whose workers or commands need
FBGEMM is marked `needs_fbgemm`.
"""

import traceback
from importlib.util import find_spec
from pathlib import Path

import pytest

import embbench

ABSENT = {name for name in ("fbgemm_gpu", "torchrec") if find_spec(name) is None}
HAS_FBGEMM = "fbgemm_gpu" not in ABSENT
_PACKAGE = Path(embbench.__file__).parent


def _skip_if_absent(error):
    """Any other part of embbench that imports one of them still fails its test."""
    if not isinstance(error, ModuleNotFoundError):
        return
    importer = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    may_import = importer.parent.name == "fbgemm" or not importer.is_relative_to(_PACKAGE)
    if may_import and (library := error.name.partition(".")[0]) in ABSENT:
        pytest.skip(f"needs {library}", allow_module_level=True)


class _Module(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            _skip_if_absent(error.__cause__)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return _Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if item.get_closest_marker("needs_fbgemm") and not HAS_FBGEMM:
        pytest.skip("needs fbgemm_gpu")
    try:
        return (yield)
    except ModuleNotFoundError as error:
        _skip_if_absent(error)
        raise


pytest_runtest_setup = pytest_runtest_call  # fixtures import them too
