"""Imports the backend that a target names: a class or a function, in a module or a file."""

import inspect
import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from operator import attrgetter
from pathlib import Path
from types import ModuleType

from embbench.backends.protocol import Backend
from embbench.backends.registry import file_of
from embbench.errors import UserError
from embbench.worker import users_code


def load_backend(target: str) -> type[Backend]:
    interpreted_kernels().clear()  # a worker may have run another backend before
    place, _, name = target.rpartition(":")
    if not (place and name):
        raise UserError(f"its entry point must be module:name, and is {target!r}")
    file = file_of(target)
    place = file.name if file else place  # the whole path must not reach a report
    try:
        module = _import_file(file) if file else import_module(place)
    except SystemExit as exiting:
        raise ImportError(f"{place} calls sys.exit({exiting.code!r}) as it is imported") from None
    try:
        kernel = attrgetter(name)(module)
    except AttributeError:
        kernel = None
    if not callable(kernel):
        raise UserError(
            f"--backend {place}:{name}: {place} has no function or subclass of embbench.Backend "
            f"named {name!r}"
        )
    if not (isinstance(kernel, type) and issubclass(kernel, Backend)):
        # A git: side of embbench itself brings its own adapters, so they are imported only now.
        from embbench.backends.function import backend_of

        return backend_of(kernel, f"--backend {place}:{name}")
    for method in ("unsupported", "scratch_bytes", "extra_work", "caveats"):
        if not isinstance(inspect.getattr_static(kernel, method), classmethod | staticmethod):
            raise UserError(f"--backend {place}:{name}: {name}.{method} must be a @classmethod")
    for choices in ("weights_dtypes", "poolings", "optimizers", "placements", "honours"):
        # A string would also admit its parts, as "rowwise-adagrad" would "adagrad".
        if isinstance(text := getattr(kernel, choices, ()), str):
            raise UserError(
                f'--backend {place}:{name}: {name}.{choices} is a string; write ("{text}",)'
            )
    return kernel


def interpreted_kernels() -> dict[object, object]:
    """The Triton kernels that its interpreter has run. Defining one does not list it, so a library
    that only holds some, as FBGEMM does, is still timed.
    """
    interpreter = sys.modules.get("triton.runtime.interpreter")
    return interpreter.InterpretedFunction.rewritten_fn if interpreter else {}


def _import_file(given: Path) -> ModuleType:
    """The file finds the modules beside it, as a script does. In a package, it is a member."""
    if not (file := users_code.in_commit(given)).is_file():
        where = "at that path" if file == given else "in this commit"
        raise FileNotFoundError(f"there is no file {file.name} {where}")
    root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    sys.path.insert(0, str(root))
    packages = file.parent.relative_to(root).parts
    if packages:
        import_module(".".join(packages))
    name = ".".join([*packages, file.stem.replace(".", "_")])
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(file):
            return sys.modules[name]
        name += "_"  # another module has the file's name
    spec = spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
