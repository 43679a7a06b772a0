// Finds the steps in which `visible` and the mask show a tile anything. A block takes one tile. Each thread judges a
// step by the mask's cells and by interval arithmetic, and the whole block then tries every score of the steps that
// this leaves undecided.
#include "kernels/attention/bounds.cuh"
#include "kernels/attention/tiles.cuh"

constexpr int THREADS = 256;

// `at` has the batch and the head.
TIDE_INLINE Bounds bound_visible(Reader &reader, Place at, Bounds query, Bounds key) { BOUNDS_CODE; }

// Rows and columns of some heads of one sequence.
struct Block {
  const attention_params &p;
  const attention_sequence &s;
  bool by_key;
  attention_range heads, rows, columns;

  TIDE_INLINE int by_mask() const {
    if (!MASK) return SHOWS_ALL;
    attention_range queries = by_key ? columns : rows, keys = by_key ? rows : columns;
    const attention_grid &cells = p.packed_mask.cells;
    auto cell = [](int position, i64 stride) { return stride ? position / ATTENTION_MASK_CELL : 0; };
    int top = cell(s.q.start + queries.first, cells.query), bottom = cell(s.q.start + queries.end - 1, cells.query);
    int left = cell(s.k.start + keys.first, cells.key), across = cell(s.k.start + keys.end - 1, cells.key) - left + 1;
    int least = SHOWS_ALL, most = SHOWS_NONE;
    for (int head = heads.first; head < (cells.head ? heads.end : heads.first + 1); head++) {
#pragma unroll 8
      for (int i = 0; i < (bottom - top + 1) * across; i++) {
        int shown =
            load_one<u8, int>(cells.data, s.batch * cells.batch + head * cells.head + (top + i / across) * cells.query +
                                              (left + i % across) * cells.key);
        least = min(least, shown), most = max(most, shown);
      }
    }
    return least == most ? least : SHOWS_SOME;
  }

  TIDE_INLINE int by_bounds() const {
    attention_range queries = by_key ? columns : rows, keys = by_key ? rows : columns;
    Reader reader = {p.functions};
    bool always = true, ever = false;
    for (int head = heads.first; head < heads.end; head++) {
      Bounds visible =
          bound_visible(reader, {s.index, head}, between(queries.first + s.shift, queries.end - 1 + s.shift),
                        between(keys.first, keys.end - 1));
      always &= visible.low > 0, ever |= visible.high > 0;
    }
    if (reader.out_of_range) return SHOWS_UNDECIDED; // only trying every score tells whether that is a fault
    if (always || !ever) return always ? SHOWS_ALL : SHOWS_NONE;
    int corners = 0; // those of most mixed blocks differ
    UNROLL for (int i = 0; i < 4; i++) corners +=
        is_visible(reader, {s.index, heads.first, (i / 2 ? queries.end - 1 : queries.first) + s.shift,
                            i % 2 ? keys.end - 1 : keys.first});
    return corners % 4 ? SHOWS_SOME : SHOWS_UNDECIDED;
  }

  // Of the scores that are within reach. The whole block must call it.
  template <bool BY_KEY> TIDE_INLINE int try_all() const {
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
    return !__syncthreads_or(ever) ? SHOWS_NONE : __syncthreads_and(always) ? SHOWS_ALL : SHOWS_SOME;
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

  __shared__ uint32_t votes[THREADS / WARP];
  auto vote = [&](bool yes) {
    uint32_t of_warp = __ballot_sync(ALL_LANES, yes);
    __syncthreads();
    if (threadIdx.x % WARP == 0) votes[threadIdx.x / WARP] = of_warp;
    __syncthreads();
  };
  int *list = a.step_lists.data + step_list_of(a, number, head), listed = 0, room = a.step_lists.room;
  for (int start = reach.first / step * step; reach.first < reach.end && start < reach.end; start += THREADS * step) {
    int column = start + threadIdx.x * step, shown = SHOWS_NONE, by_mask = SHOWS_NONE;
    if (column < reach.end) by_mask = block_at(column).by_mask(), shown = block_at(column).by_bounds();
    vote(shown == SHOWS_UNDECIDED);
    for (int warp = 0; warp < THREADS / WARP; warp++) {
      for (uint32_t left = votes[warp]; left; left &= left - 1) {
        int thread = warp * WARP + __ffs(left) - 1;
        Block block = block_at(start + thread * step);
        int tried = by_key ? block.try_all<true>() : block.try_all<false>();
        if (threadIdx.x == thread) shown = tried;
      }
    }
    shown = min(shown, by_mask);
    vote(shown != SHOWS_NONE);
    int place = listed + __popc(votes[threadIdx.x / WARP] & ((1U << threadIdx.x % WARP) - 1));
    for (int warp = 0; warp < THREADS / WARP; warp++)
      place += warp < threadIdx.x / WARP ? __popc(votes[warp]) : 0, listed += __popc(votes[warp]);
    if (shown == SHOWS_NONE || place >= room) continue;
    bool last = place == room - 1;
    list[1 + place] = column + (shown == SHOWS_SOME || last || column < inner.first || column + step > inner.end);
    if (last) list[0] = place + (reach.end - column + step - 1) / step;
  }
  if (threadIdx.x == 0 && listed < room) list[0] = listed;
  if (threadIdx.x == 0 && listed == 0) list[1] = 1; // Hopper's kernels take one step even if there is nothing to see
}
