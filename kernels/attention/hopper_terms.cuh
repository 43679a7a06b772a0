// What Hopper's backward keeps for each tile of queries, laid out as its warps read and write it.
#pragma once
#include "kernels/attention/hopper.cuh"

constexpr int QUERIES = HOPPER_BACKWARD_TILE / D;

// RowTerms, with `row_max` folded into `log2_sum` unless the tile has a huge one. Of each 16 queries, the four that one
// lane has as columns lie together.
struct alignas(16) TileTerms {
  float log2_sum[QUERIES], mean[QUERIES], row_max[QUERIES], lse_grad[QUERIES];
  int huge;

  static TIDE_INLINE int place(int query) {
    return query / 16 * 16 + query % 8 / 2 * 4 + query / 8 % 2 * 2 + query % 2;
  }
};
static_assert(sizeof(TileTerms) == HOPPER_TERMS_FLOATS(QUERIES) * sizeof(float));

// A tile of dq is two squares of 64 x 64, one for each warpgroup, side by side or one above the other. A warp's sums
// lie together, in the order of its registers.
struct WarpSums {
  float4 at[PANEL / 8][WARP];
};

TIDE_INLINE int square_row(int group) { return D == PANEL ? group * PANEL : 0; }
TIDE_INLINE int square_column(int group) { return D == PANEL ? 0 : group * PANEL; }

TIDE_INLINE int query_tile_index(const hopper_params &h, const attention_sequence &s, int head, int first) {
  unsigned earlier =
      PACKED ? s.q.start / QUERIES + s.index : s.index * ((h.attention.queries.rows + QUERIES - 1) / QUERIES);
  return head * h.query_tiles + earlier + first / QUERIES;
}

TIDE_INLINE WarpSums *sums_of_warp(const hopper_params &h, i64 tile) {
  return reinterpret_cast<WarpSums *>(h.dq_sums + tile * HOPPER_BACKWARD_TILE) + threadIdx.x / WARP;
}
