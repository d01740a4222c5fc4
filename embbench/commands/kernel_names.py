"""Names a kernel that was passed as an object, so that a worker can import it."""

import ast
import inspect
import sys
from pathlib import Path

from embbench.errors import UserError

_GUARD = "__name__ == '__main__'"


def name_of(backend: object) -> str:
    if not callable(backend):
        return str(backend)
    if inspect.ismethod(backend):  # such as an autograd function's `apply`
        return f"{_global_name(backend.__self__)}.{backend.__name__}"
    return _global_name(backend)


def _global_name(kernel: object) -> str:
    """Where a worker can import this very object. Its own name may be that of what it wraps."""
    home = getattr(kernel, "__module__", "")
    for module in (home, *sys.modules):
        members = getattr(sys.modules.get(module), "__dict__", {})
        names = [name for name, member in list(members.items()) if member is kernel]
        is_script = members.get("__name__") == "__main__"
        if names and (place := _guarded_script() if is_script else module):
            return f"{place}:{names[0]}"
    name = getattr(kernel, "__name__", f"this {type(kernel).__name__}")
    raise UserError(
        f"workers import their backend, so {name} must stand at the top level of a module, or of a "
        f"script that calls embbench under `if {_GUARD}:`. They cannot see into a notebook"
    )


def _guarded_script() -> Path | None:
    """The running script, unless importing it would make the present call again."""
    main = vars(sys.modules["__main__"])
    script = Path(main.get("__file__", ""))
    lines = [call.lineno for call in inspect.stack(0) if call.frame.f_globals is main]
    if not (lines and script.suffix == ".py" and script.is_file()):
        return None
    for statement in ast.parse(script.read_bytes()).body:
        is_guard = isinstance(statement, ast.If) and ast.unparse(statement.test) == _GUARD
        if is_guard and statement.lineno <= lines[-1] <= (statement.end_lineno or 0):
            return script.absolute()
    return None
