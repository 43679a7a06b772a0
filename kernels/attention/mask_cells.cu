// A warp finds whether one cell of the mask shows anything. A lane takes a key.
#include "kernels/attention/params.h"
#include "kernels/common/device.cuh"

static_assert(ATTENTION_MASK_CELL == WARP);

KERNEL(attention_mask_cells, mask_cells_params, WARP) {
  i64 key = blockIdx.x % p.across * WARP + threadIdx.x, query = blockIdx.x / p.across % p.down * WARP;
  i64 plane = blockIdx.x / p.across / p.down;
  const bool *column = static_cast<const bool *>(p.mask.data) + plane / p.heads * p.mask.batch +
                       plane % p.heads * p.mask.head + key * p.mask.key;
  bool shows = false;
  UNROLL for (int i = 0; i < WARP; i++) shows |=
      key < p.k_rows && query + i < p.q_rows && column[(query + i) * p.mask.query];
  shows = __any_sync(ALL_LANES, shows);
  if (threadIdx.x == 0) p.cells[blockIdx.x] = shows;
}
