// The steps before and after Hopper's backward. A block takes one tile of queries of one head.
#include "kernels/attention/hopper_terms.cuh"

constexpr int THREADS = 2 * WARPGROUP;

// Finds the tile's terms, and clears its sums of dq. A query that is not used gets weights of 0.
KERNEL(attention_prepare, hopper_params, THREADS) {
  constexpr int LANES = D / 8, TURNS = QUERIES * LANES / THREADS;
  const attention_params &a = p.attention;
  int head = blockIdx.x % a.heads, column = threadIdx.x % LANES * 8;
  Tile tile = find_tile(a, false, blockIdx.x / a.heads, QUERIES, false);
  const attention_sequence &s = tile.s;
  if (tile.first >= max(s.q.owned, 1)) return;

  Vector<T, 8> out[TURNS] = {}, grad[TURNS] = {};
  UNROLL for (int turn = 0; turn < TURNS; turn++) {
    int query = tile.first + (turn * THREADS + threadIdx.x) / LANES;
    if (query >= s.q.used || column >= a.value_size) continue;
    out[turn] = fetch<T, 8>(row_at<T>(a.out, s, s.q.start + query, head), column);
    grad[turn] = fetch<T, 8>(row_at<T>(a.grad, s, s.q.start + query, head), column);
  }
  bool used = threadIdx.x < QUERIES && tile.first + threadIdx.x < s.q.used;
  i64 row = attention_statistic_offset(&a, &s, head, tile.first + threadIdx.x),
      index = query_tile_index(p, s, head, tile.first);
  float2 statistics = used ? static_cast<const float2 *>(a.statistics)[row] : float2{};
  UNROLL for (int block = 0; block < PANEL / 8; block++) sums_of_warp(p, index)->at[block][threadIdx.x % WARP] = {};

  __shared__ float means[QUERIES];
  UNROLL for (int turn = 0; turn < TURNS; turn++) {
    float x[8], y[8], mean = 0;
    widen(x, out[turn]), widen(y, grad[turn]);
    UNROLL for (int i = 0; i < 8; i++) mean += x[i] * y[i];
    mean = team_sum<LANES>(mean);
    if (column == 0) means[(turn * THREADS + threadIdx.x) / LANES] = mean;
  }
  bool sees = statistics.y != 0;
  float offset = sees ? statistics.x * score_to_log2(a) : 0;
  bool huge = __syncthreads_or(fabsf(offset) > HUGE_EXPONENT);
  if (threadIdx.x >= QUERIES) return;
  TileTerms &terms = static_cast<TileTerms *>(p.terms)[index];
  int place = TileTerms::place(threadIdx.x);
  terms.log2_sum[place] = sees ? log2f(statistics.y) + (huge ? 0 : offset) : INFINITY;
  terms.lse_grad[place] = sees && a.lse_grad ? load_one<f32, float>(a.lse_grad, row) : 0;
  terms.mean[place] = sees ? means[threadIdx.x] - terms.lse_grad[place] : 0;
  terms.row_max[place] = sees ? statistics.x : 0;
  if (threadIdx.x == 0) terms.huge = huge;
}

// Scales and rounds the sums of dq. Tiles go in reverse, as the last to be summed are still in cache.
KERNEL(attention_finish, hopper_params, THREADS) {
  const attention_params &a = p.attention;
  unsigned block_index = gridDim.x - 1 - blockIdx.x;
  int head = block_index % a.heads, group = threadIdx.x / WARPGROUP;
  Tile tile = find_tile(a, false, block_index / a.heads, QUERIES, false);
  const attention_sequence &s = tile.s;
  if (tile.first >= s.q.owned) return;
  const WarpSums *from = sums_of_warp(p, query_tile_index(p, s, head, tile.first));
  float sums[PANEL / 8][4];
  UNROLL for (int block = 0; block < PANEL / 8; block++)
      load<f32>(sums[block], &from->at[block][threadIdx.x % WARP], 0);
  UNROLL for (int r = 0; r < 2; r++) {
    int query = tile.first + square_row(group) + strip_in_group() + 8 * r + lane_row();
    T *row = query < s.q.owned ? row_at<T>(a.dq, s, s.q.start + query, head) + square_column(group) : nullptr;
    store_row(row, a.head_size - square_column(group), sums, r, query < s.q.used ? float(a.scale) : 0);
  }
}
