// Checks a map of rows with a thread for each entry, and then clears the unclaimed rows with a warp for each row.
#include "kernels/add_norm/row_map.h"
#include "kernels/common/device.cuh"

KERNEL(claim_rows, row_map_params, THREADS) {
  if (global_thread() < p.entries) claim_row(&p, global_thread());
}

KERNEL(clear_unclaimed_rows, row_map_params, THREADS) {
  i64 row = global_thread() / WARP;
  if (row >= p.rows || p.claimed[row]) return;
  for (i64 column = threadIdx.x % WARP; column < p.columns; column += WARP)
    store_one<X>(p.target, row * p.columns + column, 0.0F);
}
