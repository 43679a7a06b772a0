// Packs a mask into bits, and finds how much each cell of it shows. A warp takes a cell, and a lane one of its keys.
#include "kernels/attention/params.h"
#include "kernels/common/device.cuh"

static_assert(ATTENTION_MASK_CELL == WARP);

KERNEL(attention_mask_cells, mask_cells_params, 256) {
  i64 cell = global_thread() / WARP, plane = cell / p.across / p.down;
  if (cell >= p.cells) return;
  int across = cell % p.across, down = cell / p.across % p.down, lane = threadIdx.x % WARP;
  auto offset = [&](const attention_grid &x, int query, int key) {
    return plane / p.heads * x.batch + plane % p.heads * x.head + query * x.query + key * x.key;
  };
  // Past the mask's edges, its last row and column stand in.
  int key = min(across * WARP + lane, p.k_rows - 1), query = min(down * WARP + lane, p.q_rows - 1);
  uint32_t of_key = 0, of_query = 0;
  UNROLL for (int i = 0; i < WARP; i++) of_key |=
      uint32_t(load_one<bool, bool>(p.mask.data, offset(p.mask, min(down * WARP + i, p.q_rows - 1), key))) << i;
  UNROLL for (int i = 0; i < WARP; i++) {
    uint32_t row = __ballot_sync(ALL_LANES, of_key >> i & 1);
    if (lane == i) of_query = row;
  }
  const auto &[cells, by_query, by_key] = p.packed;
  static_cast<uint32_t *>(by_query.data)[offset(by_query, query, across)] = of_query;
  if (by_key.data) static_cast<uint32_t *>(by_key.data)[offset(by_key, down, key)] = of_key;
  bool some = __any_sync(ALL_LANES, of_key != 0), all = __all_sync(ALL_LANES, of_key == ~0U);
  if (lane == 0)
    store_one<u8>(cells.data, offset(cells, down, across), all ? SHOWS_ALL : some ? SHOWS_SOME : SHOWS_NONE);
}
