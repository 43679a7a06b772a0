// Zeros the rows that are in no sequence. A warp takes one row, in units of UNIT.
#include "kernels/common/device.cuh"
#include "kernels/sequences/sequences.h"

KERNEL(zero_padding, tide_padding_params, THREADS) {
  i64 row = global_thread() / WARP;
  if (row >= p.rows || tide_token_at(&p.sequences, row / p.sequences.rows, row % p.sequences.rows).position >= 0)
    return;
  for (i64 i = threadIdx.x % WARP; i < p.units; i += WARP) static_cast<UNIT *>(p.data)[row * p.units + i] = {};
}
