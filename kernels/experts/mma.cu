// Grouped products through mma.sync, for every card from sm_80.
//
//   by default   out[row] = left[row] weight[group of row]^T + bias[group], where the weight may be TRANSPOSED in
//   memory OUTER        out[group] = the sum over its rows of left[row]^T right[row]
//
// Tile    A block makes 128 x 128 results, of which each of its 8 warps has 32 x 64. It copies the next 128 bytes of
//         depth while it multiplies these.
// Invariants
//   - Dense sides are padded with zeros to whole vectors. Rows outside the group are never read, and count as zeros.
//   - One block makes each result, in one order, so every run gives the same bits.
#include "kernels/common/mma.cuh"
#include "kernels/experts/params.h"

constexpr int TILE = GROUPED_TILE, STEP = GROUPED_DEPTH_BYTES / sizeof(T), STRIPS = 2, BLOCKS = 8;
using DepthAcross = SharedTile<TILE, STEP>;
using DepthDown = SharedTile<STEP, TILE>;
using Sums = float[STRIPS][BLOCKS][4];

struct Stage {
  Choose<OUTER, DepthDown, DepthAcross> left;
  Choose<OUTER || TRANSPOSED, DepthDown, DepthAcross> right;
};
static_assert(2 * sizeof(Stage) <= SHARED_BYTES);

TIDE_INLINE int warp_row() { return threadIdx.x / WARP / 2 * 16 * STRIPS; }
TIDE_INLINE int warp_column() { return threadIdx.x / WARP % 2 * 8 * BLOCKS; }

template <class Tile>
TIDE_INLINE void fetch_rows(Tile &tile, const grouped_rows &from, int top, int count, int column) {
  tile.fetch_from(count, from.width - column, [&](int row) {
    return static_cast<const T *>(from.data) + (row < count ? picked_row(&from, top + row) : 0) * from.stride + column;
  });
}

TIDE_INLINE void multiply(Sums &sums, const DepthAcross &left, const DepthAcross &right) {
  multiply_rows(sums, left, warp_row(), right, warp_column());
}

TIDE_INLINE void multiply(Sums &sums, const DepthAcross &left, const DepthDown &right) {
  auto fragment = [&](uint32_t(&x)[4], int strip, int depth) {
    int row = warp_row() + 16 * strip;
    if constexpr (is_half<T>) load_square<false, true>(x, left, row, depth);
    UNROLL for (int i = 0; i < 4 && !is_half<T>; i++) // in the order of depths that load_columns gives the right side
        x[i] = __float_as_uint(convert<float>(left.at[row + lane_row() + i % 2 * 8][depth + lane_column() + i / 2]));
  };
  multiply_columns<STEP>(sums, fragment, right, 0, warp_column());
}

TIDE_INLINE void multiply(Sums &sums, const DepthDown &left, const DepthDown &right) {
  auto fragment = [&](uint32_t(&x)[4], int strip, int depth) {
    load_columns<true>(x, left, depth, warp_row() + 16 * strip);
  };
  multiply_columns<STEP>(sums, fragment, right, 0, warp_column());
}

// fetch(stage, depth) starts the copies of one step.
template <class Fetch> TIDE_INLINE void sum_over(Sums &sums, int depths, Fetch fetch) {
  extern __shared__ Stage stages[];
  if (depths > 0) fetch(stages[0], 0);
#pragma unroll 1
  for (int step = 0, steps = int(tide_ceil_div(depths, STEP)); step < steps; step++) {
    await_copies();
    if (step + 1 < steps) fetch(stages[(step + 1) % 2], (step + 1) * STEP);
    multiply(sums, stages[step % 2].left, stages[step % 2].right);
  }
}

// Stores a tile whose first result is `first`, of which `rows` and `columns` remain.
template <class Out>
TIDE_INLINE void store_tile(const grouped_params &p, Sums &sums, i64 first, int rows, int columns) {
  columns -= warp_column();
  UNROLL for (int i = 0; i < 2 * STRIPS; i++) {
    int row = warp_row() + 8 * i + lane_row();
    Out *to = row < rows ? static_cast<Out *>(p.out) + first + i64(row) * p.columns + warp_column() : nullptr;
    if (p.columns % 8 == 0 && !p.adds) {
      store_row(to, columns, sums[i / 2], i % 2, 1);
      continue;
    }
    UNROLL for (int k = 0; k < 2 * BLOCKS; k++) {
      int column = k / 2 * 8 + lane_column() + k % 2;
      float sum = sums[i / 2][k / 2][i % 2 * 2 + k % 2];
      if (to && column < columns) to[column] = convert<Out>(p.adds ? sum + convert<float>(to[column]) : sum);
    }
  }
}

TIDE_INLINE void linear_tile(const grouped_params &p, int number, int column) {
  int group = tide_bisect(p.groups.offsets, int(p.groups.count), number, TILE, 1);
  tide_sequence rows = tide_sequence_at(&p.groups, group);
  i64 skipped = (number - tide_first_tile(&p.groups, group, rows.start, TILE)) * TILE;
  if (skipped < 0 || skipped >= rows.owned) return;
  int top = rows.start + int(skipped), count = rows.owned - int(skipped), columns = p.columns - column;
  Sums sums = {};
  UNROLL for (int k = 0; k < 2 * BLOCKS; k++) {
    int own = warp_column() + k / 2 * 8 + lane_column() + k % 2;
    if (!p.bias || rows.used == 0 || own >= columns) continue;
    float bias = load_one<T, float>(p.bias, i64(group) * p.columns + column + own);
    UNROLL for (int i = 0; i < 2 * STRIPS; i++) sums[i / 2][k / 2][i % 2 * 2 + k % 2] = bias;
  }
  const int64_t *stride = p.weight.stride;
  const T *weight = static_cast<const T *>(p.weight.data) + group * stride[0] + column * stride[1];
  sum_over(sums, rows.used > 0 ? p.left.width : 0, [&](Stage &stage, int depth) {
    fetch_rows(stage.left, p.left, top, count, depth);
    if (TRANSPOSED) stage.right.fetch(weight + depth * stride[2], stride[2], p.left.width - depth, columns);
    if (!TRANSPOSED) stage.right.fetch(weight + depth, stride[1], columns, p.left.width - depth);
  });
  store_tile<T>(p, sums, i64(top) * p.columns + column, count, columns);
}

TIDE_INLINE void outer_tile(const grouped_params &p, int number, int column) {
  int down = (p.left.width + TILE - 1) / TILE, group = number / down, top = number % down * TILE;
  tide_sequence rows = tide_sequence_at(&p.groups, group);
  if (p.adds && rows.used == 0) return;
  Sums sums = {};
  sum_over(sums, rows.used, [&](Stage &stage, int done) {
    fetch_rows(stage.left, p.left, rows.start + done, rows.used - done, top);
    fetch_rows(stage.right, p.right, rows.start + done, rows.used - done, column);
  });
  i64 first = (i64(group) * p.left.width + top) * p.columns + column;
  if (p.out_is_f32) store_tile<f32>(p, sums, first, p.left.width - top, p.columns - column);
  if (is_half<T> && !p.out_is_f32) store_tile<T>(p, sums, first, p.left.width - top, p.columns - column);
}

KERNEL(grouped_product, grouped_params, WARPS *WARP, is_half<T> ? 2 : 1) {
  check_groups(&p, global_thread(), i64(gridDim.x) * blockDim.x);
  unsigned across = (p.columns + TILE - 1) / TILE;
  if (OUTER) outer_tile(p, blockIdx.x / across, blockIdx.x % across * TILE);
  if (!OUTER) linear_tile(p, blockIdx.x / across, blockIdx.x % across * TILE);
}
