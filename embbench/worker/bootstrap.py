"""Run by path, under any Python that has torch and numpy, to start the fork server.

Only this package is made importable, not the folder around it, which may hold another torch.
"""

import gc
import importlib.util
import os
import sys
from pathlib import Path


def main() -> None:
    gc.disable()  # imports make no garbage worth the time
    package = Path(__file__).resolve().parents[1]
    spec = importlib.util.spec_from_file_location("embbench", package / "__init__.py")
    assert spec and spec.loader
    sys.modules["embbench"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    from embbench import backends
    from embbench.worker import own_code

    if checkout := os.environ.get("EMBBENCH_CHECKOUT"):
        own_code.keep_to(Path(checkout), Path(os.environ["EMBBENCH_WORKING_TREE"]))
        os.chdir(os.environ["EMBBENCH_FOLDER"])  # so that a relative path is the commit's too

    from embbench.worker import server

    if checkout:
        # In embbench's own repository a git: side brings its kernels. The harness is the same for
        # both sides, and has been imported by now. Its folder leaves the path, so that a kernel
        # that the commit lacks fails to load.
        if (kernels := Path(checkout, "embbench", "backends")).is_dir():
            backends.__path__[:] = [str(kernels)]
    else:
        # For --backend module:name. They come last, so that they hide no installed package.
        callers_path = filter(None, os.environ.get("EMBBENCH_CALLER_PATH", "").split(os.pathsep))
        sys.path += [str(Path.cwd()), *callers_path]
    server.main(int(sys.argv[1]))


if __name__ == "__main__":
    main()
