"""embbench's own fused VBE kernels, in Triton.

A program is one warp, except in backward on rows wider than 1,024, which takes a warp for each
1,024 columns. Nothing is autotuned at run time, since an update changes the weights in place.

Forward launches `pool` once for each class of features, and writes straight into the output's
layout. A class shares a width (the dim, rounded up to a power of two) and a range of mean bag
sizes, so that narrow rows and short bags fill their lanes. A program searches once for its cell of
the batch-size matrix, and takes its tiles of bags from that cell.

Backward sorts the lookups by row and steps each row once, with no dense gradient and no
floating-point atomics. The lookups of one row are a run.

1. `transpose` writes each lookup's row, and the position of its gradient.
2. torch's `sort` and `cumsum` order the lookups and number the runs.
3. `find_runs` notes where each run starts, and lists the long ones.
4. `update_short` sums and steps the short runs, several side by side.
5. `sum_chunks` and `sum_blocks` sum the long runs in parts, so that a hot row is not serial.
6. `update_long` adds up each long run's parts, and steps its row.
"""
