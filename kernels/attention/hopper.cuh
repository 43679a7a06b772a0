// What Hopper's attention kernels are built from: the places of tiles, the list of work, and the warps' roles.
#pragma once
#include "kernels/attention/hopper_params.h"
#include "kernels/attention/scores.cuh"
#include "kernels/common/wgmma.cuh"

// Warpgroups take turns, so that one's arithmetic runs beside another's matrix products.
TIDE_INLINE void await_turn(int group) { asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory"); }
TIDE_INLINE void pass_turn_to(int group) { asm volatile("bar.arrive %0, 256;" ::"r"(1 + group) : "memory"); }

// A map has its rows twice over: the second dimension ends with the last used row, and the fourth says where that is.
// So rows past it lie outside the map, and arrive as zeros without being read.
TIDE_INLINE Source source_of(const attention_params &p, const attention_sequence &s, bool keys, int first, int head) {
  const tide_sequence &span = keys ? s.k : s.q;
  return {(keys ? p.keys.rows : p.queries.rows) - span.used + first, head, span.start + span.used, s.batch};
}

TIDE_INLINE Source target_of(const attention_params &p, const attention_sequence &s, bool keys, int first, int head) {
  const tide_sequence &span = keys ? s.k : s.q;
  return {(keys ? p.keys.rows : p.queries.rows) - span.owned + first, head, span.start + span.owned, s.batch};
}

// One tile of one head, and the run of the other side that it reaches. No steps means that the work has run out.
struct Work {
  attention_sequence s;
  int first, head, start, steps; // with VISIBLE, `start` is where its step list is
  attention_range inner;         // the columns that all its rows reach, for a tile of 128
};

// Blocks stay resident and draw tiles from one list. The list takes the units a section at a time, so that their keys
// stay in cache, and within a section the longest tiles first. Every tile is followed by one draw, so the count wraps
// to 0 for the next launch.
__device__ unsigned tiles_drawn;

template <bool BY_KEY, int ROWS, int STEP, class Visit>
TIDE_INLINE void each_work(const hopper_params &h, Work &work, Visit visit) {
  const attention_params &p = h.attention;
  unsigned total = h.units * h.tiles_per_unit, heads = BY_KEY ? p.kv_heads : p.heads;
  for (unsigned index = blockIdx.x; index < total; index = gridDim.x + atomicInc(&tiles_drawn, total - 1)) {
    unsigned before = index / (h.units_per_section * h.tiles_per_unit) * h.units_per_section;
    unsigned units = min(h.units_per_section, h.units - before), place = index - before * h.tiles_per_unit;
    unsigned unit = before + place % units, entries = h.units / heads;
    if (BIAS_WIDTH > 0) unit = unit % entries * heads + unit / entries; // those that share a bias run together
    unsigned number = unit / heads * h.tiles_per_unit + place / units;
    if (VISIBLE) work.start = step_list_of(p, number, unit % heads);
    Tile tile = find_tile(p, BY_KEY, number, ROWS, !BY_KEY);
    if (tile.first >= (BY_KEY ? tile.s.k : tile.s.q).owned) continue;
    work.s = tile.s, work.first = tile.first, work.head = unit % heads;
    asm volatile("" ::: "memory"); // the loading thread has few registers, so it reads these back from shared memory
    if (VISIBLE) {
      work.steps = max(p.step_lists.data[work.start], 1);
    } else {
      attention_range reach = reach_of_rows(p, work.s, BY_KEY, work.first, work.first + ROWS - 1);
      constexpr int UNIT = BY_KEY ? STEP : 16; // the tiles that dq is summed in, or dropout's blocks
      work.start = reach.first < reach.end ? reach.first / UNIT * UNIT : 0;
      work.steps = max((reach.end - work.start + STEP - 1) / STEP, 1);
      if (ROWS == 2 * GROUP_ROWS) work.inner = common_reach(p, work.s, BY_KEY, work.first, work.first + ROWS - 1);
    }
    asm volatile("" ::: "memory");
    visit(work);
  }
}

// Calls visit(head, step) for each step of a tile. By key, those cover every head of queries that shares its keys.
template <bool BY_KEY, int STEP, bool WHOLE_WARP = false, class Visit>
TIDE_INLINE void each_step(const attention_params &p, const Work &work, Visit visit) {
  auto read = [](int value) { return WHOLE_WARP ? uniform(value) : value; };
  int heads = BY_KEY ? p.heads / p.kv_heads : 1, start = read(work.start), end = start + read(work.steps) * STEP;
  if constexpr (VISIBLE) {
    int steps = read(work.steps), entry = step_list_entry(p, start, 0, STEP);
#pragma unroll 1
    for (int head = read(work.head) * heads, index = 0; heads > 0;) {
      Step step = step_of(read(entry));
      if (++index == steps) index = 0;
      entry = step_list_entry(p, start, index, STEP); // a step early, to hide the wait
      visit(head, step);
      if (index == 0) head++, heads--;
    }
  } else {
#pragma unroll 1
    for (int head = read(work.head) * heads, first = start; heads > 0;) {
      visit(head, Step{first});
      if ((first += STEP) == end) first = start, head++, heads--;
    }
  }
}

// One thread starts the barriers. Then COMPUTING warpgroups compute, with most of the registers of one more, which
// loads.
template <int COMPUTING, class Start, class Load, class Compute>
TIDE_INLINE void divide_roles(Start start, Load load, Compute compute) {
  if (threadIdx.x == 0) start(), publish_shared();
  __syncthreads();
  int group = uniform(threadIdx.x / WARPGROUP);
  if (group == COMPUTING) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COMPUTING == 2 ? 40 : 32));
    if (threadIdx.x % WARPGROUP == 0) load();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COMPUTING == 2 ? 232 : 160));
    compute(group);
  }
}
