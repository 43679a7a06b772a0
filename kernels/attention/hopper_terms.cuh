// What the kernels of Hopper's backward leave for one another, laid out as their warps read and write it.
#pragma once
#include "kernels/attention/hopper.cuh"
#include "kernels/attention/hopper_backward.h"
#include "kernels/attention/row_terms.cuh"

// RowTerms, with `row_max` folded into `log2_sum` unless the tile has a huge one. Of each 16 queries, the four that one
// lane has as columns lie together.
struct alignas(16) TileTerms {
  float log2_sum[QUERIES], mean[QUERIES], row_max[QUERIES], lse_grad[QUERIES];
  int huge;

  static TIDE_INLINE int place(int query) {
    return query / 16 * 16 + query % 8 / 2 * 4 + query / 8 % 2 * 2 + query % 2;
  }
  TIDE_INLINE RowTerms of_row(int query) const {
    int at = place(query);
    return {huge ? row_max[at] : 0, {log2_sum[at]}, mean[at], lse_grad[at]};
  }
};
static_assert(sizeof(TileTerms) == BACKWARD_TERMS_FLOATS(QUERIES) * sizeof(float));

// A warp's sums of 16 rows, in the order of its registers.
template <int COLUMNS> struct StripSums {
  float4 at[COLUMNS / 8][WARP];

  TIDE_INLINE void put(int block, const float (&sums)[4]) { store<f32>(&at[block][threadIdx.x % WARP], 0, sums); }
  TIDE_INLINE void get(int block, float (&sums)[4]) const { load<f32>(sums, &at[block][threadIdx.x % WARP], 0); }
};

TIDE_INLINE int query_tile_index(const backward_params &h, const attention_sequence &s, int head, unsigned first) {
  unsigned earlier = PACKED ? unsigned(s.q.start) / QUERIES + s.index
                            : s.index * ((unsigned(h.attention.queries.rows) + QUERIES - 1) / QUERIES);
  return head * h.query_tiles + earlier + first / QUERIES;
}

TIDE_INLINE TileTerms &terms_of_tile(const backward_params &h, int tile) {
  return static_cast<TileTerms *>(h.terms)[tile];
}

TIDE_INLINE StripSums<D> &dq_sums_of(const backward_params &h, i64 tile, unsigned strip) {
  return reinterpret_cast<StripSums<D> *>(h.dq_sums)[tile * (QUERIES / 16) + strip / 16];
}

// Those of dk, then those of dv.
TIDE_INLINE StripSums<D + DV> &piece_sums_of(const backward_params &h, unsigned entry, unsigned strip) {
  return reinterpret_cast<StripSums<D + DV> *>(h.pieces)[(entry - h.schedule.whole) * (KEYS / 16) + strip / 16];
}

// The walk of tile `number` for one head, whole. `head` is of keys if the tile is.
TIDE_INLINE backward_work find_work(const attention_params &p, bool by_key, unsigned number, unsigned head, int rows,
                                    int step) {
  auto [s, first] = find_tile(p, by_key, number, rows, !by_key);
  int group = p.heads / p.kv_heads;
  backward_work work = {s, first, int(by_key ? head : head / group)};
  work.inner = common_reach(p, s, by_key, first, first + rows - 1);
  if (p.step_lists.data) {
    work.start = step_list_of(p, number, head);
    work.steps_a_head = max(p.step_lists.data[work.start], 1);
  } else {
    attention_range reach = reach_of_rows(p, s, by_key, first, first + rows - 1);
    if (DQ == DQ_STORED) reach = {0, s.q.owned}; // nothing else writes the rest
    if (reach.first >= reach.end) reach = {0, 0};
    work.start = reach.first / step * step;
    work.steps_a_head = max((reach.end - work.start + step - 1) / step, 1);
  }
  if (first < (by_key ? s.k : s.q).owned) work.steps = work.steps_a_head * (by_key ? group : 1);
  return work;
}

TIDE_INLINE Step step_at(const attention_params &p, const backward_work &work, int index, int step) {
  if (VISIBLE) return step_of(step_list_entry(p, work.start, index, step));
  int first = work.start + index * step;
  return {first, first < work.inner.first || first + step > work.inner.end};
}

// Scales and rounds a warp's sums into the rows from `first` of a sequence, and the columns from `column` up to `size`.
template <int BLOCKS>
TIDE_INLINE void store_strip(const attention_rows &x, const attention_sequence &s, const tide_sequence &span, int first,
                             int head, int column, int size, const float (&sums)[BLOCKS][4], float factor) {
  UNROLL for (int r = 0; r < 2; r++) {
    int position = first + 8 * r + lane_row();
    T *row = position < span.owned ? row_at<T>(x, s, span.start + position, head) + column : nullptr;
    store_row(row, size - column, sums, r, position < span.used ? factor : 0);
  }
}
