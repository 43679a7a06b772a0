// How the mma.sync kernels share out their work.
#pragma once
#include "kernels/attention/scores.cuh"
#include "kernels/common/mma.cuh"

// Which tile of which head a block works on. Heads that share a bias run together, so it stays in cache.
struct Work {
  unsigned tile, head;
};

TIDE_INLINE Work find_work(const attention_params &p, unsigned block, unsigned blocks, unsigned heads) {
  unsigned tiles = blocks / heads, per_sequence = PACKED || BIAS_WIDTH > 0 ? tiles : tiles / int(p.queries.count);
  return {block / (per_sequence * heads) * per_sequence + block % per_sequence, block / per_sequence % heads};
}

// What a block works on.
struct Plan {
  attention_sequence s;
  int first, head;
  attention_range reach, inner; // the columns that any of its rows reach, and that all do
};

// With VISIBLE, a block counts its columns along its step list, from 0. This gives the real ones for a step.
template <int COLUMNS> TIDE_INLINE Step step_at(const attention_params &p, Work work, int column) {
  if (!VISIBLE) return {column, false};
  return step_of(step_list_entry(p, step_list_of(p, work.tile, work.head), column / COLUMNS, COLUMNS));
}

// In shared memory, where it takes no registers from the main loop. With `group`, a position has that many rows.
TIDE_INLINE const Plan &plan_block(const attention_params &p, bool by_key, Work work, int rows, int step,
                                   int group = 1) {
  __shared__ Plan plan;
  if (threadIdx.x == 0) {
    Tile tile = find_tile(p, by_key, work.tile, rows, !by_key, group);
    int top = tile.first / group, bottom = (tile.first + rows - 1) / group;
    plan = {tile.s, tile.first, int(work.head) * group, reach_of_rows(p, tile.s, by_key, top, bottom),
            common_reach(p, tile.s, by_key, top, bottom)};
    if (VISIBLE) plan.reach = {0, p.step_lists.data[step_list_of(p, work.tile, work.head)] * step};
  }
  __syncthreads();
  return plan;
}
