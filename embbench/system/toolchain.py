"""What Triton needs to build its launcher, which it does at run time on a GPU."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

from embbench.system.installation import Diagnosis


def diagnose_toolchain() -> Diagnosis | None:
    named = os.environ.get("CC")
    if named is not None and not shutil.which(named):
        problem = f"Triton compiles with $CC, and {named!r} is not a program"
        return Diagnosis("no C compiler", problem, "unset CC")
    missing = {}
    if not (named or shutil.which("gcc") or shutil.which("clang")):
        missing["C compiler"] = "gcc"
    if not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        missing["Python.h"] = f"python3.{sys.version_info.minor}-dev"
    if not missing:
        return None
    return Diagnosis(
        f"no {next(iter(missing))}",
        f"Triton builds its launcher at run time, and finds no {' and no '.join(missing)}",
        f"sudo apt-get install {' '.join(missing.values())}",
    )
