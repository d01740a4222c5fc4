"""An exception in a worker, as the one line that a report keeps."""

import sysconfig
import traceback
from pathlib import Path

from embbench.errors import UnfairKernelError, UserError
from embbench.worker.messages import Failure
from embbench.worker.verify.tolerance import WrongResultError

_LIBRARIES = (
    str(Path(__file__).parents[1]),
    *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
    "<",
)


def failure_of(error: Exception) -> Failure:
    if isinstance(error, UserError):
        return Failure(str(error), is_users_mistake=True)
    if isinstance(error, UnfairKernelError):
        return Failure(str(error))
    if isinstance(error, WrongResultError):
        return Failure(f"wrong result: {error}")
    message = _one_line(error)
    if error.__cause__ and _one_line(error.__cause__) not in message:
        message += (
            f" ({_one_line(error.__cause__)})"  # torch names a missing shared library only there
        )
    if (
        isinstance(error, MemoryError)
        or "out of memory" in message
        or "can't allocate memory" in message
    ):
        return Failure(f"ran out of memory: {message}")
    reason = f"{type(error).__name__}: {message}{_place_in_users_code(error)}"
    return Failure(", ".join([reason, *map(_one_line, getattr(error, "__notes__", ()))]))


def _one_line(error: BaseException | str) -> str:
    return " ".join(str(error).split())[:500]


def _place_in_users_code(error: Exception) -> str:
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(_LIBRARIES)
    ]
    return f" (at {Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
