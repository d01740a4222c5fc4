"""The sections of speed.py that time a whole command, from start to exit."""

import compileall
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

from speed_common import EMBBENCH, FIELDS, execute, flags, in_turns

FIRST_RELEASE = "67fa51b"


def turnaround(folder: Path) -> None:
    ours = partial(
        execute,
        *EMBBENCH,
        "run",
        "--backend=fbgemm",
        "--device=cpu",
        *flags(FIELDS),
        "-o",
        folder / "r.json",
    )
    mine, theirs = in_turns(
        7, ours, partial(execute, sys.executable, Path(__file__).with_name("fbgemm_vbe.py"))
    )
    print(f"turnaround: embbench {mine:.1f} s, FBGEMM {theirs:.1f} s, ratio {mine / theirs:.2f}")
    print(f"--help: {in_turns(11, partial(execute, *EMBBENCH, '--help'))[0]:.2f} s")


def explain(folder: Path) -> None:
    for arguments in (["small"], ["small", "--backend=fbgemm"], ["small", "--backend=torch"]):
        rest = [*arguments, "--device=cpu", "-o", str(folder / "r.json")]
        calls = (partial(execute, *EMBBENCH, name, *rest) for name in ("explain", "run"))
        explained, ran = in_turns(3, *calls)
        print(
            f"explain {' '.join(arguments)}: {explained:.1f} s, run {ran:.1f} s, "
            f"ratio {explained / ran:.2f}"
        )


def big_run(folder: Path) -> None:
    """Ten million lookups a batch, beside the first release, which checks far less."""
    root = Path(__file__).parents[1]
    execute("git", "-C", root, "archive", FIRST_RELEASE, "-o", folder / "old.tar")
    shutil.unpack_archive(folder / "old.tar", folder / "old")
    compileall.compile_dir(folder / "old", quiet=1)
    shape = flags({"features": 1, "batch_size": 100_000, "bag_size": 100, "dim": 8})
    phases = ["--phase=forward", "--phase=backward"]
    command = [*EMBBENCH, "run", *shape, *phases, "--backend=torch", "-o", str(folder / "r.json")]
    run_in = partial(subprocess.run, command, check=True, capture_output=True)
    new, old = in_turns(1, partial(run_in, cwd=root), partial(run_in, cwd=folder / "old"))
    print(f"big run: {new:.1f} s, {FIRST_RELEASE} {old:.1f} s, ratio {new / old:.2f}")
