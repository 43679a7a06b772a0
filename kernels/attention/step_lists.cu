// Finds the steps in which `visible` shows a tile anything. A block takes one tile. Each thread judges a step by
// interval arithmetic, and the whole block then tries every score of the steps that this leaves undecided.
#include "kernels/attention/bounds.cuh"
#include "kernels/attention/scores.cuh"

constexpr int THREADS = 256;

enum Shown : char { NONE, SOME, ALL, UNDECIDED };

// `at` has the batch and the head.
TIDE_INLINE Bounds bound_visible(Reader &reader, Place at, Bounds query, Bounds key) { BOUNDS_CODE; }

// Rows and columns of some heads of one sequence.
struct Block {
  const attention_params &p;
  const attention_sequence &s;
  bool by_key;
  attention_range heads, rows, columns;

  TIDE_INLINE Shown bound() const {
    attention_range queries = by_key ? columns : rows, keys = by_key ? rows : columns;
    Reader reader = {p.functions};
    bool always = true, ever = false;
    for (int head = heads.first; head < heads.end; head++) {
      Bounds visible =
          bound_visible(reader, {s.index, head}, between(queries.first + s.shift, queries.end - 1 + s.shift),
                        between(keys.first, keys.end - 1));
      always &= visible.low > 0, ever |= visible.high > 0;
    }
    return reader.out_of_range ? UNDECIDED : always ? ALL : ever ? UNDECIDED : NONE;
  }

  // Of the scores that are within reach. The whole block must call it.
  template <bool BY_KEY> TIDE_INLINE Shown try_all() const {
    Reader reader = {p.functions};
    bool always = true, ever = false;
    for (int head = heads.first; head < heads.end; head++) {
      for (int column = columns.first + threadIdx.x % WARP; column < columns.end; column += WARP) {
        attention_range reach = attention_reach(&p, &s, !BY_KEY, column);
        int end = min(reach.end, rows.end);
#pragma unroll 4
        for (int row = max(reach.first, rows.first) + threadIdx.x / WARP; row < end; row += THREADS / WARP) {
          bool visible = is_visible(reader, {s.index, head, (BY_KEY ? column : row) + s.shift, BY_KEY ? row : column});
          always &= visible, ever |= visible;
        }
      }
    }
    reader.report();
    return !__syncthreads_or(ever) ? NONE : __syncthreads_and(always) ? ALL : SOME;
  }
};

KERNEL(attention_list_steps, step_lists_params, THREADS, 2) {
  const attention_params &a = p.attention;
  const auto &[by_key, rows, step, heads, group, overhang] = p.tiling;
  unsigned number = blockIdx.x / a.step_lists.heads, head = blockIdx.x % a.step_lists.heads;
  Tile tile = find_tile(a, by_key, number, rows, !by_key, group);
  const attention_sequence &s = tile.s;
  int first = max(tile.first - overhang, 0), top = first / group, bottom = (first + rows - 1) / group;
  attention_range reach = reach_of_rows(a, s, by_key, top, bottom), inner = common_reach(a, s, by_key, top, bottom);
  auto block_at = [&](int column) {
    return Block{a,
                 s,
                 bool(by_key),
                 {int(head) * heads, int(head + 1) * heads},
                 {top, min(bottom + 1, (by_key ? s.k : s.q).used)},
                 {max(column, reach.first), min(column + step, reach.end)}};
  };

  __shared__ Shown verdicts[THREADS];
  int *list = a.step_lists.data + step_list_of(a, number, head), listed = 0, steps = 0;
  if (threadIdx.x == 0) list[1] = 1; // Hopper's kernels take one step even if there is nothing to see
  for (int start = reach.first / step * step; reach.first < reach.end && start < reach.end; start += THREADS * step) {
    __syncthreads();
    if (int column = start + threadIdx.x * step; column < reach.end) verdicts[threadIdx.x] = block_at(column).bound();
    __syncthreads();
    for (int i = 0, column = start; i < THREADS && column < reach.end; i++, column += step) {
      Shown shown = verdicts[i];
      if (shown == UNDECIDED) shown = by_key ? block_at(column).try_all<true>() : block_at(column).try_all<false>();
      if (shown == NONE || listed == a.step_lists.room) continue;
      bool full = ++listed == a.step_lists.room;
      bool hides = shown == SOME || full || column < inner.first || column + step > inner.end;
      steps += full ? (reach.end - column + step - 1) / step : 1;
      if (threadIdx.x == 0) list[listed] = column + hides;
    }
  }
  if (threadIdx.x == 0) list[0] = steps;
}
