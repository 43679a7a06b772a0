// The tiles of Hopper's forward kernel, and the order in which its blocks take them.
#pragma once
#include "kernels/attention/hopper.cuh"
#include "kernels/attention/hopper_forward.h"

constexpr int TILE_ROWS = GROUPS / HEADS * GROUP_ROWS;

// Queries of HEADS heads, and the keys that they reach or, with SPLIT, one part of those. No steps means that the work
// has run out.
struct alignas(16) QueryTile {
  attention_sequence s;
  int first, head, kv_head, part;
  int start, steps; // with VISIBLE, `start` counts steps of the list
  int list;         // with VISIBLE, where the step list is, or -1 if this part has nothing of it

  // As step_of takes it. Steps are numbered from the first keys, but taken from the last.
  TIDE_INLINE int entry(const attention_params &p, int step) const {
    if (!VISIBLE) return start + step * KEYS;
    return SPLIT && list < 0 ? s.k.used / 16 * 16 + 17 : step_list_entry(p, list, start + step, KEYS);
  }
  TIDE_INLINE int first_of(int group) const { return first + group / HEADS * GROUP_ROWS; }
  TIDE_INLINE int head_of(int group) const { return head + group % HEADS; }
  TIDE_INLINE bool has_rows_for(int group) const {
    return steps > 0 && unsigned(first_of(group)) < unsigned(s.q.owned);
  }
};

// Every tile is followed by one draw, so the count wraps to 0 for the next launch.
__device__ unsigned query_tiles_drawn;

// Where in the list a block's next tile is. Dealing goes to and fro, which evens out lengths that fall.
TIDE_INLINE unsigned next_place(const forward_list &list, unsigned round) {
  if (round > 0 && list.drawn) return gridDim.x + atomicInc(&query_tiles_drawn, list.tiles - 1);
  return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

// Returns false for the places that packed input leaves unused.
TIDE_INLINE bool find_query_tile(const attention_params &p, const forward_list &list, unsigned place, QueryTile &tile) {
  unsigned splits = SPLIT ? p.splits : 1, part = place % splits, unit = place / splits;
  unsigned per_unit = list.tiles_per_unit.size, early_units = list.units - unsigned(list.last_units.size);
  unsigned rank = divide(unit, list.tiles_per_unit);
  if (unit >= early_units) rank += (unit - early_units) * per_unit, unit = early_units + divide(rank, list.last_units);
  unsigned near = divide(unit, list.neighbours), heads = BIAS_WIDTH > 0 ? unit : near, kv_head = heads * HEADS;
  unsigned number = (BIAS_WIDTH > 0 ? near : unit) * per_unit + rank;
  divide(kv_head, list.group);
  tile.head = heads * HEADS, tile.kv_head = kv_head, tile.part = part;
  if (VISIBLE) tile.list = step_list_of(p, number, heads);
  asm volatile("" ::: "memory"); // this thread has few registers, so it reads those back from shared memory
  auto [s, first] = find_tile(p, false, number, TILE_ROWS, true);
  if (first >= s.q.owned) return false;

  tile.s = s, tile.first = first -= list.overhang;
  int start = 0, steps;
  if (VISIBLE) {
    steps = p.step_lists.data[tile.list];
  } else {
    attention_range reach = reach_of_rows(p, s, false, max(first, 0), first + TILE_ROWS - 1);
    start = reach.first < reach.end ? reach.first / 16 * 16 : 0; // dropout draws for blocks of 16
    steps = reach.first < reach.end ? (reach.end - start + KEYS - 1) / KEYS : 0;
  }
  int share = (steps + splits - 1) / splits, before = min((SPLIT ? tile.part : 0) * share, steps);
  if (SPLIT && before == steps) tile.list = -1;
  tile.start = start + before * (VISIBLE ? 1 : KEYS), tile.steps = max(min(steps - before, share), 1);
  return true;
}

// What a warpgroup must know at once of its part in a tile.
struct alignas(16) Plan {
  int steps, own;        // the tile's, and how many of the last of them these rows take
  int entry;             // of the first of those
  int narrow;            // that step shows them nothing past FRONT keys
  attention_range inner; // the keys that all of them see
  int first, head;
};

constexpr int FRONT = (KEYS + 16) / 32 * 16; // about half of a step

TIDE_INLINE void make_plan(const attention_params &p, const QueryTile &tile, int group, Plan &plan) {
  plan.steps = tile.steps, plan.own = 0;
  if (!tile.has_rows_for(group)) return;
  int first = tile.first_of(group), last = min(first + GROUP_ROWS, tile.s.q.used) - 1;
  int end = reach_of_rows(p, tile.s, false, first, last).end;
  plan.own = VISIBLE ? tile.steps : min(max((end - tile.start + KEYS - 1) / KEYS, 1), tile.steps);
  plan.entry = tile.entry(p, plan.own - 1), plan.narrow = end - plan.entry <= FRONT;
  plan.inner = common_reach(p, tile.s, false, first, last), plan.first = first, plan.head = tile.head_of(group);
}
