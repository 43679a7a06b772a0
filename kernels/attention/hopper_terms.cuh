// What Hopper's backward keeps for each tile of queries, laid out as its warps read and write it.
#pragma once
#include "kernels/attention/hopper.cuh"

constexpr int QUERIES = HOPPER_BACKWARD_TILE / D;

// RowTerms, two queries to a load. `most` is folded into `log2_sum`, unless the tile has a huge one.
struct alignas(16) TileTerms {
  struct alignas(16) {
    float log2_sum[2], mean[2];
  } pairs[QUERIES / 2];
  int huge;
};

// A tile of dq is two squares of 64 x 64, one for each warpgroup, side by side or one above the other. A warp's sums
// lie together, in the order of its registers.
struct WarpSums {
  float4 at[PANEL / 8][WARP];
};

TIDE_SHARED int square_row(int group) { return D == PANEL ? group * PANEL : 0; }
TIDE_SHARED int square_column(int group) { return D == PANEL ? 0 : group * PANEL; }

TIDE_SHARED i64 query_tile_index(const hopper_params &h, const attention_sequence &s, int head, int first) {
  unsigned earlier = PACKED ? s.q.start / QUERIES + s.index : s.index * ((h.attention.q_rows + QUERIES - 1) / QUERIES);
  return i64(head) * h.query_tiles + earlier + first / QUERIES;
}

TIDE_SHARED WarpSums *sums_of_warp(const hopper_params &h, i64 tile) {
  return reinterpret_cast<WarpSums *>(h.dq_sums + tile * HOPPER_BACKWARD_TILE) + threadIdx.x / WARP;
}
