"""The Triton backend with other tile sizes, and a program that prints the compiler's figures."""

import json
import sys
from dataclasses import asdict

from embbench.backends.triton.vbe import Tiling, TritonVbe
from scripts.triton_figures import compiled_figures
from tests.support.helpers import tiny


class GpuTiles(TritonVbe):
    tiling = Tiling()


class SmallTiles(TritonVbe):
    """A few dozen lookups take every loop more than once, and reach both levels of sums."""

    tiling = Tiling(elements=32, in_flight=2, columns=8, tiles=2, programs=2, long_run=4, chunk=4)


if __name__ == "__main__":
    built = []
    for capability, fields in json.loads(sys.argv[1]):
        workload = tiny(batch_sizes=[[4200]], **fields)  # enough lookups for every kernel
        built.append([asdict(one) for one in compiled_figures(workload, capability, Tiling())])
    print(json.dumps(built))
