// Reports bad offsets and picks, and zeros the rows of half-precision results that lie past the last group.
#include "kernels/common/device.cuh"
#include "kernels/experts/params.h"

KERNEL(screen_groups, grouped_params, SCREEN_THREADS) {
  i64 threads = i64(gridDim.x) * blockDim.x, vectors = p.columns / 8;
  check_groups(&p, global_thread(), threads);
  if (p.right.count > 0) return; // an outer product has no such rows
  tide_sequence spare = tide_sequence_at(&p.groups, int(p.groups.count));
  uint4 *first = static_cast<uint4 *>(p.out) + spare.start * vectors;
  for (i64 at = global_thread(); at < spare.owned * vectors; at += threads) first[at] = {};
}
