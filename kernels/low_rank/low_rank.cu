// Both gradients of y = low b^T, for a thin b, in one pass over y's. That pass is all the work: as two products, each
// would make it.
//
// A block takes a slab of 512 columns and a group of rows, in tiles of 128 x 128 that it fetches three ahead. For each
// tile, each of its 8 warps multiplies 16 rows by the slab's part of b, and 16 columns by the tile's rows of low. The
// first sums end with the slab and the second with the group, so `add_partial_sums` adds both up, in a fixed order.
//
// T: the element type. RANK: 16 or 32, at least the real one.
#include "kernels/low_rank/params.h"

constexpr int WARPS = LOW_RANK_THREADS / 32;
#include "kernels/common/mma.cuh"

constexpr int TILE = LOW_RANK_TILE, STAGES = LOW_RANK_SLAB / TILE, BLOCKS = RANK / 8;

struct Shared {
  SharedTile<TILE, TILE> grad[STAGES]; // one for each tile of the slab
  SharedTile<LOW_RANK_SLAB, LOW_RANK_MOST> b;
  SharedTile<TILE, LOW_RANK_MOST> low[2];
};

// A warp's 16 rows, of which `rows` exist.
TIDE_INLINE void store_sums(float *to, const float (&sums)[BLOCKS][4], i64 rows, int rank) {
  UNROLL for (int i = 0; i < 2 * BLOCKS; i++) {
    int row = lane_row() + 8 * (i % 2), column = 8 * (i / 2) + lane_column();
    const float *pair = sums[i / 2] + 2 * (i % 2);
    if (row < rows && column < rank) *reinterpret_cast<float2 *>(to + row * rank + column) = {pair[0], pair[1]};
  }
}

KERNEL(low_rank_backward, low_rank_params, LOW_RANK_THREADS, 1) {
  extern __shared__ Shared shared[];
  Shared &s = shared[0];
  int slab = blockIdx.x % p.slabs, group = blockIdx.x / p.slabs, strip = threadIdx.x / WARP * 16, index = 0;
  while (slab >= p.part[index].first_slab + p.part[index].slabs) index++;
  const low_rank_part &part = p.part[index];
  int left = (slab - part.first_slab) * LOW_RANK_SLAB, columns = min(part.columns - left, LOW_RANK_SLAB);
  i64 top = i64(group) * p.group_tiles * TILE;
  int rows = int(min(p.rows - top, i64(p.group_tiles) * TILE)), width = p.parts * p.rank;
  const T *grad = static_cast<const T *>(p.grad) + top * p.stride + part.first_column + left;
  const T *low = static_cast<const T *>(p.low) + top * width + index * p.rank;

  auto fetch_tile = [&](int row, int stage) {
    if (row < rows) {
      s.grad[stage].fetch(grad + row * p.stride + stage * TILE, p.stride, rows - row, columns - stage * TILE);
      if (stage == 0) s.low[row / TILE % 2].fetch(low + i64(row) * width, width, rows - row, p.rank);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  };
  s.b.fetch(static_cast<const T *>(p.b) + i64(part.first_row + left) * p.rank, p.rank, columns, p.rank);
  UNROLL for (int stage = 0; stage < STAGES - 1; stage++) fetch_tile(0, stage);

  float b_sums[STAGES][1][BLOCKS][4] = {};
  for (int row = 0; row < rows; row += TILE) {
    float low_sums[1][BLOCKS][4] = {};
    UNROLL for (int stage = 0; stage < STAGES; stage++) {
      asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
      __syncthreads();
      fetch_tile(stage == 0 ? row : row + TILE, (stage + STAGES - 1) % STAGES);
      const auto &tile = s.grad[stage];
      auto across = [&](uint32_t(&x)[4], int, int depth) { load_square<false, true>(x, tile, strip, depth); };
      auto down = [&](uint32_t(&x)[4], int, int depth) { load_columns<true>(x, tile, depth, strip); };
      multiply_columns<TILE>(low_sums, across, s.b, stage * TILE, 0);
      multiply_columns<TILE>(b_sums[stage], down, s.low[row / TILE % 2], 0, 0);
    }
    store_sums(p.low_sums + (slab * p.rows + top + row + strip) * p.rank, low_sums[0], rows - row - strip, p.rank);
  }
  float *to = p.b_sums + (i64(group) * p.b_rows + part.first_row + left + strip) * p.rank;
  UNROLL for (int stage = 0; stage < STAGES; stage++) {
    store_sums(to + stage * TILE * p.rank, b_sums[stage][0], columns - stage * TILE - strip, p.rank);
  }
}

TIDE_INLINE void add_up(float (&total)[4], const float *first, i64 stride, int count) {
  _Pragma("unroll 16") for (int i = 0; i < count; i++) {
    Vector<float, 4> term = fetch<float, 4>(first, i * stride);
    UNROLL for (int j = 0; j < 4; j++) total[j] += term.at[j];
  }
}

// A thread has four elements of either gradient. Those of b come first, as their sums are the longer.
KERNEL(add_partial_sums, low_rank_params, LOW_RANK_THREADS) {
  i64 at = 4 * global_thread(), b_count = i64(p.b_rows) * p.rank;
  int width = p.parts * p.rank;
  float total[4] = {};
  if (at < b_count) {
    float before[4];
    load<float>(before, p.b_grad, at);
    add_up(total, p.b_sums + at, b_count, p.groups);
    UNROLL for (int j = 0; j < 4; j++) total[j] = before[j] + p.scale * total[j];
    store<float>(p.b_grad, at, total);
  } else if (at -= b_count; at < p.rows * width) {
    i64 row = at / width;
    int column = int(at - row * width);
    const low_rank_part &part = p.part[column / p.rank];
    add_up(total, p.low_sums + (part.first_slab * p.rows + row) * p.rank + column % p.rank, p.rows * p.rank,
           part.slabs);
    UNROLL for (int j = 0; j < 4; j++) total[j] *= p.scale;
    store<T>(p.low_grad, at, total);
  }
}
